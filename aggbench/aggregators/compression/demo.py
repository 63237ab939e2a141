"""Decoupled momentum."""

import math
from collections.abc import Generator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from aggbench import Bucket, CompressedAggregation, codecs, exchanges
from aggbench.kernels import fill_unless, is_finite


class DeMoAggregation(CompressedAggregation):
    """DeMo: each rank keeps its own momentum, and sends its strongest frequencies.

        residual = decay · residual + gradient
        message = the top k of each block's DCT of residual,  residual = residual − decode(message)
        result = sign(the inverse DCT of each coefficient's mean over the ranks that sent it)

    The result is the whole update: −1, 0 or 1 for each element. A coefficient of exactly 0 does not
    count as sent. The only op is `avg`.

    - Use SGD with no momentum, at a rate that would suit Adam. Any other optimizer gets a warning,
      and `aggbench train` sets this one up.
    - Do not clip afterwards, since signs have a large norm; `Trainer` needs `max_grad_norm=0`. Pass
      any `GradScaler` as `scaler=`. Signs that have shrunk at the first step get a warning.
    - Under `attach`, accumulate inside `no_sync()`. Otherwise one pass's signs enter the next
      pass's momentum, and nothing notices.
    - At a constant rate the trajectory is that of `DeMo` in pytorch-optimizer. That one scales each
      gradient by the rate before it enters the momentum, so under a schedule they differ.

    From [Peng et al., 2024](https://arxiv.org/abs/2411.19870).

    Args:
        k: the coefficients that are sent from each block.
        chunk: a block is at most chunk × chunk; see `aggbench.codecs.DCT`.
        decay: of the momentum.
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        then: a codec, or its spec, for the coefficients. `bf16` saves a third of the bytes.
        group: the process group; by default all ranks.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[3.0, 1.0, 0.5, -4.0]])
        >>> aggbench.create("demo:k=1").agg_grad()(model)
        >>> model.weight.grad  # The signs of one cosine.
        tensor([[ 1.,  1., -1., -1.]])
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
