"""One call of a strategy from start to end, for the explicit call, the hook and the wrapper.

`Driver.aggregate` cuts a model into buckets, and `Call` takes each through the strategy. The DDP
hook feeds a `Call` itself, as the gradients arrive.

    agg_grad → Driver.aggregate → Call.start → run → the strategy's _agg or _agg_bucket
"""

import weakref
from collections.abc import Callable, Collection, Generator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aggbench.aggregators import agreement, children, observer, ops, overrides, plain_sgd, schedule
from aggbench.aggregators.bucket import Bucket
from aggbench.aggregators.children import Child, Children
from aggbench.aggregators.frozen import FrozenWeights
from aggbench.aggregators.pending import PendingExchange
from aggbench.aggregators.plan import Plan
from aggbench.aggregators.replacement import JumpTracker, LoadTracker
from aggbench.aggregators.state import State
from aggbench.backend import default_group, meter
from aggbench.errors import InputError
from aggbench.exchanges.base import Steps
from aggbench.launcher import job
from aggbench.packing import dtensors
from aggbench.packing.flat import densified
from aggbench.packing.layers import Layers
from aggbench.packing.layout import Layout
from aggbench.packing.model import Gradients, Weights

if TYPE_CHECKING:
    from aggbench.aggregators.base import Aggregation
    from aggbench.aggregators.registry import Recipe

TARGETS = ("grads", "weights")

Put = Callable[[Layers, Tensor | None], None]

#: A model, and the ids of those of its parameters that this thread's calls are for.
selection = ContextVar[tuple[nn.Module | None, Collection[int]]]("selection", default=(None, ()))


@dataclass(frozen=True)
class Options:
    """What `agg_grad` and `agg_model` were told, beyond the method that they chose."""

    bucket_mb: float | None = None
    scaler: Any = None
    buffers: bool = False


class Driver:
    """All that the base class keeps for one strategy. A copy has the state, and no models."""

    def __init__(self, states: dict[str, State] | None = None) -> None:
        self.states = states or {target: State() for target in TARGETS}
        self.options, self.has_bound_weights = Options(), False
        self.assumed_world_size: int | None = None  # What a spec gave a constructor unasked.
        self.recipe: Recipe | None = None  # What `create` made the strategy from.
        self.inherited_group: dist.ProcessGroup | None = None
        self.parent: weakref.ref[Aggregation] | None = None
        self.group_owner: object = None  # What keeps a group alive that was made for it.
        self.owners: dict[str, weakref.ref[nn.Module]] = {}
        self.trackers: tuple[LoadTracker, JumpTracker] | None = None
        self._plans = weakref.WeakKeyDictionary[nn.Module, dict[str, Plan]]()
        self._agreement = agreement.Agreement()
        self._children: Children | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        self.wait()
        return Driver, (self.states,)

    def aggregate(
        self,
        strategy: "Aggregation",
        model: nn.Module,
        target: str,
        by_layer: bool,
        op: str,
        denom: Any,
    ) -> None:
        """Aggregate a model's gradients or weights in place, if the strategy's period says so."""
        state = self.state_for(strategy, model, target)
        drifts, is_due = schedule.lets_ranks_drift(strategy), schedule.is_due(strategy, state.calls)
        if drifts or (strategy._agg_hosts is not None and target == "weights"):
            self.require_in_step(strategy, state)
        parameters = None
        if is_due:
            parameters = self._exchange(strategy, model, target, by_layer, op, denom, drifts)
        else:
            state.finish_deferred(call=state.calls)
            state.calls += 1
        if target == "weights" and self.trackers is not None:
            self.trackers[0].end_call()
            self.trackers[1].after_step(parameters)
        elif target == "weights" and state.is_in_use():
            jumps = JumpTracker(state, schedule.cycle(strategy), dtensors.named_parameters(model))
            self.trackers = LoadTracker(model, state), jumps

    def _exchange(
        self,
        strategy: "Aggregation",
        model: nn.Module,
        target: str,
        by_layer: bool,
        op: str,
        denom: Any,
        drifts: bool,
    ) -> Mapping[str, Tensor]:
        """Returns the model's parameters, which take long to list."""
        options, state = self.options, self.states[target]
        tensors = Gradients(model) if target == "grads" else Weights(model, options.buffers)
        layout, plans = Layout(by_layer, options.bucket_mb), self._plans.setdefault(model, {})
        plan = plans.get(target)
        if plan is None or not plan.suits(tensors, layout):
            plan = plans[target] = Plan(strategy, tensors, layout)

        # The ranks agree that their models and calls match, and on which tensors take part.
        presence, size = tensors.presence(drifts), default_group.resolve(strategy.group).size()
        if (selected := selection.get())[0] is model:
            tensors.select(selected[1], presence)
        frozen = FrozenWeights(strategy, tensors, state, presence) if plan.protects_frozen else None
        if size > 1 and (
            state.leaves_out_frozen or not state.steps or not (drifts and plan.compared)
        ):
            lines, digest = plan.description(strategy, f"{ops.canonical(op)} of {target}")
            position = _position(strategy, state)
            presence = self._agreement.reach(lines, digest, presence, strategy.group, position)
            plan.compared = True
        if frozen is not None:
            presence = frozen.protect(presence)
        if op in ("min", "max") and any(entry.dtype.is_complex for entry in plan.entries):
            raise InputError(f"complex parameters have no {op}: use avg, sum or custom_avg")
        plan.begin(state, size)

        call = Call(strategy, state, op, denom, loss_scale(strategy, options.scaler))
        with torch.no_grad():
            tensors.prepare(presence)
            for pack in plan.packs(strategy, presence):
                if call.due_in(strategy, pack.names[0]) is not None:
                    call.start(tensors.layers(pack), tensors.put)
            call.finish()
            tensors.finish()
        if frozen is not None:
            frozen.record(call)
        return tensors.parameters

    def require_in_step(self, strategy: "Aggregation", state: State) -> None:
        """Where there is no agreement in every call: compare once, and again after a load."""
        if not state.compared:
            group = default_group.resolve(strategy.group)
            position = _position(strategy, state)
            # Neighbours' states describe each other, and each of a host's ranks has its shard's.
            # On a new number of ranks, no rank's state is its own.
            is_personal = strategy.neighbors_only or (state.shards and strategy.target == "weights")
            matters = is_personal and state.world_size in (None, group.size())
            if matters and state.saver not in (None, group.rank()) and state.has_entries():
                position += f" with the state of rank {state.saver}"
            if position:
                agreement.require_in_step(position, strategy.group)
            state.compared, state.saver = True, None

    def load(self, states: dict[str, State]) -> None:
        """One rank alone may load a state from the call that it is at."""
        self.wait()
        for target, state in states.items():
            state.compared = self.states[target].compared and (
                state.calls == self.states[target].calls
            )
        self.states, self.owners, self.trackers = states, {}, None

    def state_for(self, strategy: "Aggregation", model: nn.Module, target: str) -> State:
        owner, state = self.owners.get(target), self.states[target]
        if owner is None or owner() is not model:
            if owner is not None and (state.step_matters or state.has_entries()):
                raise InputError(
                    f"this {type(strategy).__name__} holds state for another model: make one "
                    "strategy for each model"
                )
            self.owners[target] = weakref.ref(model)
            self.trackers = None if target == "weights" else self.trackers
            if strategy._agg_needs_plain_sgd:
                plain_sgd.watch(strategy, model)
            if default_group.is_group_of_one():
                job.warn_if_in_a_job("has no process group, and aggregates nothing")
        state.step_matters |= strategy.period > 1
        return state

    def children_of(self, strategy: "Aggregation") -> Children:
        self._children = self._children or Children(strategy)
        return self._children

    def wait(self) -> None:
        for state in self.states.values():
            if state.deferred:
                with default_group.group_of_one():
                    state.finish_deferred()


def _position(strategy: "Aggregation", state: State) -> str:
    """What must be alike on all ranks for their states to fit each other."""
    if overrides.is_stateless(strategy):
        return ""
    return f"call {state.calls}" + (f" with period {strategy.period}" * (strategy.period > 1))


class Call:
    """Takes buckets through a strategy, one of them while the one before is still in flight.

    A bucket runs until it first yields a handle. Then the bucket before it runs to its end. That
    order owes nothing to timing, so all ranks launch their collectives alike, as NCCL requires.

    Args:
        scale: the loss scale, which is taken off the gradients while the strategy has them.
        async_op: what the buckets tell the strategy.
        level: `_agg` or `_agg_bucket`; by default whichever the most derived class defines.
    """

    def __init__(
        self,
        strategy: "Aggregation",
        state: State,
        op: str,
        denom: Any = None,
        scale: float = 1,
        async_op: bool = False,
        level: str | None = None,
    ) -> None:
        self.strategy, self.state, self.denom, self.async_op = strategy, state, denom, async_op
        self.index, self.step = state.calls, state.steps
        self.children = strategy._agg_driver.children_of(strategy)
        self._op, self._scale, self._level = op, scale, level or overrides.level(strategy)
        self.group = default_group.resolve(strategy.group)
        self._in_flight: PendingExchange | None = None
        self._scheduled_by_parent: set[str] = set()
        strategy._agg_expect()
        self._sample = observer.active and observer.active.sample(self, op)

    def start(self, layers: Layers, put: Put, done: Callable[[], None] | None = None) -> None:
        """Start a bucket. At its end `put` writes the result to the layers, and `done` is told."""
        if self.state.deferred:
            self.state.finish_deferred(layers.pack, self.index)
        bucket = Bucket(self, layers)
        task = PendingExchange(bucket, self._steps(bucket, put, done))
        earlier = self._in_flight
        self._in_flight = None if task.waiting_for is None else task
        if earlier is not None:
            earlier.finish()

    def _steps(self, bucket: Bucket, put: Put, done: Callable[[], None] | None) -> Steps:
        if self._scale != 1:
            bucket._layers.scale(1 / self._scale)
        position = self._sample.before(bucket._layers.sources) if self._sample else 0
        result = yield from run(self.strategy, self._level, bucket, self._op)
        meter.end_decoding()
        put(bucket._layers, result)
        if self._sample:
            self._sample.after(bucket._layers.sources, position)
        if self._scale != 1:
            bucket._layers.scale(self._scale)
        if done is not None:
            done()
        return None

    def finish(self) -> None:
        """End the last bucket, and any deferred exchange that is due though it had no bucket."""
        if self._in_flight is not None:
            self._in_flight.finish()
        self._in_flight = None
        if self.state.deferred:
            self.state.finish_deferred(call=self.index)
        is_within_period = schedule.streams(self.strategy) and self.index % self.strategy.period > 0
        self.state.calls, self.state.steps = self.index + 1, self.step + (not is_within_period)
        if self._sample:
            self._sample.finish()

    def child(self, strategy: "Aggregation") -> Child | None:
        """A strategy's place in this call's, or None if it is that. It is put on its group."""
        if strategy is self.strategy:
            return None
        child = self.children.get(self.strategy, strategy)
        children.pass_group_down(self.strategy, child.lineage)
        return child

    def due_in(self, strategy: "Aggregation", name: str) -> int | None:
        """For one that streams, the calls until a tensor's turn, or None if it is not to get it."""
        if not schedule.streams(strategy):
            return 0
        count = strategy._agg_fragments
        if name not in self.state.shapes or (count > 1 and count not in self.state.fragments):
            raise InputError(
                f"{type(strategy).__name__} has fragments or a delay, and so needs a whole model: "
                "call agg_model() on it, or on a strategy that holds it from before the first call"
            )
        fragment = self.state.fragments[count][name] if count > 1 else 0
        return schedule.due_in(strategy, self.index, fragment)

    def is_due(self, strategy: "Aggregation", name: str, direct: bool) -> bool:
        """Whether a strategy that is being called gets a tensor now. A child has its own period.

        A parent that calls `_agg` directly, and not in every call, has taken over the schedule.
        """
        if (child := self.child(strategy)) is None or strategy.period == 1:
            return True
        self.state.step_matters, called = True, self.state.called
        if direct and called.get(child.path) != self.index:
            missed = range(called.get(child.path, -1) + 1, self.index)
            if missed and not schedule.streams(strategy):
                self._scheduled_by_parent.add(child.path)
            elif any(schedule.is_due(strategy, call) for call in missed):
                raise InputError(
                    f"{type(strategy).__name__} has fragments or a delay, and has missed a turn: "
                    "call its _agg in every call, and it returns at once unless it is due"
                )
            called[child.path] = self.index
        if schedule.streams(strategy):
            return self.due_in(strategy, name) is not None
        return child.path in self._scheduled_by_parent or self.index % strategy.period == 0

    def period_of(self, child: Child | None) -> int:
        return schedule.period_of(self.strategy, child, self._scheduled_by_parent)


def run(strategy: "Aggregation", level: str, bucket: Bucket, op: str) -> Steps:
    """Call the strategy's `_agg` or its `_agg_bucket`, as `level` says, and check the result."""
    if level == "_agg":
        result: Any = strategy._agg(bucket.flat(), op, bucket.denom)
    else:
        result = strategy._agg_bucket(bucket, ops.canonical(op))
        if isinstance(result, Generator):
            result = yield from result
        if result is None:
            return None
    shape = bucket._layers.pack.shape
    if not isinstance(result, Tensor) or result.numel() != shape.numel():
        got = f"shape {list(result.shape)}" if isinstance(result, Tensor) else repr(result)
        hint = ". Only _agg_bucket may yield" if isinstance(result, Generator) else ""
        raise InputError(
            f"{type(strategy).__name__}.{level} returned {got} for data of shape {list(shape)}: "
            f"return the aggregate, shaped like data{hint}"
        )
    return densified(result)


def loss_scale(strategy: "Aggregation", scaler: Any) -> float:
    return 1 if scaler is None or overrides.is_elementwise(strategy) else float(scaler.get_scale())
