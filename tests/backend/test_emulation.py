"""A busy machine can only make an operation later, so these tests set lower bounds."""

import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import aggbench
from aggbench.backend import emulation, hosts, meter
from aggbench.network import Cluster, Link
from aggbench.network.replay import Lane
from tests.training.loops import flat, loss_of, network

# 10,000 floats take 20 ms.
LINK, SIZE, TRANSFER_S, LATENCY_S = Link(16e6, 0.005), 10_000, 0.02, 0.005
backends = pytest.mark.parametrize("backend", ["shm", "gloo"])


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 8)), min_size=1, max_size=8))
def test_a_lane_gives_each_transfer_the_first_free_slots(transfers):
    lane, taken = Lane(), set()
    for start, length in transfers:
        slots = [slot for slot in range(start, 200) if slot not in taken][:length]
        taken.update(slots)
        assert lane.book(start, length) == slots[-1] + 1


def since_the_last(ranks_times):
    """From when the last rank began to when the first ended."""
    starts, ends = zip(*ranks_times, strict=True)
    return min(ends) - max(starts)


@backends
def test_collectives_are_right_and_last_as_on_a_ring(ranks, backend):
    def work(rank):
        mine, rows, times = torch.full((SIZE,), float(rank)), torch.empty(3, SIZE), []
        calls = [
            lambda: dist.all_gather(list(rows), mine),
            lambda: dist.all_reduce(mine),
            lambda: dist.broadcast(rows[2], 2),
            lambda: [w.wait() for w in [dist.all_reduce(r, async_op=True) for r in rows]],
        ]
        with emulation.over(LINK):
            for call in calls:
                time.sleep(0.02 * rank)
                start = time.time()
                call()
                times.append((start, time.time()))
        assert (mine.unique().tolist(), rows[:, -1].tolist()) == ([3], [0, 3, 6])
        return times

    reduce_s = 4 / 3 * TRANSFER_S + 4 * LATENCY_S
    least = [2 * (TRANSFER_S + LATENCY_S), reduce_s, TRANSFER_S + 2 * LATENCY_S, 3 * reduce_s]
    for times, seconds in zip(
        zip(*ranks(3, work, backend=backend), strict=True), least, strict=True
    ):
        assert since_the_last(times) > 0.999 * seconds


@backends
def test_transfers_share_the_link_in_each_direction(ranks, backend):
    def work(rank):
        rows, times = torch.full((3, SIZE), float(rank)), []
        with emulation.over(LINK):
            for hub_sends in (True, False):
                dist.barrier()
                start, call = time.time(), dist.isend if hub_sends == (rank == 0) else dist.irecv
                for each in [call(rows[peer], peer) for peer in ([0] if rank else [1, 2])]:
                    each.wait()
                times.append((start, time.time()))
            sender = dist.recv(rows[0]) if rank == 0 else rank == 2 and dist.send(rows[1], 0)
        return times, rows[:, 0].tolist(), sender

    (hub, rows, sender), (first, _, _), (second, received, _) = ranks(3, work, backend=backend)
    assert (rows, received, sender) == ([2, 0, 0], [0, 2, 2], 2)
    assert second[0][1] - hub[0][0] > 0.999 * (2 * TRANSFER_S + LATENCY_S)
    assert hub[1][1] - min(first[1][0], second[1][0]) > 0.999 * (2 * TRANSFER_S + LATENCY_S)


def test_an_asynchronous_operation_ends_while_the_rank_does_something_else(ranks):
    def work(rank):
        with emulation.over(Link(1e6)):
            pending = dist.all_reduce(torch.ones(SIZE), async_op=True)
            at_first = pending.is_completed()
            while not pending.is_completed():
                time.sleep(0.01)
        return at_first

    assert False in ranks(2, work)


def test_the_time_between_polls_is_communication(ranks):
    def work(rank):
        with meter.recording() as counted:
            pending = dist.irecv(torch.ones(1), 1) if rank == 0 else None
            for _ in range(5 if pending else 0):
                assert not pending.is_completed()
                time.sleep(0.02)
        dist.barrier()  # Only now is the message sent.
        pending.wait() if pending else dist.send(torch.ones(1), 0)
        return counted.blocked_s

    assert ranks(2, work)[0] > 0.05


def test_ddp_and_pytorchs_hook_give_what_they_give_without_a_link(ranks):
    def work(rank, link):
        ddp = DistributedDataParallel(network(), bucket_cap_mb=0.001)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        with emulation.over(link):
            for step in range(4):
                loss_of(ddp, step).backward()
                torch.optim.SGD(ddp.parameters(), 0.1).step()
        return flat(ddp).tolist()

    assert ranks(3, work, Link(1e8, 1e-3)) == ranks(3, work, None)


def test_launch_takes_a_link_but_not_with_nccl():
    def work(rank):
        start = time.time()
        dist.all_reduce(torch.ones(SIZE))
        return start, time.time()

    assert since_the_last(aggbench.launch(work, 2, link="16mbit,5ms")) > 0.999 * (TRANSFER_S + 0.01)
    with pytest.raises(ValueError, match="cannot be emulated on NCCL"):
        aggbench.launch(work, 2, backend="nccl", link="1gbit")
    with pytest.raises(ValueError, match="100mbit, or 100MB/s"):
        aggbench.init(link="100mb")


@pytest.mark.parametrize(
    ("given", "backend", "costed"),
    [(None, "auto", "shm"), (None, "gloo", "gloo"), (None, "nccl", "nccl"), ("shm", "gloo", "shm")],
)
def test_the_transport_is_the_backends_unless_one_is_given(given, backend, costed):
    cluster = Cluster.parse(ranks_per_host=2, transport=given)
    assert emulation.on_backend(cluster, backend).transport == costed


def test_a_second_init_has_its_own_transport_and_steps_its_stragglers_once():
    def work(rank):
        for _ in range(2):
            dist.destroy_process_group()
            aggbench.init(link="1gbit", stragglers="1%", straggler_seed=3, transport="ring")
        torch.optim.SGD([torch.ones(1)]).step()
        port = emulation.active
        return port.cluster.transport, port.cluster.seed, port.straggler._step

    assert aggbench.launch(work, 1) == [("ring", 3, 1)]


def test_a_hosts_ranks_share_its_link_on_different_groups(ranks):
    def work(rank):
        across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        with emulation.over(Cluster(Link(16e6), ranks_per_host=2)):
            found = hosts.of_ranks(None)
            start = time.time()
            dist.all_reduce(torch.ones(SIZE), group=across)
            end = time.time()
        dist.destroy_process_group(across)
        return found, start, end

    found, starts, ends = zip(*ranks(4, work), strict=True)
    assert found[0] == [0, 0, 1, 1]
    assert max(ends) - min(starts) > 0.999 * 2 * TRANSFER_S
