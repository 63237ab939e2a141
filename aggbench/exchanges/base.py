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
    """The base class of the ways in which a `CompressedAggregation` sums its ranks' messages.

    Examples:
        >>> import aggbench, torch
        >>> class Decoded(aggbench.exchanges.Exchange):  # It saves no bytes.
        ...     def run(self, bucket, codec, feedback, scale):
        ...         data, finite = feedback.accumulate(bucket)
        ...         total = scale * codec.decode(feedback.encode(bucket, codec, data), data)
        ...         aggbench.kernels.fill_unless(finite, total, torch.nan)
        ...         yield from aggbench.exchanges.exact(bucket, "sum", total)
        ...         return feedback.finish(bucket, aggbench.kernels.is_finite(total), total)
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[1.0, -4.0, 2.0, 5.0]])
        >>> strategy = aggbench.CompressedAggregation(aggbench.codecs.Sign(), exchange=Decoded())
        >>> strategy.agg_grad()(model)
        >>> model.weight.grad
        tensor([[ 3., -3.,  3.,  3.]])
    """

    def suits(self, codec: Codec, feedback: Feedback) -> bool:
        """Say whether this exchange can work with a codec and a feedback.

        Args:
            codec: the strategy's compressor.
            feedback: the strategy's feedback.

        Returns:
            Whether it can; by default True.
        """
        return True

    def run(self, bucket: "Bucket", codec: Codec, feedback: Feedback, scale: float) -> Steps:
        """Encode, exchange and decode one bucket.

        It is a generator, which yields the handles of its collectives as `_agg_bucket` does.

        Args:
            bucket: the bucket of this call.
            codec: the strategy's compressor.
            feedback: gives the data and the message, and is told how the exchange ended.
            scale: multiplies the sum, as the op requires.

        Returns:
            `scale` times the sum of the ranks' decoded messages, or None if that is in the layers.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run")
