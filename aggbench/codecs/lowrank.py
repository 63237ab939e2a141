"""A codec that sends each matrix as two thin factors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aggbench.codecs.base import CodecState, FusedCodec, Message
from aggbench.errors import whole_number
from aggbench.kernels import lowrank


def orthonormalize(rows: Tensor) -> None:
    """By Householder reflections, which give a full set even if the rows are dependent or zero."""
    rows.copy_(torch.linalg.qr(rows.T).Q.T)


def random_rows(count: int, length: int, seed: int, like: Tensor) -> Tensor:
    """The same on every rank and device."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(count, length, generator=generator, dtype=like.dtype, device="cpu")
    return rows.to(like, non_blocking=like.is_cuda)


class LowRank(FusedCodec):
    """One step of power iteration on each layer that it shrinks. The others travel whole.

    A layer is a matrix with its first dimension as rows. A message has two factors for each
    matrix, and a flat tensor for each other layer.
    """

    def __init__(self, rank: int) -> None:
        self.rank = whole_number("rank", rank, 1)

    def split(self, tensors: Sequence[Tensor], shapes: Sequence[torch.Size]) -> list[Tensor]:
        """Views of each layer: a matrix, or flat if it travels whole."""
        if len(tensors) != len(shapes):
            tensors = tensors[0].view(-1).split([shape.numel() for shape in shapes])
        return [
            tensor.view(shape[0], -1) if self._shrinks(shape) else tensor.view(-1)
            for tensor, shape in zip(tensors, shapes, strict=True)
        ]

    def _shrinks(self, shape: torch.Size) -> bool:
        return len(shape) > 1 and self.rank * (shape[0] + shape[1:].numel()) < shape.numel()

    def _take(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        message = []
        for index, layer in enumerate(self.split([data], state.shapes)):
            if layer.dim() == 1:
                message.append(layer.clone())
                continue
            left = layer.new_empty(self.rank, len(layer))
            right = random_rows(self.rank, layer.shape[1], state._derive_seed(index), layer)
            lowrank.find_left(layer, left, right)
            orthonormalize(left)
            lowrank.find_right(layer, left, right)
            message += [left, right]
        if subtract:
            self._add(tuple(message), data, -1.0)
        return tuple(message)

    def _add(self, message: Message, target: Tensor, alpha: float) -> None:
        parts, rest = iter(message), target.view(-1)
        for part in parts:
            if part.dim() == 1:
                size = len(part)
                rest[:size].add_(part, alpha=alpha)
            else:
                right = next(parts)
                size = part.shape[1] * right.shape[1]
                lowrank.expand(rest[:size].view(part.shape[1], -1), part, right, alpha, True)
            rest = rest[size:]
