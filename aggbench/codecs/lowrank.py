"""PowerSGD's mathematics: each matrix as two thin factors, by one step of power iteration."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from aggbench.codecs.base import CodecState, FusedCodec, Message
from aggbench.errors import InputError, whole_number
from aggbench.kernels import lowrank


class Factors:
    """PowerSGD's steps towards M ≈ P Qᵀ for each layer, between which ranks can sum P and Q.

    `LowRank.factors` makes one.

    Attributes:
        matrices: the layers that shrink, by their place in the bucket, with their first dimension
            as rows.
        left: every Pᵀ in one flat tensor, with a copy of each other layer.
        right: every Qᵀ in one flat tensor.
        queries: by the same places, the views of `right`.

    Examples:
        >>> import torch
        >>> from aggbench import codecs
        >>> data, result = torch.ones(4, 4), torch.empty(4, 4)
        >>> factors = codecs.LowRank(1).factors(data, [data.shape])
        >>> factors.find_left({0: factors.random_query(0, seed=0)})
        >>> factors.find_right(subtract=False)
        >>> factors.expand([result], scale=1.0)
        >>> torch.allclose(result, data)
        True
    """

    def __init__(self, data: Tensor, shapes: Sequence[torch.Size], rank: int) -> None:
        self._layers = data.view(-1).split([shape.numel() for shape in shapes])
        self._rank, self.matrices = rank, dict[int, Tensor]()
        for index, shape in enumerate(shapes):
            if len(shape) > 1 and rank * (shape[0] + shape[1:].numel()) < shape.numel():
                self.matrices[index] = self._layers[index].view(shape[0], -1)
        sizes = [
            rank * shape[0] if index in self.matrices else shape.numel()
            for index, shape in enumerate(shapes)
        ]
        self.left = data.new_empty(sum(sizes))
        parts = enumerate(self.left.split(sizes))
        self._lefts = [part.view(rank, -1) if i in self.matrices else part for i, part in parts]
        sizes = [rank * matrix.shape[1] for matrix in self.matrices.values()]
        self.right = data.new_empty(sum(sizes))
        rights = zip(self.matrices, self.right.split(sizes) if sizes else (), strict=True)
        self.queries = {index: part.view(rank, -1) for index, part in rights}

    def random_query(self, index: int, seed: int) -> Tensor:
        """Draw a start for one matrix's Qᵀ, which is the same on every rank and device.

        Args:
            index: the matrix's place in the bucket.
            seed: of the draw.

        Returns:
            Normal random values, shaped like `queries[index]`.
        """
        generator, like = torch.Generator().manual_seed(seed), self.queries[index]
        query = torch.randn(like.shape, generator=generator, dtype=like.dtype, device="cpu")
        return query.to(like, non_blocking=like.is_cuda)

    def find_left(self, queries: Mapping[int, Tensor]) -> None:
        """Set P = M Q for each matrix, in `left`.

        Args:
            queries: a Qᵀ for each matrix, by its place.
        """
        for index, left in enumerate(self._lefts):
            if index not in self.matrices:
                left.copy_(self._layers[index])
            elif queries[index].shape != self.queries[index].shape:
                raise InputError(f"a query must have the shape {list(self.queries[index].shape)}")
            else:
                lowrank.find_left(self.matrices[index], left, queries[index].to(left).contiguous())

    def find_right(self, subtract: bool) -> None:
        """Make each P orthonormal, and set Q = Mᵀ P in `right`.

        Args:
            subtract: leave M − P Qᵀ in the data.
        """
        for index, left in enumerate(self._lefts):
            if index in self.matrices:
                # Householder reflections give a full set even if the rows are dependent or zero.
                left.copy_(torch.linalg.qr(left.T).Q.T)
                lowrank.find_right(self.matrices[index], left, self.queries[index])
                if subtract:
                    lowrank.expand(self.matrices[index], left, self.queries[index], -1.0, True)
            elif subtract:
                self._layers[index].zero_()

    def expand(self, layers: Sequence[Tensor], scale: float) -> None:
        """Write scale · P Qᵀ to the layers.

        Args:
            layers: contiguous tensors, such as a bucket's `layers`.
            scale: multiplies the result.
        """
        for index, (layer, left) in enumerate(zip(layers, self._lefts, strict=True)):
            if index not in self.matrices:
                layer.view(-1).copy_(left.mul_(scale))
            elif layer.is_contiguous():
                matrix = layer.view(self.matrices[index].shape)
                lowrank.expand(matrix, left, self.queries[index], scale, False)
            else:
                raise InputError("the layers must be contiguous: pass bucket.layers")


class LowRank(FusedCodec):
    """Send each matrix as two thin factors. Layers that would not shrink travel whole.

        P = orthonormalize(M Q),  Q = Mᵀ P,  decoded = P Qᵀ

    As a codec it starts from a random Q and shares nothing between the ranks. `powersgd` takes the
    same steps with a sum over the ranks after each, as in
    [Vogels et al., 2019](https://arxiv.org/abs/1905.13727).

    Args:
        rank: the rank of the approximation.

    Examples:
        >>> import torch
        >>> from aggbench import codecs
        >>> message = codecs.LowRank(2).encode(torch.ones(100, 50), codecs.CodecState())
        >>> [tuple(factor.shape) for factor in message]
        [(2, 100), (2, 50)]
    """

    ignores_shapes = False

    def __init__(self, rank: int = 1) -> None:
        self.rank = whole_number("rank", rank, 1)

    def factors(self, data: Tensor, shapes: Sequence[torch.Size]) -> Factors:
        """Set up PowerSGD's steps, for a strategy that communicates between them.

        Args:
            data: a contiguous tensor that holds the layers one after another.
            shapes: the layers' shapes.

        Returns:
            Factors that are yet to be found.
        """
        self._require_fit(data.is_contiguous() and data.numel() == sum(s.numel() for s in shapes))
        return Factors(data, shapes, self.rank)

    def _encode(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        factors = self.factors(data, state.shapes or [data.shape])
        factors.find_left(
            {i: factors.random_query(i, state._derive_seed(i)) for i in factors.matrices}
        )
        factors.find_right(subtract)
        message = []
        for index, left in enumerate(factors._lefts):
            message += [left, factors.queries[index]] if index in factors.matrices else [left]
        return tuple(message)

    def _decode(self, message: Message, target: Tensor, scale: float) -> None:
        parts, rest = iter(message), target.view(-1)
        for part in parts:
            if part.dim() == 1:
                size = len(part)
                rest[:size].add_(part, alpha=scale)
            else:
                right = next(parts)
                size = part.shape[1] * right.shape[1]
                lowrank.expand(
                    rest[:size].view(part.shape[1], right.shape[1]), part, right, scale, True
                )
            rest = rest[size:]
