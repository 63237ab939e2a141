"""Ranks that are threads of this process meet at a store on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from aggbench.launcher import meeting
from aggbench.launcher.job import Job


def meet(port, rank, size, timeout_s=30, **more):
    return meeting.meet(
        Job("srun", rank, size, address="127.0.0.1", port=port, **more), timeout_s, []
    )


def test_a_store_that_outlives_its_ranks_serves_a_restart_with_more(port):
    listener = socket.create_server(("127.0.0.1", port)).detach()
    agent = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener)
    prefixes = []
    with ThreadPoolExecutor(3) as threads:
        for size in (2, 3):
            late = [
                threads.submit(meet, port, rank, size, has_store=True) for rank in range(1, size)
            ]
            while size == 3 and not agent.check([f"{prefixes[0]}/members/2"]):
                assert not late[-1].done(), "it should be waiting, at the old meeting"
            met = [meet(port, 0, size, has_store=True), *(each.result() for each in late)]
            assert [each.placement.local_rank for each in met] == [*range(size)]
            prefixes += {each.prefix for each in met}
    assert len(prefixes) == len(set(prefixes)) == 2


def test_a_rank_does_not_join_another_job_on_its_port(port):
    with ThreadPoolExecutor() as threads:
        first = threads.submit(meet, port, 0, 2, id="7.0")
        with pytest.raises(ValueError, match=f"another job is at 127.0.0.1:{port}"):
            meet(port, 1, 2, id="8.0")
        assert meet(port, 1, 2, id="7.0").prefix == first.result().prefix


def test_a_port_that_is_taken_is_refused(port):
    with socket.create_server(("127.0.0.1", port)), pytest.raises(ValueError, match="free port"):
        meet(port, 0, 2)


@pytest.mark.parametrize(
    ("rank", "missing"), [(0, "rank 1"), (1, r"the master at 127.0.0.1:\d+ \(Connection refused")]
)
def test_a_wait_says_whom_it_is_for(port, monkeypatch, rank, missing):
    monkeypatch.setattr(meeting, "_WARN_AFTER_S", 0)
    with (
        pytest.warns(UserWarning, match=f"still waiting for {missing}"),
        pytest.raises(ValueError, match=f"that srun has started waited 1 s for {missing}"),
    ):
        meet(port, rank, 2, timeout_s=1)
