"""What an exchange of compressed messages is."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from aggbench.codecs.base import Codec
from aggbench.feedback import Feedback

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket

#: It yields the handles to wait for, and returns what `_agg_bucket` does.
Steps = Generator[Any, None, Tensor | None]


class Exchange:
    """The way in which a `CompressedAggregation` sums its ranks' messages."""

    def suits(self, codec: Codec, feedback: Feedback) -> bool:
        """Whether it can work with those parts."""
        return True

    def run(self, bucket: "Bucket", codec: Codec, feedback: Feedback, scale: float) -> Steps:
        """Return `scale` times the sum over the ranks of their decoded messages.

        It is a generator, which yields the handles of its collectives as `_agg_bucket` does.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run")
