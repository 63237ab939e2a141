"""The orthonormal DCT-II of each block of some matrices, which lie end to end.

A matrix's coefficients take its place: block after block, each with its columns one after another.
"""

import math
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import simd, threads
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import address, copy_bytes, inline, kernel, pointer, prefetch, scratch
from aggbench.kernels.simd import Value

# The fused kernel takes sides up to this, and has a fast algorithm for this one.
SIDE = 64
ROW_BYTES, TILE_BYTES = 4 * SIDE, 4 * SIDE * SIDE
BAND_BYTES = 48


class Matrix(NamedTuple):
    """A matrix's shape, and that of its blocks."""

    rows: int
    columns: int
    height: int
    width: int


@cache
def _basis(size: int, inverse: bool, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The matrix that takes a column to its coefficients, or back."""
    angles = np.outer(np.arange(size), np.arange(size) + 0.5) * np.pi / size
    basis = np.cos(angles) * np.sqrt(np.where(np.arange(size), 2, 1) / size)[:, None]
    return torch.tensor(basis.T if inverse else basis, dtype=dtype, device=device).contiguous()


@Operation
def transform(target: Tensor, source: Tensor, matrices: tuple[Matrix, ...], inverse: bool) -> None:
    """Write the coefficients, or the matrices that they stand for. `target` may be `source`."""
    sizes = [matrix.rows * matrix.columns for matrix in matrices]
    for matrix, new, old in zip(matrices, target.split(sizes), source.split(sizes), strict=True):
        down, across = matrix.rows // matrix.height, matrix.columns // matrix.width
        # Neither autocast nor TF32 would round float64.
        tall, wide = (_basis(side, inverse, old.device, torch.float64) for side in matrix[2:])
        if inverse:
            blocks = old.view(down, across, matrix.width, matrix.height).double().mT
            new.copy_((tall @ blocks @ wide.T).transpose(1, 2).reshape(-1))
        else:
            blocks = old.view(down, matrix.height, across, matrix.width).double().transpose(1, 2)
            new.copy_((tall @ blocks @ wide.T).mT.reshape(-1))


def _interleaved(evens: list[Value], odds: list[Value]) -> list[Value]:
    return [each for pair in zip(evens, odds, strict=True) for each in pair]


def _dct2(x: list[Value]) -> list[Value]:
    """y[k] = Σ x[n] · cos(π (n + ½) k / N), by rotations alone, which keep errors small."""
    if len(x) == 1:
        return x
    pairs = [*zip(x[: len(x) // 2], reversed(x), strict=False)]
    return _interleaved(_dct2([a + b for a, b in pairs]), _dct4([a - b for a, b in pairs]))


def _dct3(y: list[Value]) -> list[Value]:
    """The transpose of `_dct2`."""
    if len(y) == 1:
        return y
    pairs = [*zip(_dct3(y[::2]), _dct4(y[1::2]), strict=True)]
    return [a + b for a, b in pairs] + [a - b for a, b in reversed(pairs)]


def _dct4(x: list[Value]) -> list[Value]:
    """y[k] = Σ x[n] · cos(π (n + ½) (k + ½) / N), which is its own transpose."""
    if (size := len(x)) == 1:
        return [x[0] * math.sqrt(0.5)]
    firsts, seconds = [], []
    for n in range(size // 2):
        angle, sign = math.pi * (n + 0.5) / (2 * size), (-1) ** n
        cos, sin = math.cos(angle), math.sin(angle)
        firsts.append(x[n].times_plus(cos, x[-1 - n] * sin))
        seconds.append(x[n].times_plus(-sign * sin, x[-1 - n] * (sign * cos)))
    first, second = _dct2(firsts), _dct2(seconds)
    pairs = [(first[k], second[-k]) for k in range(1, size // 2)]
    middle = _interleaved([a - b for a, b in pairs], [a + b for a, b in pairs])
    return [first[0], *middle, -second[0]]


def _fast(
    inverse: bool, to: Value, to_stride: Value, at: Value, stride: Value, ahead: Value
) -> None:
    """Transform 16 columns of 64 rows, and fetch half as many bytes from `ahead`."""

    def scaled(vectors: list[Value]) -> list[Value]:
        return [vector * math.sqrt((2 if k else 1) / SIDE) for k, vector in enumerate(vectors)]

    rows = [(at + stride * row).load() for row in range(SIDE)]
    for row, vector in enumerate(_dct3(scaled(rows)) if inverse else scaled(_dct2(rows))):
        (to + to_stride * row).store(vector)
        if row % 2:
            (ahead + simd.BYTES * (row // 2)).prefetch()


_fast_forward, _fast_inverse = (simd.unrolled(partial(_fast, each)) for each in (False, True))


@simd.unrolled
def _combine_rows(to: Value, at: Value, stride: Value, weights_at: Value, count: Value) -> None:
    """Write a weighted sum of rows of 64."""

    def add(row: Value, sums: list[Value]) -> list[Value]:
        weight, row_at = (weights_at + row * 4).load_float(), at + stride * row
        return [(row_at + simd.BYTES * i).load().times_plus(weight, s) for i, s in enumerate(sums)]

    for quarter, vector in enumerate(count.fold(add, 4)):
        (to + simd.BYTES * quarter).store(vector)


@simd.unrolled
def _transpose(to: Value, at: Value) -> None:
    """Of a square of 16 in a tile. Four perfect shuffles of its rows do that."""
    rows, half = [(at + ROW_BYTES * row).load() for row in range(simd.LANES)], simd.LANES // 2
    zips = [[h + i // 2 + i % 2 * simd.LANES for i in range(simd.LANES)] for h in (0, half)]
    for _ in range(4):
        rows = [rows[i].shuffle(rows[i + half], places) for i in range(half) for places in zips]
    for row, vector in enumerate(rows):
        (to + ROW_BYTES * row).store(vector)


@inline
def transform_columns(
    to: int,
    to_stride: int,
    at: int,
    stride: int,
    rows: int,
    width: int,
    basis: int,
    inverse: bool,
    ahead: int,
) -> None:
    """Transform each column. Rows of 64 may be read and written, whatever the width.

    Meanwhile half a block is fetched from `ahead`.
    """
    if rows != SIDE:
        for row in range(rows):
            prefetch(ahead + 2 * width * row, 2 * width)
            _combine_rows(to + row * to_stride, at, stride, basis + 4 * row * rows, rows)
        return
    for offset in range(0, 4 * width, simd.BYTES):
        if inverse:
            _fast_inverse(to + offset, to_stride, at + offset, stride, ahead + 32 * offset)
        else:
            _fast_forward(to + offset, to_stride, at + offset, stride, ahead + 32 * offset)


@inline
def _copy_rows(to: int, to_stride: int, at: int, stride: int, rows: int, width: int) -> None:
    for row in range(rows):
        copy_bytes(to + row * to_stride, at + row * stride, 4 * width)


@inline
def clear(at: int, size: int) -> None:
    values = pointer(at, np.float32)
    for i in range(size):
        values[i] = 0


@inline
def transform_block(
    to: int, to_stride: int, at: int, stride: int, band: Any, inverse: bool, tiles: int, ahead: int
) -> None:
    """Write the transposed result for one of a band's blocks, by way of two tiles."""
    one, two, side = tiles, tiles + TILE_BYTES, int(inverse)
    rows, length, basis, next_basis = band[2 + side], band[3 - side], band[4 + side], band[5 - side]
    if length != SIDE:
        _copy_rows(one, ROW_BYTES, at, stride, rows, length)
        at, stride = one, ROW_BYTES
    for turn in range(2):
        result, step = (to, to_stride) if turn and length == SIDE else (two, ROW_BYTES)
        transform_columns(result, step, at, stride, rows, length, basis, inverse, ahead)
        if not turn:
            for i in range(0, rows, simd.LANES):
                for j in range(0, length, simd.LANES):
                    _transpose(one + ROW_BYTES * j + 4 * i, two + ROW_BYTES * i + 4 * j)
            at, stride, rows, length, basis = one, ROW_BYTES, length, rows, next_basis
            ahead += 2 * rows * length
    if length != SIDE:
        _copy_rows(to, to_stride, two, ROW_BYTES, rows, length)


@kernel("void(i8, i8, i8, b1, i8, i8, i8)")
def _transform(
    target_at: int,
    source_at: int,
    table_at: int,
    inverse: bool,
    work_at: int,
    first: int,
    stop: int,
) -> None:
    """A band goes through `work`, so that it can change in place."""
    tiles = address(scratch(8192, np.float32))
    clear(tiles, 2 * SIDE * SIDE)
    for index in range(first, stop):
        band = pointer(table_at + BAND_BYTES * index, np.int64)
        start, columns, height, width = 4 * band[0], band[1], band[2], band[3]
        pitch = 4 * columns + simd.BYTES  # So that the rows get cache sets of their own.
        if not inverse:
            _copy_rows(work_at, pitch, source_at + start, 4 * columns, height, columns)
        for column in range(0, columns, width):
            in_band, offset = work_at + 4 * column, start + 4 * column * height
            if inverse:
                at, stride, to, to_stride = source_at + offset, 4 * height, in_band, pitch
            else:
                at, stride, to, to_stride = in_band, pitch, target_at + offset, 4 * height
            ahead = source_at + offset + 4 * height * (width if inverse else columns)
            transform_block(to, to_stride, at, stride, band, inverse, tiles, ahead)
        if inverse:
            _copy_rows(target_at + start, 4 * columns, work_at, pitch, height, columns)


@lru_cache(1024)
def bands(matrices: tuple[Matrix, ...], inverse: bool) -> np.ndarray:
    """For each row of blocks: its first element, its columns, the sides, and their bases."""
    table, start, cpu = [], 0, torch.device("cpu")
    for rows, columns, *sides in matrices:
        bases = [_basis(side, inverse, cpu, torch.float32).data_ptr() for side in sides]
        starts = range(start, start := start + rows * columns, sides[0] * columns)
        table += [(each, columns, *sides, *bases) for each in starts]
    return np.array(table, dtype=np.int64)


def is_fused(matrices: tuple[Matrix, ...], *tensors: Tensor) -> bool:
    are_float32 = all(tensor.dtype == torch.float32 for tensor in tensors)
    return are_float32 and all(max(m.height, m.width) <= SIDE for m in matrices)


@transform.fused(lambda target, source, matrices, _: is_fused(matrices, target, source))
def _transform_fused(
    target: Tensor, source: Tensor, matrices: tuple[Matrix, ...], inverse: bool
) -> None:
    table = bands(matrices, inverse)
    largest = max(m.height * (m.columns + simd.LANES) for m in matrices)
    arguments = target.data_ptr(), source.data_ptr(), table.ctypes.data, inverse

    def on_range(first: int, stop: int) -> None:
        work = target.new_empty(largest)
        _transform(*arguments, work.data_ptr(), first, stop)

    threads.spread(on_range, len(table), weight=source.numel() // len(table))


def _suits_gpu(target: Tensor, source: Tensor, matrices: tuple[Matrix, ...], _: bool) -> bool:
    """There a small block costs as much as one of 64 × 64."""
    count = sum(m.rows * m.columns // (m.height * m.width) for m in matrices)
    return is_fused(matrices, target, source) and len(source) >= 256 * count


transform.on_gpu("dct", _suits_gpu)
