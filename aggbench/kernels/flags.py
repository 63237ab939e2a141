"""Conditions that stay on the device where they were found, so that the host need not wait."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import threads
from aggbench.kernels.dispatch import Operation, is_accelerator
from aggbench.kernels.jit import interleaved, kernel, overflow_bit, pieces, pointer

#: A bool for data on the host, and otherwise a tensor of one bool.
Flag = bool | Tensor


def of(condition: Tensor) -> Flag:
    return condition if is_accelerator(condition.device) else bool(condition)


def is_finite(tensor: Tensor) -> Flag:
    """Whether a real tensor has no infinity and no NaN: a bool, or on a GPU a tensor of one."""
    if not tensor.numel():
        return True
    if is_accelerator(tensor.device):
        return torch.stack(tensor.aminmax()).isfinite().all()
    return _is_finite_on_host(tensor.detach())


@Operation
def _is_finite_on_host(tensor: Tensor) -> bool:
    return all(map(math.isfinite, tensor.aminmax()))


@kernel("b1(i8, i8, i8)")
def _is_finite(data_at: int, first: int, stop: int) -> bool:
    flags = np.uint32(0)
    for turn in range(pieces(stop - first)):
        start, length = interleaved(turn, stop - first)
        data = pointer(data_at + 4 * (first + start), np.float32)
        for i in range(length):
            flags = np.uint32(flags | overflow_bit(data[i]))
    return bool(flags >> 31 == 0)


@_is_finite_on_host.fused(
    lambda t: type(t) is Tensor and t.dtype == torch.float32 and t.is_contiguous()
)
def _is_finite_fused(tensor: Tensor) -> bool:
    return all(threads.spread(partial(_is_finite, tensor.data_ptr()), tensor.numel()))


def fill_unless(flag: Flag, target: Tensor, value: float) -> Tensor:
    """Fill `target` with a value unless such a flag is set, and return it."""
    if isinstance(flag, Tensor):
        fill = fill_unless_set if target.is_contiguous() else fill_unless_set.reference
        fill(target, flag, value)
    elif not flag:
        target.fill_(value)
    return target


@Operation
def fill_unless_set(target: Tensor, flag: Tensor, value: float) -> None:
    target.masked_fill_(~flag, value)


@fill_unless_set.on_gpu
def _fill_unless_set_gpu(target: Tensor, flag: Tensor, value: float) -> None:
    from aggbench.kernels import gpu

    gpu.fill.fill_unless_set(target, flag, value)
