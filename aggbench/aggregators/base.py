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
    """The base class of all strategies: a way to combine the ranks' gradients or weights.

    A user calls `agg_grad` or `agg_model`. A subclass writes `_agg` or `_agg_bucket`, and declares
    what it is with the attributes below. Its constructor's arguments become the options of its
    spec. The base class walks the model, packs it, fills in missing gradients, keeps the state and
    writes the result back.

    **What holds for every strategy.**

    - Parameters keep their identity, storage, dtype, device and memory format. Gradients keep their
      dtype, shape and memory format, but may become views of a buffer that the next call reuses.
      Strides, and torch's default device and dtype, change no result.
    - A gradient that is `None` on every rank stays `None`. One that is `None` on some counts as
      zeros. A sparse gradient travels dense, and comes back sparse with the rows that are not zero.
      Sparse parameters are refused.
    - Ranks whose models differ all raise, naming the parameter, and so do ranks that are out of
      step. This check and the missing gradients take one all-reduce a call, of 16 bytes and a byte
      for each tensor. The first call sends 4 KiB, and makes a second exchange if the model has more
      than 4,096 tensors.
    - Neighbour-only and periodic strategies compare models in their first call only, and give zeros
      to any parameter that requires a gradient and has none. Freeze a parameter on all ranks in the
      same step, since they then compare again.
    - A frozen weight that all ranks share stays bit for bit. If some weights are frozen from the
      first call on, frozen ones are not sent, unless the strategy is neighbour-only. Otherwise they
      are sent, and the result is ignored.
    - Of an FSDP2 model, a strategy gets this rank's shards.
    - With no process group, a call acts as on a group of one, in any number of threads.
    - A strategy without state may serve several models. One with state raises on a second.

    **Children.** A strategy in an attribute, or in lists, tuples and dicts there at any depth, is a
    child. Call it as `child._agg(data, op)` or `yield from child._agg_async(bucket, op)`.

    - Each has its own state, which is saved with its parent's under its place, such as `stages[0]`.
      One that keeps state must be given all of `data`.
    - One without a group takes its parent's, and stays on it. One with a group keeps it.
    - One with a `period` exchanges only in calls that are a multiple of it, and leaves its data as
      it is in the others. If you call its `_agg` in some calls only, it exchanges in each of them.
      `run` and `check` allow for every child's `period` and `warmup`.
    - One with fragments or a delay must be reached in all calls in which it is due, or its parent
      is refused.

    Args:
        use_cuda: communicate CUDA tensors even if the model is on the CPU.
        group: the process group, to which ranks are relative. None is the default group, or for a
            child its parent's.

    Attributes:
        ops: the ops that the strategy can honour, by default all five. The others are refused
            before anything is sent.
        target: `"grads"` or `"weights"`, if it suits only one.
        neighbors_only: it never waits for all ranks, so the base class does not either.
        period: calls per exchange. The first call exchanges, and those between return at once.
        warmup: calls before it works as it will from then on, which `run` and `check` let pass.
        claims: what `aggbench check` verifies, out of `exact`, `unbiased`, `tracks_mean`, `agrees`,
            `consensus` and `agrees_eventually`; see `aggbench.testing.check`.
        group: the process group. Pass it to every call of `torch.distributed`.
        use_cuda: as it was given to the constructor.
        _agg_elementwise: it has no state and treats each element alike, at any scale. It then gets
            DDP's own buckets, and gradients with the loss scale still on them. A subclass with its
            own `_agg` or `_agg_bucket` does not inherit this.
        _agg_buffers_apart: module buffers never share a bucket with parameters.
        _agg_ignores_shapes: it works as well on a flat piece of a layer as on the layer. Under
            `hierarchical`, each of a host's ranks then gets an equal piece of every layer, which
            spreads the work evenly. A subclass with its own `_agg` or `_agg_bucket` does not
            inherit this.
        _agg_hosts: its children run between these `Hosts`.
        _agg_fragments: after the first call, so many parts of the model take turns within the
            period, which it divides. The last one's turn is at the period's end.
        _agg_delay: it also gets each bucket so many calls before its turn; see `bucket.due_in`.
        _agg_needs_plain_sgd: its result is signs, which are the whole update, as for `demo`.
            `train` sets up SGD with no momentum, and other loops are warned.

    Examples:
        >>> import aggbench, torch
        >>> import torch.distributed as dist
        >>> class ClippedMean(aggbench.Aggregation):
        ...     ops = ("avg",)
        ...
        ...     def _agg(self, data, op, denom=None):
        ...         dist.all_reduce(data.clamp_(-2, 2), group=self.group)
        ...         return data / dist.get_world_size(self.group)
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> ClippedMean().agg_grad()(model, op="avg")
        >>> model.weight.grad
        tensor([[ 1., -2.,  2.,  2.]])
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
        """Aggregate one tensor over the ranks: the method that most strategies override.

        Communicate with plain `torch.distributed` on `self.group`, and keep state in `self.bucket`.
        The base class's version runs `_agg_bucket` on `data`.

        Args:
            data: this rank's values, contiguous and real. By layer it has the parameter's shape;
                otherwise it is flat. It may be changed in place. Its memory is reused, so copy what
                you keep.
            op: one of `ops`, as the caller spelled it, so it may be an alias.
            denom: the divisor of `custom_avg`.

        Returns:
            The aggregate, shaped like `data`.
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
        """Aggregate a bucket's layers where they lie: override this in place of `_agg` to go
        faster.

        As a generator it may yield the handle of a collective, or a list of them, and goes on when
        they have ended. The next bucket starts at the first yield, so all ranks must make it at the
        same point; a rank with nothing to wait for there yields `[]`. Two buckets may be under way
        at once, so keep nothing of a bucket's on `self`.

        A subclass of a built-in gets its work by `yield from super()._agg_bucket(bucket, op)`, and
        must return what that returns.

        Args:
            bucket: the layers, and this strategy's state for them.
            op: `avg`, `sum`, `min`, `max` or `custom_avg`, and never an alias.

        Returns:
            None if it changed the layers in place, or else a tensor shaped like `bucket.flat()`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define _agg(self, data, op, denom) or _agg_bucket"
        )

    def _agg_async(
        self, data: Tensor | Bucket, op: str, denom: float | None = None
    ) -> Generator[Any, None, None]:
        """Run this strategy as a child, in place: `yield from child._agg_async(bucket, op)`.

        Args:
            data: the parent's bucket, or a tensor.
            op: one of the child's `ops`.
            denom: the divisor of `custom_avg`; by default the bucket's.

        Returns:
            A generator of the handles to wait for.
        """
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
        """Override this to keep some of a model's tensors out of each other's buckets.

        Args:
            names: the names of the model's tensors.

        Returns:
            A key for each, or None. Tensors whose keys differ share no bucket.
        """
        return None

    def _agg_check(self, world_size: int, names: Sequence[str] | None) -> None:
        """Override this to refuse a job, by `ValueError`, before a command starts any rank.

        Args:
            world_size: the number of ranks that it would run on.
            names: the names of the model's parameters, or None if they are not known.
        """

    def _agg_options(self) -> Mapping[str, Any]:
        """Override this to name the options that give the strategy's state its meaning.

        Returns:
            The options by name. A state that was saved with other values is refused.
        """
        return {}

    def _agg_expect(self, *, world_size: int | None = None, rank: int | None = None) -> None:
        """Raise, now or in any later call, unless the group is as a constructor was told.

        Args:
            world_size: the size that the group must have, or None for any.
            rank: the rank that this process must have in it, or None for any.
        """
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
        """Make the function that aggregates a model's gradients in place, after `backward`.

        By default the model is packed into one flat tensor for each dtype and device.

        Args:
            by_layer: aggregate tensor by tensor instead.
            bucket_mb: pack layers into buckets of about this many MiB instead.
            scaler: the loop's `GradScaler`, so that state is kept in unscaled units. Aggregate
                before `unscale_`: the scaler skips a step only on ranks that see the overflow.

        Returns:
            A function `(model, op="avg", denom=None)`. The ops are `avg`, `sum`, `min`, `max` and
                `custom_avg`, which is the sum divided by `denom`. One that the strategy cannot
                honour raises `ValueError` before anything is sent.
        """
        if by_layer in (True, False, None) and workers.are_hosts(self):
            return workers.GradientMean(self, by_layer=by_layer, bucket_mb=bucket_mb)
        method = self._agg_gradients_by_layer if by_layer else self._agg_gradients_by_model
        return self.__bind(by_layer, method, "grads", Options(bucket_mb, scaler=scaler))

    def agg_model(
        self, by_layer: bool = False, *, bucket_mb: float | None = None, buffers: bool = False
    ) -> Aggregate:
        """Make the function that aggregates a model's weights in place, after the optimizer's step.

        Args:
            by_layer: aggregate tensor by tensor rather than the whole model packed.
            bucket_mb: pack layers into buckets of about this many MiB instead.
            buffers: aggregate module buffers too. Integer ones are rounded back, and sparse ones
                left alone. The built-ins never compress or extrapolate them.

        Returns:
            A function `(model, op="avg", denom=None)`, as for `agg_grad`.
        """
        self._agg_driver.has_bound_weights = True
        method = self._agg_weights_by_layer if by_layer else self._agg_weights_by_model
        return self.__bind(by_layer, method, "weights", Options(bucket_mb, buffers=buffers))

    def _agg_gradients_by_layer(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        """What `agg_grad(by_layer=True)` runs. Override it to work on the whole model.

        `partition` and `inner=` have no model to give, and refuse a class that overrides this or
        one of the three methods like it.

        Args:
            model: the module whose gradients are to be changed in place.
            op: as the caller spelled it.
            denom: the divisor of `custom_avg`.
        """
        self.__aggregate("grads", True, model, op, denom)

    def _agg_gradients_by_model(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        """What `agg_grad()` runs. `attach` refuses a class that overrides it.

        Args:
            model: the module whose gradients are to be changed in place.
            op: as the caller spelled it.
            denom: the divisor of `custom_avg`.
        """
        self.__aggregate("grads", False, model, op, denom)

    def _agg_weights_by_layer(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        """What `agg_model(by_layer=True)` runs. Override it to work on the whole model.

        Args:
            model: the module whose weights are to be changed in place.
            op: as the caller spelled it.
            denom: the divisor of `custom_avg`.
        """
        self.__aggregate("weights", True, model, op, denom)

    def _agg_weights_by_model(self, model: nn.Module, op: str = "avg", denom: Any = None) -> None:
        """What `agg_model()` runs. Override it to work on the whole model.

        Args:
            model: the module whose weights are to be changed in place.
            op: as the caller spelled it.
            denom: the divisor of `custom_avg`.
        """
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
        """Copy this rank's state, with its children's. Each rank saves and loads its own.

        It opens with `torch.load(weights_only=True)`, and a run that is resumed from it is
        bit-identical to one that never stopped. An exchange that is in flight is ended first. Only
        this form is kept from release to release: a pickle of the strategy is not.

        Format version 1 has `version`, `kind` (the nearest built-in class), `rank`, `made_by` (the
        classes and options of the strategy and of each child), and under each of `grads` and
        `weights`:

        | key | holds |
        | --- | --- |
        | `calls`, `steps` | the calls so far, and the exchanges among them |
        | `parameters` | by name, the state shaped like a parameter, such as `residual` |
        | `notes` | by name, `bucket.layer_states`, such as PowerSGD's query |
        | `buckets`, `layout` | other state, with its bucket's `names`, and the layout it needs |
        | `world_size` | the group's size |
        | `has_entries` | whether `parameters`, `notes` or `buckets` holds anything |
        | `shards`, `regions` | under `hierarchical` and FSDP2, the parameters' part it is for |
        | `replaced` | the weights that were replaced |
        | `frozen` | the signatures of frozen weights that all ranks share |
        | `leaves_out_frozen` | whether those are left out |
        | `called` | each periodic child's last call |

        `made_by` and the keys from `world_size` on are optional, and are left out where there is
        nothing to record. A child's state is a dict within each of these, under its place in its
        parent: `inner` or `stages[0]`, and in `notes` with a `/` before it. One that was saved
        under the name of its class is found too. A child that has been called on whole models has
        its `grads` and `weights` under a further key, `_agg_children`.

        Returns:
            A dict of tensors, numbers, strings, lists and dicts.
        """
        return checkpoint.save(self, self.__own_rank())

    def __own_rank(self) -> int | None:
        with suppress(ValueError):  # Its group may have been destroyed.
            return dist.get_rank(self.group) if default_group.exists() else None
        return None

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a saved state. The next call checks it against the model and the other ranks.

        The built-in strategies' state moves between layouts. For a state that does not fit:

        - Another built-in class, or another `partition` pattern, refuses it. Another class of
          yours, codec, feedback or child warns, since a class may have been renamed.
        - The next call raises if it is for another model, or if it belongs to buckets and is for
          another layout.
        - The next call raises on all ranks if only some have loaded, or if they loaded different
          steps, unless the strategy has no state.
        - Another rank's state gets a warning. Under `choco` and `pushsum`, the next call raises on
          all ranks.
        - Another number of ranks gets a warning, since the residuals no longer add up. `diloco`
          goes on, and `choco` and `pushsum` start anew from the ranks' weights.
        - With another topology, `choco` starts anew and `pushsum` goes on.
        - `torch.distributed.checkpoint` would drop its tensors when loading into a strategy that
          has not run, which is refused. Under one key for all ranks it takes each tensor from any
          one rank, which gets a warning. Use `aggbench.training.DistributedState`.

        Under `attach`, and with a neighbour-only or periodic strategy, the ranks compare their
        steps only in the first call after construction or after a load. If one rank alone loads
        another step in mid-run, it waits for the others until the group's timeout.

        Args:
            state_dict: what `state_dict()` returned on this rank.
        """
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
