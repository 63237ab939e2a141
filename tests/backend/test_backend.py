"""What the aggbench backend promises beyond stock gloo."""

import math
import shutil
import subprocess
import sys
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import aggbench
from aggbench.backend import meter
from aggbench.backend.shm.reducers import reducer
from aggbench.errors import InputError
from aggbench.launcher import rendezvous

both = pytest.mark.parametrize("backend", ["shm", "gloo"])


@pytest.mark.parametrize("n", [2, 3])
def test_half_precision_is_added_up_in_float32(ranks, n):
    def work(rank):
        tensor = torch.full((3000,), 40_000.0, dtype=torch.float16)
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        return set(tensor.tolist())

    assert ranks(n, work) == [{40_000.0}] * n


@pytest.mark.parametrize("op", ["MIN", "MAX"])
def test_min_and_max_keep_a_nan(ranks, op):
    def work(rank):
        tensor = torch.ones(3)
        tensor[rank] = math.nan
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
        return bool(tensor.isnan().all())

    assert all(ranks(3, work))


@both
def test_strided_tensors_keep_their_strides_and_reduce_rightly(ranks, backend):
    def work(rank):
        base = torch.arange(24.0).view(4, 6) * (rank + 1)
        expected = base.clone()
        expected[:, ::2] = torch.arange(24.0).view(4, 6)[:, ::2] * 2
        dist.all_reduce(base[:, ::2], dist.ReduceOp.AVG, async_op=True).wait()
        assert torch.equal(base, expected)
        mixed = torch.arange(6.0).view(2, 3)
        mixed = mixed.T.contiguous().T if rank else mixed
        dist.all_reduce(mixed)
        assert torch.equal(mixed, 3 * torch.arange(6.0).view(2, 3))

    ranks(3, work, backend=backend)


@both
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_any_dtype_can_be_moved(ranks, backend):
    def work(rank):
        for dtype in (torch.int16, torch.float8_e4m3fn, torch.bool):
            output = torch.zeros(3, 2).to(dtype)
            options = dist.distributed_c10d.AllgatherOptions()
            dist.group.WORLD._allgather_base(
                output, torch.tensor([rank % 2, 1]).to(dtype), options
            ).wait()
            assert output.float().tolist() == [[0, 1], [1, 1], [0, 1]]
        parts = [torch.empty(peer) for peer in range(3)]
        dist.all_to_all(parts, [torch.full((rank,), float(peer)) for peer in range(3)])
        assert [part.tolist() for part in parts] == [[rank] * peer for peer in range(3)]

    ranks(3, work, backend=backend)


MISMATCHES = {
    "size": lambda odd: dist.all_reduce(torch.ones(5 + odd)),
    "dtype": lambda odd: dist.all_reduce(torch.ones(4, dtype=torch.int32 if odd else None)),
    "op": lambda odd: dist.all_reduce(
        torch.ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM
    ),
    "op for gloo": lambda odd: dist.all_reduce(
        torch.ones(4, dtype=torch.int32), dist.ReduceOp.BOR if odd else dist.ReduceOp.SUM
    ),
    "kind": lambda odd: dist.barrier() if odd else dist.all_reduce(torch.ones(4)),
    "root": lambda odd: dist.broadcast(torch.ones(4), int(odd)),
    "broadcast": lambda odd: dist.broadcast(torch.ones(4 + odd), 0),
    "gather": lambda odd: dist.all_gather(list(torch.ones(3, 4 + odd)), torch.ones(4 + odd)),
}


@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_different_calls_are_an_error_on_every_rank(ranks, mismatch):
    def work(rank):
        with pytest.raises(RuntimeError, match=r"different collectives.*rank 2: "):
            MISMATCHES[mismatch](rank == 2)
        after = torch.tensor([float(rank)])
        dist.all_reduce(after)
        return after.item()

    assert ranks(3, work) == [3.0] * 3


def test_a_message_of_another_size_is_an_error(ranks):
    def work(rank):
        if rank == 0:
            return dist.send(torch.ones(3), 1)
        with pytest.raises(RuntimeError, match="rank 0 sent 12 bytes, but rank 1 expects 16"):
            dist.recv(torch.empty(4), 0)

    ranks(2, work)


@both
def test_the_meter_counts_bytes_and_waiting(ranks, backend, tmp_path):
    def work(rank):
        with meter.recording() as counted:
            (tmp_path / str(rank)).touch()
            while rank == 0 and not (tmp_path / "1").exists():
                time.sleep(0.01)
            time.sleep(0.4 if rank == 0 else 0)
            dist.all_reduce(torch.ones(300), async_op=True).get_future().wait()
            dist.all_gather(list(torch.ones(3, 10)), torch.ones(10))
            dist.broadcast(torch.ones(25), 0)
            dist.all_to_all_single(torch.ones(30), torch.ones(30))
            if rank < 2:
                dist.recv(torch.ones(7), 0) if rank else dist.send(torch.ones(7), 1)
        return counted

    first, second, _ = ranks(3, work, backend=backend)
    assert first.payload_bytes == 1200 + 40 + 100 + 120 + 28
    assert first.wire_bytes == pytest.approx(1600 + 80 + 100 + 80 + 28)
    assert second.wire_bytes == pytest.approx(1600 + 80 + 80)
    assert second.blocked_s > 0.1


@pytest.mark.parametrize(
    ("backend", "call", "message"),
    [
        ("shm", "all_reduce", r"timed out after 2 s.*waiting for rank 1\b"),
        ("shm", "recv", r"timed out after 2 s.*waiting for rank 1\b"),
        ("gloo", "all_reduce", r"rank [02] failed.*Timed out"),
    ],
)
def test_a_timeout_names_the_missing_rank_or_a_waiting_one(backend, call, message):
    def work(rank):
        dist.all_reduce(torch.ones(1))
        if rank != 1:
            dist.all_reduce(torch.ones(1)) if call == "all_reduce" else dist.recv(torch.ones(1), 1)

    reducer(torch.float32, "sum")  # To compile it would take the ranks a part of their time.
    with pytest.raises(RuntimeError, match=message):
        aggbench.launch(work, 3, backend=backend, timeout=2)


def test_a_rank_that_leaves_is_noticed_before_the_timeout():
    def work(rank):
        if rank == 1:
            return dist.destroy_process_group()
        dist.barrier()

    with pytest.raises(RuntimeError, match="rank 1 exited or left the group"):
        aggbench.launch(work, 2, backend="shm", timeout=60)


def test_without_a_dev_shm_it_falls_back(ranks, tmp_path):
    def work(rank):
        with (
            mock.patch("aggbench.backend.shm.segment._DIRECTORY", str(tmp_path / "missing")),
            mock.patch("aggbench.backend.group.preference", "auto"),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            group = dist.new_group()
        dist.all_reduce(tensor := torch.tensor(rank + 1), group=group)
        said = ["aggbench is using gloo" in str(each.message) for each in caught]
        dist.destroy_process_group(group)
        return group.shares_memory, int(tensor), said

    assert ranks(2, work) == [(False, 3, [True]), (False, 3, [])]


@pytest.mark.parametrize(
    ("asked", "gpus", "chosen"),
    [("auto", 0, "auto"), ("auto", 1, "auto"), ("auto", 2, "nccl"), ("Gloo", 2, "gloo")],
)
def test_choice_of_backend(asked, gpus, chosen):
    assert rendezvous.choose_backend(asked, 2, gpus) == chosen


def test_nccl_needs_a_gpu_for_each_rank():
    with pytest.raises(InputError, match="a GPU for each of the 2 ranks"):
        rendezvous.choose_backend("nccl", 2, 1)


PROGRAM = """
import os, sys, torch, torch.distributed as dist, aggbench
from aggbench.backend.default_group import backend_of

def work(rank):
    tensor = torch.ones(30_000_000)
    dist.all_reduce(tensor)
    return backend_of(), tensor.unique().item()

if __name__ == "__main__":
    for size in sys.argv[1:]:
        os.system(f"mount -t tmpfs -o size={size} tmpfs /dev/shm")
        print(size, aggbench.launch(work, 2), flush=True)
    try:
        aggbench.launch(work, 2, backend="shm")
    except ValueError as error:
        print(error)
"""


def test_a_small_dev_shm_works_and_a_full_one_falls_back(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = ["unshare", "-rm", sys.executable, tmp_path / "program.py", "64m", "4k"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "64m [('shm', 2.0), ('shm', 2.0)]" in done.stdout
    assert "4k [('gloo', 2.0), ('gloo', 2.0)]" in done.stdout
    assert "No space left on device. Use the backend gloo or auto" in done.stdout
    assert done.stderr.count("aggbench is using gloo, since") == 1


UNDER_TORCHRUN = """
import os, torch, torch.distributed as dist, aggbench, aggbench.comm
for join in (aggbench.init, lambda: dist.init_process_group("aggbench")):
    join()
    tensor = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(tensor)
    os.write(1, f"{dist.group.WORLD.shares_memory} {tensor.item()}\\n".encode())
    dist.destroy_process_group()
"""


def test_init_and_the_registered_name_under_torchrun(tmp_path, torchrun):
    (tmp_path / "program.py").write_text(UNDER_TORCHRUN)
    assert torchrun(tmp_path / "program.py").splitlines() == ["True 3.0"] * 4


def test_the_root_of_a_reduce_or_a_gather_sends_nothing(ranks):
    def work(rank):
        with meter.recording() as counted:
            dist.reduce(torch.ones(10), 0)
            dist.gather(torch.ones(5), None if rank else list(torch.ones(2, 5)), 0)
        return counted.wire_bytes

    assert ranks(2, work) == [0, 60]
