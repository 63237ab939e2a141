"""How much memory is in use, by counts that do not depend on what the allocator has kept."""

import gc
import os
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

import torch

_NAP_S, _MOST_NAPS = 0.005, 100


def _running_threads() -> int:
    """As Linux tells it, and none elsewhere."""
    count = 0
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # It may have ended since.
            count += (thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
    return count


@contextmanager
def _tracing() -> Iterator[None]:
    """It stops only once the other threads are at rest.

    A thread of gloo's takes the interpreter to free a tensor, and crashes if tracing stops while
    it waits for that (CPython's issue 128679).
    """
    tracemalloc.start()
    try:
        yield
    finally:
        for _ in range(_MOST_NAPS):
            time.sleep(_NAP_S)
            if _running_threads() <= 1:
                break
        tracemalloc.stop()


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that `work` holds at once: torch's allocations, plus Python's with numpy's.

    It should free nothing that was allocated before it.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler announces itself otherwise.
    gc.collect()
    with (
        torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile,
        _tracing(),
    ):
        work()
        _, python = tracemalloc.get_traced_memory()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(python + max(accumulate(changes, initial=0)))


def peak_bytes_with_device(
    work: Callable[[], object], device: torch.device
) -> tuple[int, int | None]:
    """As `peak_bytes`, and the part of it that is on a GPU."""
    if device.type != "cuda":
        return peak_bytes(work), None
    gc.collect()
    torch.cuda.reset_peak_memory_stats(device)
    before, total = torch.cuda.memory_allocated(device), peak_bytes(work)
    on_device = torch.cuda.max_memory_allocated(device) - before
    return max(total, on_device), on_device


def _held_bytes() -> int:
    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    sizes = {}
    for tensor in tensors:
        # Sparse and sharded tensors, and the compiler's fake ones, have no storage of their own.
        if type(tensor) in (torch.Tensor, torch.nn.Parameter):
            with suppress(RuntimeError):
                storage = tensor.untyped_storage()
                sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values()) + tracemalloc.get_traced_memory()[0]


def growth_bytes(settle: Callable[[], object], work: Callable[[], object]) -> int:
    """How much more is held after `work` than after `settle`, which is run first."""
    with _tracing():
        settle()
        before = _held_bytes()
        work()
        return _held_bytes() - before
