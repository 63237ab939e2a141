"""A fixed piece of work, whose time tells how fast the machine is at the moment.

Comparisons divide one run's time for it by another's, so it must never change.
"""

import statistics
import time

import torch
import torch.distributed as dist

_ROUNDS = 12


def seconds() -> float:
    """Half passes over memory and half small ops, as a step is, on all ranks at once."""
    large, small, samples = torch.ones(2**21), torch.ones(2**14), []
    for _ in range(_ROUNDS):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(3):
            large.mul_(1.0)
        for _ in range(200):
            small.add_(1)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)
