"""Commands that join a group of several hosts. All traffic stays on loopback or in namespaces."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
RUN = "run --model mine.py:tiny --iters 2 --warmup 1"


@pytest.fixture
def port():
    """It stays bound, so that no other test is given it, and the master can still listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def finished(commands, environments=({}, {})):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen([sys.executable, "-m", *command.split()], env=os.environ | more, **pipes)
        for command, more in zip(commands, environments, strict=True)
    ]
    try:
        return [(*each.communicate(timeout=120), each.returncode) for each in started]
    finally:
        for each in started:
            each.terminate()


def as_ranks(port, *commands):
    """With the variables that torchrun would set, but without waiting for it to start."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    return finished([f"aggbench {c}" for c in commands], [place | {"RANK": r} for r in "01"])


def saved():
    (path,) = Path("results").iterdir()
    return json.loads(path.read_text())


def test_two_torchrun_agents_and_a_case_that_fails_on_one(cli, port):
    launcher = f"torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
    command = f"-m aggbench {RUN} --strategy mine.py:Dies --strategy mine.py:Mean --no-baseline"
    first, second = finished([f"{launcher} --node-rank {host} {command}" for host in (0, 1)])
    assert ("2 ranks, 2 hosts" in first[0], second[0], first[2]) == (True, "", 1)
    dies, mean = saved()["cases"]
    assert dies["error"] == "rank 1 exited with status 9"
    assert (mean["status"], mean["backend"], mean["relative_error"] < 1e-6) == ("ok", "shm", True)
    assert [host["ranks"] for host in saved()["machine_info"]["hosts"]] == [[0], [1]]


def test_training_joins_too(cli, port):
    results = as_ranks(port, *["train --task mine.py:task --strategy allreduce --steps 4"] * 2)
    assert [status for _, _, status in results] == [0, 0], results
    assert saved()["cases"][0]["curve"][-1]["step"] == 4


def test_ranks_with_other_options_fail_at_once(cli, port):
    for _, errors, status in as_ranks(port, f"{RUN} --seed 1", f"{RUN} --seed 2"):
        assert "differ in --seed: rank 0 has 1, and rank 1 has 2" in errors
        assert status == 2


# Each host has its own processes too, so that nothing but the network joins them.
UNPLUGGING = f"""
import os, subprocess, sys, namespaces
namespaces.enter()
with namespaces.hosts(2, 1e9):
    place = dict(MASTER_ADDR="10.0.0.1", MASTER_PORT="29500", WORLD_SIZE="2")
    hosts = [
        subprocess.Popen(
            [*f"nsenter --net=/run/netns/h{{i}} unshare --pid --kill-child --mount-proc".split()]
            + [sys.executable, "-m", "aggbench", *"{RUN} --strategy mine.py:Hangs".split()],
            env=os.environ | place | dict(RANK=str(i)), stderr=subprocess.PIPE, text=True,
        )
        for i in (0, 1)
    ]
    try:
        while "[2/2]" not in (hosts[0].stderr.readline() or "[2/2]"):
            pass
        subprocess.run(["ip", "link", "set", "v1", "down"], check=True)
        for host in hosts:
            print(host.communicate(timeout=60)[1], "status", host.returncode)
    finally:
        for host in hosts:
            host.kill()
"""


def test_hosts_in_namespaces_use_the_network_and_outlive_its_loss(cli, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    if reason := __import__("namespaces").obstacle():
        pytest.skip(reason)
    environment = os.environ | {"PYTHONPATH": str(SCRIPTS)}
    done = subprocess.run(
        [sys.executable, "-c", UNPLUGGING], env=environment, capture_output=True, text=True
    )
    assert done.stdout.count("status 1") == 2, done.stdout + done.stderr
    assert "Error: rank 1 has stopped answering" in done.stdout
    assert "Error: the master, 10.0.0.1, has stopped answering" in done.stdout
    assert "Traceback" not in done.stdout
    (kept,) = saved()["cases"]
    assert (kept["status"], kept["backend"]) == ("ok", "gloo")
