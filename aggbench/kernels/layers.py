"""How kernels reach a model's layers where they lie, in float32 or in bfloat16.

A kernel works on float32 alone. A piece of a bfloat16 layer passes through a buffer on the stack.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import threads
from aggbench.kernels.jit import from_bfloat16, inline, pointer, to_bfloat16

T = TypeVar("T")

DTYPES = torch.float32, torch.bfloat16


def suit(layers: list[Tensor], *flat: Tensor | None) -> bool:
    """Whether the kernels take those layers beside some tensors, which must be float32."""
    return layers[0].dtype in DTYPES and all(t is None or t.dtype == torch.float32 for t in flat)


class Joined:
    """Contiguous layers, as if they lay end to end."""

    def __init__(self, layers: list[Tensor]) -> None:
        self._layers, self._ends = layers, [*accumulate(map(Tensor.numel, layers), initial=0)]

    def between(self, start: int, stop: int) -> list[Tensor]:
        """Those with the elements from `start` to `stop`, of which the outer two are cut."""
        first, last = bisect_right(self._ends, start) - 1, bisect_left(self._ends, stop) - 1
        layers, head = self._layers[first : last + 1], start - self._ends[first]
        if first == last:
            return [layers[0].view(-1)[head : head + stop - start]]
        tail = layers[-1].view(-1)[: stop - self._ends[last]]
        return [layers[0].view(-1)[head:], *layers[1:-1], tail]


def over_layers(
    layers: list[Tensor], work: Callable[[int, int, int, int], T], unit: int = 64
) -> list[T]:
    """`work(table_at, count, width, start)` in each thread, on its stretch of the layers.

    The table has an address and a length for each of `count` pieces, which begin at the element
    `start` of all the layers, a multiple of `unit`. An element has `width` bytes.
    """
    whole = array("q", [field for layer in layers for field in (layer.data_ptr(), layer.numel())])
    size, width = sum(whole[1::2]), layers[0].itemsize

    def stretch(start: int, stop: int) -> T:
        table = whole if stop - start == size else _clipped(whole, start, stop, width)
        return work(table.buffer_info()[0], len(table) // 2, width, start)

    return threads.spread(stretch, size, unit)


def _clipped(table: "array[int]", start: int, stop: int, width: int) -> "array[int]":
    clipped, offset = array("q"), 0
    for address, length in zip(table[::2], table[1::2], strict=True):
        first, last = max(0, start - offset), min(length, stop - offset)
        if first < last:
            clipped.extend((address + width * first, last - first))
        offset += length
    return clipped


@inline
def read(at: int, length: int, width: int, buffer: Any) -> Any:
    """Float32 values to read or to change: those at the address, or their copy in the buffer."""
    narrow = pointer(at, np.uint16)
    for i in range(length if width == 2 else 0):
        buffer[i] = from_bfloat16(narrow[i])
    return pointer(at, np.float32) if width == 4 else buffer


@inline
def write(at: int, length: int, width: int, buffer: Any) -> None:
    """After changing what `read` gave."""
    narrow = pointer(at, np.uint16)
    for i in range(length if width == 2 else 0):
        narrow[i] = to_bfloat16(buffer[i])
