"""Conditions that stay on the device where they were found, so that the host need not wait."""

import math

import torch
from torch import Tensor

from aggbench.kernels.dispatch import Operation, is_accelerator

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
    return all(map(math.isfinite, tensor.aminmax()))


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
