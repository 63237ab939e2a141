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
    """The base class, which keeps nothing: what a message leaves out is lost.

    An exchange calls `accumulate`, `encode` and `finish`, in that order.

    Attributes:
        keeps_residual: what `accumulate` gives is state, from which the message is subtracted.
    """

    keeps_residual = False

    def accumulate(self, bucket: "Bucket") -> tuple[Tensor, Flag]:
        """The data to encode, and whether it is finite. If it is not, it has been set to zero."""
        finite = bucket.add_to(data := bucket.output(), keep=0)
        return flags.fill_unless(finite, data, 0), finite

    def encode(self, bucket: "Bucket", codec: Codec, data: Tensor) -> Message:
        """The message for that data."""
        state = CodecState.of(bucket, contractive=self.keeps_residual)
        if self.keeps_residual:
            return codec.encode_and_subtract(data, state)
        return encode(codec, data, state)

    def finish(self, bucket: "Bucket", finite: Flag, result: Tensor | None = None) -> Tensor | None:
        """Unless all ranks' data was finite, fill the result with NaN and drop what was kept."""
        return result if result is None else flags.fill_unless(finite, result, math.nan)

    def claims(self, codec: Codec) -> Collection[str]:
        """What `aggbench check` verifies of a strategy with this feedback and that codec."""
        return codec.claims or codec._claims_alone


class ErrorFeedback(Feedback):
    """Keep what a message left out, and add it to the next gradient.

        residual = decay · residual + gradient
        message = encode(residual),  residual = residual − decode(message)

    Args:
        decay: below 1, old errors fade, and the running mean no longer reaches the true one.

    Karimireddy et al., "Error Feedback Fixes SignSGD and other Gradient Compression Schemes", 2019.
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

    It replaces the optimizer's momentum, which should then be zero. It suits sparse codecs.

    Lin et al., "Deep Gradient Compression", 2018.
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
