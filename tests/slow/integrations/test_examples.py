"""The examples, started as their docstrings say. The frameworks make the group, on stock gloo."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)

# Most of a launch goes on imports, so one serves two runs.
TWICE = """
import pathlib, sys
for spec in {!r}:
    sys.argv[1:] = [spec]
    exec(pathlib.Path({!r}).read_text())
    sys.stdout.flush()
"""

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


def launch(folder, *arguments):
    """It returns once every rank has ended, since they all hold its output open."""
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )


def assert_has_learned(done, folder):
    (loss,) = re.findall(r"final loss (.*)", done.stdout)
    assert float(loss) < 0.01
    assert len([*folder.rglob("*aggregation_rank_?.pt")]) == 2


def test_the_accelerate_example_learns(tmp_path):
    done = launch(tmp_path, *TORCHRUN, EXAMPLES / "accelerate_loop.py")
    assert done.returncode == 0, done.stderr
    assert_has_learned(done, tmp_path)


@pytest.mark.parametrize(
    ("launcher", "name", "spec", "target"),
    [
        (TORCHRUN, "hf_trainer", "diloco:period=4", "grads"),
        ([], "lightning_strategy", "powersgd:rank=4", "weights"),
    ],
)
def test_an_example_learns_and_then_a_failure_on_one_rank_ends_all_with_the_cause(
    tmp_path, launcher, name, spec, target
):
    (tmp_path / "faulty.py").write_text(FAULTY)
    specs = [spec, f"faulty.py:Faulty:target={target}"]
    (tmp_path / "twice.py").write_text(TWICE.format(specs, str(EXAMPLES / f"{name}.py")))
    done = launch(tmp_path, *launcher, "twice.py")
    assert done.returncode != 0
    assert "the cause" in done.stderr
    assert_has_learned(done, tmp_path)


def test_distilgpt2_is_fine_tuned(tmp_path):
    done = launch(
        tmp_path, *TORCHRUN, EXAMPLES / "distilgpt2.py", "fp16", "--steps=2", "--link=10gbit"
    )
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.search(r"loss (\S+) to (\S+)", done.stdout).groups())
    assert after < before < 6
