"""A message as bytes: a header of int64s, then each tensor from a multiple of 16 bytes.

The header has its own length, and for each tensor a dtype, a number of dimensions and a shape.
A negative length says that the sender's data was not finite.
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


def size_of(message: Message) -> int:
    return _aligned(8 * (1 + len(_fields(message)))) + sum(_aligned(t.nbytes) for t in message)


def write(message: Message, finite: flags.Flag, size: int, device: torch.device) -> Tensor:
    """The message in `size` bytes, which are at least `size_of` it."""
    packed = torch.zeros(size, dtype=torch.uint8, device=device)
    offset, fields = 0, _fields(message)
    for tensor in (torch.tensor([len(fields), *fields], device="cpu"), *message):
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

    If it has the shapes of `like`, no header has to be read back from the device.
    """
    words = packed.view(torch.int64)
    fields = words[1 : 1 + int(words[0])].tolist() if like is None else _fields(like)
    offset, tensors = _aligned(8 * (1 + len(fields))), []
    while fields:
        dtype, shape = DTYPES[fields[0]], fields[2 : 2 + fields[1]]
        size = math.prod(shape) * dtype.itemsize
        tensors.append(packed[offset : offset + size].view(dtype).view(shape))
        offset, fields = offset + _aligned(size), fields[2 + fields[1] :]
    return tuple(tensors)
