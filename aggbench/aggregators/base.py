"""The base class of all strategies: what a subclass writes, and what its users call."""

import copy
import inspect
from collections.abc import Callable, Collection, Generator, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Protocol, Self

import torch.distributed as dist
from torch import Tensor, nn

from aggbench import torch_private
from aggbench.aggregators import checkpoint, children, driver, observer, overrides, workers
from aggbench.aggregators import ops as _ops
from aggbench.aggregators.bucket import Bucket
from aggbench.aggregators.driver import Call, Driver, Options
from aggbench.aggregators.hosts import Hosts
from aggbench.aggregators.pending import PendingExchange, running
from aggbench.backend import default_group
from aggbench.errors import InputError, number_in, whole_number
from aggbench.packing.flat import cuda_device
from aggbench.packing.layers import Layers
from aggbench.packing.model import unwrap


class Aggregate(Protocol):
    def __call__(self, model: nn.Module, op: str = "avg", denom: float | None = None) -> Any: ...


def _is_due(strategy: "Aggregation") -> bool:
    return (bucket := running.get()) is None or bucket._call.is_due(
        strategy, bucket._names[0], direct=True
    )


def _as_child(agg: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A parent calls a child's `_agg` directly, and the child's group and period must hold."""

    @wraps(agg)
    def _agg(self: "Aggregation", *args: Any, **kwargs: Any) -> Any:
        if _is_due(self):
            return agg(self, *args, **kwargs)
        return args[0] if args else next(v for v in kwargs.values() if isinstance(v, Tensor))

    return _agg


class Aggregation:
    """A way to combine the ranks' gradients or weights. A subclass writes `_agg` or `_agg_bucket`.

    The base class walks the model, packs it, fills in missing gradients, keeps the state and
    writes the result back. Strategies in its attributes, lists and dicts are its children.

    Args:
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        group: the process group. None is the default group, or for a child its parent's.

    Attributes:
        ops: the ops that the strategy can honour.
        target: `"grads"` or `"weights"`, if it suits only one.
        neighbors_only: it never waits for all ranks, so the base class does not either.
        period: calls per exchange. The first call exchanges, and those between return at once.
        warmup: calls before it works as it will from then on, which measurements let pass.
        claims: what `aggbench check` verifies, out of `exact`, `unbiased`, `tracks_mean`,
            `agrees`, `consensus` and `agrees_eventually`.
        _agg_elementwise: it has no state and treats each element alike, at any scale. It then
            gets DDP's own buckets, and gradients with the loss scale still on them.
        _agg_buffers_apart: module buffers never share a bucket with parameters.
        _agg_ignores_shapes: it works as well on a flat piece of a layer as on the layer, so a
            host's ranks may each give it one.
        _agg_hosts: its children run between these `Hosts`.
        _agg_fragments: after the first call, so many parts of the model take turns within the
            period, which it divides. The last one's turn is at the period's end.
        _agg_delay: it also gets each bucket so many calls before its turn; see `bucket.due_in`.
        _agg_needs_plain_sgd: its result is signs, which are the whole update.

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
    _agg_elementwise: bool = False
    _agg_buffers_apart: bool = False
    _agg_ignores_shapes: bool = False
    _agg_hosts: Hosts | None = None
    _agg_fragments: int = 1
    _agg_delay: int = 0
    _agg_needs_plain_sgd: bool = False

    use_cuda: bool = False
    group: dist.ProcessGroup | None = None

    _agg_driver: Driver
    __world_size: int | None = None
    __rank: int | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here rather than in __init__, which a subclass may never call.
        self = super().__new__(cls)
        vars(self)["_agg_driver"] = Driver()
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy, which a subclass may change. A child takes its parent's group again."""
        state = vars(self) | {"_agg_driver": copy.deepcopy(self._agg_driver)}
        is_inherited = self.group is not None and self.group is self._agg_driver.inherited_group
        return state | {"group": None} if is_inherited else state

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        owner = next(each for each in cls.__mro__ if "_agg" in vars(each))
        is_new = owner is cls or not issubclass(owner, Aggregation)  # Its own, or a mixin's.
        if is_new and inspect.isfunction(agg := vars(owner)["_agg"]):
            cls._agg = _as_child(agg)  # type: ignore[method-assign]

    def __init__(self, use_cuda: bool = False, *, group: dist.ProcessGroup | None = None) -> None:
        if use_cuda:
            cuda_device()
        self.use_cuda, self.group = use_cuda, group

    def _agg(self, data: Tensor, op: str, denom: float | None = None) -> Tensor:
        """Return the aggregate of `data` over the ranks. `data` may be changed in place.

        By layer it has the parameter's shape; otherwise it is flat. `op` is as the caller spelled
        it, and `denom` is the divisor of `custom_avg`. This version runs `_agg_bucket` on `data`.
        """
        if (outer := running.get()) is not None:
            PendingExchange(
                outer, self.__run_on(data, "_agg_bucket", op, denom, async_op=False)
            ).finish()
        elif data.numel():
            _ops.require(type(self).__name__, self.ops, op, denom)
            with default_group.group_of_one():
                call = Call(self, self._agg_driver.states["grads"], op, denom, level="_agg_bucket")
                call.start(Layers.of(data), Layers.store)
                call.finish()
        return data

    def _agg_bucket(self, bucket: Bucket, op: str) -> Any:
        """The level below `_agg`: aggregate a bucket's layers where they lie.

        Change them in place, or return a tensor shaped like `bucket.flat()`. `op` is one of
        `avg`, `sum`, `min`, `max` and `custom_avg`. As a generator it may yield the handle of a
        collective, or a list of them, and goes on when they have ended. All ranks must yield
        their first handle at the same point, since the next bucket starts there.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define _agg(self, data, op, denom) or _agg_bucket"
        )

    def _agg_async(
        self, data: Tensor | Bucket, op: str, denom: float | None = None
    ) -> Generator[Any, None, None]:
        """Aggregate a tensor, or a parent's bucket, in place: `yield from child._agg_async(…)`."""
        return self.__run_on(data, overrides.level(self), op, denom, async_op=True)

    def __run_on(
        self, data: Tensor | Bucket, level: str, op: str, denom: Any, async_op: bool
    ) -> Generator[Any, None, None]:
        if isinstance(data, Bucket):
            bucket, denom = data._for(self), data.denom if denom is None else denom
        elif data.numel():
            bucket = self.bucket._for(self, data)
        else:
            return
        _ops.require(type(self).__name__, self.ops, op, denom)
        if bucket._call.is_due(self, bucket._names[0], direct=not async_op):
            self._agg_expect()
            bucket.denom, bucket.async_op = denom, bucket.async_op and async_op
            result = yield from driver.run(self, level, bucket, op)
            if isinstance(data, Bucket):
                bucket._layers.replace(result)
                data._return_layers()
            else:
                bucket._layers.store(result)

    @property
    def bucket(self) -> Bucket:
        """Inside `_agg`: the names and shapes of what is in `data`, and this strategy's state."""
        if (bucket := running.get()) is None:
            raise AttributeError("self.bucket exists only inside _agg, during a call on a model")
        return (
            bucket if bucket._child is None and bucket._call.strategy is self else bucket._for(self)
        )

    def _agg_partition(self, names: Sequence[str]) -> Sequence[Hashable] | None:
        """Return a key for each of a model's tensors. Those whose keys differ share no bucket."""
        return None

    def _agg_check(self, world_size: int, names: Sequence[str] | None) -> None:
        """Raise `ValueError` if the strategy cannot run there. Commands ask before ranks start.

        `names` are those of the model's parameters, if they are known.
        """

    def _agg_options(self) -> Mapping[str, Any]:
        """Return the options that give the state its meaning. One saved with others is refused."""
        return {}

    def _agg_expect(self, *, world_size: int | None = None, rank: int | None = None) -> None:
        """Raise, now or in any later call, unless the group has this size and this rank."""
        if world_size is not None:
            self.__world_size = whole_number("world_size", world_size, 1)
        if rank is not None:
            self.__rank = whole_number("rank", rank, 0)
        size, rank = self.__world_size, self.__rank
        if (size, rank) == (None, None) or (actual := self.__own_rank()) in (None, -1):
            return
        if rank not in (None, actual):
            raise InputError(
                f"rank is {rank}, but this is rank {actual} of the group: leave it out"
            )
        if size not in (None, actual := dist.get_world_size(self.group)):
            raise InputError(f"world_size is {size}, but the group's is {actual}: leave it out")

    def _agg_wait(self) -> None:
        """End the exchanges that `bucket.defer` has left in flight, its children's too."""
        self._agg_driver.wait()
        for child in self._agg_driver.children_of(self).held:
            if (strategy := child.strategy()) is not None:
                strategy._agg_driver.wait()

    def agg_grad(
        self, by_layer: bool = False, *, bucket_mb: float | None = None, scaler: Any = None
    ) -> Aggregate:
        """A function `(model, op="avg", denom=None)` that aggregates the model's gradients.

        Args:
            by_layer: aggregate tensor by tensor rather than the whole model packed.
            bucket_mb: pack layers into buckets of about this many MiB instead.
            scaler: the loop's `GradScaler`, so that state is kept in unscaled units.
        """
        if by_layer in (True, False, None) and workers.are_hosts(self):
            return workers.GradientMean(self, by_layer=by_layer, bucket_mb=bucket_mb)
        method = self._agg_gradients_by_layer if by_layer else self._agg_gradients_by_model
        return self.__bind(by_layer, method, "grads", Options(bucket_mb, scaler=scaler))

    def agg_model(
        self, by_layer: bool = False, *, bucket_mb: float | None = None, buffers: bool = False
    ) -> Aggregate:
        """As `agg_grad`, for the weights. With `buffers`, module buffers are aggregated too."""
        self._agg_driver.has_bound_weights = True
        method = self._agg_weights_by_layer if by_layer else self._agg_weights_by_model
        return self.__bind(by_layer, method, "weights", Options(bucket_mb, buffers=buffers))

    def _agg_gradients_by_layer(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        self.__aggregate("grads", True, model, op, denom)

    def _agg_gradients_by_model(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        self.__aggregate("grads", False, model, op, denom)

    def _agg_weights_by_layer(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        self.__aggregate("weights", True, model, op, denom)

    def _agg_weights_by_model(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        self.__aggregate("weights", False, model, op, denom)

    def __bind(self, by_layer: object, method: Any, target: str, options: Options) -> Aggregate:
        if by_layer not in (True, False, None):
            name = "agg_grad" if target == "grads" else "agg_model"
            raise TypeError(
                f"by_layer must be true or false, not a {type(by_layer).__name__}. {name}() "
                f"returns the function that takes the model: call {name}()(model)"
            )
        self.__require_target(target)
        if options.bucket_mb is not None:
            number_in("bucket_mb", options.bucket_mb, "(0, inf)")
        return partial(_call, self, method, options)

    def __require_target(self, target: str) -> None:
        if self.target not in (None, target):
            other = "agg_grad" if self.target == "grads" else "agg_model"
            raise InputError(f"{type(self).__name__} aggregates only {self.target}: use {other}()")

    def __aggregate(
        self, target: str, by_layer: bool, model: nn.Module, op: str, denom: Any
    ) -> None:
        # As in `_call`, since the four methods may be called directly.
        self.__require_target(target)
        _ops.require(type(self).__name__, self.ops, op, denom)
        with default_group.group_of_one(), observer.aggregating(self, model):
            self._agg_driver.aggregate(self, unwrap(model), target, by_layer, op, denom)

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, with its children's. Each rank saves and loads its own.

        An exchange that is in flight is ended first.
        """
        return checkpoint.save(self, self.__own_rank())

    def __own_rank(self) -> int | None:
        with suppress(ValueError):  # Its group may have been destroyed.
            return dist.get_rank(self.group) if default_group.exists() else None
        return None

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a saved state. The next call checks it against the model and the other ranks."""
        checkpoint.load(self, state_dict, self.__own_rank())


@torch_private.never_compiled
def _call(
    strategy: Aggregation,
    method: Any,
    options: Options,
    model: nn.Module,
    op: str = "avg",
    denom: Any = None,
) -> Any:
    """What `agg_grad` and `agg_model` return. `method` may be a subclass's."""
    _ops.require(type(strategy).__name__, strategy.ops, op, denom)
    own = strategy._agg_driver
    children.pass_group_down(strategy, own.children_of(strategy).held)
    outer, own.options = own.options, options
    try:
        with default_group.group_of_one(), observer.aggregating(strategy, model):
            return method(model, op, denom)
    finally:
        own.options = outer
