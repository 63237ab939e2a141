"""Sums between layers and flat tensors, in one launch however many layers there are."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels.gpu.primitives import find_row, load, magnitudes, store, table_of

_BLOCK = 2048


def _table(layers: list[Tensor]) -> tuple[Tensor, int]:
    """For each layer its first program, address, first element and length; and the programs."""
    rows, programs, start = [], 0, 0
    for layer in filter(Tensor.numel, layers):
        rows.append((programs, layer.data_ptr(), start, layer.numel()))
        programs, start = programs + triton.cdiv(layer.numel(), _BLOCK), start + layer.numel()
    return table_of(rows, layers[0].device), programs


@triton.jit
def _layout(like, table, count, BLOCK: tl.constexpr):
    """This program's elements: in their layer, whose dtype is that of `like`, and when flat."""
    row, block = find_row(table, count, 4)
    within = block * BLOCK + tl.arange(0, BLOCK)
    layer = tl.load(row + 1).to(tl.pointer_type(like.dtype.element_ty))
    return layer + within, tl.load(row + 2) + within, within < tl.load(row + 3)


@triton.jit
def _accumulate(like, table, count, target, keep, finite, KEEPS: tl.constexpr, BLOCK: tl.constexpr):
    layer, flat, mask = _layout(like, table, count, BLOCK)
    values = load(layer, mask)
    if KEEPS:
        values += keep * load(target + flat, mask)
    tl.store(target + flat, values, mask=mask)
    tl.store(finite, 0, mask=tl.max(magnitudes(values)) >= 0x7F800000)


@triton.jit
def _weighted_sum(like, table, count, sources, weights, TERMS: tl.constexpr, BLOCK: tl.constexpr):
    layer, flat, mask = _layout(like, table, count, BLOCK)
    total = weights[0] * load(sources[0] + flat, mask)
    for term in tl.static_range(1, TERMS):
        total += weights[term] * load(sources[term] + flat, mask)
    tl.debug_barrier()  # A source may be the layers.
    store(layer, total, mask)


def accumulate(target: Tensor, layers: list[Tensor], keep: float) -> Tensor:
    (table, programs), finite = _table(layers), target.new_ones([], dtype=torch.uint8)
    arguments = target, float(keep), finite, keep != 0
    _accumulate[programs,](layers[0], table, len(table), *arguments, _BLOCK)
    return finite.view(torch.bool)


def weighted_sum(layers: list[Tensor], sources: list[Tensor], weights: list[float]) -> None:
    table, programs = _table(layers)
    terms = tuple(sources), tuple(map(float, weights)), len(sources)
    _weighted_sum[programs,](layers[0], table, len(table), *terms, _BLOCK)
