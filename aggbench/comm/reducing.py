"""`all_reduce` of numbers and tensors in any structure."""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.comm import routes, trees
from aggbench.comm.place import world_size
from aggbench.errors import InputError, choose

T = TypeVar("T")

OPS = ("sum", "avg", "min", "max", "product")


def all_reduce(
    x: T, op: str = "sum", *, inplace: bool = False, group: dist.ProcessGroup | None = None
) -> T:
    """Combine numbers, tensors, or tuples, lists and dicts of them over the ranks.

    All the Python numbers take one collective, and the tensors one for each dtype.

    Args:
        op: `sum`, `avg`, `min`, `max` or `product`, in either letter case.
        inplace: write the results to the tensors, lists and dicts that were passed.

    Returns:
        The same structure. Tensors keep their device and dtype, except that the mean of integers
        is float64 and a sum of booleans int64. Gradients do not flow through it.
    """
    op, size = op if op in OPS else choose("op", str(op), OPS), world_size(group=group)
    found = dict(trees.leaves(x))
    numbers: dict[trees.Path, float] = {}
    tensors: defaultdict[torch.dtype, dict[trees.Path, Tensor]] = defaultdict(dict)
    for path, leaf in found.items():
        if type(leaf) in (int, float):
            numbers[path] = leaf
        elif isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            if inplace or leaf.is_complex():
                _check(path, leaf, op, inplace)
            tensors[_carrier(leaf.dtype)][path] = leaf
        elif isinstance(leaf, Real | np.bool_):
            numbers[path] = int(leaf) if isinstance(leaf, Integral | np.bool_) else float(leaf)
        else:
            raise TypeError(
                f"{trees.spell(path)} is a {type(leaf).__name__}: all_reduce takes real numbers, "
                "dense tensors, and tuples, lists and dicts of them"
            )
    results: dict[trees.Path, Any] = _reduce_numbers(numbers, found, op, group) if numbers else {}
    for carrier, members in tensors.items():
        parts = _reduce_tensors([*members.values()], carrier, op, size, group)
        for (path, tensor), part in zip(members.items(), parts, strict=True):
            results[path] = _restored(path, part, tensor, op)
    if inplace:
        for members in tensors.values():
            for path, tensor in members.items():
                tensor.detach().copy_(results[path])
                results[path] = tensor
    result: T = trees.rebuilt(x, lambda path, _: results[path], inplace)
    return result


def combine(values: Sequence[float], op: str) -> float:
    """Python numbers reduced without overflow, and with one rounding in a sum."""
    if op == "product":
        return math.prod(values)
    if op in ("min", "max"):
        return math.nan if any(v != v for v in values) else (min if op == "min" else max)(values)
    total = sum(values)
    if isinstance(total, float) and math.isfinite(total):
        total = math.fsum(values)
    return total / len(values) if op == "avg" else total


def _reduce_numbers(
    numbers: dict[trees.Path, float],
    found: dict[trees.Path, Any],
    op: str,
    group: dist.ProcessGroup | None,
) -> dict[trees.Path, float]:
    """They are gathered, so that one rank's integer 0 may meet another's float."""
    call = zlib.crc32(repr((op, list(found), list(numbers))).encode())
    ranks = routes.gather_objects((call, [*numbers.values()]), group, roomy=True)
    for rank, (theirs, _) in enumerate(ranks):
        if theirs != ranks[0][0]:
            raise InputError(
                f"ranks 0 and {rank} passed different keys, lengths or ops to all_reduce: make "
                "the same call on every rank"
            )
    columns = zip(*(values for _, values in ranks), strict=True)
    return {path: combine(column, op) for path, column in zip(numbers, columns, strict=True)}


@cache
def _carrier(dtype: torch.dtype) -> torch.dtype:
    """A dtype that every backend reduces, and in which a narrow one cannot overflow on the way."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.float64 if dtype.to_real() == torch.float64 else torch.float32
    return torch.int64


@cache
def _result_dtype(dtype: torch.dtype, op: str) -> torch.dtype:
    if op == "avg" and _carrier(dtype) == torch.int64:
        return torch.float64
    return torch.int64 if op == "sum" and dtype == torch.bool else dtype


def _check(path: trees.Path, tensor: Tensor, op: str, inplace: bool) -> None:
    if tensor.is_complex() and op not in ("sum", "avg"):
        raise InputError(f"{trees.spell(path)} is complex, which takes only sum and avg")
    if inplace and _result_dtype(tensor.dtype, op) != tensor.dtype:
        raise InputError(
            f"{trees.spell(path)} is {tensor.dtype}, which cannot hold its {op}: leave out inplace"
        )


@torch.no_grad()
def _reduce_tensors(
    tensors: list[Tensor], carrier: torch.dtype, op: str, size: int, group: dist.ProcessGroup | None
) -> Sequence[Tensor]:
    device = tensors[0].device if size == 1 else routes.device_for(tensors[0].device, group)
    # Each op costs a microsecond or two, so the usual dict of scalar losses has a short way.
    scalars = all(t.dtype == carrier and not t.dim() and t.device == device for t in tensors)
    flats = tensors if scalars else [_flat(tensor, device, carrier) for tensor in tensors]
    joined = values = torch.stack(flats) if scalars else torch.cat(flats)
    # gloo's min and max can drop a NaN, so a flag for each element goes along.
    flagged = op in ("min", "max") and carrier.is_floating_point
    if flagged:
        joined = torch.cat([values, values.isnan().to(carrier) * (1 if op == "max" else -1)])
    if size > 1 and len(joined):
        reduce_op = getattr(dist.ReduceOp, "SUM" if op == "avg" else op.upper())
        dist.all_reduce(joined, reduce_op, group=group)
    if flagged:
        joined = joined[: len(values)].masked_fill_(joined[len(values) :] != 0, math.nan)
    if op == "avg":
        joined = (joined if carrier.is_floating_point else joined.double()).div_(size)
    parts = joined.unbind() if scalars else joined.split([len(flat) for flat in flats])
    return [part.data for part in parts]  # Autograd restricts what may be done to views.


def _flat(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.to(device, dtype).reshape(-1)


def _restored(path: trees.Path, part: Tensor, like: Tensor, op: str) -> Tensor:
    if part.dtype == like.dtype and part.shape == like.shape and part.device == like.device:
        return part
    if like.is_complex():
        part = torch.view_as_complex(part.view(like.numel(), 2).clone())
    result = part.view(like.shape).to(like.device, _result_dtype(like.dtype, op))
    narrowed = part.dtype == torch.int64 != result.dtype
    if narrowed and not torch.equal(result.reshape(-1).to(part), part):
        raise OverflowError(
            f"the {op} of {trees.spell(path)} does not fit in {like.dtype}: pass it as torch.int64"
        )
    return result
