import inspect
import shutil
import statistics
from functools import partial
from zlib import crc32

import pytest
import torch
import torch.distributed as dist

import aggbench
from aggbench.aggregators.registry import Recipe
from aggbench.kernels import dispatch
from aggbench.units import format_seconds, parse_size
from tests.benchmarks import plain
from tests.benchmarks.race import first_results, race, stock_gloo, subject

pytestmark = pytest.mark.timeout(900)


def race_on_resnet(rank, make_steps, target="grads", tolerance=1e-6, rounds=15):
    """`tolerance` bounds the relative distance between the two results, if they are alike."""
    resnet = subject("resnet50")
    steps, refill = make_steps(resnet.model), partial(resnet.load, target)
    ours, theirs = first_results(steps, refill, partial(resnet.values, target))
    assert ours.any()
    assert tolerance is None or (ours - theirs).norm() <= tolerance * theirs.norm()
    del ours, theirs
    return race(steps, refill, rounds)


def step_of(spec, model, by_layer=False, group=None):
    return partial(aggbench.create(spec, group=group).agg_grad(by_layer), model)


def in_plain_torch(step):
    return dispatch.using("torch")(step)


@pytest.mark.parametrize(
    ("size", "repeats", "target"), [("4KiB", 50, 10), ("1MiB", 20, 8), ("100MB", 1, 5)]
)
def test_flat_all_reduce(ranks, versus, figure, size, repeats, target):
    def work(rank):
        tensor = torch.empty(parse_size(size) // 4)
        steps = [partial(dist.all_reduce, tensor, group=group) for group in (None, stock_gloo())]
        results = first_results(steps, lambda _: tensor.fill_(rank + 1), lambda: [tensor])
        assert [result.unique().item() for result in results] == [3, 3]
        floor = partial(tensor.mul_, 0.5)
        return race([*steps, floor], lambda _: tensor.fill_(rank + 1), 30, repeats)

    ours, gloo, floor = ranks(2, work)[0]
    versus(f"dist.all_reduce of {size}; stock gloo", ours, gloo, times_faster=target)
    if size == "100MB":
        ours, floor = statistics.median(ours), statistics.median(floor)
        figure(
            "the same; one pass in place",
            *map(format_seconds, (ours, floor)),
            ours / floor,
            most=1.5,
        )


@pytest.mark.parametrize(
    ("by_layer", "target"), [(False, 5), (True, 10)], ids=["packed", "by_layer"]
)
def test_allreduce(ranks, versus, by_layer, target):
    def steps(model):
        baseline = plain.all_reduce_by_layer if by_layer else plain.packed_all_reduce
        return step_of("allreduce", model, by_layer), partial(baseline, model, stock_gloo())

    work = f"allreduce {'by layer' if by_layer else 'packed'}; plain, on gloo"
    versus(work, *ranks(2, race_on_resnet, steps)[0], times_faster=target)


# The two QSGD kernels draw different random numbers, so they agree only within their error.
@pytest.mark.parametrize(
    ("spec", "tolerance"),
    [("topk", 1e-3), ("sign", 1e-3), ("qsgd", 0.05), ("threshold:magnitude=3", 1e-6)],
)
def test_fused_kernels(ranks, versus, spec, tolerance):
    def steps(model):
        return step_of(spec, model), in_plain_torch(step_of(spec, model))

    samples = ranks(2, race_on_resnet, steps, "grads", tolerance, 10)[0]
    versus(f"{spec}; --kernels torch", *samples, times_faster=10)


def test_powersgd(ranks, versus):
    def steps(model, spec="powersgd:rank=4"):
        return step_of(spec, model), in_plain_torch(step_of(spec, model, group=stock_gloo()))

    samples = ranks(2, race_on_resnet, steps, "grads", 1e-3)[0]
    versus("powersgd:rank=4; --kernels torch, on gloo", *samples, times_faster=2)


def test_threshold_against_a_plain_program(ranks, versus):
    def steps(model):
        residual = torch.zeros(sum(parameter.numel() for parameter in model.parameters()))
        return step_of("threshold:magnitude=3", model), partial(plain.threshold, model, residual, 3)

    samples = ranks(2, race_on_resnet, steps, "grads", 1e-6, 10)[0]
    versus("threshold:magnitude=3; plain", *samples, times_faster=10)


def test_powersgd_against_a_plain_program(ranks, versus):
    def query(name, length):
        generator = torch.Generator().manual_seed(crc32(name.encode()))
        return torch.randn(4, length, generator=generator).T

    def steps(model):
        state = {
            name: {"residual": 0, "query": query(name, p[0].numel())}
            for name, p in model.named_parameters()
            if p.dim() > 1
        }
        return step_of("powersgd:rank=4", model), partial(
            plain.powersgd, model, state, stock_gloo()
        )

    samples = ranks(2, race_on_resnet, steps, "grads", 1e-3)[0]
    versus("powersgd:rank=4; plain, on gloo", *samples, times_faster=2)


@pytest.mark.parametrize(("spec", "tolerance"), [("fp16", 1e-3), ("bf16", 1e-2), ("randomk", None)])
def test_cheap_codecs(ranks, versus, spec, tolerance):
    def steps(model):
        return step_of(spec, model), step_of("allreduce", model)

    samples = ranks(2, race_on_resnet, steps, "grads", tolerance, 25)[0]
    versus(f"{spec}; packed allreduce", *samples, times_slower=2)


@pytest.mark.parametrize("n", [2, 4])
def test_ring_gossip(ranks, versus, n):
    def steps(model):
        ours = partial(aggbench.create("gossip").agg_model(), model)
        return ours, partial(plain.ring_gossip, model, stock_gloo())

    samples = ranks(n, race_on_resnet, steps, "weights", 1e-6, 10)[0]
    versus(f"ring gossip, {n} ranks; plain, on gloo", *samples, times_faster=6)


@pytest.mark.parametrize("spec", ["topk", "powersgd", "gossip"])
def test_a_built_in_s_file_in_another_project(ranks, versus, spec, tmp_path):
    cls = Recipe.of(spec).cls
    copied = shutil.copy(inspect.getfile(cls), tmp_path / "mine.py")

    def steps(model):
        return step_of(f"{copied}:{cls.__name__}", model), step_of(spec, model)

    samples = ranks(2, race_on_resnet, steps, "grads", 0, 25)[0]
    versus(f"{spec} from a copy of its file; the built-in", *samples, times_slower=1.05)
