"""A fixed piece of work, whose time tells how fast the machine is at the moment.

Comparisons set one run's time for it against another's, so it must never change.
"""

import statistics
import time

import torch
import torch.distributed as dist

_ROUNDS = 4


class Yardstick:
    """Half passes over memory and half small ops, as a step is, on all ranks at once."""

    def __init__(self) -> None:
        self._large, self._small = torch.ones(2**21), torch.ones(2**14)
        self._samples: list[float] = []

    def read(self) -> None:
        for _ in range(_ROUNDS):
            dist.barrier()
            start = time.perf_counter()
            for _ in range(3):
                self._large.mul_(1.0)
            for _ in range(200):
                self._small.add_(1)
            self._samples.append(time.perf_counter() - start)

    @property
    def seconds(self) -> float:
        return statistics.median(self._samples)
