"""One suite for shared memory, the counting gloo backend and stock gloo."""

import time
from itertools import product

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from aggbench.backend.shm.collectives import SLOT_BYTES
from aggbench.backend.shm.reducers import reducer

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8]
CHUNK = SLOT_BYTES // 4
SIZES = [0, 1, 31, 1000, CHUNK - 33, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK + 7, 600_001]


def data(rank, size, dtype=torch.float32):
    """Small integers, so that every order of reduction is exact in every dtype."""
    generator = torch.Generator().manual_seed(1000 * size + rank)
    return torch.randint(0, 5, (size,), generator=generator).to(dtype)


def stacked(size, dtype=torch.float32):
    return torch.stack([data(rank, size, dtype) for rank in range(dist.get_world_size())])


def test_all_reduce_for_every_dtype_and_op(everywhere):
    def work(rank):
        references = {"SUM": torch.sum, "PRODUCT": torch.prod, "MIN": torch.amin, "MAX": torch.amax}
        for dtype, op in [*product(DTYPES, references)][rank :: dist.get_world_size()]:
            reducer(dtype, op.lower())  # Each rank compiles some, for all.
        dist.barrier()
        for dtype in DTYPES:
            for op, reference in references.items():
                tensor = data(rank, 2500, dtype)
                dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
                assert torch.equal(tensor, reference(stacked(2500, torch.float64), 0).to(dtype))

    everywhere(work)


def test_complex_boolean_and_bitwise_reductions(everywhere):
    def work(rank):
        n = dist.get_world_size()
        number = torch.tensor([rank + 1j])
        flags = torch.tensor([rank == 0, False, True])
        bits = torch.tensor([1 << rank])
        dist.all_reduce(number)
        dist.all_reduce(flags, dist.ReduceOp.MAX)
        dist.all_reduce(bits, dist.ReduceOp.BOR)
        assert number.item() == sum(range(n)) + n * 1j
        assert flags.tolist() == [True, False, True]
        assert bits.item() == 2**n - 1

    everywhere(work)


def test_sizes_around_chunk_boundaries(everywhere):
    def work(rank):
        n = dist.get_world_size()
        for size in SIZES:
            total, copy = data(rank, size), data(rank, size)
            parts = [torch.empty(size) for _ in range(n)]
            dist.all_reduce(total)
            dist.all_gather(parts, data(rank, size))
            dist.broadcast(copy, n - 1)
            assert torch.equal(total, stacked(size).sum(0))
            assert torch.equal(torch.stack(parts), stacked(size))
            assert torch.equal(copy, data(n - 1, size))

    everywhere(work)


@given(sizes=st.lists(st.integers(0, 2 * CHUNK), min_size=1, max_size=6), n=st.sampled_from([2, 3]))
def test_coalesced_tensors_reduce_as_if_joined(ranks, sizes, n):
    def work(rank):
        tensors = [data(rank, size) for size in sizes]
        dist.group.WORLD.allreduce_coalesced(tensors).wait()
        for tensor, size in zip(tensors, sizes, strict=True):
            assert torch.equal(tensor, stacked(size).sum(0))

    ranks(n, work)


def test_results_are_bit_identical_on_all_ranks_and_runs(everywhere):
    def work(rank):
        results = []
        for dtype in FLOATS:
            tensor = torch.randn(200_003, generator=torch.Generator().manual_seed(rank)).to(dtype)
            dist.all_reduce(tensor)
            results.append(tensor.double())
        return torch.cat(results)

    first, *others = everywhere(work) + everywhere(work)
    assert all(torch.equal(first, other) for other in others)


def test_all_to_all_with_uneven_parts(everywhere):
    def work(rank):
        n = dist.get_world_size()
        for scale in (1, 70_000):
            sends = [data(rank, scale * (rank + 2 * peer)) for peer in range(n)]
            expected = [data(peer, scale * (peer + 2 * rank)) for peer in range(n)]
            output = torch.empty(sum(map(len, expected)))
            sizes = [*map(len, expected)], [*map(len, sends)]
            dist.all_to_all_single(output, torch.cat(sends), *sizes)
            assert torch.equal(output, torch.cat(expected))

    everywhere(work)


def test_rooted_and_scattering_collectives(everywhere):
    def work(rank):
        n = dist.get_world_size()
        total, part, share = data(rank, 9), torch.empty(9), torch.empty(9)
        parts = [torch.empty(9) for _ in range(n)] if rank == 1 else None
        dist.reduce(total, 1)
        dist.gather(data(rank, 9), parts, 1)
        dist.scatter(part, list(stacked(9)) if rank == 1 else None, 1)
        dist.reduce_scatter(share, list(stacked(9) + rank))
        assert torch.equal(part, data(rank, 9))
        assert torch.equal(share, n * data(rank, 9) + sum(range(n)))
        if rank == 1:
            assert torch.equal(total, stacked(9).sum(0))
            assert torch.equal(torch.stack(parts), stacked(9))

    everywhere(work)


def test_objects(everywhere):
    def work(rank):
        gathered, sent = [None] * dist.get_world_size(), [{"from": rank}]
        dist.all_gather_object(gathered, "é" * rank)
        dist.broadcast_object_list(sent, 1)
        return gathered, sent

    expected = (["é" * rank for rank in range(everywhere.size)], [{"from": 1}])
    assert everywhere(work) == [expected] * everywhere.size


def test_barrier_waits_for_the_last_rank(everywhere):
    def work(rank):
        time.sleep(0.2 if rank == 1 else 0)
        arrived = time.monotonic()
        dist.barrier()
        return arrived, time.monotonic()

    arrivals, departures = zip(*everywhere(work), strict=True)
    assert min(departures) >= max(arrivals)


def test_asynchronous_collectives_mix_with_blocking_ones(everywhere):
    def work(rank):
        tensors = [data(rank, size) for size in SIZES]
        handles = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        dist.barrier()
        doubled = handles[-1].get_future().then(lambda future: future.value()[0] * 2)
        for handle, tensor in zip(handles[::-1], tensors[::-1], strict=True):
            handle.wait()
            assert handle.is_completed()
            assert torch.equal(tensor, stacked(len(tensor)).sum(0))
        assert torch.equal(doubled.wait(), tensors[-1] * 2)

    everywhere(work)


def test_neighbours_exchange_both_ways(everywhere):
    def work(rank):
        n = dist.get_world_size()
        for size in SIZES[1:]:
            received = torch.empty(size)
            calls = [
                dist.P2POp(dist.isend, data(rank, size), (rank + 1) % n),
                dist.P2POp(dist.irecv, received, (rank - 1) % n),
            ]
            for handle in dist.batch_isend_irecv(calls):
                handle.wait()
            assert torch.equal(received, data((rank - 1) % n, size))

    everywhere(work)


def test_messages_match_by_tag_and_keep_their_order(everywhere):
    def work(rank):
        messages = [(5, 400_000), (5, 400_001), (7, 3)]
        if rank == 0:
            for handle in [dist.isend(data(0, size), 1, tag=tag) for tag, size in messages]:
                handle.wait()
        if rank == 1:
            for tag, size in [messages[2], *messages[:2]]:
                received = torch.empty(size)
                dist.recv(received, 0, tag=tag)
                assert torch.equal(received, data(0, size))

    everywhere(work)


def test_receive_from_any_rank(everywhere):
    def work(rank):
        if rank:
            return dist.send(torch.tensor([10 * rank]), 0)
        value = torch.zeros(1, dtype=torch.int64)
        return sorted((dist.recv(value), value.item()) for _ in range(dist.get_world_size() - 1))

    assert everywhere(work)[0] == [(rank, 10 * rank) for rank in range(1, everywhere.size)]


def test_a_send_goes_on_while_its_rank_waits_in_a_collective(everywhere):
    def work(rank):
        tensor = data(rank, 2_000_000)
        handle = dist.isend(tensor, 1) if rank == 0 else None
        if rank == 1:
            dist.recv(tensor, 0)
            assert torch.equal(tensor, data(0, 2_000_000))
        dist.barrier()
        if handle:
            handle.wait()

    everywhere(work)


def test_subgroups(everywhere):
    def work(rank):
        last = dist.get_world_size() - 1
        ends, alone = dist.new_group([0, last]), dist.new_group([1])
        tensor, copy = torch.tensor([rank + 1.0]), torch.tensor([rank])
        if rank in (0, last):
            dist.all_reduce(tensor, group=ends)
            dist.broadcast(copy, last, group=ends)
            assert (tensor.item(), copy.item()) == (last + 2, last)
            dist.destroy_process_group(ends)
        if rank == 1:
            gathered = [torch.empty(1)]
            dist.all_gather(gathered, tensor, group=alone)
            assert torch.equal(gathered[0], tensor)

    everywhere(work)


def test_sparse_all_reduce(everywhere):
    def work(rank):
        tensor = torch.eye(4)[rank].to_sparse()
        dist.all_reduce(tensor)
        return tensor.to_dense().tolist()

    expected = [float(index < everywhere.size) for index in range(4)]
    assert everywhere(work) == [expected] * everywhere.size


@pytest.mark.parametrize("hook", [None, "fp16", "powersgd"])
def test_stock_ddp_matches_one_process(everywhere, hook):
    if hook == "powersgd" and everywhere.backend != "shm":
        pytest.skip("PyTorch's PowerSGD hook orders its collectives by chance on gloo")

    def work(rank):
        def build():
            torch.manual_seed(0)
            layers = torch.nn.Linear(40, 300), torch.nn.Tanh(), torch.nn.Linear(300, 40)
            return torch.nn.Sequential(*layers)

        model, reference = DistributedDataParallel(build(), bucket_cap_mb=0.01), build()
        if hook == "fp16":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        if hook == "powersgd":
            state = powerSGD_hook.PowerSGDState(None, 8, start_powerSGD_iter=2)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        batches = torch.randn(dist.get_world_size(), 1, 40)
        reference(batches).square().mean().backward()
        for _ in range(4):
            model.zero_grad()
            model(batches[rank]).square().mean().backward()
        tolerance = {"atol": 1e-3, "rtol": 0} if hook else {}
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(ours.grad, theirs.grad, **tolerance)

    everywhere(work)
