"""Compiling the kernels before anything is timed or has a deadline."""

from collections.abc import Callable
from functools import partial

import torch

from aggbench.backend.shm.reducers import reducer
from aggbench.kernels import (
    block_topk,
    codebook,
    dct,
    dct_topk,
    eden,
    fp8,
    hadamard,
    half,
    jit,
)
from aggbench.launcher.pool import Pool

# They take as long to compile as all the others, and few runs use them.
_RARE = block_topk, codebook, dct, dct_topk, eden, fp8, hadamard


def _compile(rank: int, stride: int, dtypes: list[str], op: str, rare_too: bool) -> None:
    modules = [*(() if rare_too else _RARE), *(() if jit.has_float16() else [half])]
    left_out = {id(value) for module in modules for value in vars(module).values()}
    kernels = [kernel for kernel in jit.Kernel.all if id(kernel) not in left_out]
    jobs: list[Callable[[], object]] = [partial(getattr, k, "compiled") for k in kernels]
    reductions = {("uint8", "max"), ("int64", "max"), ("int64", "min"), ("float64", "max")}
    reductions |= {(dtype, "sum") for dtype in ("float32", "float16", "bfloat16")}
    reductions |= {(dtype, each) for dtype in dtypes for each in ("sum", "avg", op)}
    jobs += [partial(reducer, getattr(torch, dtype), each) for dtype, each in sorted(reductions)]
    for job in jobs[rank % stride :: stride]:
        job()


def compile_kernels(pool: Pool, dtypes: list[str], op: str = "avg", rare_too: bool = True) -> None:
    """The ranks share the work through numba's cache on disk, and then each loads all of it.

    Args:
        rare_too: false leaves some to their first use, which must then be in an untimed step.
    """
    pool.run(_compile, pool.world_size, dtypes, op, rare_too)
    pool.run(_compile, 1, dtypes, op, rare_too)
