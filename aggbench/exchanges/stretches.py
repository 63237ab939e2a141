"""How a quantizer reads and writes stretches of a bucket: in a flat tensor, or in the layers."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from aggbench.codecs.quantized import Quantizer
from aggbench.feedback import Feedback
from aggbench.kernels import blocks, dispatch, flags, layers, tiles
from aggbench.kernels.blocks import Part
from aggbench.kernels.flags import Flag

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket


class Encode(NamedTuple):
    part: Part
    seed: int | None
    subtract: bool


class Decode(NamedTuple):
    part: Part
    scale: float
    add: bool


class Whole:
    """The data in one flat tensor, for a GPU and for plain torch. 16-bit data stays so.

    Attributes:
        finite: whether all that has been read was finite.
    """

    def __init__(self, bucket: "Bucket", codec: Quantizer, feedback: Feedback) -> None:
        self._bucket, self._codec, self._feedback = bucket, codec, feedback
        if feedback.keeps_residual:
            data, self.finite = feedback.accumulate(bucket)
        else:
            self.finite = flags.is_finite(data := bucket._layers.flat())
            flags.fill_unless(self.finite, data, 0)
        self._data, self._result = data.view(-1), bucket._layers.output()

    def _run(self, data: Tensor, steps: tuple[Encode | Decode, ...]) -> None:
        kernels, bits = self._codec._kernels, self._codec.bits
        data = data.to(blocks.wide(data)) if len(steps) > 1 else data
        for step in steps:
            operation = kernels.encode if isinstance(step, Encode) else kernels.decode
            operation(data, step.part, bits, *step[1:])

    def read(self, start: int, stop: int, *steps: Encode | Decode) -> None:
        """Work on a stretch of what is to be encoded."""
        self._run(self._data[start:stop], steps)

    def write(self, start: int, stop: int, step: Decode) -> None:
        """Fill a stretch of the result."""
        self._run(self._result.view(-1)[start:stop], (step,))

    def lend(self, start: int, stop: int, *steps: Encode | Decode) -> None:
        """Work in the place of a stretch that has been read. The first step must fill it."""
        self._run(self._result.view(-1)[start:stop], steps)

    def finish(self, finite: Flag) -> Tensor | None:
        """What the exchange returns, given whether all ranks' data was finite."""
        return self._feedback.finish(self._bucket, finite, self._result)


class Tiled:
    """As `Whole`, on the layers where they lie, for the fused kernels."""

    def __init__(self, bucket: "Bucket", codec: Quantizer, feedback: Feedback) -> None:
        self._bucket, self._codec, self._feedback, self.finite = bucket, codec, feedback, True
        self._layers = layers.Joined(bucket._layers.tensors())

    def _job(self, step: Encode | Decode) -> tiles.Job:
        kernels, bits = self._codec._kernels, self._codec.bits
        if isinstance(step, Encode):
            return tiles.Job(kernels.encode_tile, step.part, bits, step.seed, 1, step.subtract)
        return tiles.Job(kernels.decode_tile, step.part, bits, None, step.scale, step.add)

    def read(self, start: int, stop: int, *steps: Encode | Decode) -> None:
        kept: dict[str, Any] = {}
        if self._feedback.keeps_residual:
            kept["residual"] = self._bucket.state_tensor("residual").view(-1)[start:stop]
            kept["keep"] = self._feedback.decay  # type: ignore[attr-defined]
        jobs = [*map(self._job, steps)]
        self.finite &= tiles.run(self._layers.between(start, stop), jobs, reads=True, **kept)

    def write(self, start: int, stop: int, step: Decode) -> None:
        tiles.run(self._layers.between(start, stop), [self._job(step)], writes=True)

    def lend(self, start: int, stop: int, *steps: Encode | Decode) -> None:
        tiles.run(self._layers.between(start, stop), [*map(self._job, steps)])

    def finish(self, finite: Flag) -> None:
        finish_in_layers(self._bucket, self._feedback, finite)


def reaches_layers(bucket: "Bucket") -> bool:
    """Whether the fused kernels take the bucket's layers where they lie."""
    pack = bucket._layers.pack
    return pack.dtype in layers.DTYPES and dispatch.is_fused(pack.device)


def finish_in_layers(bucket: "Bucket", feedback: Feedback, finite: Flag) -> None:
    """As `Feedback.finish`, for a result on the host that was written to the layers."""
    for layer in () if finite else bucket._layers.tensors():
        layer.fill_(math.nan)
    feedback.finish(bucket, finite)


def of(bucket: "Bucket", codec: Quantizer, feedback: Feedback) -> Whole | Tiled:
    """The quicker of the two for a bucket, under no feedback or under plain error feedback."""
    return (Tiled if reaches_layers(bucket) else Whole)(bucket, codec, feedback)
