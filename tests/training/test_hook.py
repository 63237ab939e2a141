import copy
import gc
import io
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import aggbench
from aggbench import Aggregation, torch_private
from aggbench.backend import meter
from aggbench.training import attach
from tests.aggregators.test_base import Mean
from tests.aggregators.test_children import Around
from tests.aggregators.test_driver import DELAYED, ByLayers
from tests.aggregators.test_parts import Clipping
from tests.training.loops import Loop, flat, loss_of, network

both_paths = pytest.mark.parametrize(
    "spec", ["allreduce", Mean], ids=["own buckets", "fixed buckets"]
)


@pytest.mark.parametrize("backend", ["shm", "stock"])
@pytest.mark.parametrize("views", [False, True])
def test_the_hook_equals_the_explicit_call_through_ddp_s_rebuilding(ranks, backend, views):
    def work(rank):
        built_in = "topk:ratio=0.1", "powersgd", "sign", "qsgd", "randomk:then=fp16", "partition"
        for spec in (*built_in, "bf16:error_feedback=true", "randomk", DELAYED, ByLayers):
            hooked = Loop("hook", spec, gradient_as_bucket_view=views).run(range(4))
            assert torch.equal(hooked, Loop("explicit", spec).run(range(4))), spec

    ranks(3, work, backend=backend)


@both_paths
def test_no_sync(ranks, spec):
    def work(rank):
        loop, reference = Loop("hook", spec), network()
        with meter.recording() as counted, loop.forward.no_sync():
            loss_of(loop.forward, 0).backward()
        assert not counted.operations
        loss_of(loop.forward, 1).backward()
        sum(loss_of(reference, step, range(2)) for step in range(2)).backward()
        assert_close(
            [p.grad for p in loop.model.parameters()], [p.grad for p in reference.parameters()]
        )

    ranks(2, work)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.unused = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        self.frozen = nn.Parameter(torch.ones(2), requires_grad=False)
        self.transposed = nn.Parameter(torch.ones(3, 2).T)
        self.double_ = nn.Parameter(torch.ones(2, dtype=torch.float64))
        self.complex_ = nn.Parameter(torch.ones(2, dtype=torch.complex64))
        self.table = nn.Embedding(4, 1, sparse=True)

    def forward(self, rank):
        total = (
            rank * (self.transposed * torch.arange(6).view(2, 3)).sum() + rank * self.double_.sum()
        )
        total = total + rank * self.complex_.imag.sum() + 3 * self.table(torch.tensor(rank)).sum()
        return total + (0 if rank else 6 * self.branch.sum())


@both_paths
def test_unused_frozen_strided_complex_and_sparse_parameters(ranks, spec):
    def work(rank):
        model = Assorted()
        ddp = DistributedDataParallel(model, find_unused_parameters=True)
        attach(ddp, spec)
        for _ in range(3):
            model.zero_grad()
            ddp(rank).backward()
            assert (model.unused.grad, model.frozen.grad) == (None, None)
            assert model.branch.grad.tolist() == [2, 2]
            assert model.transposed.grad.tolist() == [[0, 1, 2], [3, 4, 5]]
            assert (model.double_.grad.tolist(), model.complex_.grad.tolist()) == ([1, 1], [1j, 1j])
            assert model.table.weight.grad.to_dense().flatten().tolist() == [1, 1, 1, 0]

    ranks(3, work)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.aux = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.main @ x, self.aux @ x


def test_a_head_that_is_returned_but_left_out_of_the_loss_keeps_its_residual(ranks):
    def work(rank):
        ddp = DistributedDataParallel(model := TwoHeads(), find_unused_parameters=True)
        strategy, x = attach(ddp, "topk:ratio=0.25"), torch.arange(1.0, 5) + rank
        sum(ddp(x)).backward()
        before = strategy.state_dict()["grads"]["parameters"]["aux"]["residual"]
        model.zero_grad()
        ddp(x)[0].backward()
        after = strategy.state_dict()["grads"]["parameters"]["aux"]["residual"]
        assert before.any()
        assert torch.equal(after, before)

    ranks(3, work)


def test_a_subgroup_attaches_alone_where_the_default_group_is_bound_to_a_device(ranks):
    """With the device, torch would split the default group, which takes all its ranks."""

    def work(rank):
        pair, default = dist.new_group([0, 2]), dist.group.WORLD
        if rank != 1:
            ddp = DistributedDataParallel(model := TwoHeads(), process_group=pair)
            default.bound_device_id = torch.device("cuda", 0)
            try:
                attach(ddp, Mean)
                assert default.bound_device_id == torch.device("cuda", 0)
            finally:
                default.bound_device_id = None
            sum(ddp(torch.full([4], float(rank)))).backward()
            assert model.aux.grad.tolist() == [1] * 4

    ranks(3, work, backend="stock")


def test_aggregation_overlaps_with_the_backward_pass(ranks):
    def work(rank):
        started, seen = threading.Event(), []

        class Signalling(Mean):
            def _agg(self, data, op, denom=None):
                started.set()
                return super()._agg(data, op)

        loop = Loop("hook", Signalling)
        loop.run(range(2))
        started.clear()
        loop.model[0].weight.register_hook(lambda grad: seen.append(started.wait(10)))
        loop.step(2)
        return seen

    assert ranks(2, work) == [[True], [True]]


def test_ddp_on_a_subgroup(ranks):
    def work(rank):
        ends = dist.new_group([0, 2])
        if rank != 1:
            loop, reference = Loop("hook", Mean, process_group=ends), network()
            loss_of(loop.forward, 0).backward()
            loss_of(reference, 0, [0, 2]).backward()
            assert_close(loop.model[0].weight.grad, reference[0].weight.grad)
            dist.destroy_process_group(loop.strategy.group)
            dist.destroy_process_group(ends)

    ranks(3, work)


def test_a_strategy_s_error_reaches_the_backward_call(ranks):
    class Broken(Aggregation):
        def _agg(self, data, op, denom=None):
            raise KeyError("my mistake")

    def work(rank):
        with pytest.raises(RuntimeError, match="my mistake"):
            Loop("hook", Broken).step(0)

    ranks(2, work)


def test_what_makes_no_sense_is_refused_with_the_alternative(ranks):
    def work(rank):
        ddp = DistributedDataParallel(network())
        refused = [(ddp, spec) for spec in ("gossip", "localsgd", "choco", Aggregation)]
        for model, spec in [*refused, (network(), "topk")]:
            with pytest.raises(ValueError, match="AggregatingOptimizer"):
                attach(model, spec)

    ranks(2, work)


def test_one_strategy_serves_two_models(ranks):
    def work(rank):
        strategy, reference = aggbench.create("allreduce"), network()
        loops = [Loop("hook", strategy) for _ in range(2)]
        sum(loss_of(loop.forward, 0) for loop in loops).backward()
        loss_of(reference, 0, range(2)).backward()
        for loop in loops:
            assert_close(
                [p.grad for p in loop.model.parameters()], [p.grad for p in reference.parameters()]
            )

    ranks(2, work)


def test_a_subclass_that_works_on_the_whole_model_is_refused(ranks):
    def work(rank):
        ddp = DistributedDataParallel(network())
        with pytest.raises(ValueError, match="_agg_gradients_by_model would never run"):
            attach(ddp, Clipping)
        for spec in (Around("gossip"), Around("localsgd"), "partition:rest=gossip"):
            with pytest.raises(ValueError, match=r"same gradients .* aggbench\.integrations"):
                attach(ddp, spec)

    ranks(2, work)


class Logging(Mean):
    def __init__(self, label, log):
        self.label, self.log = label, log

    def _agg(self, data, op, denom=None):
        self.log.append((self.label, self.bucket.names))
        return super()._agg(data, op)


@pytest.mark.parametrize("backend", ["shm", "stock"])
def test_two_models_are_aggregated_in_one_order_whatever_each_rank_s_graph(ranks, backend):
    def work(rank):
        log = []
        # Each is on a group of its own, and never rebuilds, so DDP's own calls cannot cross.
        groups = [dist.new_group() for _ in "ab"]
        loops = [
            Loop("hook", Logging(i, log), process_group=group, find_unused_parameters=True)
            for i, group in enumerate(groups)
        ]
        for index in range(4):
            order = [0, 1] if (rank + index) % 2 else [1, 0]
            sum(loss_of(loops[i].forward, 10 * i + index) for i in order).backward()
            for i, loop in enumerate(loops):
                loss_of(reference := network(), 10 * i + index, range(3)).backward()
                assert_close(loop.model[3].weight.grad, reference[3].weight.grad)
                loop.model.zero_grad()
        loss_of(loops[0].forward, 0).backward()  # The other takes no part, and is not waited for.
        for group in groups:
            dist.destroy_process_group(group)
        return log

    first, *others = ranks(3, work, backend=backend)
    assert others == [first] * 2
    assert {label for label, _ in first} == {0, 1}


def test_attached_models_leave_nothing_behind(ranks):
    def held():
        gc.collect()
        maps = Path("/proc/self/maps").read_text().count("/dev/shm")
        return len(torch_private.all_groups()), threading.active_count(), maps

    def work(rank):
        attached = partial(Loop, "hook", "topk", process_group=(group := dist.new_group()))
        attached().step(0)  # Starts the process's one thread.
        before, kept = held(), []
        for index in range(10):
            kept.append(attached())
            kept[-1].step(0)
            if index % 2 == rank:  # The ranks let go of their models at different times.
                kept.clear()
        kept = [attached() for _ in range(3)]
        assert held()[0] == before[0] + 1
        kept.clear()
        assert held() == before
        dist.destroy_process_group(group)

    ranks(2, work)


def test_an_attached_model_can_be_copied_and_saved(ranks):
    def work(rank):
        loop, file = Loop("hook", "topk"), io.BytesIO()
        loop.step(0)
        torch.save(loop.forward, file)
        assert b"aggbench" not in file.getvalue()
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for each in (copy.deepcopy(loop.forward), loaded, AveragedModel(loop.forward).module):
            assert torch.equal(flat(each), flat(loop.model))
            loss_of(each, 1).backward()
        loop.step(1)

    ranks(2, work)


def test_the_python_reducer_is_refused(ranks):
    def work(rank):
        from torch._dynamo import config

        with config.patch(optimize_ddp="python_reducer"):
            ddp = DistributedDataParallel(nn.Linear(2, 2))
        with pytest.raises(ValueError, match="python_reducer gives a hook no buckets"):
            attach(ddp, "topk")

    ranks(2, work)
