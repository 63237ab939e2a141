"""The base class of all strategies."""

import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aggbench import torch_private
from aggbench.aggregators import ops as _ops
from aggbench.aggregators.agreement import Agreement
from aggbench.aggregators.plan import Plan
from aggbench.aggregators.state import Bucket, Memory
from aggbench.backend import default_group, meter, routes
from aggbench.errors import InputError, number_in, require_state
from aggbench.packing.flat import cuda_device, densified
from aggbench.packing.layers import Layers
from aggbench.packing.layout import Layout
from aggbench.packing.model import Gradients, Weights, unwrap

TARGETS = ("grads", "weights")
_STATE_VERSION = 1

# The strategy whose `_agg` is running in this thread, and its bucket.
_running: ContextVar[tuple["Aggregation", Bucket] | None] = ContextVar("running", default=None)


class Aggregate(Protocol):
    def __call__(self, model: nn.Module, op: str = "avg", denom: float | None = None) -> Any: ...


@dataclass(frozen=True)
class _Options:
    """What `agg_grad` and `agg_model` were told, beyond the method that they chose."""

    bucket_mb: float | None = None
    scaler: Any = None
    buffers: bool = False


class Aggregation:
    """A way to combine the ranks' gradients or weights. A subclass writes `_agg`.

    The base class walks the model, packs it, fills in missing gradients, keeps the state and
    writes the result back.

    Args:
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        group: the process group, or None for the default one.

    Attributes:
        ops: the ops that the strategy can honour.
        target: `"grads"` or `"weights"`, if it suits only one.
        neighbors_only: it never waits for all ranks, so the base class does not either.
        period: calls per exchange. The first call exchanges, and those between return at once.
        warmup: calls before it works as it will from then on, which measurements let pass.
        claims: what `aggbench check` verifies, out of `exact`, `unbiased`, `tracks_mean`,
            `agrees` and `consensus`.

    Example:
        class Mean(Aggregation):
            ops = ("avg",)

            def _agg(self, data, op, denom=None):
                dist.all_reduce(data, group=self.group)
                return data / dist.get_world_size(self.group)

        Mean().agg_grad()(model, op="avg")
    """

    ops: Collection[str] = _ops.OPS
    target: str | None = None
    neighbors_only: bool = False
    period: int = 1
    warmup: int = 0
    claims: Collection[str] = frozenset()

    use_cuda: bool = False
    group: dist.ProcessGroup | None = None

    # Whether buffers get packs of their own, for strategies that should only touch parameters.
    _buffers_apart = False

    __options = _Options()
    __memories: dict[str, Memory]
    __owners: dict[str, weakref.ref[nn.Module]]
    __plans: weakref.WeakKeyDictionary[nn.Module, dict[str, Plan]]
    __agreement: Agreement

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here rather than in __init__, which a subclass may never call.
        self = super().__new__(cls)
        self.__memories = {target: Memory() for target in TARGETS}
        self.__owners, self.__plans = {}, weakref.WeakKeyDictionary()
        self.__agreement = Agreement()
        return self

    def __init__(self, use_cuda: bool = False, *, group: dist.ProcessGroup | None = None) -> None:
        if use_cuda:
            cuda_device()
        self.use_cuda, self.group = use_cuda, group

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the state, but none of the references to models."""
        local = ("__owners", "__plans", "__agreement")
        return {key: value for key, value in vars(self).items() if not key.endswith(local)}

    def _agg(self, data: Tensor, op: str, denom: float | None = None) -> Tensor:
        """Return the aggregate of `data` over the ranks. `data` may be changed in place.

        By layer it has the parameter's shape; otherwise it is flat. `op` is as the caller spelled
        it, and `denom` is the divisor of `custom_avg`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define _agg(self, data, op, denom)")

    @property
    def bucket(self) -> Bucket:
        """Inside `_agg`: the names and shapes of what is in `data`, and its state.

        If another strategy calls this one's `_agg`, the state is a part of the caller's.
        """
        running = _running.get()
        if running is None:
            raise AttributeError("self.bucket exists only inside _agg, during a call on a model")
        caller, bucket = running
        if caller is self:
            return bucket
        names = (name for name, value in vars(caller).items() if value is self)
        return bucket._within(next(names, type(self).__name__))

    def agg_grad(
        self, by_layer: bool = False, *, bucket_mb: float | None = None, scaler: Any = None
    ) -> Aggregate:
        """A function `(model, op="avg", denom=None)` that aggregates the model's gradients.

        Args:
            by_layer: aggregate tensor by tensor rather than the whole model packed.
            bucket_mb: pack layers into buckets of about this many MiB instead.
            scaler: the loop's `GradScaler`, so that state is kept in unscaled units.
        """
        method = self._agg_gradients_by_layer if by_layer else self._agg_gradients_by_model
        return self.__bind(by_layer, method, "grads", _Options(bucket_mb, scaler=scaler))

    def agg_model(
        self, by_layer: bool = False, *, bucket_mb: float | None = None, buffers: bool = False
    ) -> Aggregate:
        """As `agg_grad`, for the weights. With `buffers`, module buffers are aggregated too."""
        method = self._agg_weights_by_layer if by_layer else self._agg_weights_by_model
        return self.__bind(by_layer, method, "weights", _Options(bucket_mb, buffers=buffers))

    def _agg_gradients_by_layer(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        self.__aggregate("grads", True, model, op, denom)

    def _agg_gradients_by_model(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        self.__aggregate("grads", False, model, op, denom)

    def _agg_weights_by_layer(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        self.__aggregate("weights", True, model, op, denom)

    def _agg_weights_by_model(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        self.__aggregate("weights", False, model, op, denom)

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state. Each rank saves and loads its own."""
        memories = {target: memory.save() for target, memory in self.__memories.items()}
        return {"version": _STATE_VERSION, "kind": self.__kind(), "rank": self.__rank()} | memories

    def __rank(self) -> int | None:
        with suppress(ValueError):  # Its group may have been destroyed.
            return dist.get_rank(self.group) if dist.is_initialized() else None
        return None

    def __kind(self) -> str:
        """The nearest built-in class, which users are free to subclass and rename."""
        return next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith("aggbench."))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a saved state. The next call checks it against the model and the layout."""
        require_state(state_dict, _STATE_VERSION, self.__kind())
        try:
            self.__memories = {target: Memory.load(state_dict[target]) for target in TARGETS}
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"this is not a strategy's state ({error!r}): pass what its state_dict() returned"
            ) from None
        self.__owners = {}
        saver, rank = state_dict.get("rank"), self.__rank()
        is_anothers = None not in (saver, rank) and saver != rank
        if is_anothers and any(state_dict[target]["parameters"] for target in TARGETS):
            warnings.warn(
                f"rank {rank} is loading the state of rank {saver}, residuals and all: save and "
                "load a state_dict on each rank",
                stacklevel=2,
            )

    def _agg_layers(self, layers: Layers, op: str, denom: Any) -> Tensor | None:
        """The result shaped like `layers.packed()`, or None if `layers.tensors()` hold it."""
        data = layers.packed()
        shape = data.shape
        result = self._agg(data, op, denom)
        if not isinstance(result, Tensor) or result.numel() != shape.numel():
            got = f"shape {list(result.shape)}" if isinstance(result, Tensor) else repr(result)
            raise InputError(
                f"{type(self).__name__}._agg returned {got} for data of shape {list(shape)}: "
                "return the aggregate, shaped like data"
            )
        return densified(result)

    def _check_world_size(self, world_size: int) -> None:
        """Raise if the strategy cannot run on so many ranks, before any of them is started."""

    def _is_elementwise(self) -> bool:
        """Whether it has no state and treats each element alike, at any scale and in any bucket."""
        return False

    @contextmanager
    def _using(self, bucket: Bucket) -> Iterator[None]:
        token = _running.set((self, bucket))
        try:
            yield
        finally:
            _running.reset(token)

    @contextmanager
    def _using_any_bucket(self, layers: Layers) -> Iterator[None]:
        """The bucket for a call of `_agg`, even one from outside any strategy."""
        memory = self.__memories["grads"] if _running.get() is None else None
        with self._using(self.bucket if memory is None else memory.bucket(layers.pack)):
            yield
        if memory is not None:
            memory.clock.steps += 1

    def __bind(self, by_layer: object, method: Any, target: str, options: _Options) -> Aggregate:
        if by_layer not in (True, False, None):
            name = "agg_grad" if target == "grads" else "agg_model"
            raise TypeError(
                f"by_layer must be true or false, not a {type(by_layer).__name__}. {name}() "
                f"returns the function that takes the model: call {name}()(model)"
            )
        self.__require_target(target)
        if options.bucket_mb is not None:
            number_in("bucket_mb", options.bucket_mb, "(0, inf)")
        return partial(self._call, method, options)

    @torch_private.never_compiled
    def _call(
        self, method: Any, options: _Options, model: nn.Module, op: str = "avg", denom: Any = None
    ) -> Any:
        _ops.require(type(self).__name__, self.ops, op, denom)
        outer, self.__options = self.__options, options
        try:
            with nullcontext() if dist.is_initialized() else default_group.group_of_one():
                return method(model, op, denom)
        finally:
            self.__options = outer

    def __require_target(self, target: str) -> None:
        if self.target not in (None, target):
            other = "agg_grad" if self.target == "grads" else "agg_model"
            raise InputError(f"{type(self).__name__} aggregates only {self.target}: use {other}()")

    def _memory(self, target: str, model: nn.Module) -> Memory:
        owner = self.__owners.get(target)
        if owner is None or owner() is not model:
            if owner is not None and self.__memories[target].holds_state():
                raise InputError(
                    f"this {type(self).__name__} holds state for another model: make one strategy "
                    "for each model"
                )
            self.__owners[target] = weakref.ref(model)
        return self.__memories[target]

    def _route(self, device: torch.device) -> torch.device:
        if self.use_cuda and device.type != "cuda":
            return cuda_device()
        return routes.device_for(device, self.group)

    def __aggregate(
        self, target: str, by_layer: bool, model: nn.Module, op: str, denom: Any
    ) -> None:
        # As in `_call`, since the four methods may be called directly.
        self.__require_target(target)
        _ops.require(type(self).__name__, self.ops, op, denom)
        model = unwrap(model)
        memory = self._memory(target, model)
        memory.clock.was_read |= self.period > 1
        if memory.calls % self.period == 0:
            alone = nullcontext() if dist.is_initialized() else default_group.group_of_one()
            with alone, torch.no_grad():
                self.__exchange(target, by_layer, model, op, denom)
            memory.clock.steps += 1
        memory.calls += 1

    def __exchange(
        self, target: str, by_layer: bool, model: nn.Module, op: str, denom: Any
    ) -> None:
        options, memory = self.__options, self.__memories[target]
        tensors = Gradients(model) if target == "grads" else Weights(model, options.buffers)
        layout = Layout(by_layer, options.bucket_mb, self._buffers_apart)
        plans = self.__plans.setdefault(model, {})
        plan = plans.get(target)
        if plan is None or not plan.suits(tensors, layout):
            plan = plans[target] = Plan(tensors, layout, target)

        independent = lets_ranks_drift(self)
        presence = tensors.presence(fill_in=independent)
        if default_group.resolve(self.group).size() > 1 and not (independent and plan.compared):
            lines, digest = plan.description(_ops.canonical(op))
            presence = self.__agreement.reach(lines, digest, presence, self.group)
            plan.compared = True
        if op in ("min", "max") and any(entry.dtype.is_complex for entry in plan.entries):
            raise InputError(f"complex parameters have no {op}: use avg, sum or custom_avg")
        memory.begin(str(layout), plan.shapes)

        scale = self._loss_scale(options.scaler)
        tensors.prepare(presence)
        for pack in plan.packs(presence, self._route):
            self._agg_bucket(memory, tensors.layers(pack), op, denom, scale, tensors.put)
        tensors.finish()

    def _loss_scale(self, scaler: Any) -> float:
        """The factor to take off the gradients while the strategy has them."""
        return 1 if scaler is None or self._is_elementwise() else float(scaler.get_scale())

    def _agg_bucket(
        self,
        memory: Memory,
        layers: Layers,
        op: str,
        denom: Any,
        scale: float,
        put: Callable[[Layers, Tensor | None], None],
    ) -> None:
        if scale != 1:
            layers.scale(1 / scale)
        token = _running.set((self, memory.bucket(layers.pack)))  # `_using` is slow by layer.
        try:
            result = self._agg_layers(layers, op, denom)
            if meter.active is not None:
                meter.active.end_decoding()
            put(layers, result)
        finally:
            _running.reset(token)
        if scale != 1:
            layers.scale(scale)


def lets_ranks_drift(strategy: Any) -> bool:
    """Whether a strategy, or its class, leaves some ranks or some calls out of an exchange."""
    return bool(strategy.neighbors_only or strategy.period > 1)


def usual_target(strategy: Any) -> str:
    """What a strategy, or its class, is made for."""
    return str(strategy.target or ("weights" if lets_ranks_drift(strategy) else "grads"))


def warm_up_periods(strategy: Aggregation) -> int:
    """A subclass may have a `warmup` of its own that is no count."""
    calls = strategy.warmup if isinstance(strategy.warmup, int) else 0
    return -(-calls // strategy.period)
