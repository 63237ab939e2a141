"""PyTorch's own tests of a backend, on three CPU ranks."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

# `dist.monitored_barrier` raises unless the backend's name is gloo, before it calls the group.
ASK_FOR_GLOO_BY_NAME = {
    "test_monitored_barrier_failure_order",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_subgroup",
    "test_monitored_barrier_wait_all_ranks",
}
TRANSPORTS = ("shm", "gloo")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each transport's process and file. They run together, since the suite mostly sleeps."""
    folder, script = tmp_path_factory.mktemp("suite"), Path(__file__).with_name("torch_suite.py")
    with ExitStack() as stack:
        started = {}
        for transport in TRANSPORTS:
            path = folder / f"{transport}.json"
            log = stack.enter_context(path.with_suffix(".log").open("w"))
            command = [sys.executable, script, transport, path]
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)
            started[transport] = process, path
        yield started


@pytest.mark.timeout(900)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_distributed_test_passes(runs, transport):
    process, path = runs[transport]
    assert process.wait() == 0, path.with_suffix(".log").read_text()[-4000:]
    outcomes = json.loads(path.read_text())
    others = {name: said for name, said in outcomes.items() if said not in ("passed", "skipped")}
    expected = "refused by name; by the group's method, passed"
    assert others == dict.fromkeys(ASK_FOR_GLOO_BY_NAME, expected)
    assert [*outcomes.values()].count("passed") >= 110
