"""Conditions that stay on the device where they were found, so that the host need not wait."""

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels.dispatch import Operation, is_accelerator
from aggbench.kernels.jit import PIECE, interleaved, kernel, overflow_bit, pieces, pointer, scratch
from aggbench.kernels.layers import over_layers, read, suit

#: A bool for data on the host, and otherwise a tensor of one bool.
Flag = bool | Tensor


def of(condition: Tensor) -> Flag:
    return condition if is_accelerator(condition.device) else bool(condition)


def is_finite(tensor: Tensor | list[Tensor]) -> Flag:
    """Whether a real tensor, or a bucket's `layers`, has no infinity and no NaN.

    The answer is a bool, or on a GPU a tensor of one.
    """
    return _all_finite(tensor if isinstance(tensor, list) else [tensor.detach()])


@Operation
def _all_finite(layers: list[Tensor]) -> Flag:
    extremes = [end for layer in layers if layer.numel() for end in layer.aminmax()]
    return of(torch.stack(extremes).isfinite().all()) if extremes else True


@kernel("b1(i8, i8, i8, i8)")
def _check_layers(table_at: int, count: int, width: int, _: int) -> bool:
    layers, flags, buffer = pointer(table_at, np.int64), np.uint32(0), scratch(PIECE, np.float32)
    for layer in range(count):
        for turn in range(pieces(layers[2 * layer + 1])):
            start, length = interleaved(turn, layers[2 * layer + 1])
            data = read(layers[2 * layer] + width * start, length, width, buffer)
            for i in range(length):
                flags = np.uint32(flags | overflow_bit(data[i]))
    return bool(flags >> 31 == 0)


@_all_finite.fused(lambda ts: suit(ts) and all(type(t) is Tensor and t.is_contiguous() for t in ts))
def _all_finite_fused(layers: list[Tensor]) -> Flag:
    return all(over_layers(layers, _check_layers))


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


fill_unless_set.on_gpu("fill", lambda target, *_: suit([target]))
