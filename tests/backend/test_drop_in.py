"""Every way into a process group reaches the backend, for a group of one too."""

import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from aggbench.backend import emulation, meter
from aggbench.backend.group import Group
from aggbench.backend.shm.collectives import SLOT_BYTES
from aggbench.errors import InputError
from aggbench.network import Link
from tests.backend.test_differential import stock_group

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore::FutureWarning")]
ops = torch.ops._c10d_functional


def pass_around(x, n, name):
    rank, received = dist.get_rank(), torch.empty_like(x)
    sent = ops.isend(x, (rank + 1) % n, 0, name)
    return [ops.irecv(received, (rank - 1) % n, 0, name), sent]


def pass_around_in_a_batch(x, n, name):
    peers = [(dist.get_rank() + 1) % n, (dist.get_rank() - 1) % n]
    return ops.batch_p2p_ops(["isend", "irecv"], peers, [0, 0], [x, torch.empty_like(x)], name)


# Each hands over the whole of `x`, which has two elements for each rank.
FUNCTIONAL = {
    "all_reduce": lambda x, n, name: ops.all_reduce(x, "avg", name),
    "all_reduce_": lambda x, n, name: ops.all_reduce_(x, "max", name),
    "all_reduce_coalesced": lambda x, n, name: ops.all_reduce_coalesced(x.split(2), "sum", name),
    "all_reduce_coalesced_": lambda x, n, name: ops.all_reduce_coalesced_(x.split(2), "sum", name),
    "all_gather_into_tensor": lambda x, n, name: ops.all_gather_into_tensor(x, n, name),
    "all_gather_into_tensor_out": lambda x, n, name: ops.all_gather_into_tensor_out(
        x, n, name, out=torch.empty(2 * n * n)
    ),
    "all_gather_into_tensor_coalesced": lambda x, n, name: ops.all_gather_into_tensor_coalesced(
        x.split(2), n, name
    ),
    "reduce_scatter_tensor": lambda x, n, name: ops.reduce_scatter_tensor(x, "sum", n, name),
    "reduce_scatter_tensor_out": lambda x, n, name: ops.reduce_scatter_tensor_out(
        x, "sum", n, name, out=torch.empty(2)
    ),
    "reduce_scatter_tensor_coalesced": lambda x, n, name: ops.reduce_scatter_tensor_coalesced(
        x.split(n), "sum", n, name
    ),
    "all_to_all_single": lambda x, n, name: ops.all_to_all_single(x, [2] * n, [2] * n, name),
    "shard_dim_alltoall": lambda x, n, name: torch.ops._dtensor.shard_dim_alltoall(
        x.view(n, 2), 1, 0, name
    ),
    "broadcast": lambda x, n, name: ops.broadcast(x, 0, name),
    "broadcast_": lambda x, n, name: ops.broadcast_(x, 0, name),
    "isend": pass_around,
    "batch_p2p_ops": pass_around_in_a_batch,
}


def functional_result(op, group):
    n = group.size()
    result = FUNCTIONAL[op](torch.arange(2.0 * n) + 10 * group.rank(), n, group.group_name)
    return [
        ops.wait_tensor(each).tolist() for each in (result if type(result) is list else [result])
    ]


def test_torch_has_no_way_in_that_these_tests_miss():
    prefix, names = "_c10d_functional::", torch._C._dispatch_get_all_op_names()
    known = {*FUNCTIONAL, "irecv", "wait_tensor", "_wrap_tensor_autograd"}
    assert {name.removeprefix(prefix) for name in names if name.startswith(prefix)} <= known
    methods = {n for n, m in vars(dist.ProcessGroup).items() if "Work\n" in (m.__doc__ or "")}
    inherited = {n for n in methods if getattr(Group, n) == getattr(dist.ProcessGroup, n)}
    assert (len(methods) > 20, inherited) == (True, {"_end_coalescing"})


@pytest.mark.parametrize(("n", "backend"), [(1, "shm"), (3, "shm"), (2, "gloo")])
def test_every_functional_collective_is_counted_and_gives_what_gloo_gives(ranks, n, backend):
    names = [name for name in FUNCTIONAL if n > 1 or name not in ("isend", "batch_p2p_ops")]

    def work(rank):
        counts = {}
        with stock_group() as stock:
            for op in names:
                with meter.recording() as counted:
                    ours = functional_result(op, dist.group.WORLD)
                    assert ours == functional_result(op, stock), op
                counts[op] = counted.payload_bytes
        return counts

    counts = ranks(n, work, backend=backend)[0]
    assert counts == dict.fromkeys(counts, 8 * n * (n > 1))


def test_all_gather_into_tensor_out_is_delayed(ranks):
    def work(rank):
        with emulation.over(Link(1e9, 0.05)):
            start = time.time()
            functional_result("all_gather_into_tensor_out", dist.group.WORLD)
            return time.time() - start

    assert min(ranks(2, work)) > 0.0499


def test_a_compiled_graph_may_wait_for_an_eager_collective(ranks):
    def work(rank):
        time.sleep(0.1 * rank)
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(tensor := torch.tensor(rank + 1.0), async_op=True)
            return functional.wait_tensor(tensor).item()

    assert ranks(2, work) == [3, 3]


@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_reduce_scatter_takes_uneven_parts_and_counts_those_that_leave(ranks, n, backend):
    sizes = [SLOT_BYTES + 3, 0, 1000][:n]

    def work(rank):
        parts = torch.arange(float(sum(sizes))).mul(rank + 1).split(sizes)
        with meter.recording() as counted:
            dist.reduce_scatter(output := torch.empty(sizes[rank]), list(parts))
        assert output.equal(parts[rank] / (rank + 1) * (n * (n + 1) // 2))
        return [kind for kind, *_ in counted.operations], counted.wire_bytes

    expected = [(["reduce_scatter"], 4 * (sum(sizes) - size)) for size in sizes]
    assert ranks(n, work, backend=backend) == expected


def test_on_gloo_a_reduce_scatter_sends_what_is_counted(ranks):
    def written():
        lines = Path("/proc/self/io").read_text().splitlines()
        return int(dict(line.split(":") for line in lines)["wchar"])

    def work(rank):
        before = written()
        with meter.recording() as counted:
            dist.reduce_scatter_tensor(torch.empty(10**5), torch.ones(3 * 10**5))
        dist.barrier()
        return (written() - before) / counted.wire_bytes

    assert ranks(3, work, backend="gloo") == pytest.approx([1] * 3, rel=0.01)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_reduce_scatter_adds_half_precision_in_float32(ranks, backend):
    def work(rank):
        given = torch.full((3,), 32_000.0 + 8000 * rank, dtype=torch.float16)
        dist.reduce_scatter_tensor(output := given.new_empty(1), given, dist.ReduceOp.AVG)
        return output.item()

    assert ranks(3, work, backend=backend) == [40_000] * 3


def test_checkpoints_in_a_group_of_one(ranks, tmp_path):
    def work(rank):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

        model, state = torch.nn.Linear(1, 1, bias=False), {"weight": torch.zeros(1, 1)}
        dcp.async_save({"weight": torch.tensor([[7.0]])}, checkpoint_id=tmp_path).result()
        dcp.load(state, checkpoint_id=tmp_path)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, state, options=options)
        return model.weight.item()

    assert ranks(1, work) == [7]


@pytest.mark.parametrize("n", [1, 2])
def test_a_group_answers_what_a_stock_one_does(ranks, n):
    def answers(group):
        group.set_timeout(timedelta(seconds=77))
        group.get_group_store().set("key", "value")
        group.monitored_barrier()
        handle = group.allreduce(torch.ones(1))
        handle.wait()
        devices = sorted(device.type for device in group._device_types)
        timeout = group._get_backend(torch.device("cpu")).options._timeout
        return devices, timeout, group._has_hooks(), handle.is_success(), handle.result()

    def work(rank):
        # The helper behind `init_process_group` takes this too, and here it needs no GPU.
        ours = dist.new_group(device_id=torch.device("cuda", 0))
        with stock_group() as stock:
            assert answers(ours) == answers(stock)
        with pytest.raises(NotImplementedError, match="new_group"):
            ours.split_group([0])
        with pytest.raises(ValueError, match="allreduce_coalesced"):
            ours.allreduce([torch.ones(1), torch.ones(1)])
        dist.destroy_process_group(ours)

    ranks(n, work)


def test_a_failed_handle_says_so(ranks):
    def work(rank):
        handle = dist.all_reduce(torch.ones(2 + rank), async_op=True)
        with pytest.raises(RuntimeError):
            handle.wait()
        return handle.is_success(), "different collectives" in str(handle.exception())

    assert ranks(2, work) == [(False, True)] * 2


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_control_messages_follow_the_group_s_timeout(ranks, backend):
    def work(rank):
        group = dist.new_group(timeout=timedelta(hours=1))
        group.control.barrier().wait()
        group.set_timeout(timedelta(seconds=0.1))
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"(?i)timed out"):
                group.control.barrier().wait()
        dist.barrier()
        dist.destroy_process_group(group)

    ranks(2, work, backend=backend)


def test_another_backend_in_the_same_group_is_refused(ranks):
    def work(rank):
        for names in ("cpu:aggbench,cuda:nccl", "cuda:aggbench,cpu:gloo"):
            with pytest.raises(InputError, match=r"cannot share a group with (nccl|gloo)"):
                dist.new_group(backend=names)
        group = dist.new_group(backend="cpu:aggbench,cuda:aggbench")
        dist.all_reduce(total := torch.tensor(rank + 1), group=group)
        dist.destroy_process_group(group)
        return int(total)

    assert ranks(2, work) == [3, 3]
