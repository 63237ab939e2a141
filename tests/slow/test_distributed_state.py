"""A strategy's state through torch.distributed.checkpoint, onto the same ranks and onto others."""

import warnings
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import aggbench
from aggbench import comm, trees
from aggbench.aggregators.registry import BUILT_IN
from aggbench.backend import routes
from aggbench.backend.subgroups import Subgroup
from aggbench.packing.dtensors import Region
from aggbench.training import DistributedState, attach
from tests.training import loops
from tests.training.sharded import Loop, Network, loss_of, mesh_of, shard


def checkpoint_of(loop, replica):
    """Each replica's weights and momentum have a key of their own."""
    loop.optimizer.zero_grad()
    weights, moments = get_state_dict(
        loop.model, getattr(loop.optimizer, "optimizer", loop.optimizer)
    )
    state = DistributedState(loop.strategy, getattr(loop, "forward", loop.model))
    return {f"replica{replica}": {"weights": weights, "moments": moments}, "strategy": state}


def resume(loop, replica, path):
    dcp.load(state := checkpoint_of(loop, replica), checkpoint_id=path)
    own, optimizer = (
        state[f"replica{replica}"],
        getattr(loop.optimizer, "optimizer", loop.optimizer),
    )
    set_state_dict(
        loop.model, optimizer, model_state_dict=own["weights"], optim_state_dict=own["moments"]
    )
    return loop


@pytest.mark.parametrize(
    ("size", "shards", "way", "spec"),
    [
        (3, 1, "hook", "powersgd"),
        (3, 1, "optimizer", "choco"),
        (4, 2, "hook", "partition:rest=(qsgd:error_feedback=true)"),
        (4, 2, "optimizer", "diloco:period=2,inner=(topk:ratio=0.2)"),
        (4, 2, "optimizer", "diloco:period=4,fragments=2,delay=1,alpha=0.5,inner=fp8"),
    ],
)
def test_a_fresh_strategy_goes_on_bit_for_bit(ranks, tmp_path, size, shards, way, spec):
    def work(rank):
        # torch cannot load the momentum of a parameter that has never had a gradient.
        start, options = (loops.Loop, {}) if shards == 1 else (Loop, {"spare": True})
        (saving := start(way, spec)).run(range(2), **options)
        saved = dcp.async_save(checkpoint_of(saving, rank // shards), checkpoint_id=tmp_path)
        # torch's thread is using the default group, as only a plain model's wrapper would.
        if (shards, way) == (1, "optimizer"):
            saved.result()
        expected = saving.run(range(2, 4), **options)
        saved.result()
        with warnings.catch_warnings(action="error", category=UserWarning):
            loading = resume(start(way, spec), rank // shards, tmp_path)
            assert loading.run(range(2, 4), **options).equal(expected)

    ranks(size, work)


def test_a_compressed_reduce_scatter_goes_on_with_its_own_draws(ranks):
    def work(rank):
        def gradient(model):
            model.zero_grad()
            loss_of(model, 0).backward()
            return model.embed.weight.grad.full_tensor()

        models = [shard(Network(), mesh_of(1)["shard"]) for _ in range(2)]
        saving, loading = (DistributedState(attach(m, "qsgd:bits=2"), m) for m in models)
        first = gradient(models[0])
        loading.load_state_dict(saving.state_dict())
        assert (second := gradient(models[0])).equal(gradient(models[1]))
        assert not second.equal(first)

    ranks(3, work)


def means(loop):
    """By parameter and key, the mean over replicas of the state that is shaped like it.

    Each rank's flat pieces are joined in the order of the ranks, which is that of their elements.
    """
    state, found = loop.strategy.state_dict(), defaultdict(list)
    mine = {target: state[target]["parameters"] for target in ("grads", "weights")}
    for theirs in routes.gather_objects(mine, None):
        for (target, key, *path), tensor in trees.leaves(theirs):
            found[target, key.split("..")[0], path[-1]].append(tensor.flatten())
    sizes = {name: parameter.numel() for name, parameter in loop.model.named_parameters()}
    return {key: torch.cat(parts).view(-1, sizes[key[1]]).mean(0) for key, parts in found.items()}


def saved_by(rank, spec, replicas):
    (loop := Loop("optimizer", spec, replicas)).run(range(3))
    return DistributedState(loop.strategy, loop.model).state_dict(), means(loop)


def loaded_by(rank, spec, replicas, slots):
    """What `dcp.load` does, with no files. It gives the means, and the warnings."""
    loop = Loop("optimizer", spec, replicas)
    state = DistributedState(loop.strategy, loop.model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.filterwarnings("ignore", "this rank's weights")  # They are not loaded here.
        state.load_state_dict({key: slots[key] for key in state.state_dict()})
        found = means(loop)
        weights = loop.run(range(3, 6))
    assert weights.isfinite().all()
    assert loop.model.state_dict().keys() == Network().state_dict().keys()
    return found, " ".join(str(w.message) for w in caught if w.category is UserWarning)


def moved(ranks, before, after):
    """Each is a number of ranks, a spec and a number of replicas, or None for a plain model."""
    saved = ranks(before[0], saved_by, *before[1:])
    slots = {key: slot for own, _ in saved for key, slot in own.items()}
    return saved[0][1], *ranks(after[0], loaded_by, *after[1:], slots)[0]


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_strategy_moves_to_more_ranks(ranks, name):
    spec = {
        "diloco": "diloco:period=2,inner=(powersgd)",
        "localsgd": "localsgd:period=2,inner=sign",
        "topk": "topk:ratio=0.1,momentum=0.5",
        "sparseloco": "sparseloco:period=2,delay=1",
        "hierarchical": "hierarchical:between=topk,ranks_per_host=1",
    }.get(name, name)
    before, after, warned = moved(ranks, (2, spec, None), (3, spec, None))
    if name in ("choco", "pushsum", "noloco"):
        assert before
        assert not after
        assert "starts afresh" in warned
    else:
        assert not warned or (name == "demo" and "afresh" not in warned)  # This SGD has momentum.
        assert_close(after, before, atol=1e-7, rtol=1e-6)


NESTED = "partition:match=blocks.1,matched=(choco),rest=(diloco:period=2,inner=(topk:ratio=0.1))"
HOSTS = "hierarchical:ranks_per_host={},between=(diloco:period=2,inner={})"


@pytest.mark.parametrize(
    ("before", "after", "reset"),
    [
        ((4, "topk", 2), (3, "topk", 1), None),
        ((3, "topk", None), (4, "topk", 2), None),
        ((4, "powersgd", 2), (2, "powersgd", None), "'query' of PowerAggregation"),
        ((4, NESTED, 2), (3, NESTED, 3), "'estimate' of ChocoAggregation"),
        ((4, HOSTS.format(2, "sign"), None), (3, HOSTS.format(3, "sign"), None), None),
        ((3, HOSTS.format(1, "powersgd"), None), (4, HOSTS.format(2, "powersgd"), None), None),
    ],
)
def test_state_is_resharded_onto_another_mesh(ranks, before, after, reset):
    saved, loaded, warned = moved(ranks, before, after)
    kept = {key: mean for key, mean in saved.items() if key[2] not in ("estimate", "pull")}
    assert any(mean.any() for mean in kept.values())
    assert_close(loaded, kept, atol=1e-7, rtol=1e-6)
    assert reset in warned if reset else not warned


class Own(aggbench.Aggregation):
    """It has state of every kind: some that all ranks share, and some that is each rank's."""

    shared = private = 0

    def _agg(self, data, op, denom=None):
        state, rank = self.bucket.state, dist.get_rank(self.group)
        self.bucket.state_tensor("kept").add_(data)
        state.setdefault("ours", {"calls": 0})["calls"] += 1
        state["mine"] = {"rank": rank}
        state["ones"] = torch.ones_like(data, dtype=torch.int32)
        state["signs"] = data > 0
        self.shared, self.private = self.shared + 1, rank + 1
        return comm.all_reduce(data, "avg", group=self.group)

    def state_dict(self):
        return {"base": super().state_dict(), "shared": self.shared, "private": self.private}

    def load_state_dict(self, state):
        super().load_state_dict(state["base"])
        self.shared, self.private = state["shared"], state["private"]


def test_a_subclass_moves_to_a_subgroup_and_to_one_process(ranks, tmp_path):
    def work(rank):
        model, strategy = Network(), Own()
        loss_of(model, 0).backward()
        strategy.agg_grad()(model)
        dcp.save({"strategy": DistributedState(strategy, model)}, checkpoint_id=tmp_path)
        pair = Subgroup.of(dist.group.WORLD, [1] if rank == 1 else [0, 2])
        fresh = Own(group=pair.group)
        with pytest.warns(UserWarning, match=r"'rank' of Own, 'signs' of Own, .*'private'"):
            dcp.load(
                {"strategy": DistributedState(fresh, model)},
                checkpoint_id=tmp_path,
                process_group=pair.group,
            )
        check(fresh, model.embed.weight.grad)
        fresh.agg_grad()(model)
        return model.embed.weight.grad

    def check(strategy, mean):
        state = strategy.state_dict()["base"]["grads"]
        assert (strategy.shared, strategy.private, state["calls"]) == (1, 0, 1)
        assert state["buckets"][0]["state"] == {"ours": {"calls": 1}}
        assert_close(state["parameters"]["embed.weight"]["kept"], mean)
        assert state["parameters"]["embed.weight"]["ones"].eq(1).all()

    mean, alone = ranks(3, work)[0], Own()
    with pytest.warns(UserWarning, match="starts afresh|single process"):
        dcp.load({"strategy": DistributedState(alone, Network())}, checkpoint_id=tmp_path)
    check(alone, mean)


def test_weights_that_no_old_replica_had_are_noticed_on_more_ranks(ranks):
    def save(rank):
        (loop := Loop("optimizer", "diloco:period=4", None)).run(range(2))
        return DistributedState(loop.strategy, loop.model).state_dict(), loop.model.state_dict()

    def load(rank, saved):
        loop, slots = Loop("optimizer", "diloco:period=4", None), saved[0][0] | saved[1][0]
        mixed = {"embed.weight": saved[0][1]["embed.weight"]} if rank == 1 else {}
        loop.model.load_state_dict(saved[rank % 2][1])
        loop.model.load_state_dict(mixed, strict=False)
        DistributedState(loop.strategy, loop.model).load_state_dict(slots)
        with warnings.catch_warnings(record=True, action="always") as caught:
            loss_of(loop.model, 0)
        return any("a key of its own" in str(each.message) for each in caught)

    assert ranks(3, load, ranks(2, save)) == [False, True, False]


def test_mistakes_are_named(ranks, tmp_path):
    def work(rank):
        (loop := Loop("optimizer", "diloco:period=4", None)).run(range(3))
        state = {"model": loop.model, "strategy": DistributedState(loop.strategy, loop.model)}
        dcp.save(state, checkpoint_id=tmp_path / "one key")
        dcp.load(state, checkpoint_id=tmp_path / "one key")
        with pytest.warns(UserWarning, match="a key of its own"):
            loop.run(range(1))

        alone = Subgroup.of(dist.group.WORLD, [rank])
        state = {
            "strategy": DistributedState(aggbench.create("topk", group=alone.group), Network())
        }
        dcp.save(state, checkpoint_id=tmp_path / "two groups")
        with pytest.raises(ValueError, match="overwritten each other"):
            dcp.load(state, checkpoint_id=tmp_path / "two groups")

        others = routes.gather_objects(state["strategy"].state_dict(), None)[1 - rank]
        with pytest.warns(UserWarning, match="loading the state of the ranks"):
            state["strategy"].load_state_dict(others)

        with pytest.raises(TypeError, match="wrapper's agg"):
            DistributedState(loop.optimizer, loop.model)
        with pytest.raises(ValueError, match="pass the DistributedState itself"):
            state["strategy"].load_state_dict(loop.strategy.state_dict())
        slots = DistributedState(loop.strategy, loop.model).state_dict()
        with pytest.raises(ValueError, match="saved with DiLoCoAggregation"):
            DistributedState(aggbench.create("topk"), loop.model).load_state_dict(slots)

    ranks(2, work)


@given(st.lists(st.integers(0, 6), min_size=8, max_size=8))
def test_two_regions_overlap_in_the_same_elements(numbers):
    whole = torch.arange(144).view(12, 12)
    a, b = (Region((12, 12), (*n[:2],), (*n[2:],)) for n in (numbers[:4], numbers[4:]))
    first, second = (
        whole[r.offsets[0] :, r.offsets[1] :][: r.sizes[0], : r.sizes[1]] for r in (a, b)
    )
    shared = sorted({*first.flatten().tolist()} & {*second.flatten().tolist()})
    assert first[a.overlap(b)].flatten().tolist() == shared
    assert second[b.overlap(a)].flatten().tolist() == shared
