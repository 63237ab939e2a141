"""Codecs that send every element in a few bits."""

import torch
from torch import Tensor

from aggbench.codecs.base import CodecState, FusedCodec, Message
from aggbench.errors import InputError
from aggbench.kernels import blocks, half, qsgd, sign


class Quantizer(FusedCodec):
    """A message is one run of bytes, whose length follows from that of the data.

    So any stretch of a tensor can be encoded on its own, straight into a larger buffer.
    """

    bits: int
    block: int

    def message_bytes(self, size: int) -> int:
        return blocks.message_bytes(size, self.block, self.bits)

    def write(self, data: Tensor, message: Tensor, seed: int | None, subtract: bool) -> None:
        """With no seed, the contractive form."""
        raise NotImplementedError

    def read(self, target: Tensor, message: Tensor, alpha: float, add: bool) -> None:
        raise NotImplementedError

    def seed(self, state: CodecState, part: int = 0) -> int | None:
        return None

    def _take(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        message = data.new_zeros(self.message_bytes(data.numel()), dtype=torch.uint8)
        self.write(data.view(-1), message, self.seed(state), subtract)
        return (message,)

    def _add(self, message: Message, target: Tensor, alpha: float) -> None:
        self.read(target.view(-1), message[0], alpha, True)


class Sign(Quantizer):
    """Each element's sign, times the mean magnitude of its block."""

    bits, block = 1, sign.BLOCK

    def write(self, data: Tensor, message: Tensor, seed: int | None, subtract: bool) -> None:
        sign.encode(data, message, subtract)

    def read(self, target: Tensor, message: Tensor, alpha: float, add: bool) -> None:
        sign.decode(target, message, alpha, add)


class QSGD(Quantizer):
    """Rounding to evenly spaced levels up to the block's largest magnitude."""

    block = qsgd.BLOCK

    def __init__(self, bits: int) -> None:
        if bits not in (2, 4, 8):
            raise InputError(f"bits must be 2, 4 or 8, not {bits!r}; for one bit use sign")
        self.bits = int(bits)

    def seed(self, state: CodecState, part: int = 0) -> int | None:
        return None if state.contractive else state._derive_seed(state._rank, part)

    def write(self, data: Tensor, message: Tensor, seed: int | None, subtract: bool) -> None:
        qsgd.encode(data, message, self.bits, seed, subtract)

    def read(self, target: Tensor, message: Tensor, alpha: float, add: bool) -> None:
        qsgd.decode(target, message, self.bits, alpha, add)


class Half(FusedCodec):
    """A cast to 16 bits, which saturates rather than overflows."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def _take(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        values, largest = torch.empty_like(data, dtype=self.dtype), torch.finfo(self.dtype).max
        half.narrow(values, [data], 1.0)
        values.clamp_(-largest, largest)
        if subtract:
            self._add((values,), data, -1.0)
        return (values,)

    def _add(self, message: Message, target: Tensor, alpha: float) -> None:
        half.widen(message[0], [target], alpha, True)
