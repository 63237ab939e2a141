"""How state follows parameters, and goes through checkpoints."""

import io
import itertools
import random
import warnings

import numpy as np
import pytest
import torch

import aggbench
from aggbench import Aggregation, trees
from aggbench.aggregators.registry import BUILT_IN
from tests.aggregators.models import LAYOUTS, kept, make, near, noise, put, step

SPECS = [
    *BUILT_IN,
    "topk:momentum=0.5,warmup=4",
    "gossip:topology=random",
    "choco:codec=qsgd",
    "localsgd:inner=qsgd,period=3",
]


class Running(Aggregation):
    """The sum of all its inputs so far."""

    def _agg(self, data, op, denom=None):
        return self.bucket.state.setdefault("sum", torch.zeros_like(data)).add_(data)


class Counting(Aggregation):
    def _agg(self, data, op, denom=None):
        self.bucket.state["calls"] = self.bucket.state.get("calls", 0) + 1
        return data.fill_(self.bucket.state["calls"])


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layers_keep_their_state_as_others_come_and_go(layout):
    strategy, model = Running(), make({"a": (400,), "b": (400,), "c": (2,)})
    for present in ("ac", "ac", "abc", "b", "abc"):
        for name, parameter in model.named_parameters():
            parameter.grad = torch.ones_like(parameter) if name in present else None
        strategy.agg_grad(**LAYOUTS[layout])(model)
    assert [p.grad.unique().item() for p in model.parameters()] == [4, 3, 4]


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(LAYOUTS, 2)))
def test_state_shaped_like_the_data_moves_between_layouts(first, second):
    live, loaded, model = Running(), Running(), make()
    step(live, model, noise(model, 0), first)
    loaded.load_state_dict(through_a_file(live.state_dict()))
    for strategy in (live, loaded):
        near(step(strategy, model, noise(model, 1), second), noise(model, 0) + noise(model, 1))


def test_other_state_belongs_to_its_bucket():
    strategy, model = Counting(), make()
    step(strategy, model, noise(model, 0), "layer")
    saved = through_a_file(strategy.state_dict())
    strategy = Counting()
    strategy.load_state_dict(saved)
    with pytest.raises(ValueError, match="the layout by layer, and this call is packed"):
        step(strategy, model, noise(model, 0))
    assert step(strategy, model, noise(model, 0), "layer").unique().item() == 2


def test_gradients_and_weights_have_separate_state():
    strategy, model = Running(), make()
    step(strategy, model, noise(model, 0))
    near(step(strategy, model, noise(model, 1), target="weights"), noise(model, 1))


def test_a_saved_state_is_a_copy():
    strategy, model = Running(), make()
    step(strategy, model, noise(model, 0))
    saved = strategy.state_dict()
    for _ in range(2):
        step(strategy, model, noise(model, 1))
        strategy.load_state_dict(saved)
    near(kept(strategy, model, "sum"), noise(model, 0))


def test_a_strategy_inside_another_has_its_own_part_of_the_state():
    class Both(Aggregation):
        def __init__(self):
            self.first, self.second = Running(), Running()

        def _agg(self, data, op, denom=None):
            return self.first._agg(data, op) + self.second._agg(10 * data, op)

    strategy, resumed, model = Both(), Both(), make()
    step(strategy, model, noise(model, 0))
    resumed.load_state_dict(through_a_file(strategy.state_dict()))
    near(step(resumed, model, noise(model, 0), "layer"), 22 * noise(model, 0))


@pytest.mark.parametrize("spec", [Running, Counting, "topk", "qsgd", "localsgd"])
def test_a_strategy_with_state_refuses_a_second_model(spec):
    strategy, first, second = aggbench.create(spec), make(), make()
    step(strategy, first, noise(first, 0), target=strategy.target or "grads")
    with pytest.raises(ValueError, match="holds state for another model"):
        step(strategy, second, noise(second, 0), target=strategy.target or "grads")


@pytest.mark.parametrize("shapes", [{"other": (3,)}, {"a": (4,)}])
def test_state_of_another_model_is_refused(shapes):
    strategy, model = Running(), make({"a": (3,)})
    step(strategy, model, noise(model, 0))
    strategy.load_state_dict(strategy.state_dict())
    with pytest.raises(ValueError, match="a parameter 'a' that this model lacks"):
        strategy.agg_grad()(make(shapes))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"version": 2}, "newer format 2"),
        ({"version": 1, "kind": "Aggregation"}, "not a strategy's"),
        (None, "not a"),
    ],
)
def test_foreign_state_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        Running().load_state_dict(state)


def test_state_that_could_not_be_loaded_is_refused_when_saving():
    class Careless(Aggregation):
        def _agg(self, data, op, denom=None):
            self.bucket.state["history"] = [np.zeros(2)]
            return data

    strategy = Careless()
    strategy.agg_model()(make())
    with pytest.raises(ValueError, match=r"bucket.state\['history'\] is a ndarray"):
        strategy.state_dict()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_change_of_loss_scale_does_not_distort_residuals(layout):
    plain, scaled, model = (
        aggbench.create("topk:ratio=0.1"),
        aggbench.create("topk:ratio=0.1"),
        make(),
    )
    for index, scale in enumerate([1024.0, 4.0, 65536.0]):
        expected = step(plain, model, noise(model, 0, index), layout)
        put(model, scale * noise(model, 0, index))
        scaled.agg_grad(**LAYOUTS[layout], scaler=torch.amp.GradScaler("cpu", scale))(model)
        near(torch.cat([p.grad.flatten() for p in model.parameters()]), scale * expected)
    near(kept(scaled, model), kept(plain, model))


@pytest.mark.parametrize("spec", [*SPECS, "fp16:error_feedback=true"])
def test_a_bfloat16_model_s_state_is_float32(spec):
    strategy, model = aggbench.create(spec), make(dtype=torch.bfloat16)
    for index in range(9):
        step(strategy, model, noise(model, 0, index), target=strategy.target or "grads")
    saved = [leaf for _, leaf in trees.leaves(strategy.state_dict()) if torch.is_tensor(leaf)]
    stateless = spec.split(":")[0] in ("allreduce", "gossip", "hierarchical") or spec in (
        "fp16",
        "bf16",
        "fp8",
        "qsgd",
        "eden",
        "localsgd",
    )
    assert {leaf.dtype for leaf in saved} == (set() if stateless else {torch.float32})


def global_generators():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def run_all(rank, steps, folder, load):
    results, generators = {}, global_generators()
    for spec, layout in itertools.product(SPECS, LAYOUTS):
        strategy, model, path = aggbench.create(spec), make(), folder / f"{spec}-{layout}-{rank}.pt"
        if load:
            strategy.load_state_dict(torch.load(path, weights_only=True))
        for index in steps:
            target = strategy.target or "grads"
            results[spec, layout, index] = step(
                strategy, model, noise(model, rank, index), layout, target
            ).tolist()
            if index == 9:
                torch.save(strategy.state_dict(), path)
    assert global_generators() == generators
    return results


def test_resuming_in_new_processes_is_bit_identical(ranks, tmp_path):
    unbroken = ranks(3, run_all, range(17), tmp_path, False)
    resumed = aggbench.launch(run_all, 3, range(10, 17), tmp_path, True)
    for ours, theirs in zip(resumed, unbroken, strict=True):
        assert len(ours) == 7 * len(SPECS) * len(LAYOUTS)
        assert [key for key in ours if ours[key] != theirs[key]] == []


def test_a_bucket_that_returns_has_its_own_state_again():
    strategy, model, counts = Counting(), make({"a": (2,), "branch": (2,)}), []
    for used in (True, True, False, True):
        model.a.grad, model.branch.grad = torch.ones(2), torch.ones(2) if used else None
        strategy.agg_grad()(model)
        counts.append(model.a.grad[0].item())
    assert counts == [1, 2, 1, 3]


def test_an_empty_dict_is_state_too():
    strategy, model = Aggregation(), make()
    strategy._agg = lambda data, op, denom: strategy.bucket.state.setdefault("cache", {}) or data
    strategy.agg_model()(model)
    assert strategy.state_dict()["weights"]["buckets"][0]["state"] == {"cache": {}}


@pytest.mark.parametrize("spec", ["diloco:period=1", "choco", "pushsum"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_resized_layer_starts_afresh(spec, layout):
    strategy, model = aggbench.create(spec), make({"body": (3,), "head": (2,)})
    step(strategy, model, torch.ones(5), layout, "weights")
    model.head = torch.nn.Parameter(torch.ones(4))
    for _ in range(3):
        near(step(strategy, model, torch.ones(7), layout, "weights"), torch.ones(7))


def test_another_strategy_s_state_and_a_part_of_a_bucket_are_refused():
    class Halves(aggbench.SparsifiedAggregation):
        def _agg(self, data, op, denom=None):
            return torch.cat([super(Halves, self)._agg(half, op) for half in data.chunk(2)])

    with pytest.raises(ValueError, match="saved with ChocoAggregation"):
        aggbench.create("diloco").load_state_dict(aggbench.create("choco").state_dict())
    with pytest.raises(ValueError, match="all of data, not a part"):
        step(Halves(), make(), noise(make(), 0))


@pytest.mark.parametrize(("spec", "warned"), [("topk", [0, 1]), ("allreduce", [0, 0])])
def test_loading_rank_0_s_residuals_everywhere_is_warned_of(ranks, spec, warned):
    def work(rank):
        strategy, model = aggbench.create(spec), make()
        step(strategy, model, noise(model, rank))
        with warnings.catch_warnings(record=True, action="always") as caught:
            strategy.load_state_dict(aggbench.comm.broadcast(strategy.state_dict()))
        return sum("loading the state of rank 0" in str(each.message) for each in caught)

    assert ranks(2, work) == warned


@pytest.mark.parametrize("method", ["agg_grad", "agg_model"])
def test_a_model_is_not_taken_for_by_layer(method):
    with pytest.raises(TypeError, match=rf"call {method}\(\)\(model\)"):
        getattr(Running(), method)(make())
