"""State that is loaded where it does not fit, and weights that change from outside."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as distributed

import aggbench
from aggbench.backend import meter
from aggbench.training import AggregatingOptimizer
from tests.aggregators.models import LAYOUTS, get, make, near, noise, put, step
from tests.aggregators.test_state import Running
from tests.training.loops import WAYS, Loop, flat


def trained(rank, spec, calls=3):
    strategy, model = aggbench.create(spec), make()
    for index in range(calls):
        step(strategy, model, noise(model, rank, index), target=strategy.target or "grads")
    return strategy.state_dict(), get(model, "weights")


def as_released(state):
    state = {key: value for key, value in state.items() if key != "made_by"}
    del state["weights"]["world_size"], state["weights"]["has_entries"]
    for notes in state["weights"]["notes"].values():
        notes["begun"] = True if isinstance(notes["begun"], str) else notes["begun"]
    return state


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize(
    ("saved", "loaded", "size"),
    [("choco", "choco", 2), ("pushsum", "pushsum", 2), ("choco:topology=star", "choco", 3)],
)
def test_neighbors_state_adapts_to_other_ranks_and_topologies(ranks, saved, loaded, size, released):
    def work(rank, everyone):
        (state, weights), strategy, model = everyone[rank], aggbench.create(loaded), make()
        strategy.load_state_dict(as_released(state) if released else state)
        put(model, weights, "weights")
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(60):
                strategy.agg_model()(model)
        assert len(caught) == (size == 2 and not released)
        return get(model, "weights")

    everyone = ranks(3, trained, saved)
    near(sum(ranks(size, work, everyone)), sum(weights for _, weights in everyone[:size]), 1e-3)


@pytest.mark.parametrize(
    ("way", "spec"),
    [*((way, "randomk") for way in WAYS), ("optimizer", "diloco"), ("optimizer", "gossip")],
)
def test_ranks_out_of_step_all_raise(ranks, way, spec):
    def work(rank):
        first, second = Loop(way, spec), Loop(way, spec)
        first.step(0)
        if rank == 0:
            second.strategy.load_state_dict(first.strategy.state_dict())
        with pytest.raises((ValueError, RuntimeError), match="out of step: rank 0 is at call 1"):
            second.step(1)

    ranks(3, work)


def test_one_rank_that_goes_back_is_noticed_and_a_stateless_strategy_does_not_mind(ranks):
    def go_back(rank, spec):
        loop = Loop("explicit", spec)
        saved = loop.strategy.state_dict()
        loop.run(range(2))
        if rank == 1:
            loop.strategy.load_state_dict(saved)
        loop.step(2)

    def work(rank):
        go_back(rank, "allreduce")
        with pytest.raises(ValueError, match="rank 0 is at call 2, and rank 1 at call 0"):
            go_back(rank, "randomk")

    ranks(2, work)


@pytest.mark.parametrize(
    ("way", "spec", "calls"),
    [("explicit", "randomk", 8), ("hook", "randomk", 6), ("optimizer", "diloco:period=2", 1)],
)
def test_a_usual_step_has_no_exchange_for_that(ranks, way, spec, calls):
    def work(rank):
        loop = Loop(way, spec)
        loop.run(range(2))
        with meter.recording() as counted:
            loop.run(range(2))
        return counted.operations.total()

    assert ranks(2, work) == [calls] * 2


def test_a_neighbor_s_state_on_every_rank_is_refused_on_every_rank(ranks):
    def work(rank):
        strategy = aggbench.create("choco")
        with warnings.catch_warnings(action="ignore"):
            strategy.load_state_dict(aggbench.comm.broadcast(trained(rank, "choco")[0]))
        with pytest.raises(ValueError, match="rank 1 at call 3 with the state of rank 0"):
            strategy.agg_model()(make())

    ranks(3, work)


def test_other_classes_are_warned_of_and_other_options_refused():
    class Renamed(Running):
        pass

    with pytest.warns(UserWarning, match="saved by Running, and is loaded into Renamed"):
        Renamed().load_state_dict(trained(0, Running)[0])
    with pytest.warns(UserWarning, match=r"of inner was saved by Sparsified\w+ \+ TopK"):
        aggbench.create("diloco:inner=sign").load_state_dict(trained(0, "diloco:inner=topk")[0])
    with pytest.raises(ValueError, match="saved with match=bias, and means nothing with match=ga"):
        aggbench.create("partition:match=gain").load_state_dict(
            trained(0, "partition:match=bias")[0]
        )
    with warnings.catch_warnings(action="error"):
        aggbench.create("topk:ratio=0.5").load_state_dict(trained(0, "topk")[0])


def test_a_distributed_checkpoint_does_not_drop_residuals_silently(ranks, tmp_path):
    def work(rank):
        for spec in ("qsgd", "topk"):
            (loop := Loop("explicit", spec)).step(0)
            dcp.save({"agg": loop.strategy}, checkpoint_id=tmp_path / spec)
        dcp.load({"agg": (fresh := aggbench.create("qsgd"))}, checkpoint_id=tmp_path / "qsgd")
        assert fresh.state_dict()["grads"]["steps"] == 1
        with pytest.raises(ValueError, match="has lost its tensors"):
            dcp.load({"agg": aggbench.create("topk")}, checkpoint_id=tmp_path / "topk")

    ranks(2, work)


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("spec", ["diloco:period=3", "topk:ratio=0.1"])
def test_get_state_dict_leaves_the_run_alone_and_resumes_it(ranks, tmp_path, spec, momentum):
    def start():
        loop = Loop("optimizer", spec)
        loop.optimizer.param_groups[0]["momentum"] = momentum
        return loop

    def state_of(loop, rank):
        loop.optimizer.zero_grad()
        weights, optimizer = distributed.get_state_dict(loop.model, loop.optimizer)
        return {f"weights{rank}": weights, "optimizer": optimizer}

    def work(rank):
        unbroken, saving, loading = start().run(range(9)), start(), start()
        saving.run(range(5))
        saved = copy.deepcopy(state_of(saving, rank))
        assert saving.run(range(5, 9)).equal(unbroken)
        if not (momentum and "diloco" in spec):  # There the ranks' own momenta would be mixed up.
            dcp.save(saved, checkpoint_id=tmp_path)
            dcp.load(saved := state_of(loading, rank), checkpoint_id=tmp_path)
        states = {
            "model_state_dict": saved[f"weights{rank}"],
            "optim_state_dict": saved["optimizer"],
        }
        distributed.set_state_dict(loading.model, loading.optimizer, **states)
        assert loading.run(range(5, 9)).equal(unbroken)

    ranks(3, work)


def ones(model):
    return {name: torch.ones_like(value) for name, value in model.state_dict().items()}


@pytest.mark.parametrize(
    "spec", ["diloco:period=2", "localsgd:period=2,inner=topk", "pushsum:topology=star"]
)
@pytest.mark.parametrize("how", ["load", "fill", "load on one"])
@pytest.mark.parametrize("layout", ["packed", "layer"])
def test_weights_from_outside_are_not_taken_for_training(ranks, spec, how, layout):
    def work(rank):
        model = make()
        put(model, noise(model, 0), "weights")
        sgd = torch.optim.SGD(model.parameters(), 0)
        optimizer = AggregatingOptimizer(sgd, model, spec, **LAYOUTS[layout])
        for index in range(8):
            if index == 3 and how == "fill":
                put(model, torch.ones_like(noise(model, 0)), "weights")
            elif index == 3 and (how == "load" or rank == 1 or "pushsum" in spec):
                model.load_state_dict(ones(model))
            with warnings.catch_warnings(action="ignore"):
                optimizer.step()
        near(weights := get(model, "weights"), torch.ones_like(weights))

    ranks(3, work)


def test_clamping_and_a_swap_for_evaluation_are_no_replacement(ranks):
    def train(way, swaps, limit):
        loop = Loop("optimizer", "diloco:period=2")
        aggregate = loop.strategy.agg_model()
        if way == "explicit":
            loop.optimizer = loop.optimizer.optimizer
        for index in range(7):
            loop.step(index)
            if way == "explicit":
                aggregate(loop.model)
            for parameter in loop.model.parameters():
                parameter.data.clamp_(-limit, limit)
            if swaps:
                own = copy.deepcopy(loop.model.state_dict())
                loop.model.load_state_dict(ones(loop.model))
                loop.model.load_state_dict(own)
        return flat(loop.model)

    def work(rank):
        with warnings.catch_warnings(action="error"):
            assert train("optimizer", False, 0.15).equal(train("explicit", False, 0.15))
            assert train("explicit", rank == 0, 9).equal(train("explicit", False, 9))

    ranks(2, work)


def test_a_watched_model_is_saved_without_this_package():
    strategy, model = aggbench.create("diloco"), make()
    strategy.agg_model()(model)
    torch.save(model, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert b"aggbench" not in file.getvalue()
    copy.deepcopy(model).load_state_dict(ones(model))
    assert "replaced" not in strategy.state_dict()["weights"]


@pytest.mark.parametrize(
    "spec",
    [
        *("diloco:period=2,inner=sign", "localsgd:period=2", "gossip", "choco:codec=sign"),
        "partition:match=gain,rest=(diloco:period=2,inner=sign)",
    ],
)
def test_a_frozen_layer_stays_bit_for_bit_and_one_that_differs_is_averaged(ranks, spec):
    def work(rank):
        strategy, model = aggbench.create(spec), make()
        put(model, noise(model, 0), "weights")
        before = model.matrix.requires_grad_(False).clone()
        model.gain.requires_grad_(False).fill_(rank)
        for index in range(6):
            model.bias.data += rank + index
            strategy.agg_model()(model)
        assert model.matrix.equal(before)
        assert rank == 1 or model.gain != rank
        model.matrix.data[-2, 3] += rank  # Frozen to autograd, and trained by other means.
        model.matrix.data[0, 1] += 1
        strategy.agg_model()(model)
        return model.matrix[-2, 3].item() - before[-2, 3].item()

    assert max(moved := ranks(3, work)) - min(moved) < 2


@pytest.mark.parametrize("spec", ["diloco:period=2,inner=sign", "localsgd:period=2", "gossip"])
@pytest.mark.parametrize("from_the_start", [False, True])
def test_no_rank_waits_for_what_another_alone_freezes_or_changes(ranks, spec, from_the_start):
    def work(rank):
        strategy, model = aggbench.create(spec), make()
        put(model, noise(model, 0), "weights")
        model.matrix.requires_grad_(not from_the_start)
        for index in range(11):
            model.bias.data += rank
            model.gain.requires_grad_(rank > 0 or index not in (2, 3))
            if index == 5 and rank == 1:
                model.matrix.data += 3
            strategy.agg_model()(model)
        return get(model, "weights")

    first, *others = ranks(3, work)
    assert spec == "gossip" or all(first.equal(other) for other in others)


def test_a_layer_that_is_frozen_later_stays_and_one_that_is_unfrozen_keeps_its_anchor(ranks):
    def train(rank, spec, is_frozen, frozen_in):
        strategy, model, seen = aggbench.create(spec), make(), []
        put(model, noise(model, 0), "weights")
        for index in range(11):
            model.matrix.requires_grad_(not is_frozen or index not in frozen_in)
            model.bias.data -= rank + 1
            model.matrix.data -= (rank + 1) * (index not in frozen_in)
            strategy.agg_model()(model)
            seen.append(model.matrix.detach().clone())
        return get(model, "weights"), seen

    def work(rank):
        seen = train(rank, "diloco:period=2,inner=sign", True, range(3, 11))[1]
        assert all(each.equal(seen[4]) for each in seen[4:])
        near(*(train(rank, "diloco:period=2", flag, range(5))[0] for flag in (True, False)), 1e-4)
        with meter.recording() as sparing:
            train(rank, "localsgd:period=2", True, range(11))
        assert max(size for (_, size, _), n in sparing.operations.items() if n > 2) < seen[0].nbytes

    ranks(3, work)


@pytest.mark.parametrize("how", ["one row", "submodule", "swapped back by copy_"])
def test_a_load_of_any_part_is_noticed(how):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64))
    sgd, aggregate = torch.optim.SGD(model.parameters(), 0), aggbench.create("diloco:period=2")
    before, loaded = flat(model), copy.deepcopy(model.state_dict())
    loaded["0.weight"][0] = 1
    with warnings.catch_warnings(record=True, action="always") as caught:
        for index in range(8):
            if index == 3 and how == "submodule":
                model[0].load_state_dict({"weight": loaded["0.weight"]}, strict=False)
            elif index == 3:
                model.load_state_dict(loaded)
            if index == 3 and how == "swapped back by copy_":
                model[0].weight.data[0] = before[:64]
            sgd.step()
            aggregate.agg_model()(model)
    is_back = how == "swapped back by copy_"
    assert len(caught) == (not is_back)
    near(model[0].weight.data[0], before[:64] if is_back else torch.ones(64))


def test_a_full_optimizer_state_carries_the_strategy_s_and_a_plain_one_gets_none_of_it(ranks):
    def work(rank):
        options = distributed.StateDictOptions(full_state_dict=True)
        unbroken, saving, loading = (Loop("optimizer", "topk:ratio=0.1") for _ in range(3))
        saving.run(range(3))
        saving.optimizer.zero_grad()
        weights, state = distributed.get_state_dict(saving.model, saving.optimizer, options=options)
        states = {"model_state_dict": weights, "optim_state_dict": state}
        distributed.set_state_dict(loading.model, loading.optimizer, **states, options=options)
        assert loading.run(range(3, 6)).equal(unbroken.run(range(6)))
        groups = saving.optimizer.optimizer.state_dict()["param_groups"]
        assert saving.optimizer.state_dict()["param_groups"] == groups

    ranks(2, work)


def test_a_process_of_a_job_that_has_joined_no_group_is_warned(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.warns(UserWarning, match="4 processes, and each has no process group"):
        aggbench.create("allreduce").agg_model()(make())
