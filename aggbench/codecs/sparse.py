"""Codecs that send some of the elements."""

import torch
from torch import Tensor

from aggbench.codecs.base import CodecState, FusedCodec, Message
from aggbench.errors import InputError, number_in, whole_number
from aggbench.kernels import draws, sparse


def _flat(data: Tensor) -> Tensor:
    if data.numel() >= 2**31:
        raise InputError(f"32-bit indices cannot reach {data.numel():,} elements: pass bucket_mb")
    return data.view(-1)


def _count(size: int, ratio: float) -> int:
    return max(1, round(ratio * size))


class _Indexed(FusedCodec):
    """A message is the values and their int32 indices."""

    def _choose(self, data: Tensor, state: CodecState) -> Tensor:
        raise NotImplementedError

    def _take(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        indices = self._choose(_flat(data), state)
        return sparse.take(data.view(-1), indices, subtract), indices

    def _add(self, message: Message, target: Tensor, alpha: float) -> None:
        values, indices = message
        sparse.scatter_add(target.view(-1), indices, values, alpha)


class TopK(_Indexed):
    """The largest magnitudes. Over `warmup` steps their share falls geometrically to `ratio`."""

    def __init__(self, ratio: float, warmup: int = 0) -> None:
        self.ratio = number_in("ratio", ratio, "(0, 1]")
        self.warmup = whole_number("warmup", warmup, 0)

    def _choose(self, data: Tensor, state: CodecState) -> Tensor:
        progress = min(1, (state.step + 1) / (self.warmup + 1)) if self.warmup else 1
        return sparse.top_k(data, _count(len(data), self.ratio**progress))


class Threshold(_Indexed):
    """Every element above a magnitude."""

    _fixed_size = False

    def __init__(self, magnitude: float) -> None:
        self.magnitude = number_in("magnitude", magnitude, "[0, inf)")

    def _choose(self, data: Tensor, state: CodecState) -> Tensor:
        return sparse.above(data, self.magnitude)


class RandomK(FusedCodec):
    """One element from each of k stretches of nearly equal length, chosen by the shared seed.

    Unlike a free draw, that needs no permutation and walks memory in order. A message is the
    values and the seed.
    """

    def __init__(self, ratio: float) -> None:
        self.ratio = number_in("ratio", ratio, "(0, 1]")

    def draw(self, data: Tensor, seed: int) -> Tensor:
        size = len(_flat(data))
        indices = torch.empty(_count(size, self.ratio), dtype=torch.int32, device=data.device)
        draws.one_from_each(indices, size, seed % 2**62)
        return indices

    def values(self, data: Tensor, indices: Tensor, state: CodecState, subtract: bool) -> Tensor:
        values = sparse.take(data.view(-1), indices, subtract)
        if not state.contractive:
            length, longer = divmod(data.numel(), len(indices))
            values[:longer] *= length + 1
            values[longer:] *= length
        return values

    def _take(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        indices = self.draw(data, state.shared_seed)
        seed = torch.full([], state.shared_seed, device=data.device)
        return self.values(data, indices, state, subtract), seed

    def _add(self, message: Message, target: Tensor, alpha: float) -> None:
        values, seed = message
        sparse.scatter_add(target.view(-1), self.draw(target, int(seed)), values, alpha)
