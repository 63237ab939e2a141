"""Noticing a loop that changes the signs of a strategy such as `demo` before they are applied."""

import warnings
import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import aggbench
from aggbench.packing.dtensors import named_parameters
from aggbench.torch_private import local_tensor

if TYPE_CHECKING:
    from aggbench.aggregators.base import Aggregation


def strategy_of(strategy: "Aggregation", name: str) -> "Aggregation":
    """The one that aggregates a parameter's gradient, once any hosts have been found."""
    if isinstance(strategy, aggbench.PartitionAggregation):
        return strategy_of(strategy.matched if strategy.match.search(name) else strategy.rest, name)
    if isinstance(strategy, aggbench.HierarchicalAggregation) and strategy._agg_hosts.count > 1:
        return strategy_of(strategy.between, name)
    return strategy


def _problem(part: Any, optimizer: Optimizer, group: dict[str, Any], weight: Tensor) -> str | None:
    if part._agg_hosts is not None:
        return "gives plain gradients on one host, and not signs: leave it out"
    # Adam with no moments takes the sign of its input, which leaves a sign as it is.
    if group["momentum"] if isinstance(optimizer, SGD) else group.get("betas") != (0, 0):
        return (
            f"gives the whole update, and this {type(optimizer).__name__} changes it again: use "
            "torch.optim.SGD with no momentum, at a rate that would suit Adam"
        )
    if weight.grad is None or not (grad := local_tensor(weight.grad)).numel():
        return None
    scale = getattr(optimizer, "grad_scale", None)  # A fused optimizer unscales by itself.
    if 0 < (size := float(grad.abs().max()) / float(1 if scale is None else scale)) < 0.99:
        return (
            f"gives signs, and the optimizer got {size:.1g} of them: turn clipping off, and pass "
            "the strategy any GradScaler as scaler="
        )
    return None


def watch(strategy: "Aggregation", model: nn.Module) -> None:
    """Look at the first step that each of the model's parameters takes, and warn once."""
    unseen = {id(weight): name for name, weight in named_parameters(model).items()}
    alive = weakref.ref(strategy)

    def look(optimizer: Optimizer, *_: object) -> None:
        if not unseen or (root := alive()) is None:
            return
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if (name := unseen.pop(id(weight), None)) is None:
                    continue
                part = strategy_of(root, name)
                if part._agg_needs_plain_sgd and (why := _problem(part, optimizer, group, weight)):
                    unseen.clear()
                    warnings.warn(f"{type(part).__name__} {why}", stacklevel=3)

    weakref.finalize(strategy, register_optimizer_step_pre_hook(look).remove)
