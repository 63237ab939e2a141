"""A message as bytes: a header of int64s, then each tensor from a multiple of 16 bytes.

The header has its own length, and for each tensor a dtype, a number of dimensions and a shape.
Messages of a fixed size need only the length, 0. A negative one says that the sender's data
was not finite.
"""

import math

import torch
from torch import Tensor

from aggbench.codecs.base import Message
from aggbench.kernels import flags
from aggbench.kernels.dtypes import DTYPE_CODES, DTYPES

_ALIGNMENT = 16


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _fields(message: Message) -> list[int]:
    return [n for t in message for n in (DTYPE_CODES[t.dtype], t.dim(), *t.shape)]


def size_of(message: Message, fixed: bool) -> int:
    header = _aligned(8 * (1 + (0 if fixed else len(_fields(message)))))
    return header + sum(_aligned(tensor.nbytes) for tensor in message)


def write(
    message: Message, fixed: bool, finite: flags.Flag, size: int, device: torch.device
) -> Tensor:
    """The message in `size` bytes, which are at least `size_of` it."""
    packed = torch.zeros(size, dtype=torch.uint8, device=device)
    offset, fields = 0, [] if fixed else _fields(message)
    header = torch.tensor([len(fields), *fields], device="cpu")
    for tensor in filter(Tensor.numel, (header, *message)):
        place = packed[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        place.copy_(tensor, non_blocking=packed.is_cuda)
        offset += _aligned(tensor.nbytes)
    flags.fill_unless(finite, packed[:8].view(torch.int64), -1)
    return packed


def all_finite(rows: Tensor) -> flags.Flag:
    """Whether every sender's data was, given their messages as rows."""
    return flags.of((rows.view(torch.int64)[:, 0] >= 0).all())


def read(packed: Tensor, like: Message | None = None) -> Message:
    """The message's tensors as views of its bytes.

    One of a fixed size has the shapes of `like`, so nothing is read back from the device.
    """
    if like is None:
        words = packed.view(torch.int64)
        fields, like = words[1 : 1 + int(words[0])].tolist(), ()
        offset = _aligned(8 * (1 + len(fields)))
        while fields:
            dtype, shape = DTYPES[fields[0]], fields[2 : 2 + fields[1]]
            device = "meta" if math.prod(shape) else packed.device
            like += (torch.empty(shape, dtype=dtype, device=device),)
            fields = fields[2 + fields[1] :]
    else:
        offset = _ALIGNMENT
    tensors = []
    for each in like:
        if size := each.nbytes:
            each = packed[offset : offset + size].view(each.dtype).view(each.shape)
        tensors.append(each)
        offset += _aligned(size)
    return tuple(tensors)
