"""A strategy as a communication hook of `DistributedDataParallel`.

DDP reads the hook's annotations, so this file must not postpone them.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from aggbench import torch_private
from aggbench.aggregators import children, observer, ops, overrides, registry, schedule
from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.driver import Call, loss_scale
from aggbench.aggregators.plan import Plan
from aggbench.backend import routes
from aggbench.backend.subgroups import Subgroup
from aggbench.errors import InputError, number_in
from aggbench.packing import dtensors
from aggbench.packing.flat import densified
from aggbench.packing.layers import Layers, usual_strides
from aggbench.packing.layout import Layout, Pack
from aggbench.packing.model import Gradients, unwrap
from aggbench.training import fsdp, hook_thread
from aggbench.training.usage import UsedParameters

_WITHOUT_DDP = "use aggbench.training.AggregatingOptimizer on the model without DDP"


@dataclass(eq=False)
class _DDPBucket:
    """One of DDP's buckets. `views` are its gradients by their index in the model.

    On a GPU, `filled` is the event after which the buffer holds them.
    """

    buffer: Tensor
    views: dict[int, Tensor]
    future: Future[Tensor]
    unfinished: int
    filled: Any = None

    def complete(self) -> None:
        sparse = self.buffer.is_sparse
        self.future.set_result(
            next(iter(self.views.values())).to_sparse(1) if sparse else self.buffer
        )


@cache
def _stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


@contextmanager
def _on_own_stream(arrival: _DDPBucket) -> Iterator[None]:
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

    They are those of `agg_grad(bucket_mb=…)`. Each is started once all its gradients have arrived,
    which happens in the same order on all ranks.
    """

    __name__ = "aggbench"  # DDP logs it.

    def __init__(
        self, ddp: DistributedDataParallel, agg: Aggregation, bucket_mb: float, scaler: Any
    ) -> None:
        self._agg, self._model, self._scaler, self._ddp = agg, unwrap(ddp), scaler, ref(ddp)
        self.__qualname__ = self.__name__
        gradients = Gradients(self._model)
        named = ddp.module.named_parameters()
        reduced = {id(p) for n, p in named if p.requires_grad and n not in ddp.parameters_to_ignore}
        present = [id(p) in reduced and p.numel() > 0 for p in gradients.members]
        self._indices = {id(p): i for i, p in enumerate(gradients.members) if present[i]}
        self._plan = Plan(agg, gradients, Layout(bucket_mb=bucket_mb))
        self._packs = self._plan.packs(agg, [*map(int, present)])
        self._pack_of = {index: pack for pack in self._packs for index in pack.indices}
        self._known: dict[int, tuple[Tensor, dict[int, Tensor], Layers]] = {}
        # DDP drops the result for a parameter that no rank used, so the strategy must not get it.
        may_skip = ddp.find_unused_parameters and not ddp.static_graph
        wanted = {index: gradients.members[index] for index in self._pack_of}
        self._usage = (
            UsedParameters(wanted) if may_skip and not overrides.is_stateless(agg) else None
        )
        hook_thread.parameters[self] = [gradients.members[index] for index in self._pack_of]
        # A ring adds in an order that depends on where an element lies, which DDP changes.
        any_order = routes.shared_memory(agg.group) or dist.get_world_size(agg.group) <= 2
        self._keeps_ddp_buckets = overrides.is_elementwise(agg) and bool(any_order)
        self._error: Exception | None = None
        self._scale = 1.0
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of DDP has a new reducer, and no hook. It only lists those of the original."""
        return tuple, ()

    def _reset(self) -> None:
        self._call: Call | None = None
        self._arrivals: list[_DDPBucket] = []
        self._arrival_of: dict[int, _DDPBucket] = {}
        self._counts = Counter[Pack]()

    def _views_of(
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
            whole = Layers.of(buffer)
            known = self._known[bucket.index()] = buffer, views, whole
        return known[1], Layers(known[2].pack, known[2].sources)

    def __call__(self, state: object, bucket: dist.GradBucket) -> Future[Tensor]:
        buffer = bucket.buffer()
        views, whole = self._views_of(bucket, buffer)
        future: Future[Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
        if bucket.index() == 0:  # To read the scale makes the host wait for a GPU.
            self._scale = loss_scale(self._agg, self._scaler)
        filled = torch.cuda.current_stream(buffer.device).record_event() if buffer.is_cuda else None
        # The backward call returns with the last future, so that one also waits for the call's end.
        is_last = bucket.is_last()
        arrival = _DDPBucket(buffer, views, future, len(views) + is_last, filled)
        job = partial(_work, ref(self), arrival, whole, is_last)
        hook_thread.turns(buffer.is_cpu).submit(self, job, is_last)
        # An error raised in a callback reaches DDP; one that is set on a future does not.
        return future.then(lambda done: done.value())

    def process(self, arrival: _DDPBucket, whole: Layers, is_last: bool) -> bool:
        """Whether it worked. After a failure all futures fail: the ranks may be out of step."""
        arrivals = self._arrivals
        arrivals.append(arrival)
        try:
            if self._error is not None:
                raise self._error
            observed = observer.aggregating(self._agg, self._model, blocks_training=False)
            with torch.no_grad(), _on_own_stream(arrival), observed:
                self._start_what_is_ready(arrival, whole)
                if is_last:
                    self._finish()
        except Exception as error:
            self._error = error
            self._reset()
            for each in arrivals:
                if not each.future.done():
                    each.future.set_exception(error)  # type: ignore[arg-type]
        return self._error is None

    def _begin(self) -> Call:
        if not torch_private.divides_by_all_ranks(self._ddp()):
            raise InputError(
                "a strategy averages over all ranks: leave divide_by_initial_world_size on"
            )
        agg = self._agg
        state = agg._agg_driver.state_for(agg, self._model, "grads")
        agg._agg_driver.require_in_step(agg, state)
        self._plan.begin(state, dist.get_world_size(agg.group))
        return Call(agg, state, "avg", scale=self._scale, async_op=routes.has_link(agg.group))

    def _start_what_is_ready(self, arrival: _DDPBucket, whole: Layers) -> None:
        call = self._call = self._call or self._begin()
        self._arrival_of.update(dict.fromkeys(arrival.views, arrival))
        touched = [self._pack_of[index] for index in arrival.views]
        self._counts.update(touched)
        if self._keeps_ddp_buckets:
            # It needs no fixed buckets, and DDP's own spare it a copy.
            if arrival.views:
                call.start(whole, Layers.store, partial(self._count_done, [*arrival.views]))
            return
        ready = {pack for pack in touched if self._counts[pack] == len(pack.indices)}
        for pack in sorted(ready, key=lambda pack: -pack.indices[0]):
            used = self._usage.part_of(pack, self._agg.group) if self._usage else pack
            done = partial(self._count_done, pack.indices)
            if used is None:
                done()
            else:
                views = [self._arrival_of[index].views[index] for index in used.indices]
                call.start(Layers(used, views), Layers.store, done)

    def _count_done(self, indices: list[int]) -> None:
        for arrival in map(self._arrival_of.__getitem__, indices):
            arrival.unfinished -= 1
            if not arrival.unfinished:
                arrival.complete()

    def _finish(self) -> None:
        for pack in () if self._keeps_ddp_buckets else self._packs:
            if self._counts[pack] < len(pack.indices):
                raise InputError(
                    f"DDP did not reduce all of {', '.join(pack.names)[:200]}: freeze or ignore "
                    "parameters before wrapping the model in DDP"
                )
        assert self._call is not None
        self._call.finish()
        if self._usage:
            self._usage.clear()
        *earlier, _ = self._arrivals
        self._reset()
        for arrival in earlier:
            if not arrival.future.done():
                arrival.complete()


def _work(hook: Callable[[], Any], arrival: _DDPBucket, whole: Layers, is_last: bool) -> None:
    """When the backward call returns this thread has let go of the hook, so `del` frees it."""
    if hook().process(arrival, whole, is_last) and is_last:
        with torch.no_grad(), _on_own_stream(arrival):
            arrival.complete()


def _move_to_own_group(agg: Aggregation, ddps: dist.ProcessGroup) -> None:
    """A child on a group of its own stays there, unless that is its parent's or DDP's."""
    duplicate, former = Subgroup.of(ddps, dist.get_process_group_ranks(ddps)), agg.group
    for each in children.family(agg):
        if each is not agg and each.group is each._agg_driver.inherited_group:
            continue  # It follows its parent.
        if each.group is ddps or (each.group is former and (each is agg or former is not None)):
            each.group, each._agg_driver.group_owner = duplicate.group, duplicate
    children.pass_group_down(agg)
    children.connect(agg)  # Or the hook's thread would make groups during a backward pass.


def attach(
    ddp_model: nn.Module,
    agg: Aggregation | str,
    *,
    bucket_mb: float = 25,
    scaler: Any = None,
) -> Aggregation:
    """Make a DDP or FSDP2 model average its gradients with a strategy, during the backward pass.

    Call it on all ranks, before the first backward pass. DDP and FSDP2 need all replicas to stay
    the same, so strategies for weights and neighbour-only and periodic ones are refused. So is a
    parent of such a one, unless it claims `agrees` and has no child with a period.

    **Under DDP**, the result is that of the explicit call, and the state loads there.

    - The strategy runs in a background thread, on a copy of DDP's group. One of your own must
      communicate on `self.group`, or it races with DDP's calls. A child on another group stays
      there.
    - All attached models share that thread and that group. Within a backward pass they take turns
      in one order on all ranks, unless reentrant checkpointing splits the pass. The group ends with
      its last strategy, or on NCCL with DDP's.
    - `no_sync`, `find_unused_parameters`, `gradient_as_bucket_view`, channels-last and sparse
      gradients work. `skip_all_reduce_unused_params`, `join(divide_by_initial_world_size=False)`
      and the compiler's `python_reducer` are refused.
    - On NCCL, `find_unused_parameters` and `SyncBatchNorm` can deadlock with the hook's own
      communicator.
    - With `find_unused_parameters`, a parameter that no rank used keeps its residual. To learn
      that, a strategy with state sends a byte for each tensor before each bucket.
    - A copy of the model, by `deepcopy` or `torch.save`, is plain DDP, as with torch's own hooks.

    **Between FSDP2's replicas**, the strategy's group joins the ranks that hold the same shards.

    - The strategy sees each parameter's shard under the parameter's name, unless it is empty. It is
      in the parameter's dtype whatever the `MixedPrecisionPolicy`: to send 16 bits, use `bf16`.
    - A bucket leaves once FSDP2 has reduced it within the replica, in the reverse order of the
      modules. After a parameter that got no gradient the rest wait for the end of the pass, so
      freeze what is never used.
    - The strategy runs in the backward pass's own thread, which a blocking `_agg` delays.
    - A gradient that some replicas lack counts as zeros, and one that all lack stays `None`. To
      learn that, a byte for each tensor is sent before each bucket. The backward pass waits for
      that round trip and for the bucket in flight, which `aggbench run` does not count.
    - `ignored_params` are left alone, as under HSDP. The optimizer wrapper and the explicit call
      aggregate them.
    - A gradient that FSDP2 reduces twice in one pass is refused, and so is an optimizer that steps
      in a backward hook.

    **If FSDP2's mesh has all the strategy's ranks**, its codec compresses the reduce-scatter. Each
    rank encodes the other ranks' shards of its gradient, and an all-to-all delivers them. The owner
    adds them to its own in float32, so a value is rounded once, however many ranks there are.
    `fp16` scales a gradient down where it would overflow. If any rank's gradient is not finite, all
    get NaN. `allreduce` leaves FSDP2's own reduce-scatter in place.

    Args:
        ddp_model: a `DistributedDataParallel` model, or one from `fully_shard`.
        agg: a strategy, or its spec.
        bucket_mb: the size in MiB of the strategy's buckets, as in `agg_grad`, whatever DDP does
            with its own. A compressed reduce-scatter keeps FSDP2's.
        scaler: the loop's `GradScaler`, so that state is kept in unscaled units.

    Returns:
        The strategy, whose `state_dict` or `DistributedState` belongs in a checkpoint.

    Examples:
        The two ranks' own gradients are 0 and 1.

        >>> import torch
        >>> import aggbench
        >>> def train(rank):
        ...     layer = torch.nn.Linear(1, 1)
        ...     model = torch.nn.parallel.DistributedDataParallel(layer)
        ...     aggbench.training.attach(model, "fp16")
        ...     model(torch.tensor([float(rank)])).backward()
        ...     return layer.weight.grad.item()
        >>> aggbench.launch(train, 2)
        [0.5, 0.5]
    """
    is_ddp = isinstance(ddp_model, DistributedDataParallel)
    if not is_ddp and not (isinstance(ddp_model, nn.Module) and dtensors.fsdp_modules(ddp_model)):
        raise InputError(
            "attach needs a DistributedDataParallel model, or one from fully_shard: wrap it first, "
            f"or {_WITHOUT_DDP}"
        )
    agg, bucket_mb = registry.create(agg), number_in("bucket_mb", bucket_mb, "(0, inf)")
    if isinstance(ddp_model, DistributedDataParallel):
        _attach_to_ddp(ddp_model, agg, bucket_mb, scaler)
    else:
        _require_hook(agg, "attach", "use aggbench.training.AggregatingOptimizer in its place")
        fsdp.attach(unwrap(ddp_model), agg, bucket_mb, scaler)
    return agg


def _attach_to_ddp(
    ddp_model: DistributedDataParallel, agg: Aggregation, bucket_mb: float, scaler: Any
) -> None:
    if getattr(ddp_model, "skip_all_reduce_unused_params", False):
        raise InputError(
            "a strategy needs all of DDP's buckets: leave out skip_all_reduce_unused_params"
        )
    if torch_private.uses_python_reducer(ddp_model):
        raise InputError(
            "DDP's python_reducer gives a hook no buckets: set torch._dynamo.config.optimize_ddp "
            f"to another mode before wrapping the model, or {_WITHOUT_DDP}"
        )
    _require_hook(agg, "DDP", _WITHOUT_DDP)
    members = dist.get_process_group_ranks(ddp_model.process_group)
    if agg.group is not None and dist.get_process_group_ranks(agg.group) != members:
        raise InputError(f"{type(agg).__name__} is on other ranks than DDP is: leave out its group")
    _move_to_own_group(agg, ddp_model.process_group)
    ddp_model.register_comm_hook(None, _Hook(ddp_model, agg, bucket_mb, scaler))


def _require_hook(agg: Aggregation, caller: str, instead: str) -> None:
    """Raise unless the strategy can work on buckets of gradients, with no model."""
    name = type(agg).__name__
    if not schedule.agrees_in_every_call(agg):
        raise InputError(
            f"{caller} needs the same gradients on all ranks in every step, and {name} does not "
            f"give them: {instead}. Where Trainer, Accelerate or Lightning adds DDP, use "
            "aggbench.integrations, which turns its all-reduce off"
        )
    if overrides.nearest(agg, "_agg", "_agg_bucket")[0] is Aggregation:
        raise InputError(f"a hook calls _agg, which {name} does not define: {instead}")
    if method := overrides.written_by_user(agg, overrides.ON_GRADIENTS):
        raise InputError(
            f"a hook gets buckets and no model, so {name}.{method} would never run: move its work "
            f"to _agg, or {instead}"
        )
    ops.require(name, agg.ops, "avg", None)
