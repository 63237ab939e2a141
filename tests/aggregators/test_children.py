"""Strategies inside strategies: their state, groups, periods and warm-ups."""

import copy
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import aggbench
from aggbench import Aggregation, create
from aggbench.aggregators import schedule
from aggbench.backend import meter
from aggbench.training import AggregatingOptimizer
from tests.aggregators.models import LAYOUTS, make, near, noise, stacked, step
from tests.aggregators.test_base import Mean
from tests.aggregators.test_state import Running, through_a_file


class Around(Aggregation):
    def __init__(self, inner="allreduce"):
        self.held = [create(inner)]

    def _agg(self, data, op, denom=None):
        return self.held[0]._agg(data, op, denom)


class Holder:
    def __init__(self, held):
        self.held = held


#: Each makes what a parent holds of two children, and gets them back from it.
HOLDERS = {
    "list": (list, list),
    "tuple in a dict": (lambda two: {torch.float32: tuple(two)}, lambda d: d[torch.float32]),
    "dict": (lambda two: dict(zip([1, "1"], two, strict=True)), dict.values),
    "dict by object": (lambda two: {object(): each for each in two}, dict.values),
    "strategies": (lambda two: [*map(Around, two)], list),
    "objects": (lambda two: [*map(Holder, two)], lambda both: [each.held for each in both]),
    "namespace": (lambda two: SimpleNamespace(a=two[0], b=two[1]), lambda n: [n.a, n.b]),
}


class Both(Aggregation):
    """The first child gets the data, and the second its negative."""

    def __init__(self, holder="list", spec="topk:ratio=0.1"):
        self.holder, self.held = holder, HOLDERS[holder][0]([create(spec), create(spec)])

    def _agg(self, data, op, denom=None):
        first, second = HOLDERS[self.holder][1](self.held)
        return first._agg(data.clone(), op) - 2 * second._agg(-data, op)


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("spec", ["topk:ratio=0.1", "powersgd", Running])
def test_children_have_their_own_state_wherever_they_are_held(ranks, holder, spec):
    def work(rank):
        for layout in ("packed", "layer"):
            parent, alone, model, other = Both(holder, spec), create(spec), make(), make()
            for index in range(4):
                expected = 3 * step(alone, other, noise(model, rank, index), layout)
                near(step(parent, model, noise(model, rank, index), layout), expected, 1e-4)
                if index == 1:
                    saved, parent = through_a_file(parent.state_dict()), Both(holder, spec)
                    parent.load_state_dict(saved)

    ranks(3, work)


def test_children_that_are_made_during_a_call_are_found():
    class Late(Aggregation):
        def _agg(self, data, op, denom=None):
            both = vars(self).setdefault("both", [Running(), Running()])
            return both[0]._agg(data, op) + both[1]._agg(10 * data, op)

    strategy, resumed, model = Late(), Late(), make()
    step(strategy, model, noise(model, 0))
    resumed.load_state_dict(strategy.state_dict())
    near(step(resumed, model, noise(model, 0)), 22 * noise(model, 0))


def test_one_child_that_nothing_holds_has_state_and_two_are_refused():
    def parent_of(*loose):
        strategy = Aggregation()
        strategy._agg = lambda data, op, denom: sum(each._agg(data, op) for each in loose)
        return strategy

    one, model = parent_of(Running()), make()
    step(one, model, noise(model, 0))
    near(step(one, model, noise(model, 0)), 2 * noise(model, 0))
    with pytest.raises(ValueError, match="two strategies of the class Running would share"):
        step(parent_of(Running(), Running()), model, noise(model, 0))


class TwoLevels(Aggregation):
    def __init__(self, rank):
        pairs = [dist.new_group(pair) for pair in ([0, 1], [2, 3], [0, 2], [1, 3])]
        self.groups = pairs[rank // 2], pairs[2 + rank % 2]
        self.levels = [create("allreduce", group=group) for group in self.groups]

    def _agg(self, data, op, denom=None):
        for level in self.levels:
            data = level._agg(data, "sum")
        return data / 4


def attached_mean(strategy, value, group=None):
    model = torch.nn.Linear(1, 1, bias=False)
    ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    aggbench.training.attach(ddp, strategy)
    ddp(torch.tensor([float(value)])).backward()
    return model.weight.grad.item()


def test_a_child_keeps_a_group_of_its_own(ranks):
    def work(rank):
        strategy = TwoLevels(rank)
        explicit = step(strategy, make({"a": (1,)}), torch.tensor([rank + 1.0])).item()
        results = explicit, attached_mean(strategy, rank + 1)
        for group in strategy.groups:
            dist.destroy_process_group(group)
        return results

    assert ranks(4, work) == [(2.5, 2.5)] * 4


@pytest.mark.parametrize("inner", ["allreduce", Mean, Around])
def test_a_child_without_a_group_takes_its_parent_s(ranks, inner):
    def work(rank):
        group = [dist.new_group(pair) for pair in ([0, 1], [2, 3])][rank // 2]
        model, value = make({"a": (1,)}), torch.tensor([rank + 1.0])
        assigned, hidden, loose = Around(inner), Aggregation(group=group), create(inner)
        assigned.group, hidden._agg = group, lambda *arguments: loose._agg(*arguments)
        made = create(Around, group=group)
        assert made.held[0].group is group
        results = {step(each, model, value).item() for each in (made, assigned, hidden)}
        results.add(attached_mean(Around(inner), rank + 1, group))
        dist.destroy_process_group(group)
        return results

    assert ranks(4, work) == [{1.5}, {1.5}, {3.5}, {3.5}]


class EveryThird(Mean):
    period = 3


@pytest.mark.parametrize("inner", ["localsgd:period=3", EveryThird])
def test_a_child_keeps_its_period(ranks, inner):
    def work(rank):
        strategy, model = Around(Around(inner)), make()
        for index in range(5):
            result = step(strategy, model, noise(model, rank, index), target="weights")
            near(result, noise(model, rank, index) if index % 3 else stacked(model, index).mean(0))
            saved, strategy = strategy.state_dict(), Around(Around(inner))
            strategy.load_state_dict(saved)

    ranks(3, work)


def test_a_child_s_step_counts_its_own_exchanges():
    class Stepping(Aggregation):
        period = 2

        def _agg(self, data, op, denom=None):
            return data.fill_(self.bucket.step)

    strategy, model = Around(Stepping), make({"a": (1,)})
    assert [step(strategy, model, -torch.ones(1)).item() for _ in range(5)] == [0, -1, 1, -1, 2]


@pytest.mark.parametrize(
    ("strategy", "cycle", "warm_up_calls"),
    [
        (Around("topk:warmup=100"), 1, 100),
        (Around("topk:then=(topk:warmup=7)"), 1, 7),
        (Around(Around("diloco:period=4,inner=(topk:warmup=10)")), 4, 44),
        (create("partition:matched=(localsgd:period=4),rest=(localsgd:period=6)"), 12, 0),
    ],
)
def test_children_s_periods_and_warm_ups_reach_the_harness(strategy, cycle, warm_up_calls):
    assert schedule.cycle(strategy) == cycle
    assert schedule.warm_up_cycles(strategy) * cycle == warm_up_calls


def test_a_child_that_is_given_the_model_is_in_the_checkpoint():
    class Clipping(Aggregation):
        def __init__(self):
            self.inner = Running()

        def _agg_gradients_by_model(self, model, op, denom=None):
            self.inner.agg_grad()(model, op)

    strategy, resumed, model = Clipping(), Clipping(), make()
    step(strategy, model, noise(model, 0))
    resumed.load_state_dict(through_a_file(strategy.state_dict()))
    near(step(resumed, model, noise(model, 0)), 2 * noise(model, 0))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_goes_on_with_the_children_s_state(layout):
    strategy, model = Both("dict", "qsgd:error_feedback=true"), make()
    step(strategy, model, noise(model, 0), layout)
    results = [step(s, model, noise(model, 1), layout) for s in (copy.deepcopy(strategy), strategy)]
    assert torch.equal(*results)


def test_a_nested_exchange_sends_nothing_more(ranks):
    def work(rank):
        model, counts = make(), []
        for strategy in (create("topk"), Around(Around("topk"))):
            with meter.recording() as counted:
                step(strategy, model, noise(model, rank))
            counts.append(counted.operations)
        assert counts[0] == counts[1]

    ranks(2, work)


def test_threads_with_no_process_group_each_run_their_own_strategy():
    results = []

    def work(seed):
        model = make()
        optimizer = AggregatingOptimizer(torch.optim.SGD(model.parameters(), 0), model, Mean)
        for index in range(100):
            values = noise(model, seed, index)
            results.append(torch.equal(step(create("allreduce"), model, values), values))
            optimizer.step()

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 300
    assert not dist.is_initialized()


def test_a_child_s_period_holds_for_a_mixin_s_agg_and_for_keywords():
    class Doubling:
        def _agg(self, data, op, denom=None):
            return 2 * data

    class Child(Doubling, aggbench.Aggregation):
        period = 2

    class Parent(aggbench.Aggregation):
        def __init__(self):
            self.child = Child()

        def _agg(self, data, op, denom=None):
            return self.child._agg(op=op, data=data)

    parent, model = Parent(), make({"a": ()})
    assert [step(parent, model, torch.ones(1)).item() for _ in range(4)] == [2, 1, 2, 1]
