"""Products of a matrix with a few vectors, which BLAS is slow at.

Factors are kept as rows: for an n × m matrix of rank r, `left` is r × n and `right` is r × m.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import threads
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import inline, kernel, pointer, scratch
from aggbench.kernels.layers import read, suit, write

_MATH = {"reassoc", "nsz", "contract"}
_PIECE = 2048


def _suits(matrix: Tensor, left: Tensor, *_: object) -> bool:
    return matrix.dtype == left.dtype == torch.float32 and len(left) <= 8


def _arguments(matrix: Tensor, left: Tensor, right: Tensor) -> tuple[int, ...]:
    return matrix.data_ptr(), left.data_ptr(), right.data_ptr(), *matrix.shape, len(left)


@Operation
def find_left(matrix: Tensor, left: Tensor, right: Tensor) -> None:
    """left = right · matrixᵀ."""
    left.copy_((matrix @ right.T).T)


@Operation
def find_right(matrix: Tensor, left: Tensor, right: Tensor) -> None:
    """right = left · matrix."""
    torch.mm(left, matrix, out=right)


@Operation
def expand(matrix: Tensor, left: Tensor, right: Tensor, alpha: float, add: bool) -> None:
    """Write or `add` alpha · leftᵀ · right."""
    if matrix.dtype == left.dtype:
        matrix.addmm_(left.T, right, beta=int(add), alpha=alpha)
    else:
        matrix.copy_(torch.addmm(matrix.to(left.dtype), left.T, right, beta=int(add), alpha=alpha))


# Each loop takes four vectors at once, so that a row is read once while memory streams. Past the
# last vector it repeats that one, with a weight of zero.


@inline
def _four_rows(matrix_at: int, length: int, first: int, count: int) -> tuple[Any, Any, Any, Any]:
    return (
        pointer(matrix_at + 4 * length * first, np.float32),
        pointer(matrix_at + 4 * length * min(first + 1, count - 1), np.float32),
        pointer(matrix_at + 4 * length * min(first + 2, count - 1), np.float32),
        pointer(matrix_at + 4 * length * min(first + 3, count - 1), np.float32),
    )


@inline
def _four_weights(values: Any, at: int, stride: int, count: int, scale: Any) -> tuple[Any, ...]:
    return (
        scale * values[at],
        scale * values[at + stride] if count > 1 else np.float32(0),
        scale * values[at + 2 * stride] if count > 2 else np.float32(0),
        scale * values[at + 3 * stride] if count > 3 else np.float32(0),
    )


@inline
def _combine(target: Any, length: int, rows: Any, weights: Any, add: bool) -> None:
    (a, b, c, d), (w, x, y, z) = rows, weights
    if add:
        for j in range(length):
            target[j] += w * a[j] + x * b[j] + y * c[j] + z * d[j]
    else:
        for j in range(length):
            target[j] = w * a[j] + x * b[j] + y * c[j] + z * d[j]


@kernel("void(i8, i8, i8, i8, i8, i8, i8, i8)", fastmath=_MATH)
def _find_left(
    matrix_at: int, left_at: int, right_at: int, n: int, m: int, rank: int, start: int, stop: int
) -> None:
    left = pointer(left_at, np.float32)
    for i in range(start, stop):
        row = pointer(matrix_at + 4 * i * m, np.float32)
        for first in range(0, rank, 4):
            a, b, c, d = _four_rows(right_at, m, first, rank)
            w = x = y = z = np.float32(0)
            for j in range(m):
                w += row[j] * a[j]
                x += row[j] * b[j]
                y += row[j] * c[j]
                z += row[j] * d[j]
            for k in range(min(4, rank - first)):
                left[(first + k) * n + i] = (w, x, y, z)[k]


@kernel("void(i8, i8, i8, i8, i8, i8, i8, i8)", fastmath=_MATH)
def _find_right(
    matrix_at: int, left_at: int, right_at: int, n: int, m: int, rank: int, start: int, stop: int
) -> None:
    left = pointer(left_at, np.float32)
    for i in range(0, n, 4):
        rows = _four_rows(matrix_at + 4 * start, m, i, n)
        for k in range(rank):
            weights = _four_weights(left, k * n + i, 1, n - i, np.float32(1))
            target = pointer(right_at + 4 * (k * m + start), np.float32)
            _combine(target, stop - start, rows, weights, i > 0)


@kernel("void(i8, i8, i8, i8, i8, i8, i8, f4, b1, i8, i8)", fastmath=_MATH)
def _expand(
    matrix_at: int,
    left_at: int,
    right_at: int,
    n: int,
    m: int,
    rank: int,
    width: int,
    alpha: float,
    add: bool,
    start: int,
    stop: int,
) -> None:
    left, buffer = pointer(left_at, np.float32), scratch(_PIECE, np.float32)
    for i in range(start, stop):
        for column in range(0, m, _PIECE):
            at, length = matrix_at + width * (i * m + column), min(_PIECE, m - column)
            row = read(at, length if add else 0, width, buffer)
            for first in range(0, rank, 4):
                weights = _four_weights(left, first * n + i, n, rank - first, alpha)
                rows = _four_rows(right_at + 4 * column, m, first, rank)
                _combine(row, length, rows, weights, add or first > 0)
            write(at, length, width, buffer)


@find_left.fused(_suits)
def _find_left_fused(matrix: Tensor, left: Tensor, right: Tensor) -> None:
    work = partial(_find_left, *_arguments(matrix, left, right))
    threads.spread(work, len(matrix), weight=matrix.shape[1])


@find_right.fused(_suits)
def _find_right_fused(matrix: Tensor, left: Tensor, right: Tensor) -> None:
    work = partial(_find_right, *_arguments(matrix, left, right))
    threads.spread(work, matrix.shape[1], 256, weight=len(matrix))


@expand.fused(lambda matrix, left, *_: suit([matrix], left) and len(left) <= 8)
def _expand_fused(matrix: Tensor, left: Tensor, right: Tensor, alpha: float, add: bool) -> None:
    work = partial(_expand, *_arguments(matrix, left, right), matrix.itemsize, alpha, add)
    threads.spread(work, len(matrix), weight=matrix.shape[1])
