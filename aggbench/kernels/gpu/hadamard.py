"""The random rotation. A program takes one block as rows of 64, between two Hadamard matrices."""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from aggbench.kernels import hadamard
from aggbench.kernels.gpu.primitives import splitmix, square


def launches(size: int) -> Iterator[tuple[int, int, int, int]]:
    """For a multiple of 64 elements: so many blocks, the first one's number, its start and rows."""
    first = 0
    for section, length in hadamard.sections(size):
        yield (
            (count := (section.stop - section.start) // length),
            first,
            section.start,
            length // 64,
        )
        first += count


@triton.jit
def layout(start, words):
    """Where this program's block begins, its elements' places, and which of those it has."""
    row, column = square()
    begin = start + tl.program_id(0).to(tl.int64) * 64 * words
    return begin, begin + 64 * row + column, (row < words) & (column >= 0)


@triton.jit
def rotated(values, seed, begin, words, INVERSE: tl.constexpr):
    """The rows beyond `words` are zeros. `begin` is the block's place in the whole tensor."""
    row, column = square()
    parity = row & column
    parity ^= parity >> 4
    parity ^= parity >> 2
    across = 1.0 - 2.0 * ((parity ^ parity >> 1) & 1).to(tl.float32)
    down = tl.where(row < words, across, 0.0) / tl.sqrt_rn(64.0 * words)
    counter = (seed.to(tl.int64) << 31) + 2 * (begin // 64 + row)
    for turn in tl.static_range(2):
        bits = splitmix(counter + (1 - turn if INVERSE else turn)) >> column.to(tl.uint64)
        signs = 1.0 - 2.0 * (bits & 1).to(tl.float32)
        values = tl.dot(down, values if INVERSE else values * signs, input_precision="ieee")
        values = tl.dot(values, across, input_precision="ieee")
        if INVERSE:
            values *= signs
    return values


@triton.jit(do_not_specialize=["words"])
def _rotate(target, source, seed, start, words, INVERSE: tl.constexpr):
    begin, places, mask = layout(start, words)
    values = tl.load(source + places, mask=mask, other=0.0)
    tl.store(target + places, rotated(values, tl.load(seed), begin, words, INVERSE), mask=mask)


def rotate(target: Tensor, source: Tensor, seed: Tensor, inverse: bool) -> None:
    for programs, _, start, words in launches(len(source)):
        _rotate[programs,](target, source, seed, start, words, inverse, num_warps=8)
