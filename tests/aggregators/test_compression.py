"""The mathematics and the bytes of the compressors."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import aggbench
from aggbench import Codec, CompressedAggregation
from aggbench.backend import meter
from aggbench.kernels import dispatch
from tests.aggregators.models import LAYOUTS, get, kept, make, near, noise, put, stacked, step

NAMES = ["fp16", "bf16", "topk", "randomk", "threshold", "qsgd", "sign", "powersgd"]
WITH_FEEDBACK = [f"{name}:error_feedback=true" for name in NAMES]
TOLERANCES = {"fp16": 2e-2, "bf16": 2e-1}  # Their sums are rounded too.


def total(tensor):
    dist.all_reduce(tensor)
    return tensor


def assert_nothing_is_lost(rank, spec, model, layout):
    strategy, given_sum, result_sum = aggbench.create(spec), 0, 0
    for index in range(3):
        given_sum += stacked(model, index).sum(0)
        result_sum += step(strategy, model, noise(model, rank, index), layout, op="sum")
    near(result_sum + total(kept(strategy, model)), given_sum, TOLERANCES.get(spec[:4], 1e-4))


def test_what_was_sent_plus_the_residual_is_the_input(everywhere):
    def work(rank):
        for spec, layout, kernels in itertools.product(WITH_FEEDBACK, LAYOUTS, dispatch.KINDS):
            with dispatch.using(kernels):
                assert_nothing_is_lost(rank, spec, make(), layout)

    everywhere(work)


@given(
    spec=st.sampled_from(WITH_FEEDBACK),
    shapes=st.lists(st.lists(st.integers(1, 70), max_size=2), min_size=1, max_size=3),
    n=st.sampled_from([1, 2, 3, 5]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_nothing_is_lost_on_any_model_and_group(ranks, spec, shapes, n, dtype):
    model = make({f"p{i}": shape for i, shape in enumerate(shapes)}, dtype)
    ranks(n, assert_nothing_is_lost, spec, model, "packed")


@pytest.mark.parametrize("name", NAMES)
def test_ops_scale_the_same_sum(ranks, name):
    def work(rank):
        model = make()
        avg, summed, custom = (
            step(aggbench.create(name), model, noise(model, rank), op=op, denom=8)
            for op in ("avg", "sum", "custom_avg")
        )
        assert summed.any()
        near(3 * avg, summed)
        near(8 * custom, summed)

    ranks(3, work)


def test_topk_matches_a_plain_implementation(everywhere):
    def work(rank, momentum):
        strategy, model = aggbench.create(f"topk:ratio=0.05,momentum={momentum}"), make()
        velocity, residual = torch.zeros(2, *stacked(model).shape, dtype=torch.float64)
        for index in range(4):
            velocity = momentum * velocity + stacked(model, index)
            residual += velocity
            chosen = residual.abs() >= residual.abs().topk(42).values[:, -1:]
            near(step(strategy, model, noise(model, rank, index)), (residual * chosen).mean(0))
            velocity[chosen] = residual[chosen] = 0

    everywhere(work, 0)
    everywhere(work, 0.9)


def test_topk_sends_exactly_k_of_equal_elements_and_keeps_the_rest():
    strategy, model = aggbench.SparsifiedAggregation(ratio=0.1), make({"a": (200,)})
    result = step(strategy, model, torch.ones(200))
    assert result.sum() == result.count_nonzero() == 20
    near(kept(strategy, model), 1 - result)


@pytest.mark.parametrize("spec", ["topk:ratio=0.001", "randomk:ratio=0.001"])
def test_at_least_one_element_is_sent(spec):
    assert step(aggbench.create(spec), make({"a": (5,)}), torch.ones(5)).count_nonzero() == 1


def test_the_last_index_of_a_long_float16_tensor_survives():
    values = torch.zeros(70_000).index_fill_(0, torch.tensor(69_999), 5)
    strategy, model = aggbench.create("topk:ratio=1e-5"), make({"a": (70_000,)}, torch.float16)
    near(step(strategy, model, values), values)


def test_warm_up_lowers_the_ratio_geometrically():
    strategy, model = aggbench.create("topk:ratio=0.001,warmup=2"), make({"a": (10_000,)})
    counts = [step(strategy, model, noise(model, 0, i)).count_nonzero() for i in range(4)]
    assert counts == [1000, 100, 10, 10]


def test_threshold_sends_what_is_above_it_in_messages_of_any_size(everywhere):
    def work(rank):
        model = make()
        inputs = stacked(model) * torch.arange(dist.get_world_size())[:, None]
        result = step(aggbench.create("threshold:magnitude=1.5"), model, inputs[rank])
        near(result, (inputs * (inputs.abs() > 1.5)).mean(0))

    everywhere(work)


def test_a_vote_follows_the_majority(ranks):
    def work(rank):
        model = make({"a": (999,)})
        inputs = stacked(model) * torch.tensor([[1], [1], [100]])
        result = step(aggbench.create("sign:vote=true"), model, inputs[rank])
        assert torch.equal(result.sign(), inputs.sign().sum(0).sign())
        near(result.abs().mean(), inputs.abs().mean())

    def tie(rank):
        values = torch.tensor([1.0, -1, 1, -1]) * (-3 if rank else 1)
        return step(aggbench.create("sign:vote=true"), make({"a": (4,)}), values).tolist()

    ranks(3, work)
    assert ranks(2, tie) == [[-2, 2, -2, 2]] * 2


@pytest.mark.parametrize("spec", ["qsgd:bits=2", "randomk:ratio=0.3,error_feedback=false"])
def test_unbiased_strategies_are_unbiased(ranks, spec):
    def work(rank):
        strategy, model = aggbench.create(spec), make({"a": (101,)})
        results = torch.stack([step(strategy, model, noise(model, rank)) for _ in range(400)])
        errors = results - stacked(model).mean(0)
        assert errors.std() > 0.01
        assert (errors.mean(0).abs() < 5 * errors.std(0) / 20 + 1e-3).all()

    ranks(3, work)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scale", [1, 1e-25, 1e20])
def test_powersgd_recovers_a_matrix_of_its_rank(ranks, layout, scale):
    def work(rank):
        generator = torch.Generator().manual_seed(0)
        left = torch.randn(30, 2, generator=generator)
        matrices = left @ torch.randn(3, 2, 20, generator=generator)
        inputs = torch.cat([matrices.flatten(1), torch.randn(3, 34, generator=generator)], 1)
        model = make({"matrix": (30, 5, 4), "bias": (30,), "small": (2, 2)})
        strategy = aggbench.create("powersgd:rank=2")
        for _ in range(2):
            near(step(strategy, model, scale * inputs[rank], layout) / scale, inputs.mean(0), 1e-3)

    ranks(3, work)


def test_powersgd_s_warm_start_finds_the_best_approximation():
    model = make({"a": (20, 10)})
    matrix = noise(model, 0).view(20, 10) * 0.6 ** torch.arange(10)
    u, s, v = torch.linalg.svd(matrix)
    distances = {}
    for reuse in (True, False):
        strategy = aggbench.PowerAggregation(reuse_query=reuse, error_feedback=False)
        for scale in [1] * 30 + [0, 1]:
            result = step(strategy, model, scale * matrix.flatten())
        distances[reuse] = (result.view(20, 10) - s[0] * u[:, :1] @ v[:1]).norm()
    assert distances[True] < 1e-3 < distances[False]


@pytest.mark.parametrize("values", [(40_000, 40_000, 40_000), (1e5, 0, 2e4), (1e6, -1e6, 3072)])
@pytest.mark.parametrize("backend", ["shm", "stock"])
def test_fp16_does_not_overflow_where_the_mean_fits(ranks, values, backend):
    def work(rank):
        return step(aggbench.create("fp16"), make({"a": (1,)}), torch.tensor([float(values[rank])]))

    for result in ranks(3, work, backend=backend):
        assert result.item() == pytest.approx(sum(values) / 3, abs=max(values) / 4000)


@pytest.mark.parametrize("spec", WITH_FEEDBACK)
@pytest.mark.parametrize(("layout", "poison"), [("packed", math.inf), ("layer", math.nan)])
def test_a_non_finite_step_resets_the_residual_of_its_bucket_everywhere(
    ranks, spec, layout, poison
):
    def work(rank):
        strategy, clean, model = aggbench.create(spec), aggbench.create(spec), make()
        for each in (strategy, clean):
            step(each, model, noise(model, rank), layout)
        step(clean, model, poisoned := noise(model, rank, 1), layout)
        poisoned[5] = poison if rank == 2 else 0
        assert not step(strategy, model, poisoned, layout).isfinite().all()
        expected = kept(clean, model)
        expected[: model.matrix.numel() if layout == "layer" else None] = 0
        assert torch.equal(kept(strategy, model), expected)

    ranks(3, work, backend="stock")


@pytest.mark.parametrize("spec", WITH_FEEDBACK)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_is_lost_when_a_layer_is_unfrozen(ranks, spec, layout):
    def work(rank):
        strategy, model, given_sum, result_sum = aggbench.create(spec), make(), 0, 0
        for index in range(5):
            put(model, values := noise(model, rank, index))
            if index < 3:
                model.matrix.grad, values[: model.matrix.numel()] = None, 0
            strategy.agg_grad(**LAYOUTS[layout])(model, "sum")
            if index < 3:
                assert model.matrix.grad is None
                model.matrix.grad = torch.zeros_like(model.matrix)
            given_sum, result_sum = given_sum + total(values), result_sum + get(model)
        near(result_sum + total(kept(strategy, model)), given_sum, TOLERANCES.get(spec[:4], 1e-4))

    ranks(2, work)


ELEMENTS = 1024 * 480
IDEAL_SHARE = {
    "fp16": 1 / 2,
    "sign": 1 / 32,
    "qsgd:bits=2": 1 / 16,
    "qsgd:bits=4": 1 / 8,
    "qsgd": 1 / 4,
    "randomk": 0.01,
    "powersgd:rank=2": 2 * 1504 / ELEMENTS,
}


@pytest.mark.parametrize("n", [2, 3, 5])
def test_counted_bytes_match_the_formats(ranks, n):
    def work(rank):
        model, counts = make({"a": (1024, 480)}), {}
        for spec in ["allreduce", "topk", *IDEAL_SHARE]:
            strategy = aggbench.create(spec)
            for _ in range(2):
                with meter.recording() as counts[spec]:
                    step(strategy, model, noise(model, rank))
        return counts

    counts = ranks(n, work)[0]
    everything = 4 * ELEMENTS * 2 * (n - 1) / n
    # Top-k's values and indices are gathered, so its share grows with the ranks.
    for spec, share in (IDEAL_SHARE | {"allreduce": 1, "topk": 0.01 * n}).items():
        assert 1 <= counts[spec].wire_bytes / (share * everything) <= 1.05, spec
    assert counts["powersgd:rank=2"].operations.total() == 2 + 1


class Everything(Codec):
    """Lossless, in a message whose parts, dtypes and shapes differ by rank."""

    def encode(self, data, state):
        state["calls"] = state.get("calls", 0) + 1
        extras = [torch.ones(rank, 3, dtype=torch.bool) for rank in range(dist.get_rank())]
        return (torch.tensor(state["calls"], dtype=torch.int8), data.t(), *extras)

    def decode(self, message, like):
        assert [part.shape for part in message[2:]] == [(i, 3) for i in range(len(message) - 2)]
        return message[1].t().mul_(1)


@pytest.mark.parametrize("feedback", [True, False])
def test_a_codec_alone_makes_a_strategy(everywhere, feedback):
    def work(rank):
        model = make({"a": (7, 3), "b": (5,)})
        for layout in LAYOUTS:
            strategy = CompressedAggregation(Everything(), error_feedback=feedback)
            for index in range(2):
                near(
                    step(strategy, model, noise(model, rank, index), layout),
                    stacked(model, index).mean(0),
                )
            assert strategy.state_dict()["grads"]["buckets"][0]["state"] == {"codec": {"calls": 2}}

    everywhere(work)


@pytest.mark.parametrize(
    ("encode", "decode", "message"),
    [
        (lambda data: (data, 1.0), None, "must return a tuple of tensors"),
        (lambda data: (data.sign_(),), None, "changed its data"),
        (lambda data: data, lambda like: like[:2], "shaped like `like`"),
        (lambda data: data, lambda like: like, "a new tensor"),
    ],
)
def test_a_faulty_codec_is_told_what_is_wrong(encode, decode, message):
    codec = Codec()
    codec.encode, codec.decode = lambda data, _: encode(data), lambda _, like: decode(like)
    with pytest.raises(ValueError, match=message):
        step(CompressedAggregation(codec), make(), noise(make(), 0))


@pytest.mark.parametrize("kernels", dispatch.KINDS)
def test_a_block_s_scale_does_not_overflow(kernels):
    values = torch.full((3000,), 1e36)
    with dispatch.using(kernels):
        near(step(aggbench.create("sign"), make({"a": (3000,)}), values), values, 1e-4)
