"""An optimizer that aggregates."""

import inspect
import io
from collections.abc import Callable
from functools import partial, wraps
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from aggbench import comm, torch_private
from aggbench.aggregators import driver, ops, overrides, registry, schedule, workers
from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.driver import TARGETS
from aggbench.errors import InputError, choose
from aggbench.packing.model import unwrap
from aggbench.training import other_methods
from aggbench.training.aggregated import AggregatedGradients
from aggbench.training.ownership import Ownership, parameters_of, require_in_model
from aggbench.training.start import CommonStart

_OWN = ("optimizer", "grad_scale", "found_inf")
# What sharpness-aware optimizers call the two halves of their step.
_HALF_STEPS = ("first_step", "second_step", "ascent_step", "descent_step")
_CARRIED = "aggregation_of_rank_"


class AggregatingOptimizer(torch.optim.Optimizer):
    """Wraps any optimizer, to aggregate gradients before its step or weights after it.

    Make it on all ranks at once, since it starts them from rank 0's weights and buffers. After
    that, module buffers stay each rank's own.

    - Any other attribute is read, set and called on the wrapped optimizer. Step hooks are that
      optimizer's too, so they run before weights are aggregated.
    - A sharpness-aware optimizer's `first_step` and `second_step`, or `ascent_step` and
      `descent_step`, aggregate gradients as `step` does. Any other method raises if it changes
      weights by gradients that were not aggregated.
    - Aggregated gradients have no graph, so second-order optimizers do not work.
    - It warns of a gradient that no wrapper aggregates, and of a model that a trainer has put in
      DDP. To see that, `aggbench.training` registers one global module registration hook.
    - With a `GradScaler`, all ranks skip the same steps under a strategy for gradients. Under one
      for weights, a rank that skips still communicates. Residuals are kept in unscaled units. An
      overflow resets those of its bucket on every rank, since they have absorbed it.

    Args:
        optimizer: of all or some of `model`'s parameters. The others are left alone. For Muon
            beside AdamW, wrap each, with a strategy of its own.
        model: the model, which may be in FSDP2 but not in DDP.
        agg: a strategy, or its spec.
        by_layer: aggregate tensor by tensor rather than the whole model packed.
        bucket_mb: pack layers into buckets of about this many MiB instead.
        op: the reduction, such as `avg`, `sum` or `custom_avg`, if the strategy has it.
        target: `"grads"` or `"weights"`. By default, gossip and periodic strategies take weights.
        scaler: the loop's `GradScaler`. Call `scaler.step` on this wrapper as usual.

    Attributes:
        optimizer: the wrapped optimizer.
        agg: the strategy.

    Examples:
        `topk` applies the largest quarter of the gradient now, and holds back the rest.

        >>> import torch
        >>> from aggbench.training import AggregatingOptimizer
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=1.0)
        >>> optimizer = AggregatingOptimizer(sgd, model, "topk:ratio=0.25")
        >>> model(torch.tensor([1.0, 2.0, 3.0, 4.0])).backward()
        >>> optimizer.step()
        >>> model.weight.tolist()
        [[0.0, 0.0, 0.0, -4.0]]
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
            schedule.usual_target(self.agg) if target is None else choose("target", target, TARGETS)
        )
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        ops.require(type(self.agg).__name__, self.agg.ops, op, 1)
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise InputError(
                "DDP aggregates gradients itself: do not wrap the model in it, or use "
                "aggbench.training.attach, or under Trainer, Accelerate or Lightning, "
                "aggbench.integrations"
            )
        self._ownership = Ownership(optimizer, self._model, self.agg)
        layout: dict[str, Any] = {} if bucket_mb is None else {"bucket_mb": bucket_mb}
        self._within_host: workers.GradientMean | None = None
        if workers.are_hosts(self.agg):
            if self._target == "grads":
                raise InputError("this strategy aggregates weights between hosts: leave out target")
            self._within_host = workers.GradientMean(self.agg, by_layer=by_layer, **layout)
        if self._target == "weights":
            self._scaled = self._unscaled = self.agg.agg_model(by_layer, **layout)
        else:
            self._scaled = self.agg.agg_grad(by_layer, **layout, scaler=self._scaler)
            self._unscaled = self.agg.agg_grad(by_layer, **layout)
        self._aggregated = AggregatedGradients()
        self._zero_grad_arguments = len(inspect.signature(optimizer.zero_grad).parameters)
        self._start = CommonStart(self._model, self.agg.group, self._ownership.of_other_wrappers())

    def __getattr__(self, name: str) -> Any:
        """The parameter groups, state, defaults and hooks are the wrapped optimizer's."""
        if name in _OWN:
            raise AttributeError(name)
        found = getattr(self.optimizer, name)
        is_its_own = inspect.ismethod(found) and name[0] != "_" and name not in ("train", "eval")
        return wraps(found)(partial(self._call_its_own, found)) if is_its_own else found

    def __setattr__(self, name: str, value: Any) -> None:
        if self._owns(name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.optimizer, name, value)

    def __delattr__(self, name: str) -> None:
        if self._owns(name):
            object.__delattr__(self, name)
        else:
            delattr(self.optimizer, name)

    def _owns(self, name: str) -> bool:
        """A subclass's attribute, or a private one, stays unless the optimizer has it."""
        if (
            name in _OWN
            or name in vars(self)
            or hasattr(type(self), name)
            or "_start" not in vars(self)
        ):
            return True
        may_stay = name[0] == "_" or type(self) is not AggregatingOptimizer
        return may_stay and not hasattr(self.optimizer, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.optimizer)})

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "optimizer" in state:
            vars(self).update(state)
        else:
            self.optimizer.__setstate__(state)

    def __repr__(self) -> str:
        return f"AggregatingOptimizer({type(self.agg).__name__}, {self.optimizer!r})"

    def _is_scaled(self) -> bool:
        return self._scaler is not None and not torch_private.has_unscaled(self._scaler, self)

    def _shares_gradients(self) -> bool:
        """Under a strategy for weights, the ranks of a host may still be one worker."""
        within = self._within_host
        return self._target == "grads" or (within is not None and within.group() is not None)

    def _gradient_group(self) -> torch.distributed.ProcessGroup | None:
        return self.agg.group if self._within_host is None else self._within_host.group()

    @torch_private.never_compiled
    def _aggregate(self, denom: float | None, target: str = "grads") -> None:
        aggregate = self._scaled if self._is_scaled() else self._unscaled
        token = driver.selection.set((self._model, self._ownership.claim(self.optimizer)))
        try:
            if self._within_host is not None and target == "grads":
                self._within_host.average(self._model)
            else:
                aggregate(self._model, self._op, denom)
        finally:
            driver.selection.reset(token)

    def aggregate(self, denom: float | None = None) -> None:
        """Aggregate the gradients now, as before clipping or `unscale_`, and not again in `step`.

        They stay aggregated through any edit. They count as new after `backward` or `zero_grad`, or
        when the results of `autograd.grad` are put in their place.

        Under a strategy for weights it does nothing, so that one loop serves both kinds. Under
        `hierarchical` for weights, it averages within the host.

        Args:
            denom: the divisor of the op `custom_avg`.
        """
        if self._shares_gradients():
            self._aggregate(denom)
            self._aggregated.set(parameters_of(self.optimizer), [self._model, self.optimizer])

    def _is_waiting(self) -> bool:
        """Whether the gradients have yet to be aggregated for the step that follows."""
        waiting = self._shares_gradients() and not self._aggregated
        self._aggregated.clear()
        self._start.forget()
        return waiting

    def step(
        self, closure: Callable[[], Any] | None = None, denom: float | None = None, **options: Any
    ) -> Any:
        """Take one step of the wrapped optimizer, and aggregate before or after it.

        Args:
            closure: computes the loss and its gradients. Under a strategy for gradients, each
                evaluation is aggregated and the optimizer sees the joint loss, so L-BFGS works.
            denom: the divisor of the op `custom_avg`.
            **options: go to the wrapped optimizer's `step`.

        Returns:
            What the wrapped optimizer returns, which with a closure is this rank's own loss.
        """
        if torch_private.is_making_optimizer_state():
            return self.optimizer.step()
        under_scaler = hasattr(self, "found_inf")
        if under_scaler and self._scaler is None:
            raise InputError("a GradScaler is stepping this optimizer: pass it as scaler= as well")
        if self._scaler is not None and closure is not None:
            raise InputError(
                "a GradScaler cannot be used with a closure: call backward before step"
            )
        if self._scaler is not None and not under_scaler:
            return self._scaler.step(self, denom=denom, **options)
        waiting, loss = self._is_waiting(), None
        if self._target == "weights":
            ops.require(type(self.agg).__name__, self.agg.ops, self._op, denom)
            if (trackers := self.agg._agg_driver.trackers) is not None:
                trackers[1].before_step()
        if closure is not None and self._shares_gradients():
            loss = self._step_with(closure, denom, options)
        else:
            if waiting:
                self._aggregate(denom)
            if self._scaler is None or not self._overflowed():
                loss = self.optimizer.step(*([] if closure is None else [closure]), **options)
        if self._target == "weights":
            self._aggregate(denom, "weights")
        # A scheduler on the wrapped optimizer would take a skipped first step for a wrong order.
        vars(self.optimizer)["_opt_called"] = True
        return loss

    def _call_its_own(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A method that only the wrapped optimizer has must not step on one rank's gradients."""
        name = method.__name__
        if name in _HALF_STEPS and self._target == "grads" and self._scaler is None:
            if self._is_waiting():
                self._aggregate(None)
            return method(*args, **kwargs)
        is_aggregated = self._target == "grads" and self._aggregated
        if comm.world_size(group=self.agg.group) == 1 or is_aggregated:
            return method(*args, **kwargs)
        bound = partial(method, *args, **kwargs)
        result, has_stepped = other_methods.call(bound, parameters_of(self.optimizer))
        if not has_stepped:
            return result
        remedy = "call aggregate() before it" if self._target == "grads" else "call step instead"
        raise InputError(
            f"{type(self.optimizer).__name__}.{name} has changed the weights with no aggregation, "
            f"so the ranks would drift apart: {remedy}"
        )

    def _overflowed(self) -> bool:
        """Unscale, and replace what the scaler found before the aggregation."""
        assert self._scaler is not None
        here, flags = torch_private.find_overflows(self._scaler, self)
        found = torch.tensor(float(here), device="cpu")
        if self._shares_gradients():
            found = comm.all_reduce(found, "max", group=self._gradient_group())
        for flag in flags:
            flag.copy_(found)
        return bool(found)

    def _step_with(
        self, closure: Callable[[], Any], denom: float | None, options: dict[str, Any]
    ) -> Any:
        """The optimizer sees the ranks' joint loss, so that their line searches go alike."""
        losses: list[tuple[Any, Any]] = []

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            own = joint = closure(*args, **kwargs)
            if self._is_waiting():
                self._aggregate(denom)
            if isinstance(own, Tensor | Real):
                group, op = self._gradient_group(), "avg" if self._within_host else self._op
                total, size = comm.all_reduce(own, group=group), comm.world_size(group=group)
                joint = total / ops.divisor(ops.canonical(op), denom, size)
            losses.append((own, joint))
            return joint

        result = self.optimizer.step(evaluate, **options)
        if not losses and comm.world_size(group=self.agg.group) > 1:
            raise InputError(
                f"{type(self.optimizer).__name__} stepped without calling the closure, so nothing "
                "was aggregated: call backward yourself, and step with no closure"
            )
        if result is None:
            return losses[0][0] if losses else None
        return next((own for own, joint in losses if joint is result), result)

    def zero_grad(self, set_to_none: bool = True, **options: Any) -> None:
        """Reset the gradients.

        Args:
            set_to_none: drop the gradients rather than fill them with zeros.
            **options: go to the wrapped optimizer's `zero_grad`.
        """
        self._aggregated.clear()
        self.optimizer.zero_grad(*[set_to_none][: self._zero_grad_arguments], **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters to the wrapped optimizer.

        Args:
            param_group: as for any optimizer. Its parameters must be in the model.
        """
        self.optimizer.add_param_group(param_group)
        try:
            require_in_model(self.param_groups[-1]["params"], self._model)
        except InputError:
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """Save the optimizer's state and the strategy's. Each rank saves and loads its own.

        `get_state_dict` and `set_state_dict` of `torch.distributed.checkpoint` carry each rank's
        strategy state in the first parameter group, except with `flatten_optimizer_state_dict`. A
        file that lacks it opens with `allow_partial_load`. Under a strategy for weights, the ranks'
        weights and optimizer states differ too, so save those under a key for each rank.

        Returns:
            The wrapped optimizer's state, with the keys `aggregation` and `weights_checksum` added.
        """
        saved, strategy = self.optimizer.state_dict(), self.agg.state_dict()
        extra = {"aggregation": strategy, "weights_checksum": self._start.checksum()}
        if torch_private.is_getting_optimizer_state() and not overrides.is_stateless(self.agg):
            # It keeps the groups and nothing else of ours. torch.distributed.checkpoint then leaves
            # bytes whole, and stores a key that only one rank has from that rank.
            first, *others = saved["param_groups"]
            torch.save(tuple(extra.values()), file := io.BytesIO())
            carried = {f"{_CARRIED}{comm.rank()}": file.getvalue()}
            extra["param_groups"] = [first | carried, *others]
        return saved | extra

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the optimizer's state and the strategy's.

        If this rank's saved weights were loaded before the wrapper was made, and so gave way to
        rank 0's, they are recognized by their checksum and put back.

        Args:
            state_dict: what `state_dict` returned, or the state of a plain optimizer.
        """
        own = dict(state_dict)
        strategy, checksum = own.pop("aggregation", None), own.pop("weights_checksum", None)
        if own.get("param_groups"):
            first, *others = own["param_groups"]
            carried = {key: first[key] for key in first if str(key).startswith(_CARRIED)}
            own["param_groups"] = [{k: v for k, v in first.items() if k not in carried}, *others]
            if carried and strategy is None and checksum is None:
                # After a broadcast from rank 0, this rank's own is still what it had before.
                keys = sorted(carried, key=lambda key: key != f"{_CARRIED}{comm.rank()}")
                states = (torch.load(io.BytesIO(carried[key]), "cpu") for key in keys)
                strategy, checksum = max(states, key=lambda each: each[0][self._target]["calls"])
        self.optimizer.load_state_dict(own)
        if strategy is not None:
            self.agg.load_state_dict(strategy)
        if checksum is not None:
            self._start.undo_if(checksum)
