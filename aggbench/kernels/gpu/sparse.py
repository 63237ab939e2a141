"""Moving chosen elements."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 512


@triton.jit
def _gather_values(data, indices, values, count, CLEAR: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    sources = data + tl.load(indices + places, mask=inside, other=0)
    tl.store(values + places, tl.load(sources, mask=inside), mask=inside)
    if CLEAR:
        tl.debug_barrier()  # Another thread may have been given the load of this element.
        tl.store(sources, 0.0, mask=inside)


def take(data: Tensor, indices: Tensor, clear: bool) -> Tensor:
    values = data.new_empty(len(indices))
    _gather_values[triton.cdiv(len(indices), _BLOCK),](
        data, indices, values, len(indices), clear, _BLOCK
    )
    return values


@triton.jit
def _scatter_add(target, size, indices, values, count, alpha, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    chosen = tl.load(indices + places, mask=places < count, other=-1)
    inside = (chosen >= 0) & (chosen < size)
    # A message's indices are distinct, so the order of the atomics leaves no trace.
    terms = alpha * tl.load(values + places, mask=inside, other=0.0)
    tl.atomic_add(target + chosen, terms, mask=inside, sem="relaxed")


def scatter_add(target: Tensor, indices: Tensor, values: Tensor, alpha: float) -> None:
    """An index beyond the target is dropped, since to raise would take a read-back."""
    count = len(indices)
    _scatter_add[triton.cdiv(count, _BLOCK),](
        target, target.numel(), indices, values, count, float(alpha), _BLOCK
    )
