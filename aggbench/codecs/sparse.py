"""Codecs that send some of the elements."""

from collections.abc import Iterable

import torch
from torch import Tensor

from aggbench.backend.meter import end_decoding
from aggbench.codecs.base import Codec, CodecState, FusedCodec, Message
from aggbench.codecs.transforms import DCT
from aggbench.errors import InputError, number_in, whole_number
from aggbench.kernels import block_topk, dct_topk, draws, sparse, sparse_layers
from aggbench.kernels.block_topk import Run
from aggbench.kernels.flags import Flag

#: Indices, and the values there.
Entries = tuple[Tensor, Tensor]


def _flat(data: Tensor) -> Tensor:
    if data.numel() >= 2**31:
        raise InputError(f"32-bit indices cannot reach {data.numel():,} elements: pass bucket_mb")
    return data.view(-1)


def _count(size: int, ratio: float) -> int:
    return max(1, round(ratio * size))


class _Indexed(FusedCodec):
    """A message is the values and their int32 indices."""

    _indexes_elements = True

    def _choose(self, data: Tensor, state: CodecState) -> Tensor:
        raise NotImplementedError

    def _encode(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        indices = self._choose(_flat(data), state)
        return sparse.take(data.view(-1), indices, subtract), indices

    def _indices(self, message: Message, target: Tensor) -> Tensor:
        values, indices = message
        self._require_fit(values.shape == indices.shape and indices.dtype == torch.int32)
        return indices

    def _add(self, like: Message, entries: list[Entries], target: Tensor, scale: float) -> None:
        for indices, values in entries:
            sparse.scatter_add(target, indices, values, scale)

    def _decode(self, message: Message, target: Tensor, scale: float) -> None:
        self._add(message, [(self._indices(message, target), message[0])], target.view(-1), scale)

    def _decode_together(
        self, messages: Iterable[Message], zeros: Tensor, scale: float, over_senders: bool
    ) -> None:
        messages = [*messages]
        entries = [(self._indices(message, zeros), message[0]) for message in messages]
        entries = sparse.over_senders(zeros.view(-1), entries) if over_senders else entries
        self._add(messages[0], entries, zeros.view(-1), scale)

    def _decode_to_layers(
        self, messages: list[Message], like: Tensor, zeros: list[Tensor], scale: float
    ) -> None:
        sparse_layers.scatter(zeros, [(self._indices(m, like), m[0]) for m in messages], scale)

    def _zero_sent(self, message: Message, target: Tensor) -> None:
        sparse.take(target.view(-1), self._indices(message, target), True)


class TopK(_Indexed):
    """Send the largest magnitudes, with their 32-bit indices.

    From [Stich et al., 2018](https://arxiv.org/abs/1809.07599).

    Args:
        ratio: the share of the elements to send. At least one is sent.
        warmup: steps over which the share falls geometrically to `ratio`.

    Examples:
        >>> import torch
        >>> from aggbench import codecs
        >>> codecs.TopK(0.25).encode(torch.tensor([1.0, -4.0, 2.0, 3.0]), codecs.CodecState())
        (tensor([-4.]), tensor([1], dtype=torch.int32))
    """

    def __init__(self, ratio: float = 0.01, warmup: int = 0) -> None:
        self.ratio = number_in("ratio", ratio, "(0, 1]")
        self.warmup = whole_number("warmup", warmup, 0)

    def _k(self, data: Tensor, state: CodecState) -> int:
        progress = min(1, (state.step + 1) / (self.warmup + 1)) if self.warmup else 1
        return _count(len(data), self.ratio**progress)

    def _choose(self, data: Tensor, state: CodecState) -> Tensor:
        return sparse.top_k(data, self._k(data, state))

    def _encode_layers(
        self, layers: list[Tensor], residual: Tensor, decay: float, state: CodecState
    ) -> tuple[Message, Flag]:
        k = self._k(residual := _flat(residual), state)
        indices, finite = sparse_layers.accumulate_top_k(residual, layers, decay, k)
        return (sparse.take(residual, indices, True), indices), finite


class BlockTopK(_Indexed):
    """Send the k largest magnitudes of each block, whose indices then need few bits.

        message = the top k of each `block` consecutive elements of the bucket

    An index has 12 bits, or 16 if a block is above 4,096. A shorter last block gives its share of
    k. The spec `blocktopk` also takes `error_feedback`, which is on, `decay` and `then`.

    From SparseLoCo, [Sarfi et al., 2025](https://arxiv.org/abs/2508.15706).

    Args:
        k: the elements that are sent from each block.
        block: the elements in a block, at most 65,536.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[5.0, -4.0, 1.0, 2.0]])
        >>> aggbench.create("blocktopk:k=1,block=2").agg_grad()(model)
        >>> model.weight.grad
        tensor([[5., 0., 0., 2.]])
    """

    def __init__(self, k: int = 64, block: int = 4096) -> None:
        self.k, self.block = whole_number("k", k, 1), whole_number("block", block, 1)
        if block > block_topk.LONGEST:
            raise InputError(f"block must be at most 65,536, not {block}: for more, use topk")

    def _runs(self, size: int) -> tuple[Run, ...]:
        (whole, rest), k = divmod(size, self.block), min(self.k, self.block)
        runs = Run(whole, self.block, k), Run(1, rest, -(-k * rest // self.block))
        return tuple(run for run in runs if run.blocks and run.length)

    def _encode(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        runs = self._runs(len(_flat(data)))
        values, places = block_topk.choose(data.view(-1), runs, subtract)
        return values, block_topk.pack(places, runs)

    def _indices(self, message: Message, target: Tensor) -> Tensor:
        self._require_fit(
            block_topk.fits(message[0], message[1], runs := self._runs(target.numel()))
        )
        return block_topk.unpack(message[1], runs)


class DCTTopK(_Indexed):
    """Send the k strongest frequencies of each block of each layer.

        message = the top k of each block's DCT

    The blocks are those of `DCT`, and the indices as those of `BlockTopK`. The other coefficients
    are never written out. The spec `dcttopk` also takes `error_feedback`, which is on, `decay` and
    `then`.

    From DeMo, [Peng et al., 2024](https://arxiv.org/abs/2411.19870).

    Args:
        k: the coefficients that are sent from each block.
        chunk: a block is at most chunk × chunk, and `chunk` at most 256.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[4.0, 6.0, 4.0, 6.0]])
        >>> aggbench.create("dcttopk:k=1").agg_grad()(model)
        >>> model.weight.grad.round(decimals=3)  # The constant term alone.
        tensor([[5., 5., 5., 5.]])
    """

    ignores_shapes = _indexes_elements = False

    def __init__(self, k: int = 32, chunk: int = 64) -> None:
        self.k, self._dct = whole_number("k", k, 1), DCT(chunk)

    def _encode(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        header = self._dct._header(data, state)
        matrices = self._dct._matrices(header, len(_flat(data)))
        values, places = dct_topk.choose(data.view(-1), matrices, self.k)
        message = values, block_topk.pack(places, dct_topk.runs_of(matrices, self.k)), *header
        if subtract:
            self._decode(message, data, -1.0)
        return message

    def _indices(self, message: Message, target: Tensor) -> Tensor:
        runs = dct_topk.runs_of(self._dct._matrices(message[2:], target.numel()), self.k)
        self._require_fit(block_topk.fits(message[0], message[1], runs))
        return block_topk.unpack(message[1], runs)

    def _add(self, like: Message, entries: list[Entries], target: Tensor, scale: float) -> None:
        indices, values = map(torch.stack, zip(*entries, strict=True))
        matrices = self._dct._matrices(like[2:], len(target))
        end_decoding()
        dct_topk.add(target, indices, values.to(target.dtype).mul_(scale), matrices, self.k)

    _zero_sent = Codec._zero_sent


class Threshold(_Indexed):
    """Send every element above a magnitude, with its index, so that messages vary in length.

    From [Sahu et al., 2021](https://arxiv.org/abs/2108.00951).

    Args:
        magnitude: in the data's own units.

    Examples:
        >>> import torch
        >>> from aggbench import codecs
        >>> codecs.Threshold(2.5).encode(torch.tensor([1.0, -4.0, 2.0, 3.0]), codecs.CodecState())
        (tensor([-4.,  3.]), tensor([1, 3], dtype=torch.int32))
    """

    fixed_size_messages = False

    def __init__(self, magnitude: float = 0.01) -> None:
        self.magnitude = number_in("magnitude", magnitude, "[0, inf)")

    def _choose(self, data: Tensor, state: CodecState) -> Tensor:
        return sparse.above(data, self.magnitude)


class RandomK(FusedCodec):
    """Send one element from each of k stretches of nearly equal length, the same on all ranks.

    Unlike a free draw, that needs no permutation and walks memory in order. A message is the
    values, which add, and the seed. The values are scaled to be unbiased, except under error
    feedback. From [Stich et al., 2018](https://arxiv.org/abs/1809.07599).

    Args:
        ratio: the share of the elements to send. At least one is sent.

    Examples:
        >>> import torch
        >>> from aggbench import codecs
        >>> values, seed = codecs.RandomK(0.25).encode(torch.ones(8), codecs.CodecState())
        >>> values
        tensor([4., 4.])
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
