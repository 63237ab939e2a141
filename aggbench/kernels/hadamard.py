"""A random rotation of each block: random signs and a Walsh-Hadamard transform, twice over.

After one round, a block with a few large elements has only a few distinct magnitudes, and rounding
those is biased. Blocks have 4,096 elements, and what is left is cut in powers of two down to 64.
"""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels import draws, simd, threads
from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import inline, kernel, prefetch, splitmix
from aggbench.kernels.planes import WORD
from aggbench.kernels.simd import Value

BLOCK = 4096

#: Seeds are below this. A seed times it, plus a word's place, is the counter of the word's signs.
SEEDS = 2**31


def sections(size: int) -> Iterator[tuple[slice, int]]:
    """The stretches of a multiple of 64 elements, each with the length of its blocks."""
    start = 0
    while start < size:
        length = min(BLOCK, 1 << (size - start).bit_length() - 1)
        yield slice(start, start := start + (size - start) // length * length), length


@cache
def _matrix(size: int, device: torch.device) -> Tensor:
    rows = [[(-1) ** (i & j).bit_count() / size**0.5 for j in range(size)] for i in range(size)]
    return torch.tensor(rows, dtype=torch.float64, device=device)


def _transformed(values: Tensor) -> Tensor:
    parts, device = [], values.device
    for section, length in sections(len(values)):
        squares = values[section].view(-1, length // WORD, WORD)
        parts.append((_matrix(length // WORD, device) @ squares @ _matrix(WORD, device)).view(-1))
    return torch.cat(parts)


def rotated(source: Tensor, seed: Tensor, inverse: bool, first: int = 0) -> Tensor:
    """In float64, which neither autocast nor TF32 would round. `first` is the source's place."""
    values, words = source.double(), torch.arange(len(source) // WORD, device=source.device)
    counters = 2 * (words + first // WORD) + seed.long() * SEEDS
    for turn in (1, 0) if inverse else (0, 1):
        bits = draws.splitmix_of(counters + turn)[:, None] >> torch.arange(WORD, device=seed.device)
        signs = 1 - 2 * (bits & 1).view(-1)
        values = _transformed(values) * signs if inverse else _transformed(values * signs)
    return values


@Operation
def rotate(target: Tensor, source: Tensor, seed: Tensor, inverse: bool) -> None:
    """Rotate a multiple of 64 elements, or rotate them back. `target` may be `source`."""
    target.copy_(rotated(source, seed, inverse))


def _butterflies(vectors: list[Value]) -> list[Value]:
    """The transform across some vectors, lane by lane."""
    if len(vectors) == 1:
        return vectors
    half = len(vectors) // 2
    pairs = [*zip(_butterflies(vectors[:half]), _butterflies(vectors[half:]), strict=True)]
    return [a + b for a, b in pairs] + [a - b for a, b in pairs]


def _word(source_at: Value, factors: list[Value] | None) -> list[Value]:
    """The transform of 64 elements, times any factors."""
    vectors, lanes = [], range(simd.LANES)
    for quarter in range(4):
        vector = (source_at + simd.BYTES * quarter).load()
        vector = vector * factors[quarter] if factors else vector
        for bit in (1, 2, 4, 8):
            partner = vector.shuffle(vector, [lane ^ bit for lane in lanes])
            vector = vector.times_plus([-1 if lane & bit else 1 for lane in lanes], partner)
        vectors.append(vector)
    return _butterflies(vectors)


def _signed(signs: Value, factor: Value) -> list[Value]:
    return [signs.mask(quarter).select(-factor, factor) for quarter in range(4)]


@simd.unrolled
def _signs_then_word(target_at: Value, source_at: Value, signs: Value, factor: Value) -> None:
    for quarter, vector in enumerate(_word(source_at, _signed(signs, factor))):
        (target_at + simd.BYTES * quarter).store(vector)


@simd.unrolled
def _word_then_signs(at: Value, signs: Value, factor: Value) -> None:
    for quarter, pair in enumerate(zip(_word(at, None), _signed(signs, factor), strict=True)):
        (at + simd.BYTES * quarter).store(pair[0] * pair[1])


def _across(count: int, at: Value, stride: Value) -> None:
    places = [at + stride * i for i in range(count)]
    for place, vector in zip(places, _butterflies([p.load() for p in places]), strict=True):
        place.store(vector)


_across_two, _across_eight = (simd.unrolled(partial(_across, count)) for count in (2, 8))


@inline
def _across_words(at: int, length: int) -> None:
    stride = 4 * WORD
    while stride < 4 * length:
        count = 8 if 8 * stride <= 4 * length else 2
        for start in range(at, at + 4 * length, count * stride):
            for place in range(start, start + stride, simd.BYTES):
                _across_eight(place, stride) if count == 8 else _across_two(place, stride)
        stride *= count


@inline
def block_length(left: int) -> int:
    """That of the next block, with so many elements left."""
    length = BLOCK
    while length > left:
        length //= 2
    return length


@inline
def forward(target_at: int, source_at: int, length: int, counter: int, factor: float) -> None:
    """Rotate one block times a factor. `counter` is that of its first word."""
    for turn in range(2):
        scale = np.float32(factor / np.sqrt(length))
        for word in range(length // WORD):
            offset, signs = 4 * WORD * word, splitmix(counter + 2 * word + turn)
            _signs_then_word(target_at + offset, source_at + offset, signs, scale)
        _across_words(target_at, length)
        source_at, factor = target_at, np.float32(1)  # type: ignore[assignment]


@inline
def backward(at: int, length: int, counter: int, next_at: int) -> None:
    """Rotate one block back in place. Meanwhile as much is fetched from `next_at`."""
    scale = np.float32(1 / np.sqrt(length))
    for turn in range(1, -1, -1):
        _across_words(at, length)
        for word in range(length // WORD):
            prefetch(next_at + 2 * WORD * word + 2 * length * (1 - turn), 2 * WORD)
            _word_then_signs(at + 4 * WORD * word, splitmix(counter + 2 * word + turn), scale)


@kernel("void(i8, i8, i8, b1, i8, i8)")
def _rotate(
    target_at: int, source_at: int, seed: int, inverse: bool, start: int, stop: int
) -> None:
    while start < stop:
        length, counter = block_length(stop - start), seed * SEEDS + start // WORD * 2
        if inverse:
            backward(target_at + 4 * start, length, counter, target_at + 4 * (start + length))
        else:
            forward(target_at + 4 * start, source_at + 4 * start, length, counter, np.float32(1))
        start += length


@rotate.fused()
def _rotate_fused(target: Tensor, source: Tensor, seed: Tensor, inverse: bool) -> None:
    if inverse and target.data_ptr() != source.data_ptr():
        target.copy_(source)
    arguments = target.data_ptr(), source.data_ptr(), int(seed), inverse
    threads.spread(partial(_rotate, *arguments), source.numel(), BLOCK)


rotate.on_gpu("hadamard")
