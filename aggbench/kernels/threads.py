"""Sharing a kernel's work among a rank's threads. Results do not depend on how many there are.

The kernels release the GIL, so plain threads do. numba's own would be a second pool that spins
beside torch's, and its default one is unsafe when two threads call at once, as under DDP.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import TypeVar

import torch

T = TypeVar("T")

# Waking a thread costs as much as a pass over a tenth of this many elements.
_LEAST_SHARE = 2**19


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, "aggbench-kernel")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)


def spread(work: Callable[[int, int], T], size: int, unit: int = 1, weight: int = 1) -> list[T]:
    """`work(start, stop)` on ranges that cover `size` and start at multiples of `unit`.

    Each of the `size` items stands for `weight` elements.
    """
    parts = min(size * weight // _LEAST_SHARE, size // unit)
    if parts < 2 or (parts := min(parts, torch.get_num_threads())) < 2:
        return [work(0, size)]
    first, *others = pairwise([*(size * i // parts // unit * unit for i in range(parts)), size])
    futures = [_helpers().submit(work, *each) for each in others]
    try:
        mine = work(*first)
    finally:
        theirs = [future.result() for future in futures]  # Their memory must outlive them.
    return [mine, *theirs]
