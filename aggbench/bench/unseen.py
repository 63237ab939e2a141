"""Noticing traffic that goes round the backend, and is therefore neither counted nor delayed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from aggbench.backend import stock_meter
from aggbench.bench.choices import all_counted

_STORE_WRITES = ("set", "append", "compare_set", "multi_set", "queue_push")
# They use the store to make groups, and the emulator keeps its lanes there.
_EXPECTED_WRITERS = ("aggbench.", "torch.distributed.distributed_c10d")


@contextmanager
def detect_bypass() -> Iterator[Callable[[], str | None]]:
    """Yield a function that says how traffic has bypassed the backend in the block, if any has."""
    writers = set[str]()

    def noting(write: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            writers.add(sys._getframe(1).f_globals.get("__name__", ""))
            return write(*args, **kwargs)

        return noted

    def way() -> str | None:
        if not (stock_meter.is_needed() or all_counted()):
            return "it has a process group on another backend"
        if not all(writer.startswith(_EXPECTED_WRITERS) for writer in writers):
            return "it writes to the store"
        return None

    with ExitStack() as patches:
        for name in _STORE_WRITES:
            patches.enter_context(patch.object(dist.Store, name, noting(getattr(dist.Store, name))))
        yield way
