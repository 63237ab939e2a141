"""Low-rank compression."""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aggbench import Bucket, CompressedAggregation, codecs
from aggbench.errors import flag
from aggbench.kernels import fill_unless, is_finite


class PowerAggregation(CompressedAggregation):
    """PowerSGD: send each layer's gradient M as two thin factors, in two all-reduces.

        P = orthonormalize(Σ M Q)        (all-reduce, with the layers that travel whole)
        Q = Σ Mᵀ P                       (all-reduce)
        result = P Qᵀ / ranks,  residual = M − P Pᵀ M

    That is one step of power iteration, shared by all ranks. A layer's first dimension is its rows,
    even when the model is packed. Vectors, and matrices that would not shrink, travel whole in
    float32. The random Q has a generator of its own, and state is kept by parameter, so the result
    is the same in any bucket.

    From [Vogels et al., 2019](https://arxiv.org/abs/1905.13727).

    Args:
        model: not needed; state is made on the first call.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        reuse_query: start from the last step's Q rather than from a random one.
        rank: the rank of the approximation.
        world_size: if given, it must be the group's.
        error_feedback: keep what a message left out, and add it to the next gradient.
        decay: multiplies the residual in each exchange; below 1, old errors fade.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(8, 8, bias=False)
        >>> model.weight.grad = torch.eye(8)
        >>> aggbench.create("powersgd:rank=2").agg_grad()(model)
        >>> torch.linalg.matrix_rank(model.weight.grad, atol=1e-3).item()
        2
    """

    codec: codecs.LowRank

    def __init__(
        self,
        model: nn.Module | None = None,
        use_cuda: bool = False,
        reuse_query: bool = True,
        rank: int = 1,
        *,
        world_size: int | None = None,
        error_feedback: bool = True,
        decay: float = 1.0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        error_feedback = flag("error_feedback", error_feedback)  # The two all-reduces subtract.
        super().__init__(codecs.LowRank(rank), error_feedback, use_cuda, decay=decay, group=group)
        self.reuse_query = flag("reuse_query", reuse_query)
        self._agg_expect(world_size=world_size)

    def _agg_bucket(self, bucket: Bucket, op: str) -> Iterator[Any]:
        data, finite = self._agg_feedback.accumulate(bucket)
        factors, states = self.codec.factors(data, bucket.shapes), bucket.layer_states
        queries = {i: self.__start(bucket, factors, i, states[i]) for i in factors.matrices}

        factors.find_left(queries)
        fill_unless(finite, factors.left, math.nan)  # Which tells the other ranks.
        yield dist.all_reduce(factors.left, group=self.group, async_op=bucket.async_op)
        fill_unless(finite := is_finite(factors.left), factors.left, 0)

        factors.find_right(subtract=self._agg_feedback.keeps_residual)
        if queries:
            yield dist.all_reduce(factors.right, group=self.group, async_op=bucket.async_op)
        finite = is_finite(factors.right) & finite
        for each in (factors.left, factors.right):
            fill_unless(finite, each, math.nan)

        factors.expand(bucket.layers, 1 / bucket.divisor(op))
        self._agg_feedback.finish(bucket, finite)
        for i, query in factors.queries.items() if self.reuse_query else ():
            # At unit size, so that P is not a gradient squared. Zeros or NaN would find nothing.
            sizes = query.abs().amax(1, keepdim=True)
            states[i]["query"] = torch.where(sizes > 0, query / sizes, queries.pop(i))

    def __start(self, bucket: Bucket, factors: Any, index: int, state: dict[str, Tensor]) -> Tensor:
        """A matrix's query: the last step's, or a random one that all ranks share."""
        like, name = factors.queries[index], bucket.names[index]
        if self.reuse_query and "query" in state and state["query"].shape == like.shape:
            return state["query"].to(like)
        seed = zlib.crc32((name if self.reuse_query else f"{name} {bucket.step}").encode())
        query: Tensor = factors.random_query(index, seed)
        return query
