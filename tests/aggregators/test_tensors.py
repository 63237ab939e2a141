"""Any strides, any default device or dtype, and both ends of float16."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import aggbench
from aggbench import comm, stats, trees
from aggbench.aggregators.registry import BUILT_IN
from aggbench.training import AggregatingOptimizer, attach
from tests.aggregators.models import LAYOUTS, get, make

SPECS = [
    *BUILT_IN,
    *("topk:momentum=0.5,then=qsgd", "sign:vote=true", "fp16:error_feedback=true"),
    *("choco:codec=powersgd", "diloco:period=1,inner=randomk", "gossip:topology=random"),
]
SHAPES = {"matrix": (4, 6), "bias": (6,)}


def odd(kind, dense):
    """A tensor with the same values. Those of `dense` repeat along its diagonals."""
    if kind == "overlapping" and dense.dim() == 2:
        return torch.cat([dense[0], dense[1:, -1]]).as_strided(dense.shape, (1, 1))
    if kind == "negated":
        return torch.complex(dense, -dense).conj().imag
    return (
        dense[(0,) * dense.dim()].clone().expand(dense.shape)
        if kind == "expanded"
        else torch.stack([dense, dense], -1)[..., 1]
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_rank_s_odd_strides_change_nothing(ranks, layout):
    def aggregate(rank, spec, kind, is_odd):
        strategy, model = aggbench.create(spec), make(SHAPES)
        for p in model.parameters():
            steps = sum(torch.meshgrid(*map(torch.arange, p.shape), indexing="ij"))
            dense = 1 + steps * (10.0 * rank + (kind != "expanded"))
            p.grad = odd(kind, dense) if is_odd and rank == 0 else dense
        strategy.agg_grad(**LAYOUTS[layout])(model)
        return get(model)

    def work(rank):
        specs = [spec for spec in SPECS if aggbench.create(spec).target != "weights"]
        return [
            (spec, kind)
            for spec in specs
            for kind in ("expanded", "overlapping", "gaps", "negated")
            if not aggregate(rank, spec, kind, True).equal(aggregate(rank, spec, kind, False))
        ]

    assert ranks(2, work) == [[], []]


def test_weights_that_interleave_in_memory_are_averaged_once(ranks):
    def work(rank):
        model, memory = nn.Module(), torch.full([9], rank + 1.0)
        model.wide, model.inside = nn.Parameter(memory[::4]), nn.Parameter(memory[4:6])
        aggbench.create("allreduce").agg_model(True)(model, "sum")
        return get(model, "weights").tolist()

    assert ranks(2, work) == [[3] * 5] * 2


class Scaled(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.matrix = nn.Parameter(torch.zeros(4, 6, dtype=dtype, device="cpu"))

    def forward(self, gradient):
        return (self.matrix * gradient).sum()


def train(spec, way, gradient, steps=2):
    """The weights after steps of SGD with a rate of a half, or None if the way does not suit."""
    strategy, model = aggbench.create(spec), Scaled(gradient.dtype)
    forward, optimizer = model, torch.optim.SGD(model.parameters(), 0.5)
    if way == "wrapper":
        optimizer = AggregatingOptimizer(optimizer, model, strategy)
    elif strategy.target == "weights" or strategy.neighbors_only:
        return None
    else:
        with torch.device("cpu"):
            forward = DistributedDataParallel(model)
        attach(forward, strategy)
    for _ in range(steps):
        optimizer.zero_grad()
        forward(gradient).backward()
        optimizer.step()
        strategy.load_state_dict(strategy.state_dict())
    return model.matrix.tolist()


def measure(scores, targets, rank):
    results = [comm.all_reduce({"n": rank, "x": 0.1 + rank, "t": scores[0]}, "avg")["t"].tolist()]
    results += [comm.all_gather(scores)[1].tolist(), comm.broadcast(scores).tolist()]
    for each in (stats.Average(), stats.GeometricAverage(), stats.VariableAccumulation(torch.add)):
        each.update(scores.abs())
        each.update(scores.abs())
        results.append(each.compute())
    for each in (stats.Average(), stats.GeometricAverage()):
        each.update(0.1 + rank)
        results.append(each.compute())
    for each in (stats.TopKAccuracy(2), stats.Precision(), stats.Recall()):
        each.update(scores, targets)
        results.append(each.compute())
    relevant = nn.functional.one_hot(targets, 6)
    for each in (stats.PrecisionAtK(2), stats.RecallAtK(2)):
        each.update(scores, relevant)
        results.append(each.compute())
    (each := stats.AveragePrecision()).update(scores[:, 0], relevant[:, 0])
    results += [each.compute(), stats.sinkhorn(scores), *stats.kmeans(scores, 2)]
    return trees.rebuilt(results, lambda _, x: x.tolist() if torch.is_tensor(x) else x)


@contextlib.contextmanager
def default(setting):
    with torch.device("meta") if setting == "meta" else contextlib.nullcontext():
        torch.set_default_dtype(torch.float32 if setting == "meta" else setting)
        try:
            yield
        finally:
            torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("setting", ["meta", torch.float64, torch.float16])
@pytest.mark.parametrize("backend", ["shm", "stock"])
def test_the_default_device_and_dtype_change_nothing(ranks, setting, backend):
    def work(rank):
        data = torch.randn(4, 6, generator=torch.Generator().manual_seed(rank))
        targets = torch.tensor([0, 1, 0, 4])

        def everything():
            ways = [
                (spec, way)
                for spec in SPECS
                for way in ("wrapper", "hook")[: 1 + (backend == "shm")]
            ]
            return {each: train(*each, data) for each in ways} | {0: measure(data, targets, rank)}

        usual = everything()
        with default(setting):
            for key, result in everything().items():
                assert result == usual[key], f"{key}: {result} {usual[key]}"

    ranks(3, work, backend=backend)


@pytest.mark.parametrize("way", ["wrapper", "hook"])
@pytest.mark.parametrize("backend", ["shm", "stock"])
def test_both_ends_of_float16_survive(ranks, way, backend):
    def work(rank):
        failed = []
        for value in (40_000, 2**-23):
            gradient = torch.full([4, 6], value, dtype=torch.float16)
            for spec in SPECS:
                ours, wide = (train(spec, way, each, 1) for each in (gradient, gradient.float()))
                step = 2**-24 * (spec == "eden")  # Its noise falls between float16's values.
                if ours and not torch.tensor(ours).allclose(torch.tensor(wide), 0.002, step):
                    failed.append((spec, value, ours[0][0], wide[0][0]))
        return failed

    assert ranks(3, work, backend=backend) == [[]] * 3


def test_a_float16_mean_keeps_both_ends_in_one_tensor(everywhere):
    def work(rank):
        model, values = make({"p": (3,)}, torch.float16), [60_000, 2**-24, torch.inf]
        model.p.grad = torch.tensor(values, dtype=torch.float16)
        aggbench.create("allreduce").agg_grad()(model)
        assert model.p.grad.tolist() == pytest.approx(values, rel=1e-3, abs=0)
        for value in values[:2]:
            half = torch.full([2, 3], value, dtype=torch.float16)
            assert comm.all_reduce(half, "avg").equal(half)
            for each in (stats.Average(), stats.GeometricAverage()):
                each.update(half)
                each.update(half)
                assert each.compute().tolist() == pytest.approx([value] * 3, rel=1e-3, abs=0)

    everywhere(work)
