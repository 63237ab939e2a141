"""Where children meet uneven groups, deferred work, copies and checkpoints."""

import copy
import gc
import threading

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from aggbench import Aggregation, CompressedAggregation, codecs, create
from aggbench.training import attach
from tests.aggregators.models import get, make, near, noise, step
from tests.sequences.test_sequences import Model


class Around(Aggregation):
    def __init__(self, inner, period=1, group=None):
        self.inner, self.period, self.group = create(inner), period, group

    def _agg(self, data, op, denom=None):
        return self.inner._agg(data, op)


def backward(ddp, **values):
    ddp({name: torch.tensor(value) for name, value in values.items()}).backward()
    return [parameter.grad.mean().item() for parameter in ddp.parameters()]


def test_a_rank_alone_on_its_host_keeps_the_order_of_buckets(ranks):
    def work(rank):
        host, leaders = (
            [dist.new_group([0, 1]), dist.new_group([2])][rank // 2],
            dist.new_group([0, 2]),
        )

        class TwoLevels(Aggregation):
            def __init__(self):
                self.within = create("allreduce", group=host)
                self.between = create("powersgd", group=leaders)

            def _agg_bucket(self, bucket, op):
                yield from self.within._agg_async(bucket, "sum")
                if rank != 1:
                    yield from self.between._agg_async(bucket, "sum")
                dist.broadcast(bucket.flat(), group=host, group_src=0)

        ddp = DistributedDataParallel(Model({"a": torch.zeros(8, 8), "b": torch.zeros(8, 8)}))
        attach(ddp, TwoLevels(), bucket_mb=0.0003)
        assert backward(ddp, a=rank + 1.0, b=100 * (rank + 1.0)) == pytest.approx([6, 600])

    ranks(3, work, backend="gloo")


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_deferred_gossip_is_one_step_late_with_idle_ranks_and_a_rollback(ranks, backend):
    class Late(Around):
        neighbors_only = True

        def _agg_bucket(self, bucket, op):
            earlier = (mixed := bucket.state_tensor("mixed")).clone()
            bucket.add_to(mixed, keep=0)
            bucket.defer(self.inner._agg_async(mixed, op))
            return earlier

    def work(rank):
        spec, model, results = "gossip:topology=random,rounds=2", make({"a": (9,), "b": (9,)}), []
        for strategy in (Late(spec), create(spec)):
            for index in range(6):
                saved = strategy.state_dict()
                step(strategy, model, noise(model, rank, 9), "layer", "weights")
                strategy.load_state_dict(saved)
                results.append(step(strategy, model, noise(model, rank, index), "layer", "weights"))
            strategy._agg_wait()
        near(torch.stack(results[1:6]), torch.stack(results[6:11]))

    ranks(3, work, backend=backend)


@pytest.mark.parametrize("layout", ["packed", "layer"])
def test_layers_hold_across_a_child_and_may_be_scaled_into_the_output(everywhere, layout):
    class Doubled(Around):
        def _agg_bucket(self, bucket, op):
            layers = bucket.layers
            yield from self.inner._agg_async(bucket, op)
            for layer in layers:
                layer *= 4
            bucket.add_to(result := bucket.output(), 0.5, keep=0)
            return result

    def work(rank):
        model, size = make(), dist.get_world_size()
        for spec in ("allreduce", "topk:ratio=1"):
            mean = sum(noise(model, each) for each in range(size)) / size
            near(step(Doubled(spec), model, noise(model, rank), layout), 2 * mean)

    everywhere(work)


def test_two_children_of_one_class_draw_apart():
    class Twice(Aggregation):
        def __init__(self):
            self.stages = [create("randomk:ratio=0.25,error_feedback=false") for _ in range(2)]

        def _agg(self, data, op, denom=None):
            return self.stages[1]._agg(self.stages[0]._agg(data, op), op)

    assert step(Twice(), make({"a": (8000,)}), torch.ones(8000)).mean() == pytest.approx(1, 0.2)


def test_a_parent_that_skips_calls_has_the_schedule(ranks):
    def work(rank):
        parent, model = Around("localsgd:period=8", period=3), make({"a": ()})
        mine = torch.tensor([float(rank)])
        return [step(parent, model, mine, target="weights").item() for _ in range(7)]

    assert ranks(2, work)[0] == [0.5, 0, 0] * 2 + [0.5]


def test_an_alias_and_a_child_s_first_use_survive_a_checkpoint():
    class Staged(Aggregation):
        def __init__(self):
            self.stages, self.active = [create("topk:ratio=0.1") for _ in range(2)], None
            self.late = create("topk:ratio=0.1")

        def _agg(self, data, op, denom=None):
            return self.active._agg(data, op)

    def run(strategy, steps):
        for index in steps:
            strategy.active = strategy.stages[index // 2 % 2]
            step(strategy, model, noise(model, 0, index))
            if index > 2:
                strategy.late.agg_grad()(model)
        return get(model)

    model, first, second = make(), Staged(), Staged()
    run(first, range(3))
    saved, expected = first.state_dict(), run(first, range(3, 6))
    for strategy in (first, second):
        strategy.load_state_dict(saved)
        assert run(strategy, range(3, 6)).equal(expected)


def test_groups_stay_right_for_shared_surviving_and_copied_strategies(ranks):
    class WithoutGroup(Around):
        def __getstate__(self):
            state = super().__getstate__()
            state["group"] = state["inner"] = None
            return state

    def work(rank):
        pair, model = [dist.new_group([0, 1]), dist.new_group([2])][rank // 2], make({"a": ()})
        mine = torch.tensor([rank + 1.0])
        copy.deepcopy(original := WithoutGroup("allreduce", group=pair))
        assert step(original, model, mine) == [1.5, 1.5, 3][rank]

        parent = Around(Around("allreduce", group=pair))
        parent.inner.owner = parent
        step(parent, model, mine)
        step(parent.inner, model, mine)
        assert parent.group is None
        parent.shared = parent.inner.inner
        with pytest.raises(ValueError, match="also held as inner by a strategy on another group"):
            step(copy.copy(parent), model, mine)

        child, ddp = create("allreduce"), DistributedDataParallel(Model({"a": torch.zeros(2)}))
        attach(ddp, Around(child))
        del ddp
        gc.collect()
        assert step(child, model, mine) == 2

    ranks(3, work)


def test_threads_with_models_and_groups_of_their_own_do_not_wait_for_each_other(ranks):
    def work(rank):
        models = [Model({"a": torch.zeros(2)}) for _ in range(2)]
        ddps = [DistributedDataParallel(each, process_group=dist.new_group()) for each in models]
        results = {}

        def train(index):
            results[index] = backward(ddps[index], a=100**index * (rank + 1.0))

        for ddp in ddps:
            attach(ddp, "allreduce")
        threads = [threading.Timer(0.2 * (index != rank), train, [index]) for index in (0, 1)]
        for method in (threading.Thread.start, threading.Thread.join):
            [*map(method, threads)]
        return results

    assert ranks(2, work) == [{0: [1.5], 1: [150]}] * 2


@pytest.mark.parametrize("codec", [codecs.QSGD, codecs.Sign, codecs.Half])
def test_a_mixin_s_or_a_subclass_s_method_on_a_built_in_codec_runs(codec):
    class Clipping:
        def encode(self, data, state):
            return super().encode(data.clamp(max=1), state)

    class Clipped(Clipping, codec):
        pass

    class Doubled(codec):
        def decode_and_add(self, message, target, scale=1.0):
            super().decode_and_add(message, target, 2 * scale)

    model, fives = make({"a": (4,)}), torch.full([4], 5.0)
    results = [step(CompressedAggregation(c(), False), model, fives) for c in (Clipped, Doubled)]
    near(torch.stack(results)[:, 0], torch.tensor([1, 10]))
