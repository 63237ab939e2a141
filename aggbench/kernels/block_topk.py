"""The largest magnitudes of each block of a flat tensor, and their indices in a few bits each."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import blocks, masks, threads
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import address, inline, kernel, pointer, prefetch, scratch
from aggbench.kernels.masks import LANES, MAGNITUDE

LONGEST = 2**16
_FUSED, _GROUPS = 4096, 256


class Run(NamedTuple):
    """Blocks of one length that lie end to end, and how many elements each gives."""

    blocks: int
    length: int
    k: int


@lru_cache(1024)
def table(runs: tuple[Run, ...]) -> np.ndarray:
    """For each block: its first element, its first place among the chosen, its length and k."""
    sizes = np.repeat([run[1:] for run in runs], [run.blocks for run in runs], axis=0)
    return np.concatenate([sizes.cumsum(0) - sizes, sizes], axis=1, dtype=np.int64)


@lru_cache(1024)
def _starts(runs: tuple[Run, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.tensor(table(runs)[:, ::3].T, dtype=torch.int32, device=device).unbind()  # type: ignore[return-value]


def count(runs: tuple[Run, ...]) -> int:
    return sum(run.blocks * run.k for run in runs)


def _are_short(runs: tuple[Run, ...]) -> bool:
    return all(run.length <= _FUSED for run in runs)


def fits(values: Tensor, packed: Tensor, runs: tuple[Run, ...]) -> bool:
    """Whether a message has the sizes that those blocks give."""
    high_bytes = blocks.count(total := count(runs), 2 if _are_short(runs) else 1)
    return (values.numel(), packed.nbytes) == (total, total + high_bytes)


def pack(places: Tensor, runs: tuple[Run, ...]) -> Tensor:
    """Each place's low byte, and then the high ones. Up to 4,096, two of those share a byte."""
    low, high = places.to(torch.uint8), (places >> 8).to(torch.uint8)
    if _are_short(runs):
        high, later = high.tensor_split(2)
        high[: len(later)] |= later << 4
    return torch.cat([low, high])


@Operation
def unpack(packed: Tensor, runs: tuple[Run, ...]) -> Tensor:
    """The indices in the whole tensor."""
    low, high = packed[: count(runs)], packed[count(runs) :]
    high = torch.cat([high & 15, high >> 4])[: len(low)] if _are_short(runs) else high
    starts, counts = _starts(runs, packed.device)
    return starts.repeat_interleave(counts, output_size=len(low)) + (high.int() << 8 | low)


@Operation
def choose(data: Tensor, runs: tuple[Run, ...], clear: bool) -> tuple[Tensor, Tensor]:
    """The values, and their int32 places in their blocks. `clear` leaves zeros there."""
    values, places = [], []
    for run, part in zip(runs, data.split([r.blocks * r.length for r in runs]), strict=True):
        rows = part.view(run.blocks, run.length)
        found = rows.abs().topk(run.k, sorted=False).indices
        values.append(rows.gather(1, found).view(-1))
        places.append(found.view(-1))
        if clear:
            rows.scatter_(1, found, 0)
    return torch.cat(values), torch.cat(places).int()


@inline
def _limit(sizes: Any, count: int, k: int, slack: int) -> int:
    """A size that from k to k + slack exceed. If ties allow none, the k-th largest less one."""
    low, high = np.int32(MAGNITUDE), np.int32(0)
    for i in range(count):
        low, high = min(low, sizes[i]), max(high, sizes[i])
    low, above = np.int32(low - 1), count
    while above > k + slack and high - low > 1:
        middle, found = np.int32(low + (high - low) // 2), np.int32(0)
        for i in range(count):
            found = np.int32(found + np.int32(sizes[i] > middle))
        low, high, above = (middle, high, int(found)) if found >= k else (low, middle, above)
    return int(low)


@inline
def choose_in_block(
    at: int, length: int, k: int, values_at: int, places_at: int, work_at: int, ahead: int
) -> None:
    """The k-th largest of 256 groups' maxima leaves few candidates, which are ranked exactly.

    `work` has two blocks of int32s. Meanwhile a block is fetched from `ahead`.
    """
    sizes, found = pointer(work_at, np.int32), pointer(work_at + 4 * _FUSED, np.int32)
    bits, count, floor = pointer(at, np.int32), 0, -1
    if length >= 2 * _GROUPS and k <= _GROUPS:
        for i in range(_GROUPS):
            sizes[i] = 0
        for start in range(0, length - _GROUPS + 1, _GROUPS):
            group = pointer(at + 4 * start, np.int32)
            for i in range(_GROUPS):
                sizes[i] = max(sizes[i], np.int32(group[i] & MAGNITUDE))
        floor = _limit(sizes, _GROUPS, k, 4)
    for start in range(0, length - LANES + 1, LANES):
        prefetch(ahead + 4 * start, 4 * LANES)
        mask = masks.exceeding(at + 4 * start, floor)
        while mask:
            found[count] = start + masks.lowest_bit(mask)
            mask &= mask - np.uint64(1)
            count += 1
    for i in range(length // LANES * LANES, length):
        found[count] = i
        count += 1
    for i in range(count):
        sizes[i] = bits[found[i]] & MAGNITUDE
    limit, ties, taken = _limit(sizes, count, k, 0) + 1, k, 0
    for i in range(count):
        ties -= sizes[i] > limit
    for i in range(count):
        is_tie = (sizes[i] == limit) & (ties > 0)
        found[taken], ties = found[i], ties - is_tie
        taken += (sizes[i] > limit) | is_tie
    values, places = pointer(values_at, np.int32), pointer(places_at, np.int32)
    for i in range(k):
        places[i], values[i] = found[i], bits[found[i]]


@kernel("void(i8, i8, i8, i8, b1, i8, i8)")
def _choose(
    data_at: int, table_at: int, values_at: int, places_at: int, clear: bool, first: int, stop: int
) -> None:
    work_at = address(scratch(8192, np.int32))
    for index in range(first, stop):
        block = pointer(table_at + 32 * index, np.int64)
        at, offset, length, k = data_at + 4 * block[0], 4 * block[1], block[2], block[3]
        choose_in_block(
            at, length, k, values_at + offset, places_at + offset, work_at, at + 4 * length
        )
        data, places = pointer(at, np.float32), pointer(places_at + offset, np.int32)
        for i in range(k if clear else 0):
            data[places[i]] = 0


def _suits_choice(data: Tensor, runs: tuple[Run, ...], clear: bool) -> bool:
    return data.dtype == torch.float32 and _are_short(runs)


@choose.fused(_suits_choice)
def _choose_fused(data: Tensor, runs: tuple[Run, ...], clear: bool) -> tuple[Tensor, Tensor]:
    values, rows = data.new_empty(count(runs)), table(runs)
    places = torch.empty_like(values, dtype=torch.int32)
    addresses = data.data_ptr(), rows.ctypes.data, values.data_ptr(), places.data_ptr()
    threads.spread(partial(_choose, *addresses, clear), len(rows), weight=len(data) // len(rows))
    return values, places


@kernel("void(i8, i8, i8, i8, i8)")
def _unpack(indices_at: int, packed_at: int, total: int, table_at: int, count: int) -> None:
    indices, packed = pointer(indices_at, np.int32), pointer(packed_at, np.uint8)
    high, half = pointer(packed_at + total, np.uint8), -(-total // 2)
    for i in range(half):
        indices[i] = (high[i] & 15) << 8 | packed[i]
    for i in range(half, total):
        indices[i] = (high[i - half] >> 4) << 8 | packed[i]
    for index in range(count):
        block = pointer(table_at + 32 * index, np.int64)
        own, start = pointer(indices_at + 4 * block[1], np.int32), np.int32(block[0])
        for i in range(block[3]):
            own[i] += start


@unpack.fused(lambda packed, runs: _are_short(runs))
def _unpack_fused(packed: Tensor, runs: tuple[Run, ...]) -> Tensor:
    indices, rows = packed.new_empty(count(runs), dtype=torch.int32), table(runs)
    _unpack(indices.data_ptr(), packed.data_ptr(), len(indices), rows.ctypes.data, len(rows))
    return indices


choose.on_gpu("block_topk", _suits_choice)
