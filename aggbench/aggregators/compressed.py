"""Error feedback around any codec, and the exchange that suits any message."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators import ops
from aggbench.aggregators.direct import DirectAggregation
from aggbench.aggregators.state import Bucket
from aggbench.backend import routes
from aggbench.codecs import wire
from aggbench.codecs.base import Codec, CodecState, FusedCodec, Message
from aggbench.errors import InputError, flag
from aggbench.kernels import dense, flags
from aggbench.kernels.flags import Flag
from aggbench.packing.layers import Layers

#: The result as `_reduce` gives it, and whether every rank's gradient was finite. If one was not,
#: the caller spoils a tensor; a result that is left in the layers must be spoilt already.
Exchanged = tuple[Tensor | None, Flag]


def codec_state(bucket: Bucket, contractive: bool, group: dist.ProcessGroup | None) -> CodecState:
    """The codec's part of the bucket's state."""
    kept, name, rank = bucket.state.get("codec", {}), bucket.names[0], dist.get_rank(group)
    state = CodecState(kept, contractive, bucket.shapes, name, rank, bucket._clock.read)
    bucket.state["codec"] = state
    return state


def wide_output(layers: Layers) -> Tensor:
    """Room for the result in float32 or wider. It may be the layers' own memory."""
    pack = layers.pack
    if pack.dtype in (torch.float32, torch.float64):
        return layers.output()
    return pack.room("wide", pack.shape, torch.float32)


class CompressedAggregation(DirectAggregation):
    """Each rank sends a compressed gradient, and keeps what was lost for its next message.

        message = encode(residual + gradient)
        residual = residual + gradient − decode(message)
        result = the mean of all ranks' decode(message)

    If any rank's gradient is not finite, every rank gets NaN and drops the bucket's residual.

    Args:
        codec: the compressor. Its messages may differ in size from rank to rank.
        error_feedback: keep the residual.

    Karimireddy et al., "Error Feedback Fixes SignSGD and other Gradient Compression Schemes", 2019.
    """

    ops = ops.SUMMING_OPS
    target = "grads"

    def __init__(
        self,
        codec: Codec,
        error_feedback: bool = True,
        use_cuda: bool = False,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(use_cuda, group=group)
        if not isinstance(codec, Codec):
            raise InputError(f"codec must be an instance of aggbench.Codec, not {codec!r}")
        self.codec, self.error_feedback = codec, flag("error_feedback", error_feedback)
        if not self.claims:
            self.claims = codec.claims or self._default_claims()

    def _default_claims(self) -> set[str]:
        if self.error_feedback:
            return {"agrees", "tracks_mean"}
        # Whether an unknown codec still reaches the mean is for `aggbench check` to find out.
        return {"agrees"} if isinstance(self.codec, FusedCodec) else set()

    def _reduce(self, layers: Layers, op: str, denom: Any) -> Tensor | None:
        alpha = 1 / ops.divisor(op, denom, dist.get_world_size(self.group))
        result, finite = self._compress(layers, alpha)
        if finite is not True:
            for tensor in self._carried(layers):
                flags.fill_unless(finite, tensor, 0)
        return result if result is None else flags.fill_unless(finite, result, math.nan)

    def _compress(self, layers: Layers, alpha: float) -> Exchanged:
        work = self._kept("residual", layers) if self.error_feedback else wide_output(layers)
        work = work.view(layers.pack.shape)
        finite = self._accumulate(work, layers)
        flags.fill_unless(finite, work, 0)
        state = codec_state(self.bucket, self.error_feedback, self.group)
        return self._exchange(work, finite, state, layers, alpha)

    def _accumulate(self, work: Tensor, layers: Layers) -> Flag:
        """Put what is to be sent in `work`, and say whether it is finite."""
        return dense.accumulate(work, layers.tensors(), float(self.error_feedback))

    def _carried(self, layers: Layers) -> list[Tensor]:
        """The state that has absorbed this step's gradient."""
        return [self._kept("residual", layers)] if self.error_feedback else []

    def _output(self, work: Tensor, layers: Layers) -> Tensor:
        """Room for the result. Without error feedback it is `work` again."""
        return wide_output(layers) if self.error_feedback else work

    def _encode(self, work: Tensor, state: CodecState, layers: Layers) -> Message:
        return self.codec._take(work, state, self.error_feedback)

    def _exchange(
        self, work: Tensor, finite: Flag, state: CodecState, layers: Layers, alpha: float
    ) -> Exchanged:
        """alpha times the sum over the ranks. Under error feedback `work` keeps what is not sent.

        This version all-gathers the messages, padded to the longest.
        """
        # A codec need not cope with the zeros that stand in for a spoilt gradient.
        message = self._encode(work, state, layers) if self.codec._fixed_size or finite else ()
        size = wire.size_of(message)
        if not self.codec._fixed_size:
            longest = torch.full([1], size, device=work.device)
            dist.all_reduce(longest, dist.ReduceOp.MAX, group=self.group)
            size = int(longest)
        mine = wire.write(message, finite, size, work.device)
        # Before the gather, since what follows it is taken to grow with the ranks.
        output = dense.clear(self._output(work, layers))
        rows = routes.gather_rows(mine, self.group)
        finite, like = wire.all_finite(rows), message if self.codec._fixed_size else None
        if finite is not False and (self.codec._fixed_size or finite):
            for row in rows:
                self.codec._add(wire.read(row, like), output, alpha)
        return output, finite
