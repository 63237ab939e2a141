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
    """Send each element's sign, and the mean magnitude of each block of 2,048.

    From [Karimireddy et al., 2019](https://arxiv.org/abs/1901.09847).

    Examples:
        >>> import torch
        >>> from aggbench import codecs
        >>> codec, data = codecs.Sign(), torch.tensor([1.0, -4.0, 2.0, 5.0])
        >>> codec.decode(codec.encode(data, codecs.CodecState()), data)
        tensor([ 3., -3.,  3.,  3.])
    """

    bits, _block, _kernels = 1, sign.BLOCK, sign


class QSGD(Quantizer):
    """Round each element to one of a few evenly spaced levels, up to its block's largest magnitude.

    It rounds at random, which is unbiased, or under error feedback to nearest. From
    [Alistarh et al., 2017](https://arxiv.org/abs/1610.02132).

    Args:
        bits: 2, 4 or 8 for each element, with a scale for each block of 512.

    Examples:
        >>> import torch
        >>> from aggbench import codecs
        >>> codec, data = codecs.QSGD(bits=4), torch.tensor([1.2, -3.9, 2.6, 7.0])
        >>> codec.decode(codec.encode(data, codecs.CodecState(contractive=True)), data)
        tensor([ 1., -4.,  3.,  7.])
    """

    _block, _draws, _kernels = qsgd.BLOCK, True, qsgd
    _claims_alone = frozenset({"agrees", "tracks_mean", "unbiased"})

    def __init__(self, bits: int = 8) -> None:
        if bits not in (2, 4, 8):
            raise InputError(f"bits must be 2, 4 or 8, not {bits!r}; for one bit use sign")
        self.bits = int(bits)


class EDEN(Quantizer):
    """Rotate each block of 4,096 at random, and round to the best centroids for a normal law.

    It is scaled to be unbiased, or under error feedback for the least error. From
    [Vargaftik et al., 2022](https://arxiv.org/abs/2108.08842).

    Args:
        bits: 1 to 4 for each element.

    Examples:
        >>> import torch
        >>> from aggbench import codecs
        >>> codec, data = codecs.EDEN(bits=2), torch.ones(65536)
        >>> decoded = codec.decode(codec.encode(data, codecs.CodecState()), data)
        >>> round((decoded - data).square().mean().item(), 2)
        0.13
    """

    _claims_alone, _draws, _kernels = QSGD._claims_alone, True, eden

    def __init__(self, bits: int = 2) -> None:
        if isinstance(bits, bool) or bits not in (*eden.CENTROIDS,):
            raise InputError(f"bits must be 1, 2, 3 or 4, not {bits!r}; for 8 use qsgd or fp8")
        self.bits = int(bits)

    def _message_bytes(self, size: int) -> int:
        return eden.message_bytes(size, self.bits)


class Codebook(Quantizer):
    """Send two bits for each element: which of four bins it is in, for each block of 4,096.

        edges = the block's mean + (−2.25, −0.75, 0.75) · its standard deviation
        decoded = the mean of the element's bin

    The edges are those in the code of SparseLoCo,
    [Sarfi et al., 2025](https://arxiv.org/abs/2508.15706). The spec `codebook` takes
    `error_feedback`, which is on, and `decay`.

    Examples:
        >>> import aggbench, torch
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[-9.0, 1.0, 3.0, 9.0]])
        >>> aggbench.create("codebook").agg_grad()(model)
        >>> model.weight.grad.round(decimals=3)
        tensor([[-9.,  2.,  2.,  9.]])
    """

    bits, _kernels = 2, codebook

    def _message_bytes(self, size: int) -> int:
        return codebook.message_bytes(size)


class FP8(Quantizer):
    """Cast to float8_e4m3fn, with the largest magnitude of each block of 512 scaled to 448.

    The format is from [Micikevicius et al., 2022](https://arxiv.org/abs/2209.05433).

    Examples:
        >>> import torch
        >>> from aggbench import codecs
        >>> codec, data = codecs.FP8(), torch.tensor([448.0, 100.0, 1.1])
        >>> codec.decode(codec.encode(data, codecs.CodecState()), data).tolist()
        [448.0, 96.0, 1.125]
    """

    bits, _block, _kernels = 8, fp8.BLOCK, fp8


class Half(FusedCodec):
    """Cast to 16 bits, saturating rather than overflowing.

    Args:
        dtype: `torch.float16` or `torch.bfloat16`.

    Examples:
        >>> import torch
        >>> from aggbench import codecs
        >>> (values,) = codecs.Half().encode(torch.tensor([3.14159, 1e6]), codecs.CodecState())
        >>> values.tolist()
        [3.140625, 65504.0]
    """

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
