"""Counting the calls on a stock backend such as NCCL, as they pass through torch's dispatcher.

`recording` slows every torch op, so it is for steps that are not timed. `watching_groups` slows
only the calls, and misses those that do not come from Python.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import torch_private, trees
from aggbench.backend import meter
from aggbench.backend.group import Group
from aggbench.network.trace import POINT_TO_POINT, Call

_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "reduce_scatter": "reduce_scatter",
    "monitored_barrier": "barrier",
    **{name: name for name in ("reduce", "broadcast", "gather", "scatter", "barrier")},
    **{name: name for name in POINT_TO_POINT},
}
_INPUTS = ("input_tensors", "input_tensor", "input_list", "inputs", "input", "tensors")
_OUTPUTS = ("output_tensors", "output")


def _sizes(named: dict[str, Any], names: tuple[str, ...]) -> list[int]:
    given: Any = next((named[name] for name in names if name in named), [])
    return [leaf.nbytes for _, leaf in trees.leaves(given) if isinstance(leaf, Tensor)]


def _evened(sizes: list[int], rows: list[int] | None, group: dist.ProcessGroup) -> int:
    """Of one tensor for each rank, or of one tensor that is split by rows."""
    if rows is not None:
        rows = rows or [1] * group.size()
        sizes = [sum(sizes) * count // max(1, sum(rows)) for count in rows]
    return meter.evened(sizes, group.rank())


def _call(kind: str, named: dict[str, Any], group: dist.ProcessGroup) -> tuple[Call, int]:
    """The call as the backend describes it, and the bytes that it hands over."""
    inputs, outputs = _sizes(named, _INPUTS), _sizes(named, _OUTPUTS)
    size, payload = sum(outputs) * group.size() if kind == "scatter" else sum(inputs), None
    if kind == "reduce_scatter" and "input_tensors" in named:
        size = _evened(inputs, None, group)
    elif kind == "all_to_all":
        payload = _evened(inputs, named.get("input_split_sizes"), group)
        size = max(payload, _evened(outputs, named.get("output_split_sizes"), group))
    ranks = tuple(dist.get_process_group_ranks(group))
    peer = next((ranks[named[key]] for key in ("root_rank", "dst", "src") if key in named), None)
    stream = meter.stream_of(group.group_name)
    call = Call(kind, size, ranks, peer, 0, stream, named.get("tag", 0))
    return call, meter.handed_over(call, dist.get_rank()) if payload is None else payload


class _Watcher(torch_private.DispatchMode):
    def __init__(self, counter: meter.Meter) -> None:
        super().__init__()
        self._counter = counter
        self._in_flight: list[tuple[dist.Work | None, int, Call]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.__name__.lstrip("_") if op.namespace == "c10d" else ""
        kind = next((kind for start, kind in _KINDS.items() if name.startswith(start)), None)
        if kind is None:
            if op.namespace == "_c10d_functional" and is_needed():
                self._counter.unseen = "a functional collective on a stock backend"
            return op(*args, **kwargs or {})
        named = torch_private.named_arguments(op, args) | (kwargs or {})
        group = torch_private.unboxed_group(named["process_group"])
        call, payload = _call(kind, named, group)
        start, result = self._counter.block(), op(*args, **kwargs or {})
        self._counter.unblock(start)
        index = self._counter.count(call, group.group_name, payload)
        if result is not None:  # Also a blocking call on gloo returns a handle, and waits for it.
            work = torch_private.unboxed_work(result[-1] if isinstance(result, tuple) else result)
            self._counter.launch(index, kind, work)
            self._in_flight.append((work, index, call))
            if not named.get("async_op", True):
                self._counter.end(index, kind)
        return result

    def waited_for(self, work: dist.Work) -> None:
        """NCCL gives one handle, which no op has returned, for a batch of sends and receives."""
        ended = [each for each in self._in_flight if each[0] is work]
        for each in ended or [e for e in self._in_flight if e[2].kind in POINT_TO_POINT]:
            self._in_flight.remove(each)
            _, index, call = each
            is_from_anyone = call.kind == "recv" and call.peer is None
            self._counter.end(index, call.kind, work._source_rank() if is_from_anyone else None)


def _timing_waits(then: Callable[[dist.Work], None]) -> AbstractContextManager[object]:
    stock_wait = dist.Work.wait

    def wait(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        counter = meter.active or meter.Meter()
        start, result = counter.block(), stock_wait(work, *args, **kwargs)
        counter.unblock(start)
        then(work)
        return result

    return patch.object(dist.Work, "wait", wait)


@contextmanager
def recording(counter: meter.Meter) -> Iterator[None]:
    """Count the calls in a block on every backend, this package's included."""
    watcher = _Watcher(counter)
    with meter.recording(counter), watcher, _timing_waits(watcher.waited_for):
        yield


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    def watched(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if isinstance(group, Group) or (counter := meter.active) is None:
            return method(group, *args, **kwargs)
        with _Watcher(counter):
            return method(group, *args, **kwargs)

    return watched


@contextmanager
def watching_groups() -> Iterator[None]:
    """Have stock groups count any thread's calls on the active meter, as this package's do."""
    starts = (*_KINDS, *_KINDS.values())
    with ExitStack() as patches:
        for name in dir(dist.ProcessGroup):
            if name.removeprefix("_").startswith(starts):
                method = _watched(getattr(dist.ProcessGroup, name))
                patches.enter_context(patch.object(dist.ProcessGroup, name, method))
        patches.enter_context(_timing_waits(lambda _: None))
        yield


def is_needed() -> bool:
    """Whether the default group is a stock one."""
    return not isinstance(torch.distributed.group.WORLD, Group)
