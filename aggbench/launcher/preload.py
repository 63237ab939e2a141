"""Imported once by the server that ranks fork from, to spare each of them the slow imports."""

import gc
from contextlib import suppress

import aggbench.launcher.worker  # noqa: F401
from aggbench.backend.shm import lockstep, rings

# numba's first compiled function costs a third of a second, even from its cache.
with suppress(Exception):
    _ = lockstep.all_reduce.compiled, lockstep.exchange.compiled, rings.move.compiled
    _ = lockstep.reduce_scatter.compiled

# Keeps the ranks' garbage collections short, and the pages that they share unwritten.
gc.freeze()
