"""A message as bytes: a header of int64s, then each tensor from a multiple of 16 bytes.

The header has its own length, and for each tensor a dtype, a number of dimensions and a shape.
A negative length says that the sender's data was not finite.
"""

import math

import torch
from torch import Tensor

from aggbench.codecs.base import Message
from aggbench.kernels.dtypes import DTYPE_CODES, DTYPES

_ALIGNMENT = 16


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _header(message: Message) -> list[int]:
    fields = [n for t in message for n in (DTYPE_CODES[t.dtype], t.dim(), *t.shape)]
    return [len(fields), *fields]


def size_of(message: Message) -> int:
    return _aligned(8 * len(_header(message))) + sum(_aligned(t.nbytes) for t in message)


def write(message: Message, finite: bool, size: int, device: torch.device) -> Tensor:
    """The message in `size` bytes, which are at least `size_of` it."""
    packed = torch.zeros(size, dtype=torch.uint8, device=device)
    offset, header = 0, _header(message) if finite else [-1]
    for tensor in (torch.tensor(header, device="cpu"), *message):
        packed[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        offset += _aligned(tensor.nbytes)
    return packed


def read(packed: Tensor) -> Message | None:
    """The message's tensors as views of its bytes, or None if the sender's data was not finite."""
    words = packed.view(torch.int64)
    if (length := int(words[0])) < 0:
        return None
    fields = words[1 : 1 + length].tolist()
    offset, tensors = _aligned(8 * (1 + len(fields))), []
    while fields:
        dtype, shape = DTYPES[fields[0]], fields[2 : 2 + fields[1]]
        size = math.prod(shape) * dtype.itemsize
        tensors.append(packed[offset : offset + size].view(dtype).view(shape))
        offset, fields = offset + _aligned(size), fields[2 + fields[1] :]
    return tuple(tensors)
