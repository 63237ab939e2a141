"""DiLoCo in fragments and with a delay."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import aggbench
from aggbench import Aggregation, trees
from aggbench.aggregators import schedule
from aggbench.backend import meter
from tests.aggregators.models import LAYOUTS, get, near, noise, put, stacked, step
from tests.aggregators.test_methods import resumed

PERIOD, LAYERS, SIZE = 6, 6, 10 * 10 + 10


def layers(dtype=torch.float32):
    return nn.Sequential(*(nn.Linear(10, 10, dtype=dtype) for _ in range(LAYERS)))


def expected(moves, fragments, delay, alpha):
    """Every worker's weights after each call, given what its optimizer adds before the call."""
    weights = moves[0].mean(0).repeat(len(moves[0]), 1)
    owner = torch.arange(LAYERS).repeat_interleave(SIZE) % fragments
    anchors = [nn.Parameter(weights[0, owner == i]) for i in range(fragments)]
    outer = [torch.optim.SGD([anchor], 0.7, 0.9, nesterov=True) for anchor in anchors]
    yield weights.clone()
    for call, move in enumerate(moves[1:], start=1):
        weights += move
        for i, anchor in enumerate(anchors):
            turn = (i + 1) * PERIOD // fragments
            if (call + delay - turn) % PERIOD == 0:
                anchor.grad = anchor.detach() - weights[:, owner == i].mean(0)
            if (call - turn) % PERIOD == 0:
                outer[i].step()
                weights[:, owner == i] = anchor.detach().lerp(weights[:, owner == i], alpha)
        yield weights.clone()


def spec_of(fragments, delay, alpha, more=""):
    return f"diloco:period={PERIOD},fragments={fragments},delay={delay},alpha={alpha}{more}"


def trajectory(spec, worker, layout="packed", stop=None, group=None, dtype=torch.float32):
    strategy, model, weights, found = aggbench.create(spec, group=group), layers(dtype), 0, []
    for call in range(3 * PERIOD + 1):
        weights = step(strategy, model, weights + noise(model, worker, call), layout, "weights")
        found.append(weights)
        if call == stop:
            strategy = resumed(strategy, spec, group)
    return torch.stack(found)


def reference(workers, worker, *options):
    moves = [stacked(layers(), call)[:workers] for call in range(3 * PERIOD + 1)]
    return torch.stack([*expected(moves, *options)])[:, worker]


OPTIONS = [(2, 0, 0), (2, 1, 0.5), (3, 1, 0), (1, 5, 1), (6, 0, 0.25), (1, 0, 0.5)]


def test_fragments_take_turns_as_the_rule_says(everywhere):
    def work(rank):
        for index, options in enumerate(OPTIONS):
            more = ["", ",inner=allreduce", ",offload=true"][index // 2]
            found = trajectory(spec_of(*options, more), rank, [*LAYOUTS][index % 3])
            near(found, reference(dist.get_world_size(), rank, *options), 1e-4)

    everywhere(work)


class Parent(Aggregation):
    target = "weights"

    def __init__(self, child, period=1):
        self.child, self.period = aggbench.create(child), period

    def _agg(self, data, op, denom=None):
        return self.child._agg(data, op)


def test_it_streams_in_a_partition_in_a_user_s_strategy_on_a_subgroup_and_between_hosts(ranks):
    def work(rank):
        spec = spec_of(*(options := (2, 1, 0.5)))
        for nested in (f"partition:match=bias,matched=({spec}),rest=({spec})", Parent(spec)):
            near(trajectory(nested, rank), reference(4, rank, *options), 1e-4)
        pair, host = reference(2, rank // 2, *options), rank // 2
        near(
            trajectory(f"hierarchical:between=({spec}),ranks_per_host=2", host, stop=8), pair, 1e-4
        )
        group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        near(trajectory(spec, host, group=group), pair, 1e-4)
        dist.destroy_process_group(group)

    ranks(4, work)


def test_a_parent_that_would_skip_a_turn_is_refused():
    class Sometimes(Parent):
        def _agg(self, data, op, denom=None):
            return data if self.bucket.step % 2 else self.child._agg(data, op)

    with pytest.raises(ValueError, match="give that a period of 1"):
        trajectory(Parent(spec_of(2, 1, 0), period=3), 0)
    with pytest.raises(ValueError, match="has missed a turn"):
        trajectory(Sometimes(spec_of(2, 0, 0)), 0)
    with pytest.raises(ValueError, match="needs a whole model"):
        aggbench.create(spec_of(2, 0, 0))._agg(torch.ones(3), "avg")


@pytest.mark.parametrize("inner", ["none", "(qsgd:bits=4)", "powersgd", "(topk:then=codebook)"])
def test_it_resumes_exactly_from_any_call(ranks, inner):
    def work(rank, dtype):
        spec = spec_of(2, 2, 0.5, f",inner={inner}")
        unbroken = trajectory(spec, rank, dtype=dtype)
        for stop in range(PERIOD, 2 * PERIOD):
            assert torch.equal(trajectory(spec, rank, stop=stop, dtype=dtype), unbroken)

    ranks(3, work, torch.bfloat16 if inner == "none" else torch.float32)


def test_a_second_round_after_the_group_was_destroyed_is_refused(ranks):
    def work(rank, inner):
        strategy, model = aggbench.create(spec_of(1, 4, 0, inner), group=dist.new_group()), layers()
        for call in range(3):
            step(strategy, model, noise(model, rank, call), target="weights")
        dist.barrier(strategy.group)
        dist.destroy_process_group(strategy.group)
        refusals = 0
        for _ in range(2):
            try:
                strategy.state_dict()
            except ValueError as error:
                refusals += "before destroy_process_group" in str(error)
        return refusals

    assert (ranks(2, work, ",inner=fp8"), ranks(2, work, ",inner=topk")) == ([2, 2], [0, 0])


def test_a_call_sends_one_fragment_or_one_round_of_it_and_only_that_is_kept_in_flight(ranks):
    def work(rank):
        for inner, kinds in (("none", ["all_reduce"]), ("fp8", ["all_to_all", "all_gather"])):
            strategy = aggbench.create(f"diloco:period=9,fragments=3,delay=2,inner={inner}")
            model, seen = layers(), []
            for call in range(27):
                with meter.recording() as counted:
                    step(strategy, model, noise(model, rank, call), target="weights")
                seen.append([kind for kind, _, _ in counted.operations])
                assert not call or counted.payload_bytes <= 4 * SIZE * LAYERS / 3
            rounds = [kinds[:1], kinds[1:], []]
            assert seen[10:19] == 3 * rounds
            held = [
                t for _, t in trees.leaves(strategy.state_dict()) if isinstance(t, torch.Tensor)
            ]
            assert sum(t.numel() for t in held) == SIZE * LAYERS * (2 + 1 / 3)

    ranks(3, work)


@given(st.lists(st.sampled_from([5, 64, 64, 300]), min_size=1, max_size=40), st.integers(1, 8))
def test_fragments_differ_by_about_a_layer(sizes, count):
    named = {f"{i}.{part}": size for i, size in enumerate(sizes) for part in ("weight", "bias")}
    owner = schedule.fragments(named, count)
    assert all(owner[f"{i}.weight"] == owner[f"{i}.bias"] for i in range(len(sizes)))
    loads = [sum(size for name, size in named.items() if owner[name] == i) for i in range(count)]
    assert max(loads) - min(loads) <= 2 * max(sizes)


def test_a_transformer_s_blocks_are_strided_if_they_divide_evenly():
    def by_block(count):
        names = [f"model.layers.{i}.attention.{part}.weight" for i in range(4) for part in "qkv"]
        return [*schedule.fragments(dict.fromkeys(names, 100), count).values()]

    assert by_block(2) == [0, 0, 0, 1, 1, 1] * 2
    assert by_block(3) == [0, 1, 2] * 4


def test_a_partition_of_streaming_parts_sends_nothing_between_their_calls(ranks):
    def work(rank):
        spec = "diloco:period=8,fragments=2,delay=3"
        strategy = aggbench.create(f"partition:match=bias,matched=({spec}),rest=({spec})")
        model, sending = layers(), []
        for call in range(17):
            with meter.recording() as counted:
                strategy.agg_model()(model)
            sending += [call] * bool(counted.operations)
        assert sending == [0, 1, 5, 9, 13]

    ranks(2, work)


@pytest.mark.parametrize("when", range(PERIOD + 1, 2 * PERIOD + 1))
def test_weights_that_one_rank_loads_at_any_call_become_all_ranks_anchor(ranks, when):
    def work(rank):
        strategy, model = aggbench.create(spec_of(2, 2, 0, ",outer_momentum=0")), layers()
        put(model, noise(model, 0), "weights")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for call in range(4 * PERIOD + 1):
                if (call, rank) == (when, 1):
                    model.load_state_dict({k: v * 0 + 7 for k, v in model.state_dict().items()})
                strategy.agg_model()(model)
        assert (get(model, "weights") == 7).all()
        assert ["starts anew" in str(each.message) for each in caught] == [True, True]

    ranks(3, work)


def test_a_change_that_is_not_finite_reaches_all_ranks_and_leaves_the_anchor(ranks):
    def work(rank):
        strategy, model = aggbench.create(spec_of(2, 1, 0, ",inner=topk")), layers()
        start = noise(model, 0)
        for call in range(2 * PERIOD + 1):
            bad = math.inf if (call, rank) == (2, 1) else 0
            result = step(strategy, model, start + bad, target="weights")
            if call == 3:
                assert result.view(LAYERS, SIZE).isnan().all(1).tolist() == [True, False] * 3
            elif call > 3:
                near(result, start)

    ranks(3, work)


def test_a_layer_that_is_frozen_after_its_turn_is_still_brought_together(ranks):
    def work(rank):
        strategy, model = aggbench.create(spec_of(2, 0, 0)), layers()
        for call in range(3 * PERIOD + 1):
            for parameter in model.parameters():
                parameter.data += rank * parameter.requires_grad
            model[0].requires_grad_(call < PERIOD - 1)
            strategy.agg_model()(model)
        weights = model[0].weight.data
        assert torch.equal(weights, aggbench.comm.all_reduce(weights, "max"))

    ranks(2, work)
