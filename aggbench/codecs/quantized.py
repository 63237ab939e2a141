"""Codecs that send every element in a few bits."""

from types import ModuleType

import torch
from torch import Tensor

from aggbench.codecs.base import CodecState, FusedCodec, Message
from aggbench.errors import InputError
from aggbench.kernels import blocks, codebook, eden, fp8, half, qsgd, sign
from aggbench.kernels.blocks import Part


class Quantizer(FusedCodec):
    """A message is one run of bytes, whose length follows from that of the data, and grows with it.

    So any stretch of a tensor can be encoded on its own, straight into a larger buffer.
    """

    bits: int
    _block: int
    _kernels: ModuleType
    _draws = False

    def _message_bytes(self, size: int) -> int:
        return blocks.message_bytes(size, self._block, self.bits)

    def _seed(self, state: CodecState, part: int = 0) -> int | None:
        return (
            state._derive_seed(state._rank, part) if self._draws and not state.contractive else None
        )

    def _encode(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        message = data.new_zeros(self._message_bytes(data.numel()), dtype=torch.uint8)
        part = Part(message, data.numel())
        self._kernels.encode(data.view(-1), part, self.bits, self._seed(state), subtract)
        return (message,)

    def _decode(self, message: Message, target: Tensor, scale: float) -> None:
        self._require_fit(message[0].nbytes == self._message_bytes(target.numel()))
        part = Part(message[0], target.numel())
        self._kernels.decode(target.view(-1), part, self.bits, scale, True)


class Sign(Quantizer):
    """Each element's sign, times the mean magnitude of its block of 2,048."""

    bits, _block, _kernels = 1, sign.BLOCK, sign


class QSGD(Quantizer):
    """Rounding to evenly spaced levels up to the block's largest magnitude.

    Args:
        bits: 2, 4 or 8 for each element, with a scale for each block of 512.
    """

    _block, _draws, _kernels = qsgd.BLOCK, True, qsgd
    _claims_alone = frozenset({"agrees", "tracks_mean", "unbiased"})

    def __init__(self, bits: int = 8) -> None:
        if bits not in (2, 4, 8):
            raise InputError(f"bits must be 2, 4 or 8, not {bits!r}; for one bit use sign")
        self.bits = int(bits)


class EDEN(Quantizer):
    """A random rotation of each block of 4,096, rounded to the best centroids for a normal law.

    Args:
        bits: 1 to 4 for each element.
    """

    _claims_alone, _draws, _kernels = QSGD._claims_alone, True, eden

    def __init__(self, bits: int = 2) -> None:
        if isinstance(bits, bool) or bits not in (*eden.CENTROIDS,):
            raise InputError(f"bits must be 1, 2, 3 or 4, not {bits!r}; for 8 use qsgd or fp8")
        self.bits = int(bits)

    def _message_bytes(self, size: int) -> int:
        return eden.message_bytes(size, self.bits)


class Codebook(Quantizer):
    """Two bits for each element: the mean of its bin, out of four for each block of 4,096.

    The edges are SparseLoCo's: −2.25, −0.75 and 0.75 standard deviations from the mean.
    """

    bits, _kernels = 2, codebook

    def _message_bytes(self, size: int) -> int:
        return codebook.message_bytes(size)


class FP8(Quantizer):
    """A cast to float8_e4m3fn, with the largest magnitude of each block of 512 scaled to 448."""

    bits, _block, _kernels = 8, fp8.BLOCK, fp8


class Half(FusedCodec):
    """A cast to 16 bits, which saturates rather than overflows."""

    _claims_alone = frozenset({"agrees", "tracks_mean"})

    def __init__(self, dtype: torch.dtype = torch.float16) -> None:
        if dtype not in (torch.float16, torch.bfloat16):
            raise InputError(f"dtype must be torch.float16 or torch.bfloat16, not {dtype!r}")
        self.dtype = dtype

    def _encode(self, data: Tensor, state: CodecState, subtract: bool) -> Message:
        values, largest = torch.empty_like(data, dtype=self.dtype), torch.finfo(self.dtype).max
        half.narrow(values, [data], 1.0)
        values.clamp_(-largest, largest)
        if subtract:
            self._decode((values,), data, -1.0)
        return (values,)

    def _decode(self, message: Message, target: Tensor, scale: float) -> None:
        self._require_fit((message[0].numel(), message[0].dtype) == (target.numel(), self.dtype))
        half.widen(message[0], [target], scale, True)
