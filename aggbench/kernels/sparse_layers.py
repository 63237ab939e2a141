"""The sparse codecs' passes over a model's layers where they lie."""

from array import array

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import dense, flags, sparse
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.flags import Flag
from aggbench.kernels.jit import (
    kernel,
    pointer,
    prefetch,
    scratch,
    to_bfloat16,
)
from aggbench.kernels.layers import over_layers, read, suit

_RUN, _WINDOW = 256, 8192


@Operation
def accumulate_top_k(
    residual: Tensor, layers: list[Tensor], keep: float, k: int
) -> tuple[Tensor, Flag]:
    """residual = keep · residual + layers, and layers = 0.

    Returns:
        The indices of the k largest magnitudes of the flat residual, and whether it is finite.
    """
    finite = dense.accumulate(residual, layers, keep)
    for layer in layers:
        dense.clear(layer)
    return sparse.top_k(flags.fill_unless(finite, residual, 0), k), finite


@kernel("void(i8, i8, i8, i8, i8, f4, i8, i8, i8)")
def _sample(
    table_at: int,
    count: int,
    width: int,
    first: int,
    residual_at: int,
    keep: float,
    size: int,
    values_at: int,
    sample: int,
) -> None:
    """What the residual will be at the sampled places."""
    layers, values = pointer(table_at, np.int64), pointer(values_at, np.float32)
    residual, buffer, layer = pointer(residual_at, np.float32), scratch(1, np.float32), 0
    for j in range(sample):
        place = sparse.sampled_place(j, size, sample)
        while layer < count and place >= first + layers[2 * layer + 1]:
            first, layer = first + layers[2 * layer + 1], layer + 1
        if layer < count and place >= first:
            value = read(layers[2 * layer] + width * (place - first), 1, width, buffer)[0]
            values[j] = keep * residual[place] + value


@kernel("UniTuple(i8, 2)(i8, i8, i8, i8, f4, i8, i8, i8)")
def _accumulate_and_scan(
    table_at: int,
    count: int,
    width: int,
    residual_at: int,
    keep: float,
    limit: int,
    out_at: int,
    capacity: int,
) -> tuple[int, int]:
    """The count of `sparse.scan`, and 1 if the residual is finite."""
    layers, out = pointer(table_at, np.int64), pointer(out_at, np.int32)
    buffer, overflows, found, place = scratch(_RUN, np.float32), np.uint32(0), 0, 0
    for layer in range(count):
        for start in range(0, layers[2 * layer + 1], _RUN):
            at, length = layers[2 * layer] + width * start, min(_RUN, layers[2 * layer + 1] - start)
            to, halves = residual_at + 4 * place, pointer(at, np.uint16)
            prefetch(at + 2 * width * _RUN, width * _RUN)
            prefetch(to + 8 * _RUN, 4 * _RUN)
            overflows |= dense.accumulate_piece(to, at, length, width, keep, buffer)
            for i in range(length * width // 2):
                halves[i] = 0
            more = sparse.scan(to, length, limit, out_at + 4 * found, capacity - found)
            for j in range(found, min(capacity, found + more)):
                out[j] += place
            found, place = found + more, place + length
    return found, int(overflows >> 31 == 0)


def _suits_top_k(residual: Tensor, layers: list[Tensor], keep: float, k: int) -> bool:
    return suit(layers, residual) and sparse.plan_search(len(residual), k)[2] > 0


@accumulate_top_k.fused(_suits_top_k)
def _accumulate_top_k_fused(
    residual: Tensor, layers: list[Tensor], keep: float, k: int
) -> tuple[Tensor, Flag]:
    size, at = len(residual), residual.data_ptr()
    sample, nth, capacity = sparse.plan_search(size, k)
    work, finite = sparse.new_indices(2 * capacity), list[int]()
    over_layers(layers, lambda *stretch: _sample(*stretch, at, keep, size, work.data_ptr(), sample))
    limit = sparse.bound(work.data_ptr(), sample, work.data_ptr(), sample, nth)

    def scan(table_at: int, count: int, width: int, start: int) -> sparse.Found:
        out = sparse.new_indices(capacity) if start else work
        arguments = at + 4 * start, keep, limit, out.data_ptr(), capacity
        found, is_finite = _accumulate_and_scan(table_at, count, width, *arguments)
        finite.append(is_finite)
        return start, found, out

    found = sparse.join(over_layers(layers, scan), capacity)
    if not all(finite):
        dense.clear(residual)
        return torch.arange(k, dtype=torch.int32, device="cpu"), False
    return sparse.rank(residual, k, work, limit, found), True


@Operation
def scatter(layers: list[Tensor], messages: list[tuple[Tensor, Tensor]], alpha: float) -> None:
    """Write alpha times the sum of some messages, each with indices and values, to zeros."""
    total = messages[0][1].new_zeros(sum(map(Tensor.numel, layers)))
    for indices, values in messages:
        sparse.scatter_add(total, indices, values, alpha)
    dense.weighted_sum(layers, [total], [1.0])


@kernel("b1(i8, i8, i8)")
def _rises(indices_at: int, count: int, size: int) -> bool:
    """Whether the indices rise, from 0 or more to less than `size`."""
    indices, falls = pointer(indices_at, np.int32), False
    for j in range(count - 1):
        falls |= indices[j + 1] < indices[j]
    return not (falls or (count and (indices[0] < 0 or indices[count - 1] >= size)))


@kernel("void(i8, i8, i8, i8, i8, i8, f4)")
def _scatter(
    table_at: int, count: int, width: int, first: int, messages_at: int, messages: int, alpha: float
) -> None:
    """A message is two addresses, its length, and two places in it: where a window begins and ends.

    The sums of a window are made in float32, so a 16-bit layer is rounded once.
    """
    layers, sums = pointer(table_at, np.int64), scratch(_WINDOW, np.float32)
    for i in range(_WINDOW):
        sums[i] = 0
    for layer in range(count):
        for start in range(0, layers[2 * layer + 1], _WINDOW):
            at = layers[2 * layer] + width * start
            stop = first + min(_WINDOW, layers[2 * layer + 1] - start)
            for index in range(messages):
                message = pointer(messages_at + 40 * index, np.int64)
                indices, values = pointer(message[0], np.int32), pointer(message[1], np.float32)
                j = message[4]
                while j < message[2] and indices[j] < first:  # These are another thread's.
                    j += 1
                message[3] = j
                while j < message[2] and indices[j] < stop:
                    prefetch(at + width * (indices[j] - first), 1)
                    sums[indices[j] - first] += alpha * values[j]
                    j += 1
                message[4] = j
            for index in range(messages):
                message = pointer(messages_at + 40 * index, np.int64)
                for j in range(message[3], message[4]):
                    i = pointer(message[0], np.int32)[j] - first
                    if sums[i] != 0 and width == 4:
                        pointer(at, np.float32)[i] = sums[i]
                    elif sums[i] != 0:
                        pointer(at, np.uint16)[i] = to_bfloat16(sums[i])
                    sums[i] = 0
            first = stop


@scatter.fused(lambda layers, messages, _: suit(layers, *(values for _, values in messages)))
def _scatter_fused(
    layers: list[Tensor], messages: list[tuple[Tensor, Tensor]], alpha: float
) -> None:
    size, rising = sum(map(Tensor.numel, layers)), []
    for indices, values in messages:
        if not _rises(indices.data_ptr(), indices.numel(), size):
            indices, order = indices.sort()
            values = values[order]
            if not _rises(indices.data_ptr(), indices.numel(), size):
                raise IndexError(f"a message has an index beyond the {size} elements here")
        rising.append((indices, values))
    fields = [n for i, v in rising for n in (i.data_ptr(), v.data_ptr(), i.numel(), 0, 0)]

    def scatter_stretch(*stretch: int) -> None:
        own = array("q", fields)
        _scatter(*stretch, own.buffer_info()[0], len(rising), alpha)

    over_layers(layers, scatter_stretch)
