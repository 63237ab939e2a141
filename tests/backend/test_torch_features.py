"""What torch builds on a process group works on the backend, and is counted."""

import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from aggbench.backend import meter
from aggbench.bench import memory
from aggbench.training import AggregatingOptimizer, attach

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SIZES = pytest.mark.parametrize(("n", "backend"), [(1, "shm"), (3, "shm"), (2, "gloo")])


@SIZES
def test_functional_and_coalesced_calls(ranks, n, backend):
    def work(rank):
        mine, world = torch.full((n,), rank + 1.0), dist.group.WORLD
        rows, lists = torch.zeros(2, n * n), [list(torch.zeros(2, n)) for _ in range(n)]
        with meter.recording() as counted:
            gathered = functional.all_gather_tensor(mine, 0, world).tolist()
            scattered = functional.reduce_scatter_tensor(mine, "sum", 0, world).tolist()
            world.allgather_into_tensor_coalesced(list(rows), [mine, -mine]).wait()
            dist.all_gather_coalesced(lists, [mine, -mine], async_op=True).wait()
        assert gathered == [r + 1 for r in range(n) for _ in range(n)]
        assert scattered == [n * (n + 1) / 2]
        assert rows.tolist() == [gathered, [-each for each in gathered]]
        assert torch.cat([torch.stack(each) for each in lists], 1).equal(rows)
        assert counted.payload_bytes == 6 * 4 * n * (n > 1)

    ranks(n, work, backend=backend)


def test_a_device_mesh_with_a_dimension_of_one(ranks):
    def work(rank):
        mesh = init_device_mesh("cpu", (2, 1))
        return [
            int(functional.all_reduce(torch.tensor(rank + 1), "sum", (mesh, i))) for i in (0, 1)
        ]

    assert ranks(2, work) == [[3, 1], [3, 2]]


def test_fully_sharded_data_parallel(ranks):
    def work(rank):
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
        model(torch.full((4,), rank + 1.0)).sum().backward()
        return model.weight.grad.to_local().tolist()

    assert ranks(2, work) == [[[1.5] * 4] * 2] * 2


def test_the_backend_keeps_no_graph_and_no_storage_alive(ranks):
    def work(rank):
        large = torch.ones(9)
        for tensor in (large[:1], (large * torch.ones(9, requires_grad=True)).sum()):
            dist.all_reduce(tensor, async_op=True).wait()
        kept = [each.result()[0] for each in dist.group.WORLD._scalar_handles]
        return [each for each in kept if each.requires_grad or each._base is large]

    assert ranks(2, work) == [[], []]


def test_a_broadcast_does_not_invalidate_a_tensor_that_autograd_has_saved(ranks):
    def work(rank):
        weight = torch.ones(2, 3).T.requires_grad_()
        loss = weight.square().sum()
        dist.broadcast(weight, 0)
        loss.backward()
        return weight.grad.unique().item()

    assert ranks(2, work) == [2, 2]


def test_a_premultiplied_sum_is_refused_even_alone(ranks):
    def work(rank):
        with pytest.raises(ValueError, match="multiply first"):
            dist.all_reduce(torch.ones(1), dist._make_nccl_premul_sum(0.5))

    ranks(1, work)


def test_torch_compile_around_ddp_and_around_the_wrapper_s_step(ranks):
    def work(rank):
        inside, bare = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        ddp = torch.compile(DistributedDataParallel(inside), backend="eager")
        wrapper = AggregatingOptimizer(torch.optim.SGD(bare.parameters(), 0), bare, "allreduce")
        step = torch.compile(wrapper.step, backend="eager")
        for _ in range(3):
            for model in (ddp, bare):
                model.zero_grad()
                model(torch.tensor([float(rank)])).sum().backward()
            step()
        return inside.weight.grad.item(), bare.weight.grad.item()

    assert ranks(2, work) == [(0.5, 0.5)] * 2


def uneven(rank, spec):
    ddp = DistributedDataParallel(torch.nn.Linear(1, 1))
    if spec:
        attach(ddp, spec)
    with ddp.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            ddp.zero_grad()
            ddp(torch.ones(1)).sum().backward()
    return ddp.module.weight.grad.item()


@pytest.mark.timeout(60)
def test_join_divides_by_the_ranks_that_are_left(ranks):
    assert ranks(2, uneven, None) == [1, 1]


def test_options_of_ddp_that_a_strategy_cannot_follow_are_refused(ranks):
    def work(rank):
        options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
        with pytest.raises(ValueError, match="leave out skip_all_reduce_unused_params"):
            attach(DistributedDataParallel(torch.nn.Linear(1, 1), **options), "topk")
        with pytest.raises(RuntimeError, match="leave divide_by_initial_world_size on"):
            uneven(rank, "allreduce")

    ranks(2, work)


def test_attach_on_a_subgroup_whose_members_are_in_different_numbers_of_groups(ranks):
    def work(rank):
        pair, _ = dist.new_group([0, 1]), dist.new_group([1, 2])
        grads = []
        for _ in range(2 * (rank < 2)):
            ddp = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=pair)
            attach(ddp, "allreduce")
            ddp(torch.tensor([float(rank)])).sum().backward()
            grads.append(ddp.module.weight.grad.item())
        dist.barrier(dist.new_group())
        return grads

    assert ranks(3, work) == [[0.5, 0.5], [0.5, 0.5], []]


def test_memory_is_measured_beside_the_compiler_s_tensors():
    kept = [FakeTensorMode().from_tensor(torch.ones(3)), torch.ones(3).to_sparse()]
    grown = memory.growth_bytes(lambda: None, lambda: kept.append(torch.ones(10**6)))
    assert grown == pytest.approx(4e6, rel=0.05)


def test_measuring_memory_outlasts_a_gloo_thread_that_waits_for_the_interpreter(ranks):
    def leave_one_waiting():
        dist.all_reduce(torch.ones(10**5), async_op=True)  # gloo is left the last reference.
        end = time.monotonic() + 0.05
        while time.monotonic() < end:
            pass

    def work(rank):
        usual = sys.getswitchinterval()
        sys.setswitchinterval(5)
        try:
            peaks = [memory.peak_bytes(leave_one_waiting) for _ in range(3)]
        finally:
            sys.setswitchinterval(usual)
        dist.barrier()
        return peaks[-1]

    assert min(ranks(2, work, backend="stock")) >= 4e5
