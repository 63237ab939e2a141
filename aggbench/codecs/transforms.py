"""Codecs that change the basis and lose nothing, so that the next one in a chain loses less."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from aggbench.codecs.base import CodecState, FusedCodec, Message
from aggbench.errors import InputError, whole_number
from aggbench.kernels import block_topk, dct, hadamard
from aggbench.kernels.planes import WORD


class Transform(FusedCodec):
    """A message is the coefficients, and then a header that all ranks have alike.

    It is orthonormal. So a chain can work in place, and can sum messages before it goes back.
    """

    additive_messages = (0,)
    _claims_alone = frozenset({"agrees", "tracks_mean", "unbiased"})

    def _header(self, data: Tensor, state: CodecState) -> Message:
        raise NotImplementedError

    def _apply(self, target: Tensor, source: Tensor, header: Message, inverse: bool) -> None:
        """Between flat tensors, which may be the same."""
        raise NotImplementedError

    def _encode(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        header, values = self._header(data, state), data.new_empty(data.numel())
        self._apply(values, data.view(-1), header, False)
        if subtract:
            data.zero_()
        return values, *header

    def _decode(self, message: Message, target: Tensor, scale: float) -> None:
        self._require_fit(message[0].numel() == target.numel())
        values = torch.empty_like(message[0])
        self._apply(values, message[0], message[1:], True)
        target.view(-1).add_(values, alpha=scale)


class Hadamard(Transform):
    """Rotate each block of 4,096 at random, which spreads outliers before a quantizer sees them.

        message = an orthonormal mix of the block, by random signs and Hadamard transforms

    Alone it compresses nothing: follow it with `then`, as in `hadamard:then=(qsgd:bits=4)`. The
    spec also takes `error_feedback`, which is on, and `decay`. All ranks draw the same rotation,
    anew in each step. The last elements, under 64, stay as they are.

    It is the rotation of EDEN, [Vargaftik et al., 2022](https://arxiv.org/abs/2108.08842).

    Examples:
        >>> import aggbench, torch
        >>> data = torch.zeros(4096)
        >>> data[0] = 64
        >>> codec = aggbench.create("hadamard").codec
        >>> rotated, seed = codec.encode(data, aggbench.codecs.CodecState())
        >>> round(rotated.norm().item()), rotated.abs().max().item() < 5
        (64, True)
    """

    def _header(self, data: Tensor, state: CodecState) -> Message:
        return (data.new_full([], state.shared_seed % hadamard.SEEDS, dtype=torch.int32),)

    def _apply(self, target: Tensor, source: Tensor, header: Message, inverse: bool) -> None:
        if whole := len(source) // WORD * WORD:
            hadamard.rotate(target[:whole], source[:whole], header[0], inverse)
        target[whole:] = source[whole:]


@lru_cache(1024)
def _empty_matrices(shapes: Sequence[torch.Size], chunk: int, device: torch.device) -> Message:
    """For each layer a tensor with no elements, whose shape has the layer's and its blocks'."""
    found = []
    for shape in filter(torch.Size.numel, shapes):
        sides = (shape[0], shape[1:].numel()) if len(shape) > 1 else (1, shape.numel())
        block = [max(n for n in range(1, chunk + 1) if side % n == 0) for side in sides]
        found.append(torch.empty(0, *sides, *block, dtype=torch.uint8, device=device))
    return tuple(found)


class DCT(Transform):
    """Turn each block of each layer into frequencies, so that a sparse codec after it loses less.

        message = the orthonormal DCT-II of each block, along its rows and its columns

    Alone it compresses nothing: follow it with `then`, as in `dct:then=(topk:ratio=0.01)`. The spec
    also takes `error_feedback`, which is on, and `decay`. A layer's first dimension is its rows. A
    side that is a large prime gives thin blocks, which compress less.

    It is the transform of DeMo, [Peng et al., 2024](https://arxiv.org/abs/2411.19870).

    Args:
        chunk: a block's sides are the largest divisors of its layer's up to this, at most 256.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[4.0, 6.0, 4.0, 6.0]])
        >>> aggbench.create("dct:then=(topk:ratio=0.25)").agg_grad()(model)
        >>> model.weight.grad.round(decimals=3)  # The constant term alone.
        tensor([[5., 5., 5., 5.]])
    """

    ignores_shapes = False

    def __init__(self, chunk: int = 64) -> None:
        self.chunk = whole_number("chunk", chunk, 1)
        if self.chunk**2 > block_topk.LONGEST:
            raise InputError(f"chunk must be at most 256, not {chunk}")

    def _header(self, data: Tensor, state: CodecState) -> Message:
        return _empty_matrices((*(state.shapes or [data.shape]),), self.chunk, data.device)

    def _matrices(self, header: Message, size: int) -> tuple[dct.Matrix, ...]:
        matrices = tuple(dct.Matrix(*each.shape[1:]) for each in header)
        self._require_fit(sum(matrix.rows * matrix.columns for matrix in matrices) == size)
        return matrices

    def _apply(self, target: Tensor, source: Tensor, header: Message, inverse: bool) -> None:
        if matrices := self._matrices(header, len(source)):
            dct.transform(target, source, matrices, inverse)
