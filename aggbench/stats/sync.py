"""Reducing named state over the ranks, some of which may have seen no data."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import comm
from aggbench.backend import routes
from aggbench.comm import reductions
from aggbench.errors import InputError, choose

F = TypeVar("F", bound=Callable[..., Any])

_NEUTRAL = {"sum": 0, "product": 1, "min": math.inf, "max": -math.inf}
_PAIRWISE: dict[str, Any] = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}
OPS = tuple(_PAIRWISE)

# A tensor with more elements is all-reduced, since gathering it would grow with the ranks.
_SMALL = 2048
_SYNCED = "_aggbench_synced"


@dataclass(frozen=True)
class _Piece:
    """A rank's tensor as the others hear of it: a large one comes without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: np.ndarray | None


def _packed(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        wide = value.detach().float() if value.dtype == torch.bfloat16 else value.detach()
        values = wide.cpu().numpy() if value.numel() <= _SMALL else None
        return _Piece(tuple(value.shape), value.dtype, values)
    if value is None or isinstance(value, Real):
        return value.item() if isinstance(value, np.generic) else value
    raise TypeError(f"{name} is a {type(value).__name__}: keep a number, a tensor or None in it")


def synchronized(
    owner: str,
    state: Mapping[str, Any],
    ops: Mapping[str, str],
    device: torch.device | None,
    group: dist.ProcessGroup | None,
) -> dict[str, Any]:
    """Each value of `state` reduced by its op, in new tensors. The op `list` gathers instead.

    A rank with no data has None, or a plain number where the others have a tensor, so it cannot
    know their shapes. The first collective therefore gathers outlines, and all small state with
    them. Large tensors take one more for each op.
    """
    packed = {n: state[n] if ops[n] == "list" else _packed(n, state[n]) for n in ops}
    owners, ranks = zip(*routes.gather_objects((owner, packed), group, large=True), strict=True)
    if len(set(owners)) > 1:
        raise InputError(
            f"the ranks computed different meters, {' and '.join(dict.fromkeys(owners))}: compute "
            "them in the same order"
        )
    results: dict[str, Any] = {}
    large: dict[str, dict[str, Tensor]] = {}
    for name, op in ops.items():
        values, own = [r[name] for r in ranks if r[name] is not None], state[name]
        if op == "list":
            results[name] = values
        elif not any(isinstance(value, _Piece) for value in values):
            results[name] = reductions.combine(values, op) if values else None
        else:
            shape, dtype = _form(name, values, op)
            home = own.device if isinstance(own, Tensor) else device
            if math.prod(shape) <= _SMALL:
                terms = [v.values if isinstance(v, _Piece) else v for v in values]
                tensors = [_filled(term, shape, dtype, op) for term in terms]
                results[name] = functools.reduce(_PAIRWISE[op], tensors).to(home)
            else:
                large.setdefault(op, {})[name] = _filled(own, shape, dtype, op).to(home)
    for op, tensors_by_name in large.items():
        results |= comm.all_reduce(tensors_by_name, op, group=group)
    return results


def _form(name: str, values: list[Any], op: str) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype of the result. A scalar stands for any shape if it is a start value."""
    pieces = [value for value in values if isinstance(value, _Piece)]
    shapes = {piece.shape for piece in pieces if piece.shape}
    scalars = [p.values for p in pieces if not p.shape] + [v for v in values if isinstance(v, Real)]
    if len(shapes) > 1 or (shapes and op == "sum" and any(scalars)):
        found = [list(getattr(value, "shape", ())) for value in values]
        raise InputError(
            f"the ranks hold {name!r} in the shapes {found}: give every rank's meter data of the "
            "same kind and width"
        )
    dtype = functools.reduce(torch.promote_types, [piece.dtype for piece in pieces])
    plain: list[Any] = [
        value for value in values if isinstance(value, Real) and math.isfinite(value)
    ]
    # Whatever holds the result exactly: 16 bits and small integers would overflow in a sum.
    if any(
        number % 1 or abs(number) > 2**24
        for number in plain
        if dtype.is_floating_point or number % 1
    ):
        dtype = torch.float64
    widest = torch.float32 if dtype.is_floating_point else torch.int64
    return next(iter(shapes), ()), torch.promote_types(dtype, widest)


def _filled(value: Any, shape: tuple[int, ...], dtype: torch.dtype, op: str) -> Tensor:
    value = _NEUTRAL[op] if value is None else value
    if isinstance(value, float) and math.isinf(value) and not dtype.is_floating_point:
        value = torch.iinfo(dtype).max if value > 0 else torch.iinfo(dtype).min
    device = value.device if isinstance(value, Tensor) else "cpu"
    return torch.as_tensor(value, dtype=dtype, device=device).detach().expand(shape).clone()


def _device_of(meter: object) -> torch.device | None:
    device = getattr(meter, "device", None)
    return device if isinstance(device, torch.device) else None


def sync_all_reduce(*names: str, group: dist.ProcessGroup | None = None) -> Callable[[F], F]:
    """Decorate the `compute` of a meter of your own, which then sees all ranks' state.

    The rank's own state is put back afterwards, so `compute` and `update` can go on in any order.

    Args:
        *names: attributes that hold a number, a tensor, or `None` for no data yet. Each is summed,
            unless it ends in `:MIN`, `:MAX` or `:PRODUCT`.
        group: the process group; by default the meter's `group` attribute, if it has one.

    Returns:
        The decorator.

    Examples:
        >>> from aggbench.stats import sync_all_reduce
        >>> class Latency:
        ...     total, count, peak = 9.0, 3, 5.0
        ...
        ...     @sync_all_reduce("total", "count", "peak:MAX")
        ...     def compute(self):
        ...         return self.total / self.count, self.peak
        >>> Latency().compute()
        (3.0, 5.0)
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError('name the attributes to reduce: @sync_all_reduce("total", "peak:MAX")')
    parts = [name.partition(":") for name in names]
    ops = {name.strip(): choose("op", op or "sum", OPS) for name, _, op in parts}

    def decorate(compute: Callable[..., Any]) -> Any:
        @functools.wraps(compute)
        def synced(self: Any, *args: Any, **kwargs: Any) -> Any:
            # A subclass's `compute` may call its parent's, which must not reduce them again.
            done: frozenset[str] = getattr(self, _SYNCED, frozenset())
            due = {name: op for name, op in ops.items() if name not in done}
            own = {name: getattr(self, name) for name in due}
            among = getattr(self, "group", None)
            among = among if group is None and isinstance(among, dist.ProcessGroup) else group
            owner = f"{type(self).__name__}{list(due)}"
            totals = synchronized(owner, own, due, _device_of(self), among) if due else {}
            try:
                for name, value in (totals | {_SYNCED: done | due.keys()}).items():
                    setattr(self, name, value)
                return compute(self, *args, **kwargs)
            finally:
                for name, value in (own | {_SYNCED: done}).items():
                    setattr(self, name, value)

        return synced

    return decorate
