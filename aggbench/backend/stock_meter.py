"""Counting the calls on a stock backend such as NCCL, as they pass through torch's dispatcher.

That slows every torch op, so it is for steps that are not timed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from aggbench import torch_private, trees
from aggbench.backend import meter
from aggbench.backend.group import Group

_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "reduce_scatter": "reduce_scatter",
    **{name: name for name in ("reduce", "broadcast", "gather", "scatter", "send", "barrier")},
}
_INPUTS = ("input_tensors", "input_tensor", "input_list", "inputs", "input", "tensors")


def _call(kind: str, named: dict[str, Any], rank: int, size: int) -> tuple[str, int, int]:
    """As the backend counts it."""
    given: Any = next((named[name] for name in _INPUTS if name in named), [])
    sizes = [leaf.nbytes for _, leaf in trees.leaves(given) if isinstance(leaf, Tensor)]
    payload, is_root = sum(sizes), named.get("root_rank") == rank
    if (kind == "broadcast" and not is_root) or (kind in ("reduce", "gather") and is_root):
        payload = 0
    if kind == "all_to_all" or (kind == "reduce_scatter" and "input_tensors" in named):
        parts = named.get("input_split_sizes", sizes) or [1] * size
        payload = (payload - payload * parts[rank] // max(1, sum(parts))) * size // max(1, size - 1)
    return kind, payload, 1 if kind == "send" else size - 1


class _Watcher(torch_private.DispatchMode):
    def __init__(self, counter: meter.Meter) -> None:
        super().__init__()
        self._counter = counter

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.__name__.lstrip("_") if op.namespace == "c10d" else ""
        kind = next((kind for start, kind in _KINDS.items() if name.startswith(start)), None)
        if kind is None:
            return op(*args, **kwargs or {})
        named = torch_private.named_arguments(op, args) | (kwargs or {})
        group = torch_private.unboxed_group(named["process_group"])
        call = _call(kind, named, group.rank(), group.size())
        start, result = self._counter.now(), op(*args, **kwargs or {})
        self._counter.unblock(start)
        if call[2]:
            self._counter.count(call, group.group_name)
        return result


@contextmanager
def recording(counter: meter.Meter) -> Iterator[None]:
    """Count the calls in a block on every backend, this package's included."""
    with meter.recording(counter), _Watcher(counter):
        yield


def is_needed() -> bool:
    """Whether the default group is a stock one."""
    return not isinstance(torch.distributed.group.WORLD, Group)
