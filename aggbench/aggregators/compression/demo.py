"""Decoupled momentum."""

import math
from collections.abc import Generator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from aggbench import Bucket, CompressedAggregation, codecs, exchanges
from aggbench.kernels import fill_unless, is_finite


class DeMoAggregation(CompressedAggregation):
    """Each rank keeps its own momentum, and sends its strongest frequencies.

        residual = decay · residual + gradient
        message = the top k of each block's DCT of residual,  residual = residual − decode(message)
        result = sign(the inverse DCT of each coefficient's mean over the ranks that sent it)

    The result is the whole update: give it to SGD with no momentum, and do not clip it.

    Args:
        k, chunk: the coefficients that are sent, from a block of up to chunk × chunk.
        then: a codec, or its spec, for their values.

    Peng et al., "DeMo: Decoupled Momentum Optimization", 2024.
    """

    ops = ("avg",)
    claims = frozenset({"agrees"})
    _agg_needs_plain_sgd = True

    def __init__(
        self,
        k: int = 32,
        chunk: int = 64,
        decay: float = 0.999,
        use_cuda: bool = False,
        *,
        then: Any = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        codec, gather = codecs.DCTTopK(k, chunk), exchanges.AllGather(average="senders")
        super().__init__(
            codec, True, use_cuda, decay=decay, then=then, exchange=gather, group=group
        )

    def _agg_bucket(self, bucket: Bucket, op: str) -> Generator[Any, None, Tensor]:
        mean = yield from super()._agg_bucket(bucket, op)
        finite = is_finite(mean.view(-1)[:1])  # If not, all of it is NaN, whose sign is 0.
        return fill_unless(finite, mean.sign_(), math.nan)
