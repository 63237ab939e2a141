"""The DCT of each block. A program takes one, between two matrices of cosines."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels.dct import Matrix
from aggbench.kernels.gpu.primitives import find_row, square, table_of


@triton.jit
def _basis(wave, place, size):
    """Whole turns are taken off first, in integers, since a large angle has few exact digits."""
    angle = (wave * (2 * place + 1) % (4 * size)).to(tl.float32) * (1.5707963267948966 / size)
    cosines = tl.cos(angle) * tl.sqrt_rn(tl.where(wave > 0, 2.0, 1.0) / size)
    return tl.where((wave < size) & (place < size), cosines, 0.0)


@triton.jit
def _transform(target, source, table, count, INVERSE: tl.constexpr):
    matrix, block = find_row(table, count, 5)
    start, columns = tl.load(matrix + 1), tl.load(matrix + 2)
    height, width = tl.load(matrix + 3).to(tl.int32), tl.load(matrix + 4).to(tl.int32)
    row, column = square()
    mask, across = (row < height) & (column < width), columns // width
    elements = start + (block // across * height + row) * columns + block % across * width + column
    coefficients = start + (block * width + column) * height + row
    if INVERSE:
        read, written = coefficients, elements
        tall, wide = _basis(column, row, height), _basis(row, column, width)
    else:
        read, written = elements, coefficients
        tall, wide = _basis(row, column, height), _basis(column, row, width)
    values = tl.dot(tall, tl.load(source + read, mask=mask, other=0.0), input_precision="ieee")
    tl.store(target + written, tl.dot(values, wide, input_precision="ieee"), mask=mask)


@lru_cache(1024)
def _table(matrices: tuple[Matrix, ...], device: torch.device) -> tuple[Tensor, int]:
    rows, programs, start = [], 0, 0
    for matrix in matrices:
        rows.append((programs, start, *matrix[1:]))
        size = matrix.rows * matrix.columns
        programs, start = programs + size // (matrix.height * matrix.width), start + size
    return table_of(rows, device), programs


def transform(target: Tensor, source: Tensor, matrices: tuple[Matrix, ...], inverse: bool) -> None:
    table, programs = _table(matrices, source.device)
    # A block's coefficients lie where other blocks' elements did.
    source = source.clone() if source.data_ptr() == target.data_ptr() else source
    _transform[programs,](target, source, table, len(table), inverse, num_warps=8)
