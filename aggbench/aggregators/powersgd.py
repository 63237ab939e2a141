"""Low-rank compression."""

import math
import zlib

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aggbench.aggregators.compressed import CompressedAggregation, Exchanged
from aggbench.codecs.base import CodecState
from aggbench.codecs.lowrank import LowRank, orthonormalize, random_rows
from aggbench.errors import flag
from aggbench.kernels import flags, lowrank
from aggbench.kernels.flags import Flag
from aggbench.packing.layers import Layers


class PowerAggregation(CompressedAggregation):
    """One step of power iteration on each layer's matrix M, shared by all ranks.

        P = orthonormalize(Σ M Q)        (all-reduce, with the layers that travel whole)
        Q = Σ Mᵀ P                       (all-reduce)
        result = P Qᵀ / ranks,  residual = M − P Pᵀ M

    Args:
        model: not needed; state is made on the first call.
        reuse_query: start from the last step's Q rather than from a random one.
        rank: the rank of the approximation.
        world_size: if given, it must be the group's.

    Vogels et al., "PowerSGD: Practical Low-Rank Gradient Compression for Distributed
    Optimization", 2019.
    """

    codec: LowRank

    def __init__(
        self,
        model: nn.Module | None = None,
        use_cuda: bool = False,
        reuse_query: bool = True,
        rank: int = 1,
        *,
        world_size: int | None = None,
        error_feedback: bool = True,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(LowRank(rank), error_feedback, use_cuda, group=group)
        self.reuse_query = flag("reuse_query", reuse_query)
        self._expect(world_size=world_size)

    def _exchange(
        self, work: Tensor, finite: Flag, state: CodecState, layers: Layers, alpha: float
    ) -> Exchanged:
        bucket, rank = self.bucket, self.codec.rank
        inputs = self.codec.split([work], bucket.shapes)
        outputs = self.codec.split(layers.tensors(), bucket.shapes)
        matrices = [i for i, layer in enumerate(inputs) if layer.dim() == 2]

        sizes = [rank * len(layer) if layer.dim() == 2 else len(layer) for layer in inputs]
        first = work.new_empty(sum(sizes))
        lefts = list(first.split(sizes))
        for i, layer in enumerate(inputs):
            if layer.dim() == 2:
                lefts[i] = lefts[i].view(rank, -1)
                lowrank.find_left(layer, lefts[i], self._query(bucket.names[i], layer))
            else:
                lefts[i].copy_(layer)
                layer.zero_()
        dist.all_reduce(flags.fill_unless(finite, first, math.nan), group=self.group)
        finite = flags.is_finite(first)
        flags.fill_unless(finite, first, 0)

        sizes = [rank * inputs[i].shape[1] for i in matrices]
        second = work.new_empty(sum(sizes))
        rights = {i: q.view(rank, -1) for i, q in zip(matrices, second.split(sizes), strict=True)}
        for i, right in rights.items():
            orthonormalize(lefts[i])
            lowrank.find_right(inputs[i], lefts[i], right)
            if self.error_feedback:
                lowrank.expand(inputs[i], lefts[i], right, -1.0, True)
        if matrices:
            dist.all_reduce(second, group=self.group)
        finite = flags.is_finite(second) & finite
        for factors in (first, second):
            flags.fill_unless(finite, factors, math.nan)

        for i, output in enumerate(outputs):
            if i in rights:
                lowrank.expand(output, lefts[i], rights[i], alpha, False)
                self._keep_query(bucket.names[i], rights[i])
            else:
                output.copy_(lefts[i].mul_(alpha))
        return None, finite

    def _query(self, name: str, matrix: Tensor) -> Tensor:
        notes, shape = self.bucket._notes(name), (self.codec.rank, matrix.shape[1])
        if not self.reuse_query:
            return random_rows(*shape, zlib.crc32(f"{name} {self.bucket.step}".encode()), matrix)
        if "query" not in notes or notes["query"].shape != shape:
            notes["query"] = random_rows(*shape, zlib.crc32(name.encode()), matrix)
        notes["query"] = query = notes["query"].to(matrix).contiguous()
        return query

    def _keep_query(self, name: str, right: Tensor) -> None:
        """At unit size, so that P is not a gradient squared. Zeros or NaN would find nothing."""
        if self.reuse_query:
            notes, sizes = self.bucket._notes(name), right.abs().amax(1, keepdim=True)
            notes["query"] = torch.where(sizes > 0, right / sizes, notes["query"])
