"""Conditions that stay on the device where they were found, so that the host need not wait."""

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels.dispatch import Operation, is_accelerator
from aggbench.kernels.jit import interleaved, kernel, pieces, pointer
from aggbench.kernels.layers import over_layers, suit

#: A bool for data on the host, and otherwise a tensor of one bool.
Flag = bool | Tensor

_EXPONENT_UNITS = {torch.float32: 0x00800000, torch.bfloat16: 0x00800080, torch.float16: 0x04000400}


def of(condition: Tensor) -> Flag:
    return condition if is_accelerator(condition.device) else bool(condition)


def is_finite(tensor: Tensor | list[Tensor]) -> Flag:
    """Whether a tensor has no infinity and no NaN, found without making the host wait for a GPU.

    Args:
        tensor: a real tensor, or a bucket's `layers`.

    Returns:
        A bool, or on a GPU a tensor of one bool. `fill_unless` takes either.

    Examples:
        >>> import torch
        >>> from aggbench.kernels import is_finite
        >>> is_finite(torch.ones(3)), is_finite([torch.ones(3), torch.tensor([torch.inf])])
        (True, False)
    """
    layers = tensor if isinstance(tensor, list) else [tensor.detach()]
    return _all_finite(layers) if layers else True


@Operation
def _all_finite(layers: list[Tensor]) -> Flag:
    extremes = [end for layer in layers if layer.numel() for end in layer.aminmax()]
    return of(torch.stack(extremes).isfinite().all()) if extremes else True


@kernel("b1(i8, i8, i8, u4)")
def _check_layers(table_at: int, count: int, width: int, units: int) -> bool:
    """One more unit carries an exponent of all ones into the sign. A word has one or two values."""
    layers, flags = pointer(table_at, np.int64), np.uint32(0)
    signs = np.uint32(0x80008000 if width == 2 else 0x80000000)
    exponents = np.uint32(signs - units)
    for layer in range(count):
        at, size = layers[2 * layer], layers[2 * layer + 1] * width
        if at % 4 and size:
            flags |= (pointer(at, np.uint16)[0] & exponents) + units
            at, size = at + 2, size - 2
        if size % 4:
            flags |= (pointer(at + size - 2, np.uint16)[0] & exponents) + units
        for turn in range(pieces(size // 4)):
            start, length = interleaved(turn, size // 4)
            words, found = pointer(at + 4 * start, np.uint32), np.uint32(0)
            for i in range(length):
                found = np.uint32(found | np.uint32((words[i] & exponents) + units))
            flags |= found
    return bool(flags & signs == 0)


def _suits_check(layers: list[Tensor]) -> bool:
    dtype = layers[0].dtype
    are_plain = (
        type(t) is Tensor and t.dtype == dtype and t.is_cpu and t.is_contiguous() for t in layers
    )
    return dtype in _EXPONENT_UNITS and all(are_plain)


@_all_finite.fused(_suits_check)
def _all_finite_fused(layers: list[Tensor]) -> Flag:
    units = _EXPONENT_UNITS[layers[0].dtype]
    return all(over_layers(layers, lambda *stretch: _check_layers(*stretch[:3], units)))


def fill_unless(flag: Flag, target: Tensor, value: float) -> Tensor:
    """Fill a tensor with a value unless a flag is set, without reading the flag back from a GPU.

    Args:
        flag: a bool or a tensor of one bool, as `is_finite` returns.
        target: the tensor to change in place.
        value: what to fill it with.

    Returns:
        `target`.

    Examples:
        >>> import torch
        >>> from aggbench.kernels import fill_unless, is_finite
        >>> gradient = torch.tensor([1.0, torch.inf])
        >>> fill_unless(is_finite(gradient), gradient, 0)
        tensor([0., 0.])
    """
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
