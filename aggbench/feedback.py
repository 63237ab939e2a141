"""What a compressing strategy does with the part of a gradient that its message leaves out."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

from torch import Tensor

from aggbench.codecs.base import Codec, CodecState, Message, encode
from aggbench.errors import number_in
from aggbench.kernels import dense, flags
from aggbench.kernels.flags import Flag

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket

__all__ = ["ErrorFeedback", "Feedback", "MomentumCorrection"]


class Feedback:
    """The base class of feedbacks, which keeps nothing: what a message leaves out is lost.

    An exchange calls `accumulate`, `encode` and `finish`, in that order. Only `AllGather`, and
    `AllReduce` with an additive codec, take a subclass of yours.

    Attributes:
        keeps_residual: what `accumulate` gives is state, from which the message is subtracted.

    Examples:
        >>> import aggbench, torch
        >>> from aggbench import codecs, feedback
        >>> strategy = aggbench.CompressedAggregation(codecs.TopK(0.5), feedback.Feedback())
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> for _ in range(2):
        ...     model.weight.grad = torch.tensor([[3.0, 2.0]])
        ...     strategy.agg_grad()(model)
        ...     print(model.weight.grad)
        tensor([[3., 0.]])
        tensor([[3., 0.]])
    """

    keeps_residual = False

    def accumulate(self, bucket: "Bucket") -> tuple[Tensor, Flag]:
        """Combine the bucket's gradient with whatever was kept.

        Args:
            bucket: the bucket of this call.

        Returns:
            The data to encode, and whether it is finite. If it is not, it has been set to zero.
        """
        finite = bucket.add_to(data := bucket.output(), keep=0)
        return flags.fill_unless(finite, data, 0), finite

    def encode(self, bucket: "Bucket", codec: Codec, data: Tensor) -> Message:
        """Encode the data, and subtract the message from it if a residual is kept.

        Args:
            bucket: the bucket of this call.
            codec: the compressor.
            data: what `accumulate` returned.

        Returns:
            The message.
        """
        state = CodecState.of(bucket, contractive=self.keeps_residual)
        if self.keeps_residual:
            return codec.encode_and_subtract(data, state)
        return encode(codec, data, state)

    def finish(self, bucket: "Bucket", finite: Flag, result: Tensor | None = None) -> Tensor | None:
        """Unless all ranks' data was finite, fill the result with NaN and drop what was kept.

        Args:
            bucket: the bucket of this call.
            finite: whether all ranks' data was finite.
            result: the sum of the decoded messages, or None if it is in the layers already.

        Returns:
            `result`.
        """
        return result if result is None else flags.fill_unless(finite, result, math.nan)

    def claims(self, codec: Codec) -> Collection[str]:
        """What `aggbench check` verifies of a strategy with this feedback.

        Args:
            codec: the strategy's compressor.

        Returns:
            The names of the claims.
        """
        return codec.claims or codec._claims_alone


class ErrorFeedback(Feedback):
    """Keep what a message left out, and add it to the next gradient.

        residual = decay · residual + gradient
        message = encode(residual),  residual = residual − decode(message)

    It would diverge on a codec that can enlarge its input. So under it `RandomK` is unscaled,
    `QSGD` rounds to nearest and `EDEN` scales for the least error.

    From [Karimireddy et al., 2019](https://arxiv.org/abs/1901.09847).

    Args:
        decay: below 1, old errors fade, and the running mean no longer reaches the true one.

    Examples:
        >>> import aggbench, torch
        >>> from aggbench import codecs, feedback
        >>> strategy = aggbench.CompressedAggregation(codecs.TopK(0.5), feedback.ErrorFeedback())
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> for _ in range(2):
        ...     model.weight.grad = torch.tensor([[3.0, 2.0]])
        ...     strategy.agg_grad()(model)
        ...     print(model.weight.grad)
        tensor([[3., 0.]])
        tensor([[0., 4.]])
    """

    keeps_residual = True

    def __init__(self, decay: float = 1.0) -> None:
        self.decay = number_in("decay", decay, "[0, 1]")

    def accumulate(self, bucket: "Bucket") -> tuple[Tensor, Flag]:
        finite = bucket.add_to(residual := bucket.state_tensor("residual"), keep=self.decay)
        return flags.fill_unless(finite, residual, 0), finite

    def finish(self, bucket: "Bucket", finite: Flag, result: Tensor | None = None) -> Tensor | None:
        if finite is not True:
            flags.fill_unless(finite, bucket.state_tensor("residual"), 0)
        return super().finish(bucket, finite, result)

    def claims(self, codec: Codec) -> Collection[str]:
        return (codec.claims or {"agrees", "tracks_mean"}) if self.decay == 1 else {"agrees"}


def is_usual(feedback: Feedback) -> bool:
    """Whether it is no feedback or plain error feedback, whose work an exchange may do itself."""
    return type(feedback) in (Feedback, ErrorFeedback)


class MomentumCorrection(ErrorFeedback):
    """Error feedback on a velocity, which is cleared where a message has sent something.

        velocity = momentum · velocity + gradient
        residual = decay · residual + velocity

    It suits sparse codecs. Only `AllGather`, and `AllReduce` with an additive codec, take it.

    From Deep Gradient Compression, [Lin et al., 2018](https://arxiv.org/abs/1712.01887).

    Args:
        momentum: it replaces the optimizer's momentum, which should then be zero.
        decay: multiplies the residual in each exchange; below 1, old errors fade.

    Examples:
        >>> import aggbench, torch
        >>> correction = aggbench.feedback.MomentumCorrection(0.5)
        >>> strategy = aggbench.CompressedAggregation(aggbench.codecs.TopK(0.5), correction)
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> for _ in range(2):
        ...     model.weight.grad = torch.tensor([[3.0, 2.0]])
        ...     strategy.agg_grad()(model)
        ...     print(model.weight.grad)
        tensor([[3., 0.]])
        tensor([[0., 5.]])
    """

    def __init__(self, momentum: float = 0.9, decay: float = 1.0) -> None:
        super().__init__(decay)
        self.momentum = number_in("momentum", momentum, "[0, 1)")

    def accumulate(self, bucket: "Bucket") -> tuple[Tensor, Flag]:
        residual, velocity = bucket.state_tensor("residual"), bucket.state_tensor("velocity")
        bucket.add_to(velocity, keep=self.momentum)
        finite = dense.accumulate(residual, [velocity], self.decay)
        return flags.fill_unless(finite, residual, 0), finite

    def encode(self, bucket: "Bucket", codec: Codec, data: Tensor) -> Message:
        message = super().encode(bucket, codec, data)
        codec._zero_sent(message, bucket.state_tensor("velocity"))
        return message

    def finish(self, bucket: "Bucket", finite: Flag, result: Tensor | None = None) -> Tensor | None:
        if finite is not True:
            flags.fill_unless(finite, bucket.state_tensor("velocity"), 0)
        return super().finish(bucket, finite, result)

    def claims(self, codec: Codec) -> Collection[str]:
        return {"agrees"}
