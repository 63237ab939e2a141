"""`all_reduce` of numbers and tensors in any structure."""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, reduce
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import trees
from aggbench.backend import routes
from aggbench.comm.ranks import world_size
from aggbench.errors import InputError, choose

T = TypeVar("T")
Leaves = dict[trees.Path, Any]

OPS = ("sum", "avg", "min", "max", "product")

_CHECK_BITS = 16
_MISMATCH = (
    "the ranks passed different keys, shapes or ops to all_reduce: make the same call on all"
)


def all_reduce(
    x: T, op: str = "sum", *, inplace: bool = False, group: dist.ProcessGroup | None = None
) -> T:
    """Combine numbers, tensors, or nested tuples, lists and dicts of them over the ranks.

    All numbers and tensors with no dimensions take one collective, or two if there are thousands.
    They are gathered and reduced in Python, so integers have no limit, and one rank's untouched `0`
    may meet another's float or scalar tensor. The other tensors take one collective for each dtype.
    16-bit floats are summed in float32, and `min` and `max` keep a NaN.

    Args:
        x: this rank's values.
        op: `sum`, `avg`, `min`, `max` or `product`, in either letter case.
        inplace: write the results to the tensors, lists and dicts that were passed.
        group: the process group, or `None` for the default one.

    Returns:
        The same structure. Tensors keep their device and dtype, except that the mean of integers
            is float64 and a sum of booleans is int64.

    Raises:
        InputError: if the ranks' keys, shapes or ops differ. Stock gloo gets that far only if their
            sizes still add up alike.
        OverflowError: if a narrow integer dtype cannot hold its result.

    Examples:
        >>> import torch
        >>> from aggbench import comm
        >>> comm.all_reduce({"loss": 0.25, "counts": torch.tensor([1, 2])}, "avg")
        {'loss': 0.25, 'counts': tensor([1., 2.], dtype=torch.float64)}
    """
    if op not in OPS:
        op = choose("op", str(op), [*OPS, "mean"]).replace("mean", "avg")
    found, scalars, outline = dict(trees.leaves(x)), Leaves(), list[object]([op])
    tensors: defaultdict[torch.dtype, Leaves] = defaultdict(dict)
    for path, leaf in found.items():
        if type(leaf) in (int, float):
            scalars[path] = leaf
        elif isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            _check(path, leaf, op, inplace)
            is_scalar = not leaf.dim() and not leaf.is_complex()
            (scalars if is_scalar else tensors[_carrier(leaf.dtype)])[path] = leaf
        elif isinstance(leaf, Real | np.bool_):
            scalars[path] = int(leaf) if isinstance(leaf, Integral | np.bool_) else float(leaf)
        else:
            raise TypeError(
                f"{trees.spell(path)} is a {type(leaf).__name__}: all_reduce takes real numbers, "
                "dense tensors, and tuples, lists and dicts of them"
            )
        outline.append(path if path in scalars else (path, leaf.shape, _carrier(leaf.dtype)))
    call = zlib.crc32(repr(outline).encode())
    results = _reduce_scalars(scalars, op, call, group) if scalars else {}
    for carrier, members in tensors.items():
        results |= _reduce_tensors(members, carrier, op, call, group)
    for path, leaf in found.items() if inplace else ():
        if isinstance(leaf, Tensor):
            leaf.detach().copy_(results[path])
            results[path] = leaf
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


def _reduce_scalars(scalars: Leaves, op: str, call: int, group: dist.ProcessGroup | None) -> Leaves:
    """They are gathered, so that one rank's untouched `0` may meet another's float or tensor."""
    dtypes = {path: leaf.dtype for path, leaf in scalars.items() if isinstance(leaf, Tensor)}
    values = [leaf.item() if path in dtypes else leaf for path, leaf in scalars.items()]
    calls, rows, kinds = zip(
        *routes.gather_objects((call, values, dtypes), group, True), strict=True
    )
    if len(set(calls)) > 1:
        raise InputError(_MISMATCH)
    results: Leaves = {
        path: combine(column, op)
        for path, column in zip(scalars, zip(*rows, strict=True), strict=True)
    }
    for path in dict.fromkeys(path for theirs in kinds for path in theirs):
        value, given = results[path], frozenset(each[path] for each in kinds if path in each)
        device = getattr(scalars[path], "device", None)
        dtype = _scalar_dtype(given, op, type(value) is float)
        if dtype.is_floating_point:
            results[path] = torch.scalar_tensor(value, dtype=torch.float64, device="cpu").to(
                device, dtype
            )
        else:
            results[path] = _narrowed(
                path, torch.tensor(value, dtype=torch.int64, device="cpu"), dtype, device
            )
    return results


@cache
def _scalar_dtype(given: frozenset[torch.dtype], op: str, is_float: bool) -> torch.dtype:
    dtype = _result_dtype(reduce(torch.promote_types, given), op)
    return torch.float64 if is_float and not dtype.is_floating_point else dtype


@torch.no_grad()
def _reduce_tensors(
    tensors: Leaves, carrier: torch.dtype, op: str, call: int, group: dist.ProcessGroup | None
) -> Leaves:
    size, device = world_size(group=group), next(iter(tensors.values())).device
    if size > 1:
        # A rank with no data may have host tensors where the others have theirs on a device.
        must_agree = routes.has_two_transports(group)
        kinds = routes.gather_objects(device.type, group) if must_agree else ()
        group, device = routes.for_values(device, kinds, group)
    reals = [
        torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors.values()
    ]
    parts = [real.to(device, carrier).reshape(-1) for real in reals]
    sizes = [len(part) for part in parts]
    # gloo's min and max can drop a NaN, so a flag for each element goes along.
    flagged = op in ("min", "max") and carrier.is_floating_point
    parts += [part.isnan().to(carrier) * (1 if op == "max" else -1) for part in parts * flagged]
    # Bits of the call's hash and their complements survive any op only if all ranks have the same.
    bits = [(call >> place & 1) ^ flip for place in range(_CHECK_BITS) for flip in (0, 1)]
    joined = torch.cat([*parts, parts[0].new_tensor(bits)])
    if size > 1:
        dist.all_reduce(joined, getattr(dist.ReduceOp, op.replace("avg", "sum").upper()), group)
        times = size if op in ("sum", "avg") else 1
        if joined[-len(bits) :].tolist() != [bit * times for bit in bits]:
            raise InputError(_MISMATCH)
    values = joined[: sum(sizes)]
    if flagged:
        values.masked_fill_(joined[len(values) : 2 * len(values)] != 0, math.nan)
    if op == "avg":
        values = (values if carrier.is_floating_point else values.double()).div_(size)
    results = Leaves()
    for (path, like), real, part in zip(tensors.items(), reals, values.split(sizes), strict=True):
        part = part.view(real.shape).data  # Autograd restricts what may be done to a view.
        part = torch.view_as_complex(part.clone()) if like.is_complex() else part
        results[path] = _narrowed(path, part, _result_dtype(like.dtype, op), like.device)
    return results


def _narrowed(path: trees.Path, wide: Tensor, dtype: torch.dtype, device: Any) -> Tensor:
    result = wide.to(device, dtype)
    if wide.dtype == _carrier(dtype) == torch.int64 != dtype and not result.to(wide).equal(wide):
        raise OverflowError(f"the result for {trees.spell(path)} overflows {dtype}: pass int64")
    return result
