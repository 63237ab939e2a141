"""What the base class guarantees, for a built-in strategy and for a user's subclass."""

import copy
import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import aggbench
from aggbench import Aggregation, AllReduceAggregation
from aggbench.backend import meter
from tests.aggregators.models import LAYOUTS, SHAPES, get, make, near, noise, put, stacked, step


class Mean(Aggregation):
    ops = ("avg",)

    def _agg(self, data, op, denom=None):
        dist.all_reduce(data, group=self.group)
        return data / dist.get_world_size(self.group)


class Spy(Aggregation):
    def __init__(self):
        self.seen = []

    def _agg(self, data, op, denom=None):
        self.seen.append((self.bucket.names, tuple(data.shape), data.data_ptr(), op, denom))
        return data


@pytest.fixture(params=["shm", "stock"])
def each_way(request, ranks):
    """Runs `work(rank, strategy, layout options)` on three ranks, for all exact ways."""

    def run_all(rank, work):
        for cls, options in itertools.product([AllReduceAggregation, Mean], LAYOUTS.values()):
            work(rank, cls(), options)

    return lambda work: ranks(3, run_all, work, backend=request.param)


def test_every_op_layout_and_target(everywhere):
    def work(rank):
        model = make()
        inputs = stacked(model)
        references = {"sum": inputs.sum(0), "min": inputs.amin(0), "max": inputs.amax(0)}
        references |= dict.fromkeys(["avg", aggbench.AVG_WORLD], inputs.mean(0))
        references |= dict.fromkeys(["custom_avg", aggbench.AVG_CUSTOM], inputs.sum(0) / 7)
        assert sorted(references) == sorted(aggbench.ALLREDUCE_AGGREGATION_OPS)
        ways = itertools.product(references, LAYOUTS, ["grads", "weights"], [False, True])
        for op, layout, target, divide_before in ways:
            strategy = AllReduceAggregation(len(inputs), divide_before)
            near(step(strategy, model, inputs[rank], layout, target, op, 7), references[op])

    everywhere(work)


def test_missing_gradients(each_way):
    def work(rank, strategy, options):
        model = make({"everywhere": (2,), "branch": (2,), "unused": (2,)})
        model.everywhere.grad = torch.full((2,), float(rank))
        model.branch.grad = None if rank else torch.full((2,), 6.0)
        strategy.agg_grad(**options)(model)
        assert model.everywhere.grad.tolist() == [1, 1]
        assert model.branch.grad.tolist() == [2, 2]
        assert model.unused.grad is None

    each_way(work)


def test_a_shared_weight_is_sent_once_and_stays_shared(each_way):
    def work(rank, strategy, options):
        model = nn.Sequential(nn.Linear(100, 100, bias=False), nn.Linear(100, 100, bias=False))
        model[1].weight = model[0].weight
        nn.init.constant_(model[0].weight, rank)
        with meter.recording() as counted:
            strategy.agg_model(**options)(model)
        assert model[1].weight is model[0].weight
        assert model[0].weight.unique().tolist() == [1]
        assert counted.payload_bytes < 2 * 40_000

    each_way(work)


def test_tensors_that_share_memory_are_not_reduced_twice(ranks):
    def work(rank):
        for options in LAYOUTS.values():
            model, memory = make({"a": (4,), "b": (2, 2)}), torch.full((4,), rank + 1.0)
            model.a.grad, model.b.grad = memory, memory.view(2, 2)
            model.a.data = memory.clone()
            model.b.data = model.a.data.view(2, 2)
            AllReduceAggregation().agg_grad(**options)(model, "sum")
            AllReduceAggregation().agg_model(**options)(model, "sum")
            assert get(model).tolist() == get(model, "weights").tolist() == [3] * 8
            assert model.a.data_ptr() == model.b.data_ptr()

    ranks(2, work)


def test_parameters_keep_identity_storage_dtype_and_strides(each_way):
    def work(rank, strategy, options):
        model = nn.ParameterList(
            [
                torch.zeros(4, 3, 2, 2).contiguous(memory_format=torch.channels_last),
                torch.zeros(5, 3).T,
                torch.zeros(6, dtype=torch.float64),
                torch.zeros(6, dtype=torch.bfloat16),
            ]
        )
        before = [(id(p), p.data_ptr(), p.dtype, p.stride()) for p in model]
        for target in ("grads", "weights"):
            put(model, noise(model, rank), target)
            (strategy.agg_grad if target == "grads" else strategy.agg_model)(**options)(model)
            errors = (get(model, target) - stacked(model).mean(0)).abs()
            assert errors[:63].max() < 1e-6
            assert errors[63:69].max() < 1e-15
            assert errors[69:].max() < 2e-2
        assert [(id(p), p.data_ptr(), p.dtype, p.stride()) for p in model] == before
        assert all((p.grad.dtype, p.grad.stride()) == (p.dtype, p.stride()) for p in model)

    each_way(work)


def test_scalar_empty_and_complex_parameters(each_way):
    def work(rank, strategy, options):
        model = nn.ParameterList([torch.tensor(0.0), torch.zeros(0, 2), torch.zeros(1) * 1j])
        for parameter, value in zip(model, [rank, 0, rank + 2j * rank], strict=True):
            parameter.grad = torch.full_like(parameter, value)
        strategy.agg_grad(**options)(model)
        strategy.agg_grad(**options)(nn.ReLU())
        assert [p.grad.tolist() for p in model] == [1, [], [1 + 2j]]

    each_way(work)


def test_sparse_embedding_gradients_suit_sparse_adam(each_way):
    def work(rank, strategy, options):
        model = nn.Embedding.from_pretrained(torch.zeros(5, 2), freeze=False, sparse=True)
        if rank:
            (3 * model(torch.tensor([rank, 4]))).sum().backward()
        strategy.agg_grad(**options)(model)
        assert model.weight.grad.is_sparse
        assert model.weight.grad.to_dense()[:, 0].tolist() == [0, 1, 1, 0, 2]
        assert model.weight.grad.coalesce().indices().tolist() == [[1, 2, 4]]
        torch.optim.SparseAdam(model.parameters()).step()
        assert model.weight.any(1).tolist() == [False, True, True, False, True]

    each_way(work)


def test_buffers(each_way):
    def work(rank, strategy, options):
        model = nn.BatchNorm1d(2)
        model.running_mean.fill_(rank)
        model.num_batches_tracked.fill_(2**40 + rank)
        strategy.agg_model(**options)(model)
        assert model.running_mean.tolist() == [rank, rank]
        strategy.agg_model(**options, buffers=True)(model)
        assert model.running_mean.tolist() == [1, 1]
        assert model.num_batches_tracked.dtype == torch.int64
        assert model.num_batches_tracked.item() == 2**40 + 1

    each_way(work)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulated_gradients(each_way, set_to_none):
    def work(rank, strategy, options):
        model = make()
        for round_ in range(3):
            model.zero_grad(set_to_none)
            for weight in (rank, round_):
                sum(weight * p.sum() for p in model.parameters()).backward()
            strategy.agg_grad(**options)(model)
            assert get(model).unique().tolist() == [1 + round_]

    each_way(work)


@pytest.mark.parametrize("difference", ["shape", "dtype", "extra"])
def test_different_models_raise_on_every_rank(each_way, difference):
    def work(rank, strategy, options):
        model = make({"first": (2,)} if difference == "extra" else {"first": (2,), "odd": (3,)})
        if rank == 1:
            dtype = torch.float64 if difference == "dtype" else None
            model.odd = nn.Parameter(torch.zeros(3 + (difference == "shape"), dtype=dtype))
        with pytest.raises(ValueError, match="rank 1 has 'odd'"):
            strategy.agg_model(**options)(model)

    each_way(work)


def test_agreement_costs_one_small_exchange_even_for_thousands_of_tensors(ranks):
    def work(rank):
        model, strategy = nn.ParameterList(list(torch.zeros(5000, 1))), AllReduceAggregation()
        for _ in range(2):
            model.zero_grad()
            model[4990 + rank].grad = torch.tensor([2.0])
            with meter.recording() as counted:
                strategy.agg_grad()(model)
            assert [i for i, p in enumerate(model) if p.grad == 1] == [4990, 4991]
        return dict(counted.operations)

    assert ranks(2, work)[0] == {("all_reduce", 5016, 1): 1, ("all_reduce", 8, 1): 1}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_float16_does_not_overflow(everywhere, layout):
    def work(rank, divide_before):
        model = make({"a": (3,)}, torch.float16)
        strategy, values = AllReduceAggregation(None, divide_before), torch.full((3,), 40_000.0)
        near(step(strategy, model, values, layout), values, 1e-3)
        near(
            step(strategy, model, values, layout, op="custom_avg", denom=2 * dist.get_world_size()),
            values / 2,
            1e-3,
        )

    everywhere(work, everywhere.backend != "shm")


def test_subgroups(ranks):
    def work(rank):
        ends, model = dist.new_group([0, 2]), make()
        for spec in ("allreduce", "gossip", "topk:ratio=1", "localsgd", Mean):
            strategy = aggbench.create(spec, group=ends)
            if rank == 1:
                with pytest.raises(ValueError, match="not a member of the group"):
                    step(strategy, model, noise(model, rank), target=strategy.target or "grads")
            else:
                result = step(
                    strategy, model, noise(model, rank), target=strategy.target or "grads"
                )
                near(result, stacked(model)[::2].mean(0))
        dist.destroy_process_group(ends)

    ranks(3, work)


def test_world_size_and_rank_must_be_the_groups(ranks):
    def work(rank):
        with pytest.raises(ValueError, match="world_size is 3, but the group's is 2"):
            AllReduceAggregation(3)
        with pytest.raises(ValueError, match="rank is 5"):
            aggbench.DecentralizedAggregation(5, [0])
        with pytest.raises(ValueError, match="world_size is 1"):
            step(early, make(), noise(make(), 0))

    early = aggbench.PowerAggregation(make(), False, True, 2, world_size=1)
    ranks(2, work)


def test_a_tensor_can_be_aggregated_directly(ranks):
    def work(rank):
        data = torch.tensor([[1.0, 2], [3, 4]]).T * (rank + 1)
        assert AllReduceAggregation(2)._agg(data, "sum").tolist() == [[3, 9], [6, 12]]
        sparse = aggbench.create("topk:ratio=0.5")
        assert sparse._agg(torch.tensor([3.0, 2]), "avg").tolist() == [3, 0]
        assert sparse._agg(torch.tensor([3.0, 2]), "avg").tolist() == [0, 4]

    ranks(2, work)


@pytest.mark.parametrize("spec", ["allreduce", "gossip", "fp16", "localsgd", "pushsum", Mean])
def test_with_no_process_group_a_call_acts_on_a_group_of_one(spec):
    strategy, model, hook = aggbench.create(spec), make(), sys.excepthook
    near(
        step(strategy, model, noise(model, 0), target=strategy.target or "grads"),
        noise(model, 0),
        1e-3,
    )
    assert not dist.is_initialized()
    assert sys.excepthook is hook


def test_what_agg_is_given():
    model = make()
    seen = {}
    for layout in LAYOUTS:
        spy = Spy()
        for _ in range(2):
            step(spy, model, noise(model, 0), layout, op="avg_custom", denom=3)
        seen[layout] = [call[:2] for call in spy.seen[: len(spy.seen) // 2]]
        assert {call[3:] for call in spy.seen} == {("avg_custom", 3)}
        if layout == "packed":
            assert spy.seen[0][2] == spy.seen[1][2], "the buffer is allocated once"
    assert seen["packed"] == [(tuple(SHAPES), (847,))]
    assert seen["layer"] == [((name,), shape) for name, shape in SHAPES.items()]
    assert seen["bucketed"] == [(("matrix", "bias"), (630,)), (("filters", "gain"), (217,))]


def test_subclasses_of_built_ins_and_of_the_four_methods():
    class Doubled(AllReduceAggregation):
        def _agg(self, data, op, denom=None):
            return 2 * super()._agg(data, op, denom)

        def _agg_weights_by_layer(self, model, op, denom=None):
            return "overridden"

    model = make()
    near(step(Doubled(), model, noise(model, 0)), 2 * noise(model, 0))
    assert Doubled().agg_model(by_layer=True)(model) == "overridden"


def test_a_period_skips_the_calls_between():
    spy, model = Spy(), make()
    spy.period = 3
    for _ in range(7):
        spy.agg_grad()(model)
    assert len(spy.seen) == 3
    assert not get(model).any(), "missing gradients count as zeros"


def test_a_stateless_strategy_serves_several_models():
    strategy, first, second = Mean(), make(), make()
    strategy._agg = lambda data, op, denom: data
    step(strategy, first, noise(first, 0))
    step(strategy, second, noise(second, 1))
    near(get(first), noise(first, 0))
    near(step(copy.deepcopy(AllReduceAggregation()), first, noise(first, 2)), noise(first, 2))


class Returns(Aggregation):
    def __init__(self, result):
        self.result = result

    def _agg(self, data, op, denom=None):
        return self.result


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: Mean().agg_grad()(m, "max"), "cannot do the op 'max'; it can do: avg$"),
        (lambda m: Spy().agg_grad()(m, "agv"), "it can do: avg, sum, min, max, custom_avg"),
        (lambda m: Spy().agg_grad()(m, "custom_avg"), "denom, which is None"),
        (lambda m: Spy().agg_grad()(m, "avg_custom", 0), "denom, which is 0"),
        (lambda m: Spy().agg_grad(bucket_mb=0), "bucket_mb must be a number above 0"),
        (lambda m: aggbench.create("topk").agg_model()(m), r"only grads: use agg_grad\(\)"),
        (lambda m: aggbench.create("sign").agg_grad()(m, "min"), "avg, sum, custom_avg"),
        (lambda m: Returns(None).agg_model()(m), "returned None for data of shape"),
        (lambda m: Returns(torch.ones(1)).agg_model()(m), r"returned shape \[1\]"),
        (lambda m: Spy().agg_model()(nn.LazyLinear(2)), "run a forward pass first"),
        (lambda m: Spy().agg_model()(make(dtype=torch.complex64), "min"), "complex parameters"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call(make())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_use_cuda_without_a_gpu():
    with pytest.raises(ValueError, match="use_cuda=True needs a GPU"):
        AllReduceAggregation(use_cuda=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_use_cuda_leaves_a_cpu_model_on_the_cpu(ranks):
    def work(rank):
        model = make()
        near(step(Mean(use_cuda=True), model, noise(model, rank)), stacked(model).mean(0))
        assert all(p.grad.is_cpu for p in model.parameters())

    ranks(2, work)


@pytest.mark.parametrize("change", ["half", "pruned", "meta"])
def test_tensors_that_are_not_what_they_seem_are_refused(change):
    model = make()
    put(model, noise(model, 0))
    if change == "half":
        model.bias.grad.data = model.bias.grad.half()
    elif change == "pruned":
        model.bias.data = model.bias.data[:3].clone()
    else:
        model.bias = nn.Parameter(torch.empty(3, device="meta"))
    with pytest.raises(ValueError, match="'bias'"):
        aggbench.create("topk").agg_grad()(model)


def test_large_integer_and_expanded_buffers(each_way):
    def work(rank, strategy, options):
        model = nn.Linear(1, 1)
        model.register_buffer("seed", torch.tensor(2**60 + 1))
        model.register_buffer("wide", torch.tensor([float(rank), 5]).expand(3, 2))
        strategy.agg_model(**options, buffers=True)(model)
        assert (model.seed.item(), model.wide.tolist()) == (2**60 + 1, [[1, 5]] * 3)

    each_way(work)
