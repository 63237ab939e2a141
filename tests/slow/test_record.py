"""`training.record` over a link, under FSDP2, in a job that is killed, and in its example."""

import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import aggbench
from aggbench.backend import emulation
from aggbench.network import Link
from aggbench.training import AggregatingOptimizer, attach, record
from tests.training import sharded
from tests.training.test_record import case_of, train

pytestmark = pytest.mark.timeout(300)


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, data):
        return data.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(0.15)
        return gradient


def over_a_link(rank, folder):
    """A large layer's all-reduce takes 80 ms, and a small one's gradient comes 150 ms later."""
    for way in ("hook", "stock", "explicit"):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2**17))
        model[0].register_forward_hook(lambda _, __, output: SlowBackward.apply(output))
        optimizer, strategy = torch.optim.SGD(model.parameters(), 0), aggbench.create("allreduce")
        if way != "explicit":
            model = DistributedDataParallel(model, bucket_cap_mb=0.1)
        if way == "hook":
            attach(model, strategy, bucket_mb=0.1)
        link = emulation.over(Link(8 * 12 * 2**17 / 0.08))
        with link, record(folder / f"{way}.json", model, optimizer) as recorder:
            for _ in range(5):
                model(torch.ones(2)).sum().backward()
                if way == "explicit":
                    strategy.agg_grad()(model)
                optimizer.step()
                with recorder.paused():
                    dist.all_reduce(torch.zeros(1000))


def test_waiting_leaves_out_what_the_backward_pass_hides(ranks, tmp_path):
    ranks(2, over_a_link, tmp_path)
    cases = {path.stem: case_of(path) for path in tmp_path.iterdir()}
    waits_s = {way: min(row["waiting_s"] for row in c["history"][1:]) for way, c in cases.items()}
    assert waits_s["explicit"] > 0.07  # Like the other bounds, it rests on a sleep.
    for case in cases.values():
        assert all(row["step_s"] - row["waiting_s"] > 0.14 for row in case["history"])
    assert cases["stock"]["wire_bytes"] == 12 * 2**17 + 24
    assert cases["explicit"]["allreduce_s"] > 0.07
    assert cases["explicit"]["emulated"]


ENDLESS = """
import sys, time, torch, aggbench
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
aggbench.training.record(sys.argv[1], model, optimizer)
for _ in range(20):
    optimizer.step()
time.sleep(100)
"""


def test_a_killed_job_keeps_its_steps_and_a_restart_keeps_its_file(tmp_path):
    path = tmp_path / "run.json"
    with subprocess.Popen([sys.executable, "-c", ENDLESS, path]) as job:
        try:
            while job.poll() is None and '"recorded_steps": 20' not in (
                path.read_text() if path.exists() else ""
            ):
                time.sleep(0.1)
        finally:
            os.kill(job.pid, signal.SIGKILL)
    saved = path.read_bytes()
    train(0, "wrapper", "topk", path)
    assert path.read_bytes() == saved
    assert (case_of(path)["status"], case_of(path)["closed"]) == ("ok", False)
    assert case_of(tmp_path / "run-2.json")["recorded_steps"] == 14


def under_fsdp(rank, folder):
    for way, spec in [("attach", "topk"), ("wrapper", "localsgd:period=2"), ("all", "bf16")]:
        weights = []
        for path in (folder / f"{way}.json", None):
            mesh = sharded.mesh_of(1 if way == "all" else 2)
            model = sharded.shard(sharded.Network(), mesh["shard"])
            replicas = None if way == "all" else mesh["replicate"].get_group()
            strategy = aggbench.create(spec, group=replicas)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            if way == "wrapper":
                optimizer = AggregatingOptimizer(optimizer, model, strategy)
            else:
                attach(model, strategy, bucket_mb=sharded.BUCKET_MB)
            with record(path, model, optimizer, error_every=2) if path else nullcontext():
                for step in range(8):
                    optimizer.zero_grad()
                    sharded.loss_of(model, step).backward()
                    optimizer.step()
            weights.append([parameter.to_local() for parameter in model.parameters()])
        assert all(map(torch.equal, *weights)), way


@pytest.mark.parametrize("backend", ["shm", "stock"])
def test_fsdp2_is_measured_and_trains_to_the_same_bits(ranks, tmp_path, backend):
    ranks(4, under_fsdp, tmp_path, backend=backend)
    cases = {path.stem: case_of(path) for path in tmp_path.iterdir()}
    assert [cases[way]["shards"] for way in ("attach", "wrapper", "all")] == [2, 2, 4]
    assert cases["wrapper"]["relative_error"] < 1e-6 < 0.1 < cases["attach"]["relative_error"]
    for case in cases.values():
        assert case["model"] == "Network"
        assert 0 < case["waiting_s"] < case["median_s"]
        assert case["wire_bytes"] > case["elements"]  # The parameters are gathered too.


def test_the_example(torchrun, tmp_path):
    example = Path(__file__).parents[2] / "examples/recording.py"
    assert "aggbench/waiting_s" in torchrun(example, tmp_path / "run.json", "powersgd:rank=4")
    case = case_of(tmp_path / "run.json")
    assert (case["recorded_steps"], case["closed"], case["link"]) == (100, True, "1gbit")
    assert case["history"][-1]["loss"] < case["history"][0]["loss"] / 2
