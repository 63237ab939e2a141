"""What a compressor is."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from aggbench.errors import InputError

Message = tuple[Tensor, ...]


class CodecState(dict[Any, Any]):
    """A dict that persists for a bucket, and what a codec may want to know about the call.

    Attributes:
        contractive: the result feeds an error-feedback loop, which diverges unless
            ‖data − decode(encode(data))‖ < ‖data‖. Leave out any scaling that removes bias.
        shapes: the shapes of the layers in `data`.
    """

    def __init__(
        self,
        kept: Mapping[Any, Any],
        contractive: bool,
        shapes: Sequence[torch.Size],
        name: str = "",
        rank: int = 0,
        step: Callable[[], int] = int,
    ) -> None:
        super().__init__(kept)
        self.contractive, self.shapes = contractive, shapes
        self._name, self._rank, self._step = name, rank, step

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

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
    """A compressor. `CompressedAggregation` adds error feedback and the exchange.

    Example:
        class Ternary(Codec):
            def encode(self, data, state):
                scale = data.abs().mean()
                return (data / scale).nan_to_num().round().clamp(-1, 1).to(torch.int8), scale

            def decode(self, message, like):
                codes, scale = message
                return codes * scale
    """

    #: What `aggbench check` verifies of the strategy around it, if not the usual claims.
    claims: Collection[str] = frozenset()

    # Whether the shapes in a message follow from that of the data, so ranks need not announce them.
    _fixed_size = False

    def encode(self, data: Tensor, state: CodecState) -> Message:
        """The tensors to send, of any number, shape and dtype. `data` must stay as it is.

        `data` is finite, and float32 or float64.
        """
        raise NotImplementedError(f"{type(self).__name__} must define encode(self, data, state)")

    def decode(self, message: Message, like: Tensor) -> Tensor:
        """What any rank's message stands for, shaped like `like`, whose values mean nothing."""
        raise NotImplementedError(f"{type(self).__name__} must define decode(self, message, like)")

    def _take(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        """Encode; with `subtract`, leave in `data` what the message does not carry."""
        with torch.inference_mode(False), torch.no_grad():
            # An alias of its own, to see from its version whether the codec wrote to it.
            alias = data.clone() if data.is_inference() else data.data
            message: Any = self.encode(alias, state)
        message = (message,) if isinstance(message, Tensor) else message
        if not isinstance(message, tuple | list) or not all(isinstance(t, Tensor) for t in message):
            raise InputError(
                f"{type(self).__name__}.encode must return a tuple of tensors: wrap numbers in "
                "torch.tensor"
            )
        if subtract and alias._version:
            raise InputError(
                f"{type(self).__name__}.encode changed its data, which error feedback needs: "
                "work on a copy"
            )
        memory = data.untyped_storage().data_ptr()
        message = [t.clone() if t.untyped_storage().data_ptr() == memory else t for t in message]
        if subtract:
            self._add(tuple(t.clone() for t in message), data, -1.0)
        return tuple(message)

    def _add(self, message: Message, target: Tensor, alpha: float) -> None:
        """target += alpha · decode(message)."""
        decoded = self.decode(message, target)
        if not isinstance(decoded, Tensor) or decoded.numel() != target.numel():
            raise InputError(
                f"{type(self).__name__}.decode must return a tensor shaped like `like`"
            )
        if decoded.data_ptr() == target.data_ptr():
            raise InputError(f"{type(self).__name__}.decode must return a new tensor, not `like`")
        target.add_(decoded.reshape(target.shape).to(target), alpha=alpha)


class FusedCodec(Codec):
    """A built-in codec, which writes `_take` and `_add` so as to need no full-size temporary."""

    _fixed_size = True

    def encode(self, data: Tensor, state: CodecState) -> Message:
        return self._take(data.contiguous(), state, subtract=False)

    def decode(self, message: Message, like: Tensor) -> Tensor:
        decoded = like.new_zeros(like.shape)
        self._add(message, decoded, 1.0)
        return decoded
