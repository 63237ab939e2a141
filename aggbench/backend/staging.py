"""Putting tensors where a transport can reach them: contiguous, and in the host's memory."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

After = Callable[[], None]


def is_plain(tensor: Tensor) -> bool:
    """Whether a transport can take the tensor's memory as it lies."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return False
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def host_buffer(tensor: Tensor) -> Tensor:
    """The tensor if it is plain, or else a buffer. torch keeps pinned ones for the next call."""
    if is_plain(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)


def staged(tensor: Tensor) -> Tensor:
    """As `host_buffer`, with the values. The copy waits for the work on the caller's stream."""
    buffer = host_buffer(tensor)
    return buffer if buffer is tensor else buffer.copy_(tensor.detach())


def overlap(targets: list[Tensor], sources: list[Tensor]) -> bool:
    """Whether a target shares memory with another or with a source. All are contiguous."""
    written = [(start := tensor.data_ptr(), start + tensor.nbytes) for tensor in targets]
    written.sort()
    reached = 0
    for start, end in written:
        if start < reached:
            return True
        reached = end
    for tensor in sources:
        first = tensor.data_ptr()
        for start, end in written:
            if first < end and start < first + tensor.nbytes:
                return True
    return False


def concatenated(parts: list[Tensor]) -> Tensor:
    """Contiguous tensors end to end, as a view if they lie so in one storage."""
    if all(
        share_storage(a, b) and a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(parts)
    ):
        return parts[0].detach().as_strided([sum(part.numel() for part in parts)], [1])
    return torch.cat([part.detach().view(-1) for part in parts])


def share_storage(first: Tensor, second: Tensor) -> bool:
    """For any strides and device. A subclass may have no storage of its own."""
    if not {type(first), type(second)} <= {Tensor, torch.nn.Parameter}:
        return False
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def copy_back(targets: list[Tensor], sources: list[Tensor], then: After | None = None) -> None:
    """The copies have ended when this returns, so any stream may use the targets."""
    for target, source in zip(targets, sources, strict=True):
        if target is not source:
            target.data.copy_(source.reshape(target.shape))  # As gloo, unseen by autograd.
    if then is not None:
        then()


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor. Every backend moves bytes, but not every dtype."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
