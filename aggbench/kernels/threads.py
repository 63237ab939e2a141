"""Sharing a kernel's work among a rank's threads. Results do not depend on how many there are.

The kernels release the GIL, so plain threads do. numba's own would be a second pool that spins
beside torch's, and its default one is unsafe when two threads call at once, as under DDP.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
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
    return run([partial(work, *each) for each in cut(size, parts, unit)])


def cut(size: int, parts: int, unit: int) -> list[tuple[int, int]]:
    """So many nearly equal ranges that cover `size` and start at multiples of `unit`."""
    return [*pairwise([*(size * i // parts // unit * unit for i in range(parts)), size])]


def run(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """All at once, the first in this thread."""
    futures = []
    with suppress(RuntimeError):  # The pool takes no work once the main thread has ended.
        for task in tasks[1:]:
            futures += [_helpers().submit(task)]
    try:
        mine = [task() for task in (tasks[0], *tasks[1 + len(futures) :])]
    finally:
        wait(futures)  # Their memory must outlive them.
    return [mine[0], *(future.result() for future in futures), *mine[1:]]
