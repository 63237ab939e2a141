"""One codec after another."""

from collections.abc import Iterable

import torch
from torch import Tensor

from aggbench.backend.meter import end_decoding
from aggbench.codecs.base import Codec, CodecState, Message, encode
from aggbench.codecs.lowrank import LowRank
from aggbench.codecs.quantized import Half, Quantizer
from aggbench.codecs.transforms import Transform
from aggbench.errors import InputError


class Chain(Codec):
    """Encode the values in one codec's message, its first floating tensor, with a second codec.

    This is what `then=` makes in a spec. Error feedback keeps what both have lost, and an
    `error_feedback=` in the second one's spec plays no part. The messages are all-gathered, so
    bytes grow with the ranks.

    Args:
        first: a sparse codec, a transform, or one of your own.
        then: any codec that takes a vector, another chain included.

    Examples:
        >>> import torch
        >>> from aggbench import codecs
        >>> codec = codecs.Chain(codecs.TopK(0.5), codecs.Sign())  # topk:ratio=0.5,then=sign
        >>> data = torch.tensor([1.0, -4.0, 2.0, 6.0])
        >>> codec.decode(codec.encode(data, codecs.CodecState()), data)
        tensor([ 0., -5.,  0.,  5.])
    """

    def __init__(self, first: Codec, then: Codec) -> None:
        for name, codec in (("first", first), ("then", then)):
            if not isinstance(codec, Codec):
                raise InputError(f"{name} must be an instance of aggbench.Codec, not {codec!r}")
        if isinstance(first, Chain) or (
            isinstance(first, Quantizer | Half | LowRank) and first._is_fused
        ):
            raise InputError(
                f"then cannot follow {type(first).__name__}, whose message has no values to encode "
                "again: put it on a sparse codec such as topk, or on the last codec of a chain"
            )
        if isinstance(then, LowRank):
            raise InputError(
                "then cannot be powersgd, since a message's values are no matrix: use one such as "
                "qsgd or fp16"
            )
        self.first, self.then = first, then
        self.fixed_size_messages = first.fixed_size_messages and then.fixed_size_messages
        self.ignores_shapes = first.ignores_shapes
        warmups = (getattr(codec, "warmup", 0) for codec in (first, then))
        self.warmup = max(each if isinstance(each, int) else 0 for each in warmups)
        self._claims_alone = {*first._claims_alone} & {*then._claims_alone}

    def encode(self, data: Tensor, state: CodecState) -> Message:
        outer = [*encode(self.first, data, state, keeps_data=True)]
        if (index := _values_in(outer)) is None:
            raise InputError(
                f"then has nothing to encode, since {type(self.first).__name__}'s message has no "
                "floating tensor: leave it out"
            )
        values, outer[index] = outer[index], _placeholder(outer[index], len(outer))
        if not values.numel():
            return tuple(outer)
        wide = values.reshape(-1).to(_wide(values.dtype)).contiguous()
        inner_state = state._inner("then", wide.shape)
        return *outer, *encode(self.then, wide, inner_state, keeps_data=True)

    @property
    def _transform(self) -> Transform | None:
        """The first codec if it only changes the basis, which can be done in place."""
        return self.first if isinstance(self.first, Transform) and self.first._is_fused else None

    def encode_and_subtract(self, data: Tensor, state: CodecState) -> Message:
        if (transform := self._transform) is None or not data.is_contiguous():
            return super().encode_and_subtract(data, state)
        header, flat = transform._header(data, state), data.view(-1)
        transform._apply(flat, flat, header, False)
        inner = self.then.encode_and_subtract(flat, state._inner("then", flat.shape))
        transform._apply(flat, flat, header, True)
        return _placeholder(flat, 1 + len(header)), *header, *inner

    def _first_message(self, message: Message) -> Message:
        index = _values_in(message)
        assert index is not None
        (_, length, *shape), dtype = message[index].shape, message[index].dtype
        values = message[index].new_zeros(shape, dtype=_wide(dtype))
        if values.numel():
            self.then.decode_and_add(message[length:], values.view(-1))
        return *message[:index], values.to(dtype), *message[index + 1 : length]

    def decode(self, message: Message, like: Tensor) -> Tensor:
        return self.first.decode(self._first_message(message), like)

    def decode_and_add(self, message: Message, target: Tensor, scale: float = 1.0) -> None:
        self.first.decode_and_add(self._first_message(message), target, scale)

    def _decode_together(
        self, messages: Iterable[Message], zeros: Tensor, scale: float, over_senders: bool
    ) -> None:
        if self._transform is not None:
            messages = [*messages]
            length, flat = messages[0][0].shape[1], zeros.view(-1)
            self.then._decode_together([m[length:] for m in messages], flat, scale, over_senders)
            end_decoding()
            self._transform._apply(flat, flat, messages[0][1:length], True)
        else:
            firsts = map(self._first_message, messages)
            self.first._decode_together(firsts, zeros, scale, over_senders)

    def _zero_sent(self, message: Message, target: Tensor) -> None:
        self.first._zero_sent(self._first_message(tuple(t.clone() for t in message)), target)


def _placeholder(values: Tensor, length: int) -> Tensor:
    """An empty tensor in the values' place, whose shape has a message's length and their shape."""
    return values.new_empty(0, length, *values.shape)


def _wide(dtype: torch.dtype) -> torch.dtype:
    """torch promotes no float8."""
    return dtype if dtype == torch.float64 else torch.float32


def _values_in(message: Message | list[Tensor]) -> int | None:
    return next((i for i, tensor in enumerate(message) if tensor.is_floating_point()), None)
