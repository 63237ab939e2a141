"""The examples, started as their docstrings say. The frameworks make the group, on stock gloo."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"

FAULTY = """
import torch.distributed as dist
from aggbench import Aggregation

class Faulty(Aggregation):
    def __init__(self, target):
        self.target, self.calls = target, 0

    def _agg(self, data, op, denom=None):
        self.calls += 1
        if self.calls == 3 and dist.get_rank() == 1:
            raise RuntimeError("the " + "cause")
        dist.all_reduce(data, group=self.group)
        return data / 2
"""


def launch(folder, name, *arguments):
    """It returns once every rank has ended, since they all hold its output open."""
    launcher = [] if name == "lightning_strategy" else TORCHRUN.split()
    return subprocess.run(
        [sys.executable, *launcher, EXAMPLES / f"{name}.py", *arguments],
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("hf_trainer", ["diloco:period=4"]), ("accelerate_loop", []), ("lightning_strategy", [])],
)
def test_the_examples_learn(tmp_path, name, arguments):
    done = launch(tmp_path, name, *arguments)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"final loss (.*)", done.stdout)[1]) < 0.01
    assert len([*tmp_path.rglob("*aggregation_rank_?.pt")]) == 2


@pytest.mark.parametrize(
    ("name", "target"),
    [("hf_trainer", "grads"), ("accelerate_loop", "weights"), ("lightning_strategy", "weights")],
)
def test_a_failure_on_one_rank_ends_all_with_the_cause(tmp_path, name, target):
    (tmp_path / "faulty.py").write_text(FAULTY)
    done = launch(tmp_path, name, f"faulty.py:Faulty:target={target}")
    assert done.returncode != 0
    assert "the cause" in done.stderr
    assert "final loss" not in done.stdout


def test_distilgpt2_is_fine_tuned(tmp_path):
    done = launch(tmp_path, "distilgpt2", "fp16", "--steps=2", "--link=10gbit")
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.search(r"loss (\S+) to (\S+)", done.stdout).groups())
    assert after < before < 6
