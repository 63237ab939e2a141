"""Imported once by the server that ranks fork from, to spare each of them the slow imports."""

import gc
import multiprocessing
import os
import signal
from contextlib import suppress


def _interrupt(*_: object) -> None:
    """The server, or a child that is still starting, leaves it to the parent to answer Ctrl-C."""
    if multiprocessing.parent_process() is None:
        os._exit(128 + signal.SIGINT)
    raise KeyboardInterrupt  # The program's own processes fork from this server too.


if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _interrupt)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

import aggbench.launcher.worker  # noqa: E402, F401
from aggbench.backend.shm import lockstep, rings  # noqa: E402

# numba's first compiled function costs a third of a second, even from its cache.
with suppress(Exception):
    _ = lockstep.all_reduce.compiled, lockstep.exchange.compiled, rings.move.compiled
    _ = lockstep.reduce_scatter.compiled

# Keeps the ranks' garbage collections short, and the pages that they share unwritten.
gc.freeze()
