"""How supervisors part. Two of them are threads of this process, around one store on loopback."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from aggbench.errors import LostError
from aggbench.launcher import supervisor
from aggbench.launcher.job import Job


@pytest.fixture
def pair(monkeypatch, port):
    monkeypatch.setattr(supervisor, "_BEAT_S", 0.05)
    jobs = [Job("torchrun", rank, 2, address="127.0.0.1", port=port) for rank in (0, 1)]
    with ThreadPoolExecutor(2) as threads:
        yield *threads.map(supervisor.Cluster, jobs), threads


def test_one_that_is_interrupted_ends_the_other_and_no_thread_stays_at_the_store(pair):
    first, second, threads = pair
    leaving = threads.submit(first.leave, True)
    with pytest.raises(LostError, match="rank 0 was interrupted"):
        second.gather("never answered")
    second.leave(True)
    leaving.result()
    assert supervisor._STORE_THREAD not in [thread.name for thread in threading.enumerate()]


def test_an_interrupt_does_not_wait_for_a_frozen_master(pair):
    first, second, threads = pair
    thaw = threading.Event()
    second._store = mock.Mock(
        **{f"{name}.side_effect": lambda *_: thaw.wait() for name in ("set", "compare_set")}
    )
    second._store.multi_get.return_value = []
    try:
        threads.submit(second.leave, True).result(timeout=20)
        assert second._waiter.is_alive()
    finally:
        thaw.set()
        first.leave(True)


STUCK = f"""
import atexit, os, threading, aggbench_cli, aggbench.launcher.supervisor

class Late:
    def __del__(self, write=os.write):
        write(1, b"shutting down")

late = Late()
atexit.register(print, "cleaned up", end="")
name = {supervisor._STORE_THREAD!r}
threading.Thread(target=threading.Event().wait, name=name, daemon=True).start()
aggbench_cli.main(["compare", "missing.json"])
"""


def test_python_does_not_shut_down_under_a_thread_that_is_stuck_at_the_store():
    done = subprocess.run([sys.executable, "-c", STUCK], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (2, "cleaned up")
