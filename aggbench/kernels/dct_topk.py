"""The largest coefficients of each block's DCT, without writing out the others."""

from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import block_topk, dct, threads
from aggbench.kernels.block_topk import Run
from aggbench.kernels.dct import BAND_BYTES, ROW_BYTES, SIDE, TILE_BYTES, Matrix
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import address, kernel, pointer, prefetch, scratch


@lru_cache(1024)
def runs_of(matrices: tuple[Matrix, ...], k: int) -> tuple[Run, ...]:
    lengths = ((m.rows * m.columns, m.height * m.width) for m in matrices)
    return tuple(Run(size // length, length, min(k, length)) for size, length in lengths)


@lru_cache(1024)
def _firsts(matrices: tuple[Matrix, ...], k: int) -> np.ndarray:
    """For each row of blocks, the number of coefficients that are chosen before it."""
    _, columns, height, width, *_ = dct.bands(matrices, False).T
    counts = columns // width * np.minimum(k, height * width)
    return np.asarray(counts.cumsum() - counts)


@Operation
def choose(data: Tensor, matrices: tuple[Matrix, ...], k: int) -> tuple[Tensor, Tensor]:
    """As `block_topk.choose`, of the coefficients."""
    dct.transform(coefficients := torch.empty_like(data), data, matrices, False)
    return block_topk.choose(coefficients, runs_of(matrices, k), False)


@Operation
def add(
    target: Tensor, indices: Tensor, values: Tensor, matrices: tuple[Matrix, ...], k: int
) -> None:
    """Add what some messages stand for. Each has a row of `indices` and of `values`."""
    coefficients = torch.zeros_like(target)
    for at, own in zip(indices, values, strict=True):  # In turn, so that all GPUs round alike.
        coefficients.index_add_(0, at, own)
    dct.transform(coefficients, coefficients, matrices, True)
    target += coefficients


@kernel("void(i8, i8, i8, i8, i8, i8, i8, i8)")
def _choose(
    data_at: int,
    values_at: int,
    places_at: int,
    table_at: int,
    firsts_at: int,
    k: int,
    first: int,
    stop: int,
) -> None:
    tiles = address(scratch(20480, np.float32))
    dct.clear(tiles, 2 * SIDE * SIDE)
    block, work = tiles + 2 * TILE_BYTES, tiles + 3 * TILE_BYTES
    for index in range(first, stop):
        band = pointer(table_at + BAND_BYTES * index, np.int64)
        start, columns, height, width = data_at + 4 * band[0], band[1], band[2], band[3]
        offset, kept = 4 * pointer(firsts_at, np.int64)[index], min(k, height * width)
        for column in range(0, columns, width):
            at, ahead = start + 4 * column, start + 4 * height * (columns + column)
            dct.transform_block(block, 4 * height, at, 4 * columns, band, False, tiles, ahead)
            values, places = values_at + offset, places_at + offset
            block_topk.choose_in_block(block, height * width, kept, values, places, work, block)
            offset += 4 * kept


@kernel("void(i8, i8, i8, i8, i8, i8, i8, i8, i8, i8, i8)", fastmath={"contract"})
def _add(
    target_at: int,
    indices_at: int,
    values_at: int,
    messages: int,
    total: int,
    table_at: int,
    forward_at: int,
    firsts_at: int,
    k: int,
    first: int,
    stop: int,
) -> None:
    """A coefficient adds a multiple of a wave to one row, so only the columns need a transform."""
    indices, values = pointer(indices_at, np.int32), pointer(values_at, np.float32)
    one = address(scratch(8192, np.float32))
    for index in range(first, stop):
        band = pointer(table_at + BAND_BYTES * index, np.int64)
        start, columns, height, width = band[0], band[1], band[2], band[3]
        waves_at = pointer(forward_at + BAND_BYTES * index, np.int64)[5]
        entry, kept = pointer(firsts_at, np.int64)[index], min(k, height * width)
        for column in range(0, columns, width):
            dct.clear(one, height * SIDE)
            for message in range(messages):
                for j in range(message * total + entry, message * total + entry + kept):
                    place = np.uint32(indices[j] - start - column * height)
                    across = min(np.uint32(place // np.uint32(height)), width - 1)
                    row = pointer(
                        one + ROW_BYTES * min(place - across * height, height - 1), np.float32
                    )
                    wave, value = pointer(waves_at + 4 * width * across, np.float32), values[j]
                    for i in range(width):
                        row[i] += value * wave[i]
            two, ahead = one + TILE_BYTES, target_at + 4 * (start + height * (columns + column))
            dct.transform_columns(
                two, ROW_BYTES, one, ROW_BYTES, height, width, band[4], True, ahead
            )
            for line in range(height):
                prefetch(ahead + 2 * width * (height + line), 2 * width)
                target = pointer(target_at + 4 * (start + line * columns + column), np.float32)
                row = pointer(two + ROW_BYTES * line, np.float32)
                for i in range(width):
                    target[i] += row[i]
            entry += kept


@choose.fused(lambda data, matrices, _: dct.is_fused(matrices, data))
def _choose_fused(data: Tensor, matrices: tuple[Matrix, ...], k: int) -> tuple[Tensor, Tensor]:
    values, bands = (
        data.new_empty(block_topk.count(runs_of(matrices, k))),
        dct.bands(matrices, False),
    )
    places, firsts = torch.empty_like(values, dtype=torch.int32), _firsts(matrices, k)
    tensors = data.data_ptr(), values.data_ptr(), places.data_ptr()
    work = partial(_choose, *tensors, bands.ctypes.data, firsts.ctypes.data, k)
    threads.spread(work, len(bands), weight=len(data) // len(bands))
    return values, places


@add.fused(lambda target, _, values, matrices, k: dct.is_fused(matrices, target, values))
def _add_fused(
    target: Tensor, indices: Tensor, values: Tensor, matrices: tuple[Matrix, ...], k: int
) -> None:
    tables = dct.bands(matrices, True), dct.bands(matrices, False), _firsts(matrices, k)
    tensors = target.data_ptr(), indices.data_ptr(), values.data_ptr(), *values.shape
    work = partial(_add, *tensors, *(table.ctypes.data for table in tables), k)
    threads.spread(work, len(tables[0]), weight=len(target) // len(tables[0]))
