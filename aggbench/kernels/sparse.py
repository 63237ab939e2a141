"""Choosing elements of a flat tensor, and moving the chosen ones. Indices are int32.

The fused kernels compare magnitudes as integers, which have the same order.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import masks, threads
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import copy_bytes, inline, kernel, pointer, prefetch, scratch
from aggbench.kernels.masks import LANES, MAGNITUDE

_LARGEST_SAMPLE = 16384
_DIGITS = 2048
_AHEAD = 32  # Scattered elements are fetched so many before their turn.

#: Where a stretch starts, the count of its scan, and the indices in it.
Found = tuple[int, int, Tensor]


def new_indices(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.int32, device="cpu")


@Operation
def top_k(data: Tensor, k: int) -> Tensor:
    """The indices of the k largest magnitudes."""
    return data.abs().topk(k, sorted=False).indices.int()


@Operation
def above(data: Tensor, magnitude: float) -> Tensor:
    """The indices of the elements whose magnitude is above a limit."""
    return (data.abs() > magnitude).nonzero().view(-1).int()


@inline
def scan(data_at: int, size: int, limit: int, out_at: int, capacity: int) -> int:
    """Count the magnitudes above `limit`, and write as many of their indices as fit."""
    bits, out, count = pointer(data_at, np.int32), pointer(out_at, np.int32), 0
    whole = size // LANES * LANES
    for start in range(0, whole, LANES):
        mask = masks.exceeding(data_at + 4 * start, limit)
        if count + masks.count_bits(mask) > capacity:
            count += masks.count_bits(mask)
            continue
        while mask:
            out[count] = start + masks.lowest_bit(mask)
            mask &= mask - np.uint64(1)
            count += 1
    for i in range(whole, size):
        if bits[i] & MAGNITUDE > limit:
            if count < capacity:
                out[count] = i
            count += 1
    return count


@inline
def _kth_largest(bits: Any, size: int, k: int) -> int:
    """The k-th largest magnitude, found eleven bits at a time."""
    counts, known = scratch(_DIGITS, np.int32), 0
    for shift in (22, 11, 0):
        for digit in range(_DIGITS):
            counts[digit] = 0
        for i in range(size):
            value = (bits[i] & MAGNITUDE) >> shift
            counts[value % _DIGITS] += value // _DIGITS == known
        digit = _DIGITS - 1
        while counts[digit] < k:
            k -= counts[digit]
            digit -= 1
        known = known * _DIGITS + digit
    return known


@inline
def _add_ties(bits: Any, size: int, magnitude: int, out: Any, count: int, k: int) -> int:
    for i in range(size):
        if count == k:
            break
        if bits[i] & MAGNITUDE == magnitude:
            out[count] = i
            count += 1
    return count


@inline
def sampled_place(j: int, size: int, sample: int) -> int:
    """One element from each stretch, at no regular place."""
    return j * size // sample + (j * 2654435761 >> 11) % (size // sample)


@kernel("i8(i8, i8, i8, i8, i8)")
def bound(data_at: int, size: int, values_at: int, sample: int, nth: int) -> int:
    """The `nth` magnitude of a sample, which is left at `values_at`."""
    bits, values = pointer(data_at, np.int32), pointer(values_at, np.int32)
    for j in range(sample):
        values[j] = bits[sampled_place(j, size, sample)]
    return int(_kth_largest(values, sample, nth))


@kernel("void(i8, i8, i8, i8, i8, i8, i8, i8)")
def _top_k(
    data_at: int,
    size: int,
    k: int,
    out_at: int,
    work_at: int,
    capacity: int,
    limit: int,
    count: int,
) -> None:
    """Rank exactly the `count` elements above `limit`, or all the data if that bound misleads.

    `work` has `capacity` integers for their indices, and as many again to spare.
    """
    bits, out = pointer(data_at, np.int32), pointer(out_at, np.int32)
    if capacity:
        found, values = pointer(work_at, np.int32), pointer(work_at + 4 * capacity, np.int32)
        if count <= k:
            for j in range(count):
                out[j] = found[j]
            if _add_ties(bits, size, limit, out, count, k) == k:
                return
        elif count <= capacity:
            for j in range(count):
                prefetch(data_at + 4 * found[min(j + _AHEAD, count - 1)], 1)
                values[j] = bits[found[j]]
            limit, taken = _kth_largest(values, count, k), 0
            ties = k - scan(work_at + 4 * capacity, count, limit, out_at, 0)
            for j in range(count):  # In order, which spares their receivers a sort.
                is_tie = (values[j] & MAGNITUDE == limit) & (ties > 0)
                found[taken], ties = found[j], ties - is_tie
                taken += (values[j] & MAGNITUDE > limit) | is_tie
            copy_bytes(out_at, work_at, 4 * k)
            return
    limit = _kth_largest(bits, size, k)
    _add_ties(bits, size, limit, out, scan(data_at, size, limit, out_at, k), k)


def plan_search(size: int, k: int) -> tuple[int, int, int]:
    """The size of a sample, which of it bounds the search, and the capacity for what is above it.

    A capacity of 0 means that a sample would not pay.
    """
    sample = min(_LARGEST_SAMPLE, max(256, size // 128))
    # Four standard deviations of the sample's count on each side make a second search rare.
    expected = k / size * sample
    nth = math.ceil(expected + 4 * math.sqrt(expected) + 4)
    capacity = max(sample, math.ceil((nth + 4 * math.sqrt(nth) + 4) / sample * size))
    return sample, nth, capacity if 4 * capacity <= size else 0


def bits_of_magnitude(magnitude: float) -> int:
    return int(np.float32(min(magnitude, 3.4e38)).view(np.int32))


def rank(data: Tensor, k: int, work: Tensor, limit: int, count: int) -> Tensor:
    """The top k, given that `count` are above `limit`. Half of `work` is for their indices."""
    out = new_indices(k)
    search = work.data_ptr(), len(work) // 2, limit, count
    _top_k(data.data_ptr(), data.numel(), k, out.data_ptr(), *search)
    return out


@top_k.fused()
def _top_k_fused(data: Tensor, k: int) -> Tensor:
    sample, nth, capacity = plan_search(size := data.numel(), k)
    work, limit, count = new_indices(2 * capacity), 0, 0
    if capacity:
        limit = bound(data.data_ptr(), size, work.data_ptr(), sample, nth)
        count = _find_above(data, limit, work, capacity)
    return rank(data, k, work, limit, count)


top_k.on_gpu(
    "selection", lambda data, k: data.dtype == torch.float32 and plan_search(len(data), k)[2] > 0
)


@kernel("i8(i8, i8, i8, i8, i8)")
def _above(data_at: int, size: int, limit: int, out_at: int, capacity: int) -> int:
    return int(scan(data_at, size, limit, out_at, capacity))


def _find_above(data: Tensor, limit: int, out: Tensor, capacity: int) -> int:
    """As `scan`, in threads. All but the first write to memory of their own, at first."""

    def in_thread(start: int, stop: int) -> Found:
        mine = new_indices(capacity) if start else out
        return (
            start,
            _above(data.data_ptr() + 4 * start, stop - start, limit, mine.data_ptr(), capacity),
            mine,
        )

    return join(threads.spread(in_thread, data.numel(), LANES), capacity)


def join(stretches: list[Found], capacity: int) -> int:
    """The count of all the stretches. The first one's tensor gets the others' indices."""
    (_, total, out), *others = stretches
    for start, count, found in others:
        if total + count <= capacity:
            torch.add(found[:count], start, out=out[total : total + count])
        total += count
    return total


@above.fused()
def _above_fused(data: Tensor, magnitude: float) -> Tensor:
    limit, out = bits_of_magnitude(magnitude), new_indices(data.numel() // 16)
    if (count := _find_above(data, limit, out, len(out))) > len(out):
        _find_above(data, limit, out := new_indices(count), count)
    return out[:count]


above.on_gpu("selection")


@Operation
def take(data: Tensor, indices: Tensor, clear: bool) -> Tensor:
    """The elements at distinct indices; with `clear`, zeros are left in their place."""
    values = data[indices]
    if clear:
        data.index_fill_(0, indices.long(), 0)
    return values


@kernel("void(i8, i8, i8, i8, b1)")
def _gather_values(data_at: int, indices_at: int, values_at: int, count: int, clear: bool) -> None:
    data, indices = pointer(data_at, np.float32), pointer(indices_at, np.int32)
    values = pointer(values_at, np.float32)
    for j in range(count):
        prefetch(data_at + 4 * indices[min(j + _AHEAD, count - 1)], 1)
        values[j] = data[indices[j]]
        if clear:
            data[indices[j]] = 0


@take.fused()
def _take_fused(data: Tensor, indices: Tensor, clear: bool) -> Tensor:
    values = data.new_empty(indices.numel())
    _gather_values(data.data_ptr(), indices.data_ptr(), values.data_ptr(), indices.numel(), clear)
    return values


take.on_gpu("sparse")


@Operation
def scatter_add(target: Tensor, indices: Tensor, values: Tensor, alpha: float) -> None:
    """target[indices] += alpha · values."""
    target.index_add_(0, indices, values.to(target.dtype), alpha=alpha)


@kernel("b1(i8, i8, i8, i8, i8, f4)")
def _scatter_add(
    target_at: int, size: int, indices_at: int, values_at: int, count: int, alpha: float
) -> bool:
    target, indices = pointer(target_at, np.float32), pointer(indices_at, np.uint32)
    values = pointer(values_at, np.float32)
    for j in range(count):
        if indices[j] >= size:
            return False
        prefetch(target_at + 4 * np.int64(indices[min(j + _AHEAD, count - 1)]), 1)
        target[indices[j]] += alpha * values[j]
    return True


@scatter_add.fused()
def _scatter_add_fused(target: Tensor, indices: Tensor, values: Tensor, alpha: float) -> None:
    addresses = indices.data_ptr(), values.data_ptr()
    if not _scatter_add(target.data_ptr(), target.numel(), *addresses, indices.numel(), alpha):
        raise IndexError(f"a message has an index beyond the {target.numel()} elements here")


scatter_add.on_gpu("sparse")


def over_senders(
    zeros: Tensor, messages: list[tuple[Tensor, Tensor]]
) -> list[tuple[Tensor, Tensor]]:
    """The messages, with each value divided by the number of them that are not 0 at its index.

    A message has indices and values. They are counted in `zeros`, which is cleared again.
    """
    for indices, values in messages:
        scatter_add(zeros, indices, (values != 0).to(zeros.dtype), 1.0)
    shares = [(at, values / take(zeros, at, False).clamp_(min=1)) for at, values in messages]
    for indices, _ in messages:
        take(zeros, indices, True)
    return shares
