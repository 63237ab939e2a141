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

    def _encode(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        indices = self._choose(_flat(data), state)
        return sparse.take(data.view(-1), indices, subtract), indices

    def _decode(self, message: Message, target: Tensor, scale: float) -> None:
        values, indices = message
        self._require_fit(values.shape == indices.shape and indices.dtype == torch.int32)
        sparse.scatter_add(target.view(-1), indices, values, scale)

    def _zero_sent(self, message: Message, target: Tensor) -> None:
        sparse.take(target.view(-1), message[1], True)


class TopK(_Indexed):
    """The largest magnitudes, with indices. Their share falls to `ratio` over `warmup` steps."""

    def __init__(self, ratio: float = 0.01, warmup: int = 0) -> None:
        self.ratio = number_in("ratio", ratio, "(0, 1]")
        self.warmup = whole_number("warmup", warmup, 0)

    def _choose(self, data: Tensor, state: CodecState) -> Tensor:
        progress = min(1, (state.step + 1) / (self.warmup + 1)) if self.warmup else 1
        return sparse.top_k(data, _count(len(data), self.ratio**progress))


class Threshold(_Indexed):
    """Every element above a magnitude, with its index."""

    fixed_size_messages = False

    def __init__(self, magnitude: float = 0.01) -> None:
        self.magnitude = number_in("magnitude", magnitude, "[0, inf)")

    def _choose(self, data: Tensor, state: CodecState) -> Tensor:
        return sparse.above(data, self.magnitude)


class RandomK(FusedCodec):
    """One element from each of k stretches of nearly equal length, chosen by the shared seed.

    Unlike a free draw, that needs no permutation and walks memory in order. A message is the
    values, which add, and the seed. Unless it is to be contractive, it is scaled to be unbiased.
    """

    additive_messages = (0,)
    _claims_alone = frozenset({"agrees", "tracks_mean", "unbiased"})

    def __init__(self, ratio: float = 0.01) -> None:
        self.ratio = number_in("ratio", ratio, "(0, 1]")

    def _draw(self, data: Tensor, seed: int) -> Tensor:
        size = len(_flat(data))
        indices = torch.empty(_count(size, self.ratio), dtype=torch.int32, device=data.device)
        draws.one_from_each(indices, size, seed % 2**62)
        return indices

    def _encode(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        indices = self._draw(data, shared := state.shared_seed)
        values = sparse.take(data.view(-1), indices, subtract and state.contractive)
        if not state.contractive:
            length, longer = divmod(data.numel(), len(indices))
            values[:longer] *= length + 1
            values[longer:] *= length
            if subtract:
                sparse.scatter_add(data.view(-1), indices, values, -1.0)
        seed = torch.full([], shared, device=data.device)
        # To decode this rank's own message then takes no second draw, and no read from a GPU.
        vars(seed)["drawn"] = indices
        return values, seed

    def _decode(self, message: Message, target: Tensor, scale: float) -> None:
        values, seed = message
        indices = vars(seed)["drawn"] if "drawn" in vars(seed) else self._draw(target, int(seed))
        self._require_fit(values.shape == indices.shape)
        sparse.scatter_add(target.view(-1), indices, values, scale)
