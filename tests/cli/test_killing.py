"""A random rank is killed at a random moment of a run. `make soak` does it 1,000 times.

Even seeds kill while the ranks start. Shared memory has no name to leave: see test_surroundings.
"""

import os
import random
import threading
import time
from pathlib import Path

import psutil
import pytest

from aggbench.analysis import reader
from aggbench.launcher.pool import Pool

KILLS = int(os.environ.get("AGGBENCH_KILLS", "2"))


@pytest.mark.parametrize("seed", range(KILLS))
def test_the_run_ends_soon_names_the_rank_and_leaves_nothing(cli, monkeypatch, seed):
    choice, spawn, pids, killed_at = random.Random(seed), Pool._spawn, [], []
    size, backend = choice.choice([2, 3]), choice.choice(["shm", "gloo"])
    victim, delay_s = (
        choice.randrange(size),
        (2 if seed % 2 else 0.3) * choice.random() + 0.5 * (seed % 2),
    )

    def kill(process):
        killed_at.append(time.monotonic())
        process.kill()

    def spawn_and_doom(pool, index, setup):
        spawn(pool, index, setup)
        pids.append(pool._processes[index].pid)
        if len(pids) == victim + 1:
            threading.Timer(delay_s, kill, [psutil.Process(pids[-1])]).start()

    monkeypatch.setattr(Pool, "_spawn", spawn_and_doom)
    strategy = choice.choice(["allreduce", "topk", "qsgd", "gossip"])
    options = f"--world-size {size} --backend {backend} --strategy {strategy} --no-baseline"
    result = cli(f"run --size 1MiB --iters 1000000 {options} --output out.json", status=1)
    assert time.monotonic() - killed_at[0] < 20  # The group would wait for 120 s.
    (case,) = reader.read(Path("out.json"))["cases"]
    assert case["error"].startswith(f"rank {victim} was killed by SIGKILL")
    assert case["error"][:20] in result.stdout
    assert not [pid for pid in pids if psutil.pid_exists(pid)]
