"""Chained codecs, decay, the exchanges that a codec's declarations choose, and `partition`."""

import math
import re

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import aggbench
from aggbench import Codec, CompressedAggregation, PartitionAggregation, codecs, create, exchanges
from aggbench.aggregators.registry import Recipe
from aggbench.backend import meter
from aggbench.feedback import MomentumCorrection
from tests.aggregators.models import LAYOUTS, SHAPES, kept, make, near, noise, stacked, step
from tests.aggregators.test_children import Around
from tests.aggregators.test_compression import NAMES, assert_nothing_is_lost
from tests.aggregators.test_driver import DELAYED
from tests.aggregators.test_state import through_a_file


def largest(rows, k):
    return rows.abs() >= rows.abs().topk(k).values[:, -1:]


def test_a_chain_with_decay_matches_a_plain_implementation(everywhere):
    def work(rank):
        model = make()
        parts = CompressedAggregation(
            codecs.TopK(0.05), decay=0.5, then=codecs.Half(torch.bfloat16)
        )
        for strategy in (create("topk:ratio=0.05,decay=0.5,then=bf16"), parts):
            residual = torch.zeros_like(stacked(model)).float()
            for index in range(4):
                residual = 0.5 * residual + stacked(model, index).float()
                sent = (residual * largest(residual, 42)).bfloat16().float()
                residual -= sent
                near(step(strategy, model, noise(model, rank, index)), sent.mean(0))
                near(kept(strategy, model), residual[rank])

    everywhere(work)


@pytest.mark.parametrize("name", NAMES)
def test_decay_multiplies_the_residual_of_every_compressor(ranks, name):
    def work(rank):
        strategy, model = create(f"{name}:error_feedback=true,decay=0.25"), make()
        step(strategy, model, noise(model, rank))
        before = kept(strategy, model)
        result = step(strategy, model, torch.zeros(847), op="sum")
        dist.all_reduce(lost := 0.25 * before - kept(strategy, model))
        assert before.any()
        assert (result - lost).norm() < 0.01 * before.norm()

    ranks(3, work)


FIRSTS = ["topk:ratio=0.3", "randomk:ratio=0.3", "threshold:magnitude=1", "threshold:magnitude=99"]
THENS = ["fp16", "qsgd:bits=2", "sign", "topk:ratio=0.5,then=qsgd", "randomk", "threshold"]


@given(
    first=st.sampled_from(FIRSTS),
    then=st.sampled_from(THENS),
    shapes=st.lists(st.lists(st.integers(1, 50), max_size=2), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    layout=st.sampled_from(list(LAYOUTS)),
)
def test_a_chain_loses_nothing(ranks, first, then, shapes, dtype, layout):
    model = make({f"p{i}": shape for i, shape in enumerate(shapes)}, dtype)
    ranks(3, assert_nothing_is_lost, f"{first},then=({then})", model, layout)


def counted(rank, strategy):
    model = make({"a": (400, 250)})
    for _ in range(2):
        with meter.recording() as calls:
            step(strategy, model, noise(model, rank), target=strategy.target or "grads")
    return calls


def test_a_chain_sends_fewer_bytes_wherever_it_is_used(ranks):
    def work(rank):
        plain, chained = "topk:ratio=0.1", "topk:ratio=0.1,then=(qsgd:bits=8)"
        uses = (
            "{}",
            "choco:codec=({})",
            "diloco:period=1,inner=({})",
            "partition:match=a,matched=({})",
        )
        return [
            counted(rank, create(use.format(chained))).wire_bytes
            / counted(rank, create(use.format(plain))).wire_bytes
            for use in uses
        ]

    assert ranks(3, work)[0] == pytest.approx([5 / 8] * 4, rel=0.01)


class Rounded(Codec):
    def __init__(self, fixed_size=False, additive=False):
        self.fixed_size_messages, self.additive_messages = fixed_size, additive

    def encode(self, data, state):
        return (data * 64).round().int().t()

    def decode(self, message, like):
        return message[0].t() / 64


class EveryOther(Codec):
    """Only its second tensor adds."""

    additive_messages = (1,)

    def encode(self, data, state):
        start = state.step % 2
        return torch.tensor(start), data.view(-1)[start::2]

    def decode(self, message, like):
        decoded = like.new_zeros(like.numel())
        decoded[int(message[0]) :: 2] = message[1]
        return decoded


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({}, ["all_reduce", "all_gather"]),
        ({"fixed_size": True}, ["all_gather"]),
        ({"additive": True}, ["all_reduce", "all_reduce"]),
    ],
)
def test_a_codec_s_declarations_choose_its_exchange(everywhere, options, kinds):
    def work(rank):
        model, strategy = make(), CompressedAggregation(Rounded(**options), error_feedback=False)
        for layout in ("packed", "bucketed"):
            expected = (stacked(model) * 64).round().mean(0) / 64
            near(step(strategy, model, noise(model, rank), layout), expected)
        assert step(strategy, model, torch.full((847,), math.inf if rank else 1)).isnan().all()
        return [kind for kind, _, _ in counted(rank, create(Rounded(**options))).operations][1:]

    assert everywhere(work)[0] == kinds or everywhere.backend == "stock"


def test_only_the_tensors_that_add_are_summed(ranks):
    def work(rank):
        strategy, model = create(EveryOther), make()
        results = [step(strategy, model, noise(model, rank)) for _ in range(2)]
        expected = stacked(model).mean(0)
        near(results[0], expected * (torch.arange(847) % 2 == 0))
        near(results[1], 2 * expected * (torch.arange(847) % 2))

    ranks(3, work)


@pytest.mark.parametrize(
    "codec",
    [
        *(codecs.TopK(0.5), codecs.RandomK(0.5), codecs.Threshold(0.5), codecs.LowRank(2)),
        *(codecs.QSGD(4), codecs.Sign(), codecs.Half(), codecs.Chain(codecs.TopK(), codecs.Sign())),
    ],
    ids=lambda codec: type(codec).__name__,
)
@pytest.mark.parametrize("contractive", [False, True])
def test_a_built_in_codec_s_fused_methods_equal_its_plain_ones(codec, contractive):
    data = torch.randn(30, 20, generator=torch.Generator().manual_seed(0))
    state = codecs.CodecState(contractive=contractive, shapes=[data.shape])
    decoded = codec.decode(codec.encode(data, state), data)
    codec.decode_and_add(codec.encode_and_subtract(rest := data.clone(), state), rest)
    near(rest, data)
    codec.encode_and_subtract(rest, state)
    near(rest, data - decoded, 1e-3)
    assert decoded.any()


@pytest.mark.parametrize("base", [codecs.TopK, codecs.RandomK, codecs.QSGD, codecs.Half])
def test_a_subclass_of_a_built_in_codec_is_not_bypassed(base):
    class Doubled(base):
        def decode(self, message, like):
            return 2 * super().decode(message, like)

    model = make()
    plain = CompressedAggregation(base(), exchange=exchanges.AllGather())
    near(step(create(Doubled()), model, noise(model, 0)), 2 * step(plain, model, noise(model, 0)))


def test_momentum_correction_clears_what_any_codec_has_sent():
    strategy, model = CompressedAggregation(EveryOther(), MomentumCorrection(0.5)), make()
    step(strategy, model, noise(model, 0))
    near(kept(strategy, model, "velocity"), noise(model, 0) * (torch.arange(847) % 2))


PARTITIONS = [
    ("allreduce", "topk:ratio=0.1", "grads"),
    ("topk:ratio=0.5", "topk:ratio=0.1,then=sign", "grads"),
    ("powersgd", DELAYED, "grads"),
    ("allreduce", "diloco:period=2,inner=qsgd", "weights"),
    ("localsgd:period=4", "localsgd:period=2,inner=(topk:warmup=2)", "weights"),
    ("choco", "gossip:topology=random", "weights"),
]


@pytest.mark.parametrize(("matched", "rest", "target"), PARTITIONS)
@pytest.mark.parametrize("wrap", [create, Around])
def test_a_partition_equals_its_parts_on_models_of_their_own(ranks, matched, rest, target, wrap):
    def work(rank):
        spec = f"partition:match=^(bias|filt),matched=({matched}),rest=({rest})"
        mask = torch.cat([torch.full((math.prod(s),), n[0] in "bf") for n, s in SHAPES.items()])
        halves = [
            {n: s for n, s in SHAPES.items() if (n[0] in "bf") == way} for way in (True, False)
        ]
        for layout in ("packed", "layer"):
            strategy, model = wrap(spec), make()
            parts = [
                (create(matched), make(halves[0]), mask),
                (create(rest), make(halves[1]), ~mask),
            ]
            for index in range(6):
                values = noise(model, rank, index)
                result = step(strategy, model, values, layout, target)
                for part, own, chosen in parts:
                    near(result[chosen], step(part, own, values[chosen], layout, target))
                if index == 2:
                    saved, strategy = through_a_file(strategy.state_dict()), wrap(spec)
                    strategy.load_state_dict(saved)
            strategy._agg_wait()
            parts[1][0]._agg_wait()

    ranks(3, work)


def test_a_partition_inside_diloco_keeps_its_part_exact_on_a_subgroup(ranks):
    def work(rank):
        ends, model = dist.new_group([0, 2]), make()
        if rank != 1:
            strategy = create(
                "localsgd:period=1,inner=(partition:match=bias,rest=sign)", group=ends
            )
            for index in range(3):
                result = step(strategy, model, noise(model, rank, index), target="weights")
                errors = (result - stacked(model, index)[::2].mean(0)).abs()
                assert errors[600:630].max() < 1e-5
            assert errors[:600].mean() > 0.1
            dist.destroy_process_group(ends)

    ranks(3, work)


def test_ranks_with_different_patterns_all_raise(ranks):
    def work(rank):
        with pytest.raises(ValueError, match=r"the ranks differ.*'bias'.*in the partition"):
            step(PartitionAggregation("bias" if rank else "gain"), make(), noise(make(), 0))

    ranks(2, work)


@pytest.mark.parametrize(
    "pattern", ["10", "none", "1.50", r"layers\.[0-3]\.", "(?:a|b)", "(?i)Norm", "(a)|(b)", "[ab]"]
)
def test_a_pattern_stays_as_it_was_typed(pattern):
    recipe = Recipe.of(f"partition:match={pattern}")
    assert create(str(recipe)).match.pattern == recipe.build().match.pattern == pattern
    assert create(f"partition:match=(x{{1,2}}|{pattern.replace('(?i)', '')})").match.search("xx")


def test_a_pattern_that_matches_nothing_is_warned_of():
    with pytest.warns(UserWarning, match="match=embd is in no parameter's name.*matrix, bias"):
        step(create("partition:match=embd"), make(), noise(make(), 0))


class Clipping(aggbench.AllReduceAggregation):
    def _agg_gradients_by_model(self, model, op="avg", denom=None):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        super()._agg_gradients_by_model(model, op, denom)


@pytest.mark.parametrize(
    ("make_it", "message"),
    [
        ("topk:then=allreduce", "in then, 'allreduce' is not a compressor"),
        ("topk:then=(qsgd:bits=3)", "in then, bits must be"),
        ("topk:then=qsdg", "in then, unknown strategy 'qsdg'. Did you mean 'qsgd'"),
        ("topk:then=powersgd", "then cannot be powersgd"),
        ("topk:then=(sign:vote=true)", "in then, momentum, decay and vote"),
        ("qsgd:then=sign", "then cannot follow qsgd"),
        ("topk:decay=1.5", "decay must be a number at least 0 and at most 1"),
        ("qsgd:decay=0.9", "add error_feedback=true"),
        ("choco:codec=(topk:decay=0.9)", "in codec, momentum, decay and vote"),
        ("partition:match=*.bias", "match is no regular expression (nothing to repeat"),
        ("partition:rest=(topk:ratio=2)", "in rest, ratio must be"),
        ("partition:matched=diloco", "matched aggregates weights and rest grads"),
        ("diloco:inner=(partition:rest=gossip)", "inner must aggregate gradients"),
        (lambda: PartitionAggregation(rest=Clipping), "rest gets buckets and no model"),
        (lambda: PartitionAggregation(rest=aggbench.Aggregation), "rest needs an _agg"),
        (lambda: codecs.Chain(codecs.Sign(), codecs.Half()), "then cannot follow Sign"),
        (lambda: CompressedAggregation(Rounded(), exchange=exchanges.Sharded()), "Sharded does"),
        (lambda: CompressedAggregation(Rounded(), MomentumCorrection(), decay=0.5), "pass it to"),
    ],
)
def test_a_bad_part_is_refused_by_name_when_it_is_made(make_it, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        create(make_it) if isinstance(make_it, str) else make_it()


def test_options_that_are_set_between_calls_take_effect():
    strategy, model, ones = create("topk:ratio=0.5"), make({"a": (2,)}), torch.tensor([3.0, 2])
    assert step(strategy, model, ones).tolist() == [3, 0]
    strategy.error_feedback = False
    assert step(strategy, model, ones).tolist() == [3, 0]
    strategy.momentum, strategy.error_feedback = 0.5, True
    assert [step(strategy, model, ones).tolist() for _ in range(2)] == [[0, 4], [7.5, 0]]

    strategy = create("topk:momentum=0.9,decay=0.5")
    strategy.error_feedback = False
    strategy.error_feedback = True
    assert vars(strategy._agg_feedback) == {"momentum": 0.9, "decay": 0.5}
    strategy = create("qsgd")
    strategy.codec = codecs.TopK(0.5)
    assert step(strategy, model, ones).tolist() == [3, 0]
    strategy = create("sign")
    strategy.vote = True
    assert isinstance(strategy._agg_exchange, exchanges.MajorityVote)
