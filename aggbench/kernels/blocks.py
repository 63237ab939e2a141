"""The format that the quantizers share: a float32 scale for each block, then the packed codes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

#: The elements that share a scale.
SIGN_BLOCK, QSGD_BLOCK = 2048, 512

#: Below this a scale's inverse could overflow, so the block is sent as zeros.
SMALLEST_SCALE = 1e-35


class Part(NamedTuple):
    """A message of `size` elements.

    It begins at the element `origin` of a longer tensor. Random draws follow an
    element's place in that tensor, so they do not depend on how it is cut.
    """

    message: Tensor
    size: int
    origin: int = 0


def count(size: int, block: int) -> int:
    return -(-size // block)


def message_bytes(size: int, block: int, bits: int) -> int:
    """Codes are padded to whole float32s, so that messages can lie end to end."""
    return 4 * (count(size, block) + count(size * bits, 32))


def fields(part: Part, block: int, bits: int) -> tuple[Tensor, Tensor]:
    """Views of the scales and of the codes."""
    cut = 4 * count(part.size, block)
    return part.message[:cut].view(torch.float32), part.message[cut:][: count(part.size * bits, 8)]


def wide(data: Tensor) -> torch.dtype:
    """The dtype to compute in."""
    return torch.promote_types(data.dtype, torch.float32)


def rows(data: Tensor, length: int) -> Tensor:
    """A flat tensor as rows of a length, the last one filled up with zeros."""
    return (pad(data, (0, -len(data) % length)) if len(data) % length else data).view(-1, length)
