"""Random indices that are the same on every device, since ranks must agree on them unspoken."""

import numpy as np
import torch
from torch import Tensor

from aggbench.kernels.dispatch import Operation
from aggbench.kernels.jit import SPLITMIX, kernel, pointer, splitmix


def _shifted(words: Tensor, places: int) -> Tensor:
    """As if they had no sign."""
    return words >> places & (1 << 64 - places) - 1


def splitmix_of(counters: Tensor) -> Tensor:
    """The hash of SplitMix64, on int64s."""
    first, second, third = (factor - 2**64 for factor in SPLITMIX)
    words = counters * first
    words = (words ^ _shifted(words, 30)) * second
    words = (words ^ _shifted(words, 27)) * third
    return words ^ _shifted(words, 31)


@Operation
def one_from_each(indices: Tensor, size: int, seed: int) -> None:
    """Cut `size` elements into a stretch for each index, and draw one from each.

    The first `size % len(indices)` stretches are one element longer than the rest.
    """
    length, longer = divmod(size, len(indices))
    stretches = torch.arange(len(indices), device=indices.device)
    shares = _shifted(splitmix_of(stretches + seed), 32)
    offsets = shares * (length + (stretches < longer)) >> 32
    indices.copy_(stretches * length + stretches.clamp(max=longer) + offsets)


@kernel("void(i8, i8, i8, i8)")
def _one_from_each(indices_at: int, count: int, size: int, seed: int) -> None:
    indices, length, longer = pointer(indices_at, np.int32), size // count, size % count
    for j in range(count):
        share = np.int64(splitmix(seed + j) >> np.uint64(32))
        indices[j] = j * length + min(j, longer) + (share * (length + (j < longer)) >> 32)


@one_from_each.fused()
def _one_from_each_fused(indices: Tensor, size: int, seed: int) -> None:
    _one_from_each(indices.data_ptr(), len(indices), size, seed)
