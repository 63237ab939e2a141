"""An optimizer that aggregates."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from aggbench import comm, torch_private
from aggbench.aggregators import ops, registry
from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.driver import TARGETS
from aggbench.aggregators.schedule import usual_target
from aggbench.errors import InputError, choose
from aggbench.packing.model import unwrap
from aggbench.training.start import CommonStart


def require_in_model(parameters: list[Tensor], model: nn.Module) -> None:
    known = {*map(id, model.parameters())}
    if strays := [parameter for parameter in parameters if id(parameter) not in known]:
        raise InputError(
            f"the optimizer has a parameter of shape {list(strays[0].shape)} that is not in "
            "the model, so it would drift apart: put all that is trained in one module"
        )


class AggregatingOptimizer(torch.optim.Optimizer):
    """Wraps any optimizer: aggregates gradients before its step, or weights after it.

    Make it on all ranks at once, since it starts them from rank 0's weights and buffers.

    Args:
        optimizer: the optimizer of `model`'s parameters.
        agg: a strategy, or its spec.
        by_layer: aggregate tensor by tensor rather than the whole model packed.
        bucket_mb: pack layers into buckets of about this many MiB instead.
        target: `"grads"` or `"weights"`; by default, what the strategy is made for.
        scaler: the loop's `GradScaler`. Call `scaler.step` on this wrapper as usual.

    Example:
        optimizer = AggregatingOptimizer(torch.optim.SGD(model.parameters(), 0.1), model, "topk")
        loss.backward()
        optimizer.step()
    """

    # Makes a GradScaler call `step` even after an overflow, when a rank must still communicate.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module,
        agg: Aggregation | str,
        by_layer: bool = False,
        *,
        bucket_mb: float | None = None,
        op: str = "avg",
        target: str | None = None,
        scaler: Any = None,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"expected an optimizer and then a model, but got {type(optimizer).__name__} first"
            )
        self.optimizer, self.agg = optimizer, registry.create(agg)
        self._model, self._op = unwrap(model), op
        self._target = (
            usual_target(self.agg) if target is None else choose("target", target, TARGETS)
        )
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        ops.require(type(self.agg).__name__, self.agg.ops, op, 1)
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise InputError(
                "DDP aggregates gradients itself: pass the bare model, or use "
                "aggbench.training.attach"
            )
        for group in optimizer.param_groups:
            require_in_model(group["params"], self._model)
        layout: dict[str, Any] = {} if bucket_mb is None else {"bucket_mb": bucket_mb}
        if self._target == "weights":
            self._scaled = self._unscaled = self.agg.agg_model(by_layer, **layout)
        else:
            self._scaled = self.agg.agg_grad(by_layer, **layout, scaler=self._scaler)
            self._unscaled = self.agg.agg_grad(by_layer, **layout)
        self._aggregated = False
        self._watches: list[RemovableHandle] = []
        self._start = CommonStart(self._model, self.agg.group)

    def __getattr__(self, name: str) -> Any:
        """The parameter groups, state, defaults and hooks are the wrapped optimizer's."""
        if name in ("optimizer", "grad_scale", "found_inf"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"AggregatingOptimizer({type(self.agg).__name__}, {self.optimizer!r})"

    def _is_scaled(self) -> bool:
        return self._scaler is not None and not torch_private.has_unscaled(self._scaler, self)

    def _aggregate(self, denom: float | None) -> None:
        (self._scaled if self._is_scaled() else self._unscaled)(self._model, self._op, denom)

    @torch_private.never_compiled
    def _mark(self, aggregated: bool) -> None:
        """The mark lasts until the next backward pass, however the gradients are cleared."""
        self._aggregated = aggregated
        while self._watches:
            self._watches.pop().remove()
        for parameter in self._model.parameters() if aggregated else ():
            if parameter.requires_grad:
                self._watches.append(parameter.register_post_accumulate_grad_hook(self._unmark))

    def _unmark(self, _: Tensor) -> None:
        self._aggregated = False

    def aggregate(self, denom: float | None = None) -> None:
        """Aggregate the gradients now, as before clipping or `unscale_`, and not again in `step`.

        Under a strategy for weights it does nothing, so that one loop serves both kinds.
        """
        if self._target == "grads":
            self._aggregate(denom)
            self._mark(True)

    def step(self, closure: Callable[[], Any] | None = None, denom: float | None = None) -> Any:
        """One step of the wrapped optimizer. `denom` is the divisor of `custom_avg`."""
        under_scaler = hasattr(self, "found_inf")
        if under_scaler and self._scaler is None:
            raise InputError("a GradScaler is stepping this optimizer: pass it as scaler= as well")
        if self._scaler is not None and closure is not None:
            raise InputError(
                "a GradScaler cannot be used with a closure: call backward before step"
            )
        if self._scaler is not None and not under_scaler:
            return self._scaler.step(self, denom=denom)
        self._start.forget()
        waiting = self._target == "grads" and not self._aggregated
        self._mark(False)
        if self._target == "weights":
            ops.require(type(self.agg).__name__, self.agg.ops, self._op, denom)
        loss = None
        if closure is not None and self._target == "grads":
            loss = self._step_with(closure, denom)
        else:
            if waiting:
                self._aggregate(denom)
            if self._scaler is None or not self._overflowed():
                loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        if self._target == "weights":
            self._aggregate(denom)
        # A scheduler on the wrapped optimizer would take a skipped first step for a wrong order.
        vars(self.optimizer)["_opt_called"] = True
        return loss

    def _overflowed(self) -> bool:
        """Unscale, and replace what the scaler found before the aggregation."""
        assert self._scaler is not None
        here, flags = torch_private.find_overflows(self._scaler, self)
        found = torch.tensor(float(here))
        if self._target == "grads":
            found = comm.all_reduce(found, "max", group=self.agg.group)
        for flag in flags:
            flag.copy_(found)
        return bool(found)

    def _step_with(self, closure: Callable[[], Any], denom: float | None) -> Any:
        """The optimizer sees the ranks' joint loss, so that their line searches go alike."""
        losses = []

        def evaluate() -> Any:
            losses.append(loss := closure())
            self._aggregate(denom)
            if loss is None:
                return None
            size = comm.world_size(group=self.agg.group)
            total = comm.all_reduce(torch.as_tensor(loss), group=self.agg.group)
            return total / ops.divisor(ops.canonical(self._op), denom, size)

        self.optimizer.step(evaluate)
        return losses[0] if losses else None

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._mark(False)
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        try:
            require_in_model(self.param_groups[-1]["params"], self._model)
        except InputError:
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, with this rank's strategy state. Each rank saves its own."""
        extra = {"aggregation": self.agg.state_dict(), "weights_checksum": self._start.checksum()}
        return self.optimizer.state_dict() | extra

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state of a plain optimizer is accepted too.

        If this rank's saved weights were loaded before the wrapper was made, and so gave way to
        rank 0's, they are put back.
        """
        own = dict(state_dict)
        strategy, checksum = own.pop("aggregation", None), own.pop("weights_checksum", None)
        self.optimizer.load_state_dict(own)
        if strategy is not None:
            self.agg.load_state_dict(strategy)
        if checksum is not None:
            self._start.undo_if(checksum)
