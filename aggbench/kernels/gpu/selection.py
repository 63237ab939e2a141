"""Choosing elements by magnitude, compared as integers.

Blocks are counted and then written at their running totals. Atomics would spare the second pass,
but the order of the indices, and so the choice among ties, would differ from run to run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels import sparse
from aggbench.kernels.gpu.primitives import load, magnitudes

_BLOCK = 4096


@triton.jit
def _magnitudes(data, places, size):
    """Beyond the end they are −1, which is below every limit."""
    return tl.where(places < size, magnitudes(load(data + places, places < size)), -1)


@triton.jit
def _count(data, size, limit, wanted, counts, BLOCK: tl.constexpr):
    """Two rows: each block's magnitudes above the limit, and those at it."""
    if tl.load(wanted) != 0:
        block = tl.program_id(0)
        found = _magnitudes(data, block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK), size)
        bound = tl.load(limit)
        tl.store(counts + block, tl.sum((found > bound).to(tl.int32)))
        tl.store(counts + tl.num_programs(0) + block, tl.sum((found == bound).to(tl.int32)))


@triton.jit
def _repair(data, size, k, capacity, totals, limit, wanted, BLOCK: tl.constexpr):
    """If the sample misled, find the k-th magnitude bit by bit. That is slow, and very rare."""
    above = tl.load(totals)
    misled = (above > capacity) | (above + tl.load(totals + 1) < k)
    tl.store(wanted, misled.to(tl.int32))
    if misled:
        known = tl.full([], 0, tl.int32)
        for shift in range(31):
            guess = known | (0x40000000 >> shift)
            reaching = tl.zeros([BLOCK], tl.int32)
            start = tl.full([], 0, tl.int64)
            while start < size:
                found = _magnitudes(data, start + tl.arange(0, BLOCK), size)
                reaching += (found >= guess).to(tl.int32)
                start += BLOCK
            known = tl.where(tl.sum(reaching) >= k, guess, known)
        tl.store(limit, known)


@triton.jit
def _compact(data, size, limit, ends, k, indices, sizes, BLOCK: tl.constexpr):
    """Write the indices above the limit, then those at it until there are k."""
    block, blocks = tl.program_id(0), tl.num_programs(0)
    places = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    found, bound = _magnitudes(data, places, size), tl.load(limit)
    chosen = found > bound
    slots = (
        tl.load(ends + block - 1, mask=block > 0, other=0) + tl.cumsum(chosen.to(tl.int32), 0) - 1
    )
    above = tl.load(ends + blocks - 1)
    if above < k:
        tied = found == bound
        earlier = tl.load(ends + blocks + block - 1, mask=block > 0, other=0)
        slots = tl.where(tied, above + earlier + tl.cumsum(tied.to(tl.int32), 0) - 1, slots)
        chosen = chosen | (tied & (slots < k))
    tl.store(indices + slots, places.to(tl.int32), mask=chosen)
    tl.store(sizes + slots, found, mask=chosen)


class _Scan:
    """Passes over the data against `limit`, one integer on the device."""

    def __init__(self, data: Tensor, limit: Tensor) -> None:
        self.data, self.limit, self.wanted = data, limit, torch.ones_like(limit)
        self.counts = limit.new_empty(2, triton.cdiv(len(data), _BLOCK))
        self.count()

    def count(self) -> None:
        _count[self.counts.shape[1],](
            self.data, len(self.data), self.limit, self.wanted, self.counts, _BLOCK
        )

    def compact(self, k: int, capacity: int) -> tuple[Tensor, Tensor]:
        """The indices and their magnitudes. Unused slots have the magnitude −1."""
        indices, sizes = self.limit.new_zeros(capacity), self.limit.new_full([capacity], -1)
        ends = self.counts.cumsum(1, dtype=torch.int32)
        _compact[self.counts.shape[1],](
            self.data, len(self.data), self.limit, ends, k, indices, sizes, _BLOCK, num_warps=8
        )
        return indices, sizes


def top_k(data: Tensor, k: int) -> Tensor:
    """The `nth` magnitude of a sample bounds the search, and the few above it are ranked."""
    sample, nth, capacity = sparse.plan_search(size := len(data), k)
    # One from each stretch, at no regular distance, as on the CPU.
    j = torch.arange(sample, device=data.device)
    drawn = data[j * size // sample + (j * 2654435761 >> 11) % (size // sample)]
    drawn = drawn.abs().view(torch.int32)
    scan = _Scan(data, drawn.topk(nth, sorted=False).values.amin(0, keepdim=True))
    _repair[1,](
        data, size, k, capacity, scan.counts.sum(1), scan.limit, scan.wanted, _BLOCK, num_warps=16
    )
    scan.count()
    indices, sizes = scan.compact(k, capacity)
    return indices[sizes.topk(k, sorted=False).indices]


def above(data: Tensor, magnitude: float) -> Tensor:
    """The count is read back, to size the result."""
    bits = sparse.bits_of_magnitude(magnitude)
    scan = _Scan(data, torch.full([1], bits, dtype=torch.int32, device=data.device))
    count = int(scan.counts[0].sum())
    return scan.compact(0, max(1, count))[0][:count]
