"""A strategy as a communication hook of `DistributedDataParallel`.

DDP reads the hook's annotations, so this file must not postpone them.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from aggbench import torch_private
from aggbench.aggregators import ops, registry
from aggbench.aggregators.base import Aggregation, lets_ranks_drift
from aggbench.backend import routes
from aggbench.errors import InputError, number_in
from aggbench.packing.flat import densified
from aggbench.packing.layers import Layers, usual_strides
from aggbench.packing.layout import Layout, Pack
from aggbench.packing.model import Gradients, unwrap

# One thread for each strategy, however many models it serves, keeps its calls in one order.
_workers: WeakKeyDictionary[Aggregation, ThreadPoolExecutor] = WeakKeyDictionary()


@dataclass(eq=False)
class _Arrival:
    """One of DDP's buckets. `views` are its gradients by their index in the model.

    On a GPU, `filled` is the event after which the buffer holds them.
    """

    buffer: Tensor
    views: dict[int, Tensor]
    future: Future[Tensor]
    unfinished: int
    filled: Any = None


@cache
def _stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


@contextmanager
def _on_own_stream(arrival: _Arrival) -> Iterator[None]:
    """Beside the backward pass. A future that is completed here makes DDP wait for this stream."""
    if arrival.filled is None:
        yield
        return
    stream = _stream(arrival.buffer.device)
    stream.wait_event(arrival.filled)
    for dense in arrival.views.values() if arrival.buffer.is_sparse else ():
        dense.record_stream(stream)
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def _as_the_parameter(view: Tensor, parameter: Tensor) -> Tensor:
    """DDP keeps a gradient in its parameter's memory order, but hands it over as if contiguous."""
    like = torch.view_as_real(parameter) if parameter.is_complex() else parameter
    strides = torch.empty_like(like, device="meta").stride()
    if strides != like.stride():  # DDP makes the gradient of a parameter with gaps contiguous.
        strides = usual_strides(like.shape)
    return (torch.view_as_real(view) if view.is_complex() else view).as_strided(like.shape, strides)


class _Hook:
    """DDP rebuilds its buckets after the first step, so the strategy gets fixed ones of its own.

    They are those of `agg_grad(bucket_mb=…)`. Each is aggregated once all its gradients have
    arrived, which happens in the same order on all ranks. One thread does that, on a group of its
    own, since DDP goes on using its group meanwhile.
    """

    def __init__(
        self, ddp: DistributedDataParallel, agg: Aggregation, bucket_mb: float, scaler: Any
    ) -> None:
        self._agg, self._model, self._scaler = agg, unwrap(ddp), scaler
        self._ddp, self._layout = ref(ddp), Layout(bucket_mb=bucket_mb)
        gradients = Gradients(self._model)
        named = ddp.module.named_parameters()
        reduced = {id(p) for n, p in named if p.requires_grad and n not in ddp.parameters_to_ignore}
        self._indices = {
            id(p): i for i, p in enumerate(gradients.members) if id(p) in reduced and p.numel()
        }
        self._shapes = {entry.name: entry.travelling_shape for entry in gradients.entries}
        entries = {index: gradients.entries[index] for index in self._indices.values()}
        self._waiting = self._packs = self._layout.packs(entries, agg._route)
        self._arrived: dict[int, _Arrival] = {}
        self._known: dict[int, tuple[Tensor, dict[int, Tensor], Layers]] = {}
        self._worker = _workers[agg]
        # Only there is a sum the same wherever an element lies, and so after DDP's rebuilding.
        any_order = routes.shared_memory(agg.group) or dist.get_world_size(agg.group) <= 2
        self._keeps_ddp_buckets = agg._is_elementwise() and bool(any_order)
        self._error: Exception | None = None
        self._scale = 1.0

    def _look_into(
        self, bucket: dist.GradBucket, buffer: Tensor
    ) -> tuple[dict[int, Tensor], Layers]:
        """The bucket's gradients one by one, and as a whole."""
        parameters, known = bucket.parameters(), self._known.get(bucket.index())
        if buffer.is_sparse:
            dense = densified(buffer)
            return {self._indices[id(parameters[0])]: dense}, Layers.of(dense)
        if known is None or not known[0].is_set_to(buffer):
            views = {
                self._indices[id(parameter)]: _as_the_parameter(view, parameter.data)
                for parameter, view in zip(parameters, bucket.gradients(), strict=True)
                if parameter.numel()
            }
            whole = Layers.of(torch.view_as_real(buffer) if buffer.is_complex() else buffer)
            known = self._known[bucket.index()] = buffer, views, whole
        return known[1], Layers(known[2].pack, known[2].sources)

    def receive(self, bucket: dist.GradBucket) -> Future[Tensor]:
        buffer = bucket.buffer()
        views, whole = self._look_into(bucket, buffer)
        future: Future[Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
        if bucket.index() == 0:  # To read the scale makes the host wait for a GPU.
            self._scale = self._agg._loss_scale(self._scaler)
        filled = torch.cuda.current_stream(buffer.device).record_event() if buffer.is_cuda else None
        arrival = _Arrival(buffer, views, future, len(views), filled)
        self._worker.submit(self._take, arrival, whole, self._scale, bucket.is_last())
        # An error raised in a callback reaches DDP; one that is set on a future does not.
        return future.then(lambda done: done.value())

    def _take(self, arrival: _Arrival, whole: Layers, scale: float, last: bool) -> None:
        """After a failure every future fails, since the ranks may be out of step."""
        self._arrived.update(dict.fromkeys(arrival.views, arrival))
        try:
            if self._error is not None:
                raise self._error
            with torch.no_grad(), _on_own_stream(arrival):
                self._aggregate_ready(arrival, whole, scale, last)
        except Exception as error:
            self._error = error
            for each in {arrival, *self._arrived.values()}:
                if not each.future.done():
                    each.future.set_exception(error)  # type: ignore[arg-type]
        if last:
            self._waiting, self._arrived = self._packs, {}

    def _aggregate_ready(self, arrival: _Arrival, whole: Layers, scale: float, last: bool) -> None:
        if not torch_private.divides_by_all_ranks(self._ddp()):
            raise InputError(
                "a strategy averages over all ranks: leave divide_by_initial_world_size on"
            )
        memory = self._agg._memory("grads", self._model)
        memory.begin(str(self._layout), self._shapes)
        finished = [] if arrival.views else [arrival]
        if self._keeps_ddp_buckets:
            # It needs no fixed buckets, and DDP's own spare it a copy.
            if arrival.views:
                whole.store(self._agg._agg_layers(whole, "avg", None))
            finished, self._waiting = [arrival], []
        ready = [pack for pack in self._waiting if self._arrived.keys() >= set(pack.indices)]
        for pack in reversed(ready):
            self._waiting = [other for other in self._waiting if other is not pack]
            layers = Layers(pack, [self._arrived[index].views[index] for index in pack.indices])
            self._agg._agg_bucket(memory, layers, "avg", None, scale, Layers.store)
            finished += self._owners(pack)
            # The backward call returns with the last future, so that waits for the counting.
            if not last:
                self._finish(finished)
                finished = []
        if last:
            if self._waiting:
                raise InputError(
                    f"DDP did not reduce all of {', '.join(self._waiting[0].names)[:200]}: freeze "
                    "or ignore parameters before wrapping the model in DDP"
                )
            memory.calls += 1
            memory.clock.steps += 1
        self._finish(finished)

    def _owners(self, pack: Pack) -> list[_Arrival]:
        """Those of DDP's buckets that were waiting only for this pack."""
        owners = [self._arrived[index] for index in pack.indices]
        for owner in owners:
            owner.unfinished -= 1
        return [owner for owner in dict.fromkeys(owners) if not owner.unfinished]

    def _finish(self, arrivals: list[_Arrival]) -> None:
        for arrival in arrivals:
            if arrival.buffer.is_sparse:
                arrival.future.set_result(next(iter(arrival.views.values())).to_sparse(1))
            else:
                arrival.future.set_result(arrival.buffer)


def _hook(state: _Hook, bucket: dist.GradBucket) -> Future[Tensor]:
    return state.receive(bucket)


def _move_to(agg: Aggregation, group: dist.ProcessGroup) -> None:
    agg.group = group
    for inner in vars(agg).values():
        if isinstance(inner, Aggregation) and inner.group is not group:
            _move_to(inner, group)


def attach(
    ddp_model: DistributedDataParallel,
    agg: Aggregation | str,
    *,
    bucket_mb: float = 25,
    scaler: Any = None,
) -> Aggregation:
    """Make DDP average its gradients with a strategy, during the backward pass. Call on all ranks.

    The strategy is moved to a new group of DDP's ranks, so it must communicate on `self.group`.

    Args:
        agg: a strategy, or its spec.
        bucket_mb: the strategy's buckets, which are those of `agg_grad(bucket_mb=…)`.
        scaler: the loop's `GradScaler`, so that state is kept in unscaled units.

    Returns:
        The strategy, whose `state_dict` belongs in each rank's checkpoint.
    """
    instead = "use aggbench.training.AggregatingOptimizer on the model without DDP"
    if not isinstance(ddp_model, DistributedDataParallel):
        raise InputError(
            f"attach needs a DistributedDataParallel model: wrap it first, or {instead}"
        )
    if getattr(ddp_model, "skip_all_reduce_unused_params", False):
        raise InputError(
            "a strategy needs all of DDP's buckets: leave out skip_all_reduce_unused_params"
        )
    agg, bucket_mb = registry.create(agg), number_in("bucket_mb", bucket_mb, "(0, inf)")
    name = type(agg).__name__
    if agg.target == "weights" or lets_ranks_drift(agg):
        raise InputError(
            f"DDP needs the same gradients on all ranks in every step, and {name} does not give "
            f"them: {instead}"
        )
    if getattr(agg._agg, "__func__", None) is Aggregation._agg:
        raise InputError(f"a hook calls _agg, which {name} does not define: {instead}")
    ops.require(name, agg.ops, "avg", None)
    members = dist.get_process_group_ranks(ddp_model.process_group)
    if agg.group is not None and dist.get_process_group_ranks(agg.group) != members:
        raise InputError(f"{name} is on other ranks than DDP is: leave out its group")
    if agg not in _workers:
        _move_to(agg, torch_private.duplicate_group(ddp_model.process_group))
        routes.connect(agg.group)
        _workers[agg] = ThreadPoolExecutor(1, "aggbench-hook")
    ddp_model.register_comm_hook(_Hook(ddp_model, agg, bucket_mb, scaler), _hook)
    return agg
