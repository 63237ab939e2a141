"""Sums between layers and flat tensors, in one launch however many layers there are."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels.gpu.primitives import find_row, load, magnitudes, store, table_of

_BLOCK = 2048


def _table(layers: list[Tensor]) -> tuple[Tensor, int, bool]:
    """For each layer its first program, address, first element and length.

    Also the programs, and whether the layers are so aligned that a load can take 16 bytes.
    """
    rows, programs, start = [], 0, 0
    for layer in filter(Tensor.numel, layers):
        rows.append((programs, layer.data_ptr(), start, layer.numel()))
        programs, start = programs + triton.cdiv(layer.numel(), _BLOCK), start + layer.numel()
    is_aligned = all(at % 16 == length % 8 == 0 for _, at, _, length in rows)
    return table_of(rows, layers[0].device), programs, is_aligned


@triton.jit
def _layout(like, table, count, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):
    """This program's elements: in their layer, whose dtype is that of `like`, and when flat."""
    row, block = find_row(table, count, 4)
    within = block * BLOCK + tl.arange(0, BLOCK)
    layer = tl.load(row + 1).to(tl.pointer_type(like.dtype.element_ty))
    start, length = tl.load(row + 2), tl.load(row + 3)
    if ALIGNED:
        layer = tl.multiple_of(layer, 16)
        start, length = tl.multiple_of(start, 8), tl.multiple_of(length, 8)
    return layer + within, start + within, within < length


@triton.jit
def _accumulate(
    like,
    table,
    count,
    target,
    keep,
    finite,
    KEEPS: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    layer, flat, mask = _layout(like, table, count, ALIGNED, BLOCK)
    values = load(layer, mask)
    if KEEPS:
        values += keep * load(target + flat, mask)
    tl.store(target + flat, values, mask=mask)
    tl.store(finite, 0, mask=tl.max(magnitudes(values)) >= 0x7F800000)


@triton.jit
def _weighted_sum(
    like,
    table,
    count,
    sources,
    weights,
    TERMS: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    layer, flat, mask = _layout(like, table, count, ALIGNED, BLOCK)
    total = weights[0] * load(sources[0] + flat, mask)
    for term in tl.static_range(1, TERMS):
        total += weights[term] * load(sources[term] + flat, mask)
    tl.debug_barrier()  # A source may be the layers.
    store(layer, total, mask)


def accumulate(target: Tensor, layers: list[Tensor], keep: float) -> Tensor:
    (table, programs, is_aligned), finite = _table(layers), target.new_ones([], dtype=torch.uint8)
    arguments = target, float(keep), finite, keep != 0
    _accumulate[programs,](layers[0], table, len(table), *arguments, is_aligned, _BLOCK)
    return finite.view(torch.bool)


def weighted_sum(layers: list[Tensor], sources: list[Tensor], weights: list[float]) -> None:
    table, programs, is_aligned = _table(layers)
    terms = tuple(sources), tuple(map(float, weights)), len(sources)
    _weighted_sum[programs,](layers[0], table, len(table), *terms, is_aligned, _BLOCK)
