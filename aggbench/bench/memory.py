"""How much memory a block of code holds at its peak."""

import tracemalloc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch


@dataclass
class Usage:
    """Bytes allocated in the block: the most at one time, and those still held at its end."""

    peak_bytes: int = 0
    held_bytes: int = 0


@contextmanager
def tracking() -> Iterator[Usage]:
    """Adds up torch's allocations on any device, and Python's, which include numpy's.

    Unlike the resident size, these do not depend on what the allocator had kept from before.
    Free nothing in the block that was allocated outside it.
    """
    usage = Usage()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=False)
    with profile:
        tracemalloc.start()
        try:
            yield usage
            held, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    usage.peak_bytes = peak + max(accumulate(changes, initial=0))
    usage.held_bytes = held + sum(changes)
