"""The level below `_agg`, and exchanges that are finished later."""

import ast
import copy
import importlib
import inspect
import itertools
import runpy
import shutil
import sys
from itertools import groupby
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import aggbench
from aggbench import Aggregation, create
from aggbench.aggregators.registry import BUILT_IN, Recipe
from aggbench.backend import emulation, meter
from aggbench.network import Link
from tests.aggregators.models import LAYOUTS, get, make, near, noise, put, stacked, step
from tests.aggregators.test_children import Around
from tests.aggregators.test_state import through_a_file

DELAYED = f"{Path(__file__).parents[2]}/examples/delayed.py:DelayedAllReduce"


class ByLayers(Aggregation):
    def _agg_bucket(self, bucket, op):
        yield [dist.all_reduce(layer, group=self.group, async_op=True) for layer in bucket.layers]
        for layer in bucket.layers:
            layer /= bucket.divisor(op)


class ByFlat(Aggregation):
    def _agg_bucket(self, bucket, op):
        dist.all_reduce(bucket.flat(), group=self.group)
        bucket.flat().div_(bucket.divisor(op))


class ByBoth(Aggregation):
    def _agg_bucket(self, bucket, op):
        for layer in bucket.layers:
            layer *= 4
        yield dist.all_reduce(bucket.flat(), group=self.group, async_op=bucket.async_op)
        for layer in bucket.layers:
            layer /= 4 * bucket.divisor(op)


class ByOutput(Aggregation):
    def _agg_bucket(self, bucket, op):
        bucket.add_to(total := bucket.state_tensor("total"), 0.5, keep=0)
        dist.all_reduce(total, group=self.group)
        bucket.add_from(total, 1 / bucket.divisor(op), keep=0)
        bucket.add_from(total, 3 / bucket.divisor(op), keep=-1)
        bucket.add_to(output := bucket.output(), keep=0)
        return output


class Passing(Aggregation):
    def __init__(self, inner):
        self.inner = create(inner)

    def _agg_bucket(self, bucket, op):
        bucket.layers[0].neg_()
        yield from self.inner._agg_async(bucket, op)
        bucket.layers[0].neg_()


def assorted():
    filters = torch.zeros(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    others = torch.zeros(5, 3).T, torch.zeros(()), torch.zeros(700), torch.zeros(6).double()
    return torch.nn.ParameterList([filters, *others])


def test_each_form_of_a_bucket_gives_the_mean_alone_and_nested(everywhere):
    def work(rank):
        forms = [ByLayers, ByFlat, ByBoth, ByOutput, "allreduce", "topk:ratio=1"]
        for form, wrap, layout in itertools.product(forms, [create, Passing, Around], LAYOUTS):
            model, strategy = assorted(), wrap(form)
            near(step(strategy, model, noise(model, rank), layout), stacked(model).mean(0))
            result = step(strategy, model, noise(model, rank), layout, op="avg_custom", denom=5)
            near(result, stacked(model).sum(0) / 5)

    everywhere(work)


def test_layers_are_given_where_they_lie():
    strategy, model, seen = Aggregation(), make(), []
    strategy._agg_bucket = lambda bucket, op: seen.extend(t.data_ptr() for t in bucket.layers)
    strategy.agg_model()(model)
    assert seen == [parameter.data_ptr() for parameter in model.parameters()]


def test_a_bucket_starts_while_the_one_before_it_travels(ranks):
    class TwoRounds(Aggregation):
        def _agg_bucket(self, bucket, op):
            for index in range(2):
                self.events.append(f"{bucket.names[0]}{index}")
                yield dist.all_reduce(bucket.flat(), group=self.group, async_op=True)

    def work(rank):
        strategy, model = TwoRounds(), make(dict.fromkeys("abc", (9,)))
        strategy.events = []
        near(step(strategy, model, noise(model, rank), "layer"), 3 * stacked(model).sum(0))
        return " ".join(strategy.events)

    assert ranks(3, work) == ["a0 b0 a1 c0 b1 c1"] * 3


class Later(Aggregation):
    """Every third call starts a child's exchange, whose result comes two calls on."""

    def __init__(self, inner):
        self.inner = create(inner)

    def _agg_bucket(self, bucket, op):
        kept = bucket.state_tensor("kept")
        if bucket.step % 3 == 0:
            bucket.add_to(kept, keep=0)
            bucket.defer(self.inner._agg_async(kept, op), calls=2)
        return kept.clone() if bucket.step % 3 == 2 else bucket.output().zero_()


@pytest.mark.parametrize("inner", ["allreduce", "powersgd", "qsgd", "threshold", "gossip", ByBoth])
def test_an_exchange_of_several_rounds_ends_some_calls_on(everywhere, inner):
    def work(rank):
        for layout, stop in (("packed", None), ("layer", 3), ("bucketed", 4)):
            strategy, model, alone, other = Later(inner), make(), create(inner), make()
            for index in range(6):
                result = step(strategy, model, noise(model, rank, index), layout)
                # Each call counts as a step, so that the two draw the same numbers.
                if index % 3 == 0:
                    alone._agg_driver.states["grads"].steps = index
                    expected = step(alone, other, noise(model, rank, index), layout)
                near(result, expected * (index % 3 == 2))
                if index == stop:
                    saved, strategy = through_a_file(strategy.state_dict()), Later(inner)
                    strategy.load_state_dict(saved)

    everywhere(work)


@pytest.mark.parametrize("wrap", [create, Around, Passing])
def test_a_delayed_all_reduce_resumes_with_an_exchange_in_flight(everywhere, wrap):
    def work(rank):
        for layout in LAYOUTS:
            strategy, model = wrap(DELAYED), make()
            for index in range(5):
                result = step(strategy, model, noise(model, rank, index), layout)
                near(result, stacked(model, max(index - 1, 0)).mean(0) * bool(index))
                if index == 1:
                    saved, strategy = through_a_file(strategy.state_dict()), wrap(DELAYED)
                    strategy.load_state_dict(saved)
                strategy = copy.deepcopy(strategy) if index == 2 else strategy
            strategy._agg_wait()

    everywhere(work)


def test_a_deferred_exchange_does_not_wait_for_a_late_rank(everywhere, tmp_path):
    def work(rank):
        strategy, model, done = create(DELAYED), make(), tmp_path / "done"
        send = strategy._agg_bucket

        def late(bucket, op):
            while rank and not done.exists():
                pass
            return send(bucket, op)

        strategy._agg_bucket = late
        step(strategy, model, noise(model, rank))
        done.touch()
        near(step(strategy, model, noise(model, rank)), stacked(model).mean(0))
        strategy._agg_wait()

    everywhere(work)


def test_a_deferred_result_follows_its_layer_into_another_bucket(ranks):
    def work(rank):
        strategy, model, results = create(DELAYED), make({"a": (1,), "b": (1,)}), []
        for index, present in enumerate(["ab", "a", "ab", "ab"]):
            for name, parameter in model.named_parameters():
                parameter.grad = torch.tensor([10.0 * index + rank]) if name in present else None
            strategy.agg_grad()(model)
            results.append(
                [p.grad if p.grad is None else p.grad.item() for p in model.parameters()]
            )
        strategy._agg_wait()
        return results

    assert ranks(2, work) == [[[0, 0], [0.5, None], [10.5, 0.5], [20.5, 20.5]]] * 2


class Holding(Aggregation):
    """It keeps a handle itself, so the driver knows nothing of it."""

    handle = None

    def _agg(self, data, op, denom=None):
        if self.handle is not None:
            self.handle.wait()
        self.handle = dist.all_reduce(data.clone(), group=self.group, async_op=True)
        return data


@pytest.mark.parametrize("spec", [DELAYED, Holding], ids=["deferred", "own handle"])
def test_an_exchange_in_flight_is_counted_and_outlasts_no_link(ranks, spec):
    def work(rank):
        strategy, model = create(spec), make({"a": (25_000,)})
        for _ in range(3):
            with meter.recording() as counted, emulation.over(Link.parse("100mbit")):
                step(strategy, model, noise(model, rank))
            dist.barrier()
        return counted.operations["all_reduce", 100_000, 1]

    assert ranks(2, work) == [1, 1]


def test_a_rank_that_leaves_lets_the_others_finish_what_is_in_flight(ranks):
    def work(rank):
        group, model = dist.new_group(), make({"a": (2_000_000,)})
        strategy = create(DELAYED, group=group)
        step(strategy, model, torch.full((2_000_000,), float(rank)))
        saved = None if rank else strategy.state_dict()["grads"]["parameters"]["a"]["mean"]
        dist.destroy_process_group(group)
        return rank or saved.unique().item()

    assert ranks(2, work) == [0.5, 1]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda bucket, op: (yield bucket.flat()), "Tensor to wait for.*async_op=True"),
        (lambda bucket, op: (yield aggbench.exchanges.exact(bucket, op)), "write yield from"),
        (lambda bucket, op: torch.ones(2), r"_agg_bucket returned shape \[2\]"),
        (lambda bucket, op: bucket.add_to(torch.ones(2)), "contiguous one of 847 elements"),
        (lambda bucket, op: bucket.add_from(torch.ones(847, 2)[:, 0]), "does not fit the bucket"),
        (lambda bucket, op: bucket.defer(None, calls=0), "calls must be a whole number"),
    ],
)
def test_a_faulty_agg_bucket_is_told_what_is_wrong(method, message):
    strategy = Aggregation()
    strategy._agg_bucket = method
    with pytest.raises(ValueError, match=message):
        strategy.agg_model()(make())


CLASSES = [Recipe.of(name).cls for name in BUILT_IN]


def test_no_built_in_is_more_than_two_classes_below_the_base():
    assert max(cls.__mro__.index(Aggregation) for cls in CLASSES) == 2


@pytest.mark.parametrize(
    "path", sorted({inspect.getfile(c) for cls in CLASSES for c in cls.__mro__[:-2]})
)
def test_built_ins_use_public_names_only(path):
    nodes = list(ast.walk(ast.parse(Path(path).read_text())))
    pinned = (Path(__file__).parents[1] / "public.txt").read_text()
    public = {name: importlib.import_module(f"aggbench.{name}") for name in aggbench._MODULES}
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("aggbench"):
            for each in node.names:
                is_module = node.module == "aggbench" and each.name in public
                assert is_module or f"{node.module}.{each.name}" in pinned.splitlines()
    for node in attributes:
        if (owner := getattr(node.value, "id", None)) in public:
            assert node.attr in public[owner].__all__
        if node.attr.startswith("_") and not node.attr.endswith("__"):
            assert f"Aggregation.{node.attr}" in pinned or (owner == "self" and node.attr in own)


@pytest.mark.parametrize("spec", ["topk:ratio=0.1,momentum=0.5", "powersgd:rank=2", "gossip"])
def test_a_built_in_s_file_copied_elsewhere_does_the_same_work(ranks, spec, tmp_path):
    """The same results from the same calls, which is why it is as fast. `make bench` times it."""
    recipe = Recipe.of(spec)
    copied = shutil.copy(inspect.getfile(recipe.cls), tmp_path / "mine.py")

    def calls_of(strategy, rank):
        model, names = make(), []
        step(strategy, model, noise(model, rank))
        put(model, noise(model, rank, 1))
        aggregate = strategy.agg_grad()
        sys.setprofile(lambda f, event, _: event == "call" and names.append(f.f_code))
        aggregate(model)
        sys.setprofile(None)
        kernels = [code.co_qualname for code in names if "kernels" in code.co_filename]
        # A kernel that waits for another rank is called again.
        return get(model).tolist(), [name for name, _ in groupby(kernels)]

    def work(rank):
        mine = runpy.run_path(copied)[recipe.cls.__name__](**recipe.given)
        assert not isinstance(mine, recipe.cls)
        calls_of(create(spec), rank)  # Loads the kernels.
        ours, theirs = calls_of(create(spec), rank), calls_of(mine, rank)
        assert ours == theirs
        assert "Kernel.__call__" in theirs[1]

    ranks(3, work)
