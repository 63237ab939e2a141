"""What a compressor is."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from aggbench import torch_private
from aggbench.errors import InputError

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket

Message = tuple[Tensor, ...]


class CodecState(dict[Any, Any]):
    """What a codec's `encode` is given: a dict that persists for a bucket, and facts about the
    call.

    What you put in it goes into `state_dict`, under the rules of `Bucket.state`. Make one yourself
    only to try a codec out.

    Args:
        items: what the dict starts with.
        contractive: whether the result feeds an error-feedback loop.
        shapes: the shapes of the layers; by default the data is one layer.
        step: the number of exchanges before this one.

    Attributes:
        contractive: the result feeds an error-feedback loop, which diverges unless ‖data −
            decode(encode(data))‖ < ‖data‖. Leave out any scaling that removes bias.
        shapes: the shapes of the layers in `data`.

    Examples:
        >>> from aggbench.codecs import CodecState
        >>> first, second = CodecState(step=0), CodecState(step=1)
        >>> first.shared_seed == CodecState().shared_seed, first.shared_seed == second.shared_seed
        (True, False)
    """

    def __init__(
        self,
        items: Mapping[Any, Any] | None = None,
        contractive: bool = False,
        shapes: Sequence[torch.Size] = (),
        *,
        step: int = 0,
    ) -> None:
        super().__init__(items or {})
        self.contractive, self.shapes = contractive, shapes
        self._name, self._rank = "", 0
        self._step: Callable[[], int] = lambda: step

    @classmethod
    def of(cls, bucket: "Bucket", contractive: bool) -> "CodecState":
        """The codec's part of a bucket's state, for a feedback or an exchange of your own.

        Args:
            bucket: the bucket of this call.
            contractive: whether the result feeds an error-feedback loop.

        Returns:
            The state to pass to `encode` in this call.
        """
        state = bucket.state["codec"] = cls(bucket.state.get("codec"), contractive, bucket.shapes)
        state._name, state._rank = bucket._seed_name(), bucket.group.rank()
        state._step = bucket._read_step
        return state

    def _inner(self, key: str, shape: torch.Size) -> "CodecState":
        """The part of a codec inside this one, which has seeds of its own."""
        state = self[key] = CodecState(self.get(key), self.contractive, [shape])
        state._name, state._rank, state._step = f"{self._name}/{key}", self._rank, self._step
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        return CodecState, (dict(self),)

    @property
    def step(self) -> int:
        """The number of exchanges before this one."""
        return self._step()

    @property
    def seed(self) -> int:
        """A seed that differs by rank, bucket and step, and is the same after resuming."""
        return self._derive_seed(self._rank)

    @property
    def shared_seed(self) -> int:
        """As `seed`, but the same on all ranks."""
        return self._derive_seed()

    def _derive_seed(self, *more: object) -> int:
        text = repr((self._name, self.step, *more)).encode()
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1


class Codec:
    """The base class of compressors, which turn a tensor into a message and back.

    A codec never communicates. `CompressedAggregation` adds error feedback, the handling of
    infinity and NaN, and the exchange. A spec such as `file.py:Class` does that for you, and takes
    `error_feedback`, `decay` and `then` beside the constructor's arguments. The same class works as
    the value of `then=`, `choco:codec=` and `diloco:inner=`.

    A message is a tuple of tensors. Their number, shapes and dtypes may differ by rank and by step,
    and what is counted is their real size. Unless the codec declares one of the first two
    attributes, the ranks agree on the longest message and then all-gather. A codec may also declare
    a `warmup`, as a strategy does.

    Attributes:
        fixed_size_messages: in a step, all ranks' messages have the same shapes and dtypes. The
            ranks then need not agree on a size first.
        additive_messages: the sum of messages decodes to the sum of what they stand for. Each
            tensor is then all-reduced in its own dtype, and the sum is decoded once. Either True,
            or the positions of the tensors that add; the others, such as shared indices, must be
            the same on all ranks and are not sent.
        ignores_shapes: it works as well on flat pieces of layers, so `hierarchical` may cut them.
        claims: what `aggbench check` verifies of the strategy around it, if not the usual claims.

    Examples:
        >>> import aggbench, torch
        >>> class Ternary(aggbench.Codec):
        ...     fixed_size_messages = True
        ...
        ...     def encode(self, data, state):
        ...         scale = data.abs().mean()
        ...         return (data / scale).nan_to_num().round().clamp(-1, 1).to(torch.int8), scale
        ...
        ...     def decode(self, message, like):
        ...         codes, scale = message
        ...         return codes * scale
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[1.0, -4.0, 2.0, 5.0]])
        >>> aggbench.create(Ternary).agg_grad()(model)
        >>> model.weight.grad
        tensor([[ 0., -3.,  3.,  3.]])
    """

    fixed_size_messages: bool = False
    additive_messages: bool | Sequence[int] = False
    ignores_shapes: bool = False
    claims: Collection[str] = frozenset()

    # Whether `encode` and `decode` are this package's, and what then holds with no feedback.
    _is_fused = False
    # Whether it has `_decode_to_layers`.
    _indexes_elements = False
    _claims_alone: Collection[str] = frozenset()

    def encode(self, data: Tensor, state: CodecState) -> Message:
        """Compress a tensor into a message.

        Args:
            data: finite, and float32 or float64. It must stay as it is.
            state: the codec's own state, with seeds and the layers' shapes.

        Returns:
            The tensors to send, of any number, shape and dtype.
        """
        raise NotImplementedError(f"{type(self).__name__} must define encode(self, data, state)")

    def decode(self, message: Message, like: Tensor) -> Tensor:
        """Turn any rank's message back into the tensor that it stands for.

        Args:
            message: what `encode` returned, on this rank or another.
            like: has the shape, dtype and device to decode to. Its values mean nothing.

        Returns:
            A new tensor shaped like `like`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define decode(self, message, like)")

    def encode_and_subtract(self, data: Tensor, state: CodecState) -> Message:
        """Encode, and leave in `data` what the message does not carry.

        Override it to spare a full-size temporary.

        Args:
            data: as for `encode`, but it is changed in place.
            state: as for `encode`.

        Returns:
            The message.
        """
        message = encode(self, data, state, keeps_data=True)
        self.decode_and_add(tuple(t.clone() for t in message), data, -1.0)
        return message

    def decode_and_add(self, message: Message, target: Tensor, scale: float = 1.0) -> None:
        """Add scale · decode(message) to a tensor. Override it to spare a full-size temporary.

        Args:
            message: as for `decode`.
            target: a contiguous tensor, which is changed in place.
            scale: multiplies what is added.
        """
        decoded = self.decode(message, target)
        if not isinstance(decoded, Tensor) or decoded.numel() != target.numel():
            raise InputError(
                f"{type(self).__name__}.decode must return a tensor shaped like `like`"
            )
        if decoded.data_ptr() == target.data_ptr():
            raise InputError(f"{type(self).__name__}.decode must return a new tensor, not `like`")
        target.add_(decoded.reshape(target.shape).to(target), alpha=scale)

    def _decode_together(
        self, messages: Iterable[Message], zeros: Tensor, scale: float, over_senders: bool
    ) -> None:
        """Fill `zeros` with `scale` times the messages' sum.

        With `over_senders`, each element is also divided by the messages that are not 0 there.
        """
        senders = torch.zeros_like(zeros) if over_senders else None
        for message in messages:
            if senders is None:
                self.decode_and_add(message, zeros, scale)
            else:
                self.decode_and_add(message, decoded := torch.zeros_like(zeros))
                zeros.add_(decoded, alpha=scale)
                senders += decoded != 0
        if senders is not None:
            zeros /= senders.clamp_(min=1)

    def _encode_layers(
        self, layers: list[Tensor], residual: Tensor, decay: float, state: CodecState
    ) -> "tuple[Message, bool | Tensor] | None":
        """Error feedback's message and whether it is finite, if one pass also clears the layers."""
        return None

    def _decode_to_layers(
        self, messages: list[Message], like: Tensor, zeros: list[Tensor], scale: float
    ) -> None:
        """As `_decode_together`, to layers that together are as long as `like`."""
        raise NotImplementedError

    def _zero_sent(self, message: Message, target: Tensor) -> None:
        """Clear `target` wherever the message carries something."""
        decoded = self.decode(tuple(t.clone() for t in message), target)
        target.masked_fill_(decoded.reshape(target.shape) != 0, 0)


def encode(codec: Codec, data: Tensor, state: CodecState, keeps_data: bool = False) -> Message:
    """`codec.encode`, held to its contract. The message shares no memory with `data`."""
    if codec._is_fused:
        return codec.encode(data, state)
    with torch.inference_mode(False), torch.no_grad():
        # An alias of its own, to see from its version whether the codec wrote to it.
        alias = data.clone() if data.is_inference() else data.data
        message: Any = codec.encode(alias, state)
    message, name = (message,) if isinstance(message, Tensor) else message, type(codec).__name__
    if not isinstance(message, tuple | list) or not all(isinstance(t, Tensor) for t in message):
        raise InputError(
            f"{name}.encode must return a tuple of tensors: wrap numbers in torch.tensor"
        )
    if keeps_data and torch_private.version_of(alias):
        raise InputError(
            f"{name}.encode changed its data, which error feedback needs: work on a copy"
        )
    memory = data.untyped_storage().data_ptr()
    return tuple(t.clone() if t.untyped_storage().data_ptr() == memory else t for t in message)


class FusedCodec(Codec):
    """A built-in codec. It writes `_encode` and `_decode`, which need no full-size temporary."""

    fixed_size_messages = ignores_shapes = _is_fused = True
    _claims_alone: Collection[str] = frozenset({"agrees"})

    def __init_subclass__(cls) -> None:
        """A subclass with a message of its own gets none of what held for its base class's."""
        # What it defines, and what its mixins do.
        ahead = cls.__mro__[: cls.__mro__.index(FusedCodec)]
        own = {name for c in ahead if c is cls or not issubclass(c, FusedCodec) for name in vars(c)}
        if own & {"encode_and_subtract", "decode_and_add"} and "_is_fused" not in own:
            cls._is_fused, cls._decode_together = False, Codec._decode_together  # type: ignore[method-assign]
        if own & {"encode", "decode"}:
            methods = {"encode_and_subtract", "decode_and_add", "_decode_together", "_zero_sent"}
            facts = {"fixed_size_messages", "additive_messages", "_is_fused", "_claims_alone"}
            for name in (methods | facts | {"ignores_shapes"}) - own:
                setattr(cls, name, vars(Codec)[name])

    def _encode(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        raise NotImplementedError

    def _decode(self, message: Message, target: Tensor, scale: float) -> None:
        """Add to `target`."""
        raise NotImplementedError

    def encode(self, data: Tensor, state: CodecState) -> Message:
        return self._encode(data.contiguous(), state, False)

    def decode(self, message: Message, like: Tensor) -> Tensor:
        decoded = like.new_zeros(like.shape)
        self._decode(tuple(map(Tensor.contiguous, message)), decoded, 1.0)
        return decoded

    def encode_and_subtract(self, data: Tensor, state: CodecState) -> Message:
        return self._encode(_contiguous(data), state, True)

    def decode_and_add(self, message: Message, target: Tensor, scale: float = 1.0) -> None:
        self._decode(tuple(map(Tensor.contiguous, message)), _contiguous(target), scale)

    def _require_fit(self, fits: bool) -> None:
        """The kernels take addresses, and would read past the end."""
        if not fits:
            raise InputError(
                f"this is no {type(self).__name__} message for a tensor of that size: decode it "
                "to the shape that was encoded"
            )


def _contiguous(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        raise InputError("a codec changes only contiguous tensors in place: call contiguous()")
    return tensor
