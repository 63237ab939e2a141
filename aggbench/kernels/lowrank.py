"""Products of a matrix with a few vectors, which BLAS is slow at.

Factors are kept as rows: for an n × m matrix of rank r, `left` is r × n and `right` is r × m.
"""

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import kernel, pointer

_MATH = {"reassoc", "nsz", "contract"}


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


@kernel("void(i8, i8, i8, i8, i8, i8)", fastmath=_MATH)
def _find_left(matrix_at: int, left_at: int, right_at: int, n: int, m: int, rank: int) -> None:
    left = pointer(left_at, np.float32)
    for i in range(n):
        row = pointer(matrix_at + 4 * i * m, np.float32)
        for c in range(rank):
            right, total = pointer(right_at + 4 * c * m, np.float32), np.float32(0)
            for j in range(m):
                total += row[j] * right[j]
            left[c * n + i] = total


@kernel("void(i8, i8, i8, i8, i8, i8)", fastmath=_MATH)
def _find_right(matrix_at: int, left_at: int, right_at: int, n: int, m: int, rank: int) -> None:
    left, everything = pointer(left_at, np.float32), pointer(right_at, np.float32)
    for j in range(rank * m):
        everything[j] = 0
    # Two rows at a time halve the stores. An odd last row is paired with itself, unweighted.
    for i in range(0, n, 2):
        other = min(i + 1, n - 1)
        a = pointer(matrix_at + 4 * i * m, np.float32)
        b = pointer(matrix_at + 4 * other * m, np.float32)
        for c in range(rank):
            right = pointer(right_at + 4 * c * m, np.float32)
            x, y = left[c * n + i], left[c * n + other] if other > i else np.float32(0)
            for j in range(m):
                right[j] += x * a[j] + y * b[j]


@kernel("void(i8, i8, i8, i8, i8, i8, f4, b1)", fastmath=_MATH)
def _expand(
    matrix_at: int, left_at: int, right_at: int, n: int, m: int, rank: int, alpha: float, add: bool
) -> None:
    left = pointer(left_at, np.float32)
    for i in range(n):
        row = pointer(matrix_at + 4 * i * m, np.float32)
        for c in range(0, rank, 2):
            other = min(c + 1, rank - 1)
            a = pointer(right_at + 4 * c * m, np.float32)
            b = pointer(right_at + 4 * other * m, np.float32)
            x = alpha * left[c * n + i]
            y = alpha * left[other * n + i] if other > c else np.float32(0)
            if add or c:
                for j in range(m):
                    row[j] += x * a[j] + y * b[j]
            else:
                for j in range(m):
                    row[j] = x * a[j] + y * b[j]


@find_left.fused(_suits)
def _find_left_fused(matrix: Tensor, left: Tensor, right: Tensor) -> None:
    _find_left(*_arguments(matrix, left, right))


@find_right.fused(_suits)
def _find_right_fused(matrix: Tensor, left: Tensor, right: Tensor) -> None:
    _find_right(*_arguments(matrix, left, right))


@expand.fused(_suits)
def _expand_fused(matrix: Tensor, left: Tensor, right: Tensor, alpha: float, add: bool) -> None:
    _expand(*_arguments(matrix, left, right), alpha, add)
