"""Filling a tensor on a condition that only the device knows."""

import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels.gpu.primitives import store

_BLOCK, _MOST_PROGRAMS = 2048, 1024


@triton.jit
def _fill_unless(target, flag, value, size, BLOCK: tl.constexpr):
    # Few programs, each with a loop, since nearly always they all return at once.
    if tl.load(flag) == 0:
        start = tl.program_id(0).to(tl.int64) * BLOCK
        while start < size:
            places = start + tl.arange(0, BLOCK)
            store(target + places, tl.full([BLOCK], value, tl.float32), places < size)
            start += tl.num_programs(0) * BLOCK


def fill_unless_set(target: Tensor, flag: Tensor, value: float) -> None:
    programs = min(_MOST_PROGRAMS, triton.cdiv(target.numel(), _BLOCK))
    _fill_unless[programs,](target, flag, float(value), target.numel(), _BLOCK)
