"""What `training.record` adds to a step of 100 ms, through 160 tensors with 21 MB of weights.

A sleep stands for most of the passes, since the noise of real ones is larger than the cost. Blocks
of steps with and without a recording take turns. Each recording samples the error once.
"""

import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from aggbench.training import AggregatingOptimizer, attach, record

pytestmark = pytest.mark.timeout(900)

STEP_S, STEPS, ROUNDS = 0.1, 50, 2


def blocks(rank, way, path):
    """The mean step of each block, with a recording and without."""
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(80)))
    optimizer, sample = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(1, 256)
    if way == "wrapper":
        optimizer = AggregatingOptimizer(optimizer, model, "topk")
    else:
        model = DistributedDataParallel(model)
    if way == "hook":
        attach(model, "qsgd")

    def timed(steps, sleep_s, recorder=None):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            time.sleep(sleep_s)
            optimizer.zero_grad()
            (loss := model(sample).square().sum()).backward()
            optimizer.step()
            if recorder is not None:
                recorder.add_loss(loss)
        return (time.perf_counter() - start) / steps

    timed(3, 0)
    sleep_s, times = max(0, STEP_S - timed(10, 0)), {True: [], False: []}
    for index in range(2 * ROUNDS):
        is_recorded = index % 4 in (0, 3)
        with record(path, model, optimizer) if is_recorded else nullcontext() as recorder:
            times[is_recorded].append(timed(STEPS, sleep_s, recorder))
    return times[True], times[False]


@pytest.mark.parametrize(
    ("way", "backend"), [("stock", "shm"), ("hook", "shm"), ("wrapper", "shm"), ("hook", "stock")]
)
def test_recording(ranks, versus, tmp_path, way, backend):
    recorded, plain = ranks(2, blocks, way, tmp_path / "run.json", backend=backend)[0]
    versus(f"record, {way} on {backend}; unrecorded", recorded, plain, times_slower=1.02)
