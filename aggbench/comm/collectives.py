"""Giving every rank what one rank has, or what each has."""

from functools import reduce
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import trees
from aggbench.backend import routes
from aggbench.backend.staging import as_bytes
from aggbench.comm import ranks
from aggbench.errors import InputError, whole_number

_PLAIN = str | bytes | Number | np.bool_


class _Outline(NamedTuple):
    """What the other ranks need in order to receive a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str


def _outline(tensor: Tensor) -> _Outline:
    return _Outline(tuple(tensor.shape), tensor.dtype, tensor.device.type)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def barrier(*, group: dist.ProcessGroup | None = None) -> None:
    """Wait until all ranks have called this. With no process group, it returns at once.

    Args:
        group: the process group, or `None` for the default one.

    Examples:
        >>> from aggbench import comm
        >>> comm.barrier()
        >>> print(f"all {comm.world_size()} ranks are here")
        all 1 ranks are here
    """
    if ranks.world_size(group=group) > 1:
        dist.barrier(group)


def all_gather(x: Any, *, group: dist.ProcessGroup | None = None) -> Any:
    """Give every rank the number, string or tensor of each rank.

    Args:
        x: this rank's value. Tensors may differ in their first dimension. A rank with no rows may
            pass any empty tensor, and a tensor with no dimensions counts as one row.
        group: the process group, or `None` for the default one.

    Returns:
        In rank order, a list of the values, or the tensors joined along their first dimension.

    Examples:
        >>> import torch
        >>> from aggbench import comm
        >>> comm.all_gather(f"rank {comm.rank()}")
        ['rank 0']
        >>> comm.all_gather(torch.tensor(7))
        tensor([7])
    """
    if not _is_dense(x) and not isinstance(x, _PLAIN):
        raise TypeError(
            f"all_gather takes a number, a string or a dense tensor, not a {type(x).__name__}: "
            "gather its items one by one"
        )
    rows = torch.atleast_1d(x.detach()) if isinstance(x, Tensor) else None
    everyone = routes.gather_objects(x if rows is None else _outline(rows), group)
    if len({isinstance(item, _Outline) for item in everyone}) > 1:
        raise InputError("only some ranks passed a tensor to all_gather: pass one on all or none")
    return everyone if rows is None else _join(rows, everyone, group)


def _join(rows: Tensor, outlines: list[_Outline], group: dist.ProcessGroup | None) -> Tensor:
    filled = [outline for outline in outlines if outline.shape[0]] or outlines[:1]
    if len({outline.shape[1:] for outline in filled}) > 1:
        raise InputError(
            f"the ranks' tensors have the shapes {[list(o.shape) for o in outlines]}: all_gather "
            "needs them to differ in the first dimension only"
        )
    counts = [outline.shape[0] for outline in outlines]
    dtype = reduce(torch.promote_types, [outline.dtype for outline in filled])
    device = rows.device
    if len(counts) > 1:
        group, device = routes.for_values(device, [o.device_type for o in filled], group)
    padded = torch.zeros(max(counts), *filled[0].shape[1:], dtype=dtype, device=device)
    if len(rows):
        padded[: len(rows)] = rows
    parts = padded.expand(len(counts), *padded.shape)
    if len(counts) > 1 and padded.numel():
        parts = routes.gather_rows(as_bytes(padded), group).view(dtype).view(parts.shape)
    return torch.cat([p[:count] for p, count in zip(parts, counts, strict=True)]).to(rows.device)


def broadcast(x: Any, src: int = 0, *, group: dist.ProcessGroup | None = None) -> Any:
    """Give every rank the value that one rank has.

    Args:
        x: on rank `src`, a number, string, tensor or `None`, or nested tuples, lists and dicts of
            them. The other ranks may pass anything, such as `None`, which is left alone.
        src: the sender's rank in the group.
        group: the process group, or `None` for the default one.

    Returns:
        A copy of the sender's value. A tensor arrives on the device of the caller's own tensor in
            that place, or else on the sender's kind of device.

    Examples:
        >>> from aggbench import comm
        >>> comm.broadcast({"lr": 0.1} if comm.rank() == 0 else None)
        {'lr': 0.1}
    """
    size = ranks.world_size(group=group)
    if whole_number("src", src, 0) >= size:
        raise InputError(f"there is no rank {src} in a group of {size}: src is relative to it")
    mine = {path: leaf for path, leaf in trees.leaves(x) if _is_dense(leaf)}
    is_source = ranks.rank(group=group) == src
    message: Any = _describe(x) if is_source else None
    if size > 1:
        message = routes.broadcast_object(message, src, group)
    if isinstance(message, TypeError):
        raise message
    skeleton, outlines = message
    received = {}
    for path, (shape, dtype, device_type) in outlines.items():
        home = mine[path].device if path in mine else torch.device(device_type)
        among, device = routes.for_values(home, [device_type], group) if size > 1 else (None, home)
        tensor = torch.empty(shape, dtype=dtype, device=device)
        if is_source:
            tensor.copy_(mine[path].detach())
        if size > 1 and tensor.numel():
            routes.broadcast(as_bytes(tensor), src, among)
        received[path] = tensor.to(home)
    return trees.rebuilt(skeleton, received.get)


def _describe(x: Any) -> tuple[Any, dict[trees.Path, _Outline]] | TypeError:
    """`x` without its tensors, and their outlines; or the error that all ranks are to raise."""
    outlines = {}
    for path, leaf in trees.leaves(x):
        if _is_dense(leaf):
            outlines[path] = _outline(leaf)
        elif leaf is not None and not isinstance(leaf, _PLAIN):
            return TypeError(
                f"{trees.spell(path)} is a {type(leaf).__name__}: broadcast takes numbers, "
                "strings, dense tensors and None, and tuples, lists and dicts of them"
            )
    return trees.rebuilt(x, lambda path, leaf: None if path in outlines else leaf), outlines
