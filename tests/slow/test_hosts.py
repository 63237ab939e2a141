"""Two ranks on each of two hosts, which are namespaces with nothing but a network between them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ELEMENTS = 2**20

HOSTS = """
import subprocess, sys, namespaces
namespaces.enter()
with namespaces.hosts(2, 1e10):
    agents = [
        subprocess.Popen(
            f"nsenter --net=/run/netns/h{i} unshare --pid --kill-child --mount-proc".split()
            + [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={i}"]
            + ["--master-addr=10.0.0.1", "--nproc-per-node=2", sys.argv[1]]
        )
        for i in (0, 1)
    ]
    try:
        sys.exit(max(agent.wait(170) for agent in agents))
    finally:
        for agent in agents:
            agent.kill()
"""

PROGRAM = f"""
import json, os, pathlib, torch, torch.distributed as dist, aggbench

def sent():
    dist.barrier()
    lines = pathlib.Path("/proc/net/dev").read_text().splitlines()[2:]
    dist.barrier()
    return torch.tensor([int(line.split()[9]) for line in sorted(lines, key=str.split)])

aggbench.init(timeout=120)
model, found = torch.nn.Linear({ELEMENTS // 1024}, 1024, bias=False), {{}}
for spec in ("allreduce", "hierarchical:between=(qsgd:bits=4)"):
    aggregate = aggbench.create(spec).agg_grad()
    for _ in range(2):
        model.weight.grad = torch.full_like(model.weight, dist.get_rank())
        before = sent()
        aggregate(model)
    found[spec] = [*(sent() - before).tolist(), (model.weight.grad - 1.5).abs().max().item()]
os.write(1, json.dumps([aggbench.comm.backend(), *found.values()]).encode() + b"\\n")
dist.barrier()
"""


def test_the_kernel_counts_one_model_on_a_host_s_link_or_an_eighth_and_none_on_loopback(
    tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    if reason := __import__("namespaces").obstacle():
        pytest.skip(reason)
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'scripts'}:{ROOT}"}
    environment.pop("GLOO_SOCKET_IFNAME", None)
    command = [sys.executable, "-c", HOSTS, tmp_path / "program.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("\n")) == (0, 4), done.stdout + done.stderr
    assert "aggbench is using gloo" not in done.stderr
    for backend, *cases in map(json.loads, done.stdout.splitlines()):
        assert backend == "shm+gloo"
        payloads = 4 * ELEMENTS, ELEMENTS / 2 + 4 * ELEMENTS / 512
        for (link, loopback, error), payload in zip(cases, payloads, strict=True):
            assert payload <= link < 1.1 * payload  # With TCP's headers and acknowledgements.
            assert loopback < 10_000
            assert error < 1e-5
