"""The format that the quantizers share: a float32 scale for each block, then the packed codes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from aggbench.kernels import threads

#: The elements that share a scale.
SIGN_BLOCK, QSGD_BLOCK = 2048, 512

#: Below this a scale's inverse could overflow, so the block is sent as zeros.
SMALLEST_SCALE = 1e-35


def count(size: int, block: int) -> int:
    return -(-size // block)


def message_bytes(size: int, block: int, bits: int) -> int:
    """Codes are padded to whole float32s, so that messages can lie end to end."""
    return 4 * (count(size, block) + count(size * bits, 32))


def fields(message: Tensor, size: int, block: int) -> tuple[Tensor, Tensor]:
    """Views of the scales and of the codes."""
    cut = 4 * count(size, block)
    return message[:cut].view(torch.float32), message[cut:]


def rows(data: Tensor, length: int) -> Tensor:
    """A flat tensor as rows of a length, the last one filled up with zeros."""
    return (pad(data, (0, -len(data) % length)) if len(data) % length else data).view(-1, length)


def run(
    kernel: Callable[..., object], block: int, data: Tensor, message: Tensor, *options: float
) -> None:
    """`kernel(data_at, size, message_at, *options, first, stop)` in each thread's blocks."""
    arguments = data.data_ptr(), data.numel(), message.data_ptr(), *options
    threads.spread(partial(kernel, *arguments), data.numel(), block)
