"""Compiling the kernels before anything is timed or has a deadline."""

from collections.abc import Callable
from functools import partial

import torch

from aggbench.backend.shm.reducers import reducer
from aggbench.kernels import dense, draws, half, jit, lowrank, qsgd, sign, sparse  # noqa: F401
from aggbench.launcher.pool import Pool


def _compile(rank: int, stride: int, dtypes: list[str], op: str) -> None:
    kernels = [k for k in jit.Kernel.all if jit.has_float16() or k not in vars(half).values()]
    jobs: list[Callable[[], object]] = [partial(getattr, k, "compiled") for k in kernels]
    reductions = {("uint8", "max"), ("int64", "max"), ("int64", "min"), ("float64", "max")}
    reductions |= {(dtype, "sum") for dtype in ("float32", "float16", "bfloat16")}
    reductions |= {(dtype, each) for dtype in dtypes for each in ("sum", "avg", op)}
    jobs += [partial(reducer, getattr(torch, dtype), each) for dtype, each in sorted(reductions)]
    for job in jobs[rank % stride :: stride]:
        job()


def compile_kernels(pool: Pool, dtypes: list[str], op: str = "avg") -> None:
    """The ranks share the work through numba's cache on disk, and then each loads all of it."""
    pool.run(_compile, pool.world_size, dtypes, op)
    pool.run(_compile, 1, dtypes, op)
