"""The exchanges of whole messages: all-gather for any, and all-reduce for those that add."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.backend import meter
from aggbench.codecs import wire
from aggbench.codecs.base import Codec, CodecState, Message
from aggbench.codecs.quantized import Half
from aggbench.errors import InputError, choose
from aggbench.exchanges import half, stretches
from aggbench.exchanges.base import Exchange, Steps
from aggbench.feedback import ErrorFeedback, Feedback, is_usual
from aggbench.kernels import dense, flags

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket


class AllGather(Exchange):
    """Every rank gets every message, and decodes them all. Bytes grow with the number of ranks.

    It takes any codec and any feedback. Unless the codec has `fixed_size_messages`, the ranks first
    agree on a size to pad them to.

    Args:
        average: with `senders`, an element's mean is over the ranks whose message is not 0 there,
            and not over `all`. In a chain after a transform, that is a coefficient's mean.

    Examples:
        >>> import aggbench, torch
        >>> gather = aggbench.exchanges.AllGather(average="senders")
        >>> strategy = aggbench.CompressedAggregation(aggbench.codecs.TopK(0.5), exchange=gather)
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> strategy.agg_grad()(model)
        >>> model.weight.grad
        tensor([[ 0., -4.,  0.,  3.]])
    """

    average = "all"

    def __init__(self, average: str = "all") -> None:
        self.average = choose("average", str(average), ("all", "senders"))

    def run(self, bucket: "Bucket", codec: Codec, feedback: Feedback, scale: float) -> Steps:
        group, fixed = bucket.group, codec.fixed_size_messages
        over_senders = self.average == "senders"
        in_layers = codec._is_fused and codec._indexes_elements and not over_senders
        in_layers &= stretches.reaches_layers(bucket) and is_usual(feedback)
        fused = None
        if in_layers and isinstance(feedback, ErrorFeedback):
            data, state = bucket.state_tensor("residual"), CodecState.of(bucket, contractive=True)
            fused = codec._encode_layers(bucket._layers.tensors(), data, feedback.decay, state)
        if fused:
            message, finite = fused
        else:
            data, finite = feedback.accumulate(bucket)
            # On a GPU `finite` is a tensor, which only a message of varying size reads back.
            message = feedback.encode(bucket, codec, data) if fixed or finite else ()
        size = wire.size_of(message, fixed)
        if not fixed:
            longest = torch.full([1], size, device=data.device)
            dist.all_reduce(longest, dist.ReduceOp.MAX, group=group)
            size = int(longest)
        mine = wire.write(message, fixed, finite, size, data.device)

        # Cleared before the gather, since `predict` scales the time after it with the ranks.
        result = bucket._layers.tensors() if in_layers else [bucket.output()]
        for each in () if fused else result:
            dense.clear(each)
        rows = mine.new_empty(group.size(), size)
        yield dist.all_gather(list(rows), mine, group=group, async_op=bucket.async_op)

        finite = wire.all_finite(rows)
        if finite is not False and (fixed or finite):
            messages = [wire.read(row, message if fixed else None) for row in rows]
            scale *= group.size() if over_senders else 1
            if in_layers:
                codec._decode_to_layers(messages, data, result, scale)
            else:
                codec._decode_together(messages, result[0], scale, over_senders)
        meter.end_decoding()
        if not in_layers:
            return feedback.finish(bucket, finite, result[0])
        stretches.finish_in_layers(bucket, feedback, finite)
        return None


class AllReduce(Exchange):
    """Sum a codec's `additive_messages`, and decode once. Bytes hardly grow with the ranks.

    It takes `Half` too, whose sum it scales down if that would overflow.

    Examples:
        >>> from aggbench import codecs, exchanges, feedback
        >>> exchange, kept = exchanges.AllReduce(), feedback.ErrorFeedback()
        >>> exchange.suits(codecs.RandomK(), kept), exchange.suits(codecs.TopK(), kept)
        (True, False)
    """

    def suits(self, codec: Codec, feedback: Feedback) -> bool:
        return bool(codec.additive_messages) or _is_plain_half(codec, feedback)

    def run(self, bucket: "Bucket", codec: Codec, feedback: Feedback, scale: float) -> Steps:
        if isinstance(codec, Half) and not codec.additive_messages:
            return (yield from half.all_reduce(bucket, codec.dtype, feedback, scale))
        data, finite = feedback.accumulate(bucket)
        message, sums = _summands(codec, feedback.encode(bucket, codec, data))
        # NaN tells the other ranks that this one's data was not finite.
        floats = [tensor for tensor in sums if tensor.is_floating_point() and tensor.numel()]
        if not floats:
            sums += (floats := [data.new_zeros(1)])
        flags.fill_unless(finite, floats[0], math.nan)
        handles = [dist.all_reduce(t, group=bucket.group, async_op=bucket.async_op) for t in sums]
        result = dense.clear(bucket.output())
        yield handles if bucket.async_op else None

        finite = flags.is_finite(floats[0])
        for tensor in floats[1:]:
            finite = flags.is_finite(tensor) & finite
        if finite is not False:
            codec.decode_and_add(message, result, scale)
        return feedback.finish(bucket, finite, result)


def _is_plain_half(codec: Codec, feedback: Feedback) -> bool:
    """Its exchange converts the data itself, so neither part may have an `encode` of its own."""
    return isinstance(codec, Half) and codec._is_fused and is_usual(feedback)


def _summands(codec: Codec, message: Message) -> tuple[Message, list[Tensor]]:
    """The message, and those of its tensors that are summed in place."""
    declared = codec.additive_messages
    places = declared if isinstance(declared, Sequence) else range(len(message))
    if not (declared is True or places is declared) or not {*places} <= {*range(len(message))}:
        raise InputError(
            f"{type(codec).__name__}.additive_messages is {declared!r}, and its message has "
            f"{len(message)} tensors: list positions from 0, or set it to True"
        )
    # A user's tensor may be strided, or be one that the codec keeps.
    own = {
        i: message[i]
        if codec._is_fused
        else message[i].clone(memory_format=torch.contiguous_format)
        for i in places
    }
    return tuple(own.get(i, tensor) for i, tensor in enumerate(message)), [*own.values()]
