"""What a strategy is given to work on."""

import copy
import weakref
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from aggbench import torch_private
from aggbench.aggregators import ops
from aggbench.aggregators.children import Child
from aggbench.aggregators.pending import DeferredExchange
from aggbench.aggregators.state import section
from aggbench.backend.default_group import resolve
from aggbench.errors import InputError, whole_number
from aggbench.kernels import dense, flags
from aggbench.kernels.flags import Flag
from aggbench.packing.layers import Layers

if TYPE_CHECKING:
    from aggbench.aggregators.driver import Call


def _count(state: "weakref.ref[Any]", step: int) -> int:
    if (alive := state()) is not None:
        alive.step_matters = True
    return step


class Bucket:
    """Some of a model's gradients or weights, all of one dtype, during one call of a strategy.

    A strategy never makes one. `_agg_bucket` is given it, and `_agg` finds it in `self.bucket`.

    Attributes:
        names: the parameters, in the order in which they are packed.
        shapes: their shapes. A complex parameter has a last dimension of 2.
        group: the process group of the strategy that has the bucket.
        denom: the divisor of the op `custom_avg`.
        async_op: whether there is other work to do while a collective travels. Pass it on to
            `torch.distributed`, and yield what that returns.

    Examples:
        >>> import aggbench, torch
        >>> class Smoothed(aggbench.Aggregation):
        ...     def _agg_bucket(self, bucket, op):
        ...         yield from aggbench.exchanges.exact(bucket, op)
        ...         mean = bucket.state_tensor("mean")
        ...         bucket.add_to(mean, scale=0.5, keep=0.5)
        ...         bucket.add_from(mean, keep=0)
        ...         print(bucket.step, bucket.names, bucket.layers)
        >>> model, aggregate = torch.nn.Linear(1, 1), Smoothed().agg_grad()
        >>> for _ in range(2):
        ...     model.weight.grad, model.bias.grad = torch.tensor([[8.0]]), torch.tensor([4.0])
        ...     aggregate(model)
        0 ('weight', 'bias') [tensor([[4.]]), tensor([2.])]
        1 ('weight', 'bias') [tensor([[6.]]), tensor([3.])]
    """

    def __init__(self, call: "Call", layers: Layers) -> None:
        self.names, self.shapes = layers.pack.names, layers.pack.shapes
        self.group, self.denom, self.async_op = call.group, call.denom, call.async_op
        # A child may get other `_layers`, and still has its state with the model's `_pack`.
        self._call, self._layers, self._pack = call, layers, layers.pack
        self._names = self.names  # Of `_pack`'s parameters. A shard's pack has other keys.
        self._child: Child | None = None
        self._state: dict[Any, Any] | None = None
        self._lent: list[Tensor] | None = None

    def _for(self, strategy: Any, data: Tensor | None = None) -> "Bucket":
        """The bucket as another strategy of the call sees it, with `data` if it gets that."""
        bucket = copy.copy(self)
        bucket._child, bucket._state, bucket._lent = self._call.child(strategy), None, None
        bucket.group = resolve(strategy.group)
        if data is not None:
            bucket._layers = Layers.of(data)
            bucket.names, bucket.shapes = self._names, self._pack.shapes
            if not bucket._is_whole():
                bucket.names, bucket.shapes = bucket.names[:1], bucket._layers.pack.shapes
        return bucket

    def _shard(self, layers: Layers, positions: list[int]) -> "Bucket":
        """A bucket with parts of the layers at some positions, and with state of its own."""
        shard = copy.copy(self)
        shard._layers, shard._state, shard._lent = layers, None, None
        shard.names, shard.shapes = tuple(self.names[i] for i in positions), layers.pack.shapes
        if self._is_whole():
            shard._pack, shard._names = layers.pack, shard.names
        return shard

    @property
    def _strategy(self) -> Any:
        """The one that has the bucket."""
        return self._child.strategy() if self._child else self._call.strategy

    def _return_layers(self) -> None:
        """After a child or an exchange has packed them, `layers` that were fetched still hold."""
        if self._lent is not None:
            self._layers.move_to(self._lent)

    def _seed_name(self) -> str:
        """Children of one class would draw alike, so all but the first have their place in it."""
        if self._child is None or self._call.children.is_first_of_class(self._child):
            return self._pack.names[0]
        return f"{self._child.path} {self._pack.names[0]}"

    def _is_whole(self) -> bool:
        return (
            self._layers.pack is self._pack
            or self._layers.pack.shape.numel() == self._pack.shape.numel()
        )

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the layers. Integer buffers come as float64."""
        return self._layers.pack.dtype

    @property
    def holds_buffers(self) -> bool:
        """Whether it has module buffers alone, and no parameter."""
        return self._pack.only_buffers

    @property
    def replaced(self) -> list[bool]:
        """For each layer, whether this rank's weights were replaced since the strategy last had it.

        It is kept for a strategy with state, and notices `load_state_dict` on the model.
        """
        call, delay = self._call, self._strategy._agg_delay
        since = delay if delay and not self.due_in else call.period_of(self._child) - delay
        last = call.index - since
        return [call.state.replaced.get(name, last) > last for name in self.names]

    @property
    def due_in(self) -> int:
        """The calls until its turn: 0, or the strategy's `_agg_delay` when it comes early."""
        return self._call.due_in(self._strategy, self._names[0]) or 0

    @property
    def layers(self) -> list[Tensor]:
        """Each layer, contiguous, to read or to change in place. Most lie where they did."""
        tensors = self._lent = self._layers.tensors()
        return [*tensors] if self._layers.pack.shapes == self.shapes else self.split(tensors[0])

    def flat(self) -> Tensor:
        """All layers in one tensor, to read or to change in place.

        Several layers are copied for that, once. After it, fetch `layers` again: they are views.

        Returns:
            A flat tensor; by layer, one in the layer's shape.
        """
        self._lent = None
        return self._layers.flat()

    def output(self) -> Tensor:
        """A tensor for `_agg_bucket` to fill and return.

        Returns:
            A tensor shaped like `flat()`, in float32 or wider. It is not cleared, and it may be the
                layers' own memory.
        """
        if self.dtype in (torch.float32, torch.float64):
            return self._layers.output()
        return self._layers.pack.scratch("output", self._layers.pack.shape, torch.float32)

    def scratch(self, key: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A workspace that is allocated once, and is not part of the state.

        Args:
            key: tells this strategy's workspaces apart.
            shape: its shape.
            dtype: its dtype.

        Returns:
            A tensor on the layers' device, which is not cleared.
        """
        return self._layers.pack.scratch((self._child and self._child.path, key), shape, dtype)

    def split(self, flat: Tensor) -> list[Tensor]:
        """Cut a tensor of the bucket's size into layers.

        Args:
            flat: a contiguous tensor on the layers' device.

        Returns:
            A view of it for each layer, in the layer's shape.
        """
        return (self._pack if self._is_whole() else self._layers.pack).split(self._checked(flat))

    def _checked(self, flat: Tensor) -> Tensor:
        size, device = self._layers.pack.shape.numel(), self._layers.pack.device
        if flat.numel() != size or flat.device != device or not flat.is_contiguous():
            raise InputError(
                f"a tensor of shape {list(flat.shape)} on {flat.device} does not fit the bucket: "
                f"pass a contiguous one of {size} elements on {device}"
            )
        return flat

    def add_to(self, target: Tensor, scale: float = 1, keep: float = 1) -> Flag:
        """Set target = keep · target + scale · layers, with no packing copy.

        Args:
            target: a contiguous tensor of the bucket's size, such as a `state_tensor`.
            scale: multiplies the layers.
            keep: multiplies what `target` held. 0 overwrites it.

        Returns:
            Whether `target` is finite now, as a bool, or on a GPU as a tensor of one.
        """
        layers, target = self._layers.tensors(), self._checked(target)
        if scale == 1:
            return dense.accumulate(target, layers, float(keep))
        if keep:
            target = target if keep == 1 else target.mul_(keep)
            torch_private.foreach_add_(dense.parts(target, layers), layers, alpha=scale)
        else:
            dense.accumulate(target, layers, 0.0)  # The target may be the layers' own memory.
            target.mul_(scale)
        return flags.is_finite(target)

    def add_from(self, source: Tensor, scale: float = 1, keep: float = 1) -> None:
        """Set layers = keep · layers + scale · source, with no packing copy.

        Args:
            source: a contiguous tensor of the bucket's size.
            scale: multiplies the source.
            keep: multiplies what the layers held. 0 overwrites them.
        """
        layers, source = self._layers.tensors(), self._checked(source).view(-1)
        if not keep:
            return dense.weighted_sum(layers, [source], [scale])
        if keep != 1:
            torch_private.foreach_mul_(layers, keep)
        torch_private.foreach_add_(layers, dense.parts(source, layers), alpha=scale)

    def divisor(self, op: str) -> float:
        """What an op divides the ranks' sum by.

        Args:
            op: the op, or its alias.

        Returns:
            The number of ranks for `avg`, `denom` for `custom_avg`, and otherwise 1.
        """
        return ops.divisor(ops.canonical(op), self.denom, self.group.size())

    @property
    def step(self) -> int:
        """The number of exchanges before this one. Seed a `torch.Generator` with it."""
        return self._read_step()

    @property
    def _read_step(self) -> Callable[[], int]:
        """A function that gives `step`, for a codec's state, which must not keep layers alive."""
        call, child = self._call, self._child
        stride = call.period_of(child) // call.strategy.period if child else 1
        return partial(_count, weakref.ref(call.state), call.step // stride)

    @property
    def state(self) -> dict[Any, Any]:
        """A dict that persists from call to call, and goes into `state_dict`.

        It may hold tensors, numbers, strings, and lists and dicts of them. Gradients and weights
        have separate state.

        A tensor shaped like `flat()` belongs to the parameters. It survives a change of layout or
        an unfrozen layer, with zeros for the newcomer. All else belongs to this bucket, and loading
        it into another layout raises. When a gradient appears, or goes missing on all ranks, the
        model is packed anew and a new bucket starts without such state. So fetch each item with
        `setdefault`.
        """
        if self._state is None:
            self._state = section(self._own_state(), self._child)
        return self._state

    @property
    def layer_states(self) -> list[dict[Any, Any]]:
        """A dict for each layer, for state of any shape that follows the layer into any bucket."""
        self._own_state()
        self._require_whole()
        state = self._call.state
        return [section(state.of_layer(key), self._child, "/") for key in self._pack.names]

    def state_tensor(self, key: str, *, offload: bool = False) -> Tensor:
        """State with one number for each element, such as a residual. It starts as zeros.

        Args:
            key: its key in `state`.
            offload: keep it in the host's memory, which is pinned for layers on a GPU.

        Returns:
            `state[key]`, shaped like `flat()` and in float32 or wider.
        """
        self._require_whole()
        pack, state = self._layers.pack, self.state
        dtype, device = torch.promote_types(pack.dtype, torch.float32), pack.device
        device = torch.device("cpu") if offload else device
        if key not in state:
            with torch.inference_mode(False):
                state[key] = torch.zeros(self._pack.shape, dtype=dtype, device=device)
        if (kept := state[key]).dtype != dtype or kept.device != device:
            state[key] = kept = kept.to(device, dtype)
        if offload and pack.device.type == "cuda":
            state[key] = kept = kept.pin_memory()
        return kept if kept.shape == pack.shape else kept.view(pack.shape)

    def _own_state(self) -> dict[Any, Any]:
        if self._child and self._call.children.is_ambiguous(self._child):
            raise InputError(
                f"two strategies of the class {self._child.key[1:-1]} would share one state: hold "
                "each in an attribute, a list or a dict of the strategy that calls it"
            )
        return self._call.state.of(self._pack)

    def _require_whole(self) -> None:
        if not self._is_whole():
            raise InputError(
                f"{type(self._strategy).__name__} keeps state for the whole bucket: give its _agg "
                "all of data, not a part"
            )

    def defer(self, work: Any, calls: int = 1) -> None:
        """Let an exchange go on after this call, and have it ended before a later one.

        It must read and write tensors of `state` only, since the layers go back to the model. Leave
        those tensors alone until it is due: a checkpoint then ends it early and resumes exactly.
        `examples/delayed.py` is an all-reduce that is one step late.

        `run` ends it within each timed step, so only `train` and `predict` show what a delay hides.
        Each explicit call begins with a small control message. On an emulated link, and on a group
        with NCCL alone, that message waits for the transfer whatever `calls` is, unless the
        strategy has a `period` or is `neighbors_only`.

        Args:
            work: the handle of a collective, a list of them, or a generator that yields them. A
                generator runs now up to its first handle. If it yields again, it must do so on all
                ranks, and they must call `state_dict()` at the same step. From its second use on,
                its rounds share the calls equally.
            calls: it has ended when the strategy gets this bucket so many calls from now.
        """
        state, calls = self._call.state, whole_number("calls", calls, 1)
        self._own_state()
        self.async_op, state.delay = True, max(state.delay, calls)
        steps = work if isinstance(work, Generator) else iter([work])
        task = DeferredExchange(self, steps, calls)
        state.deferred.setdefault(self._pack, []).append(task)
