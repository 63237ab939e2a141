"""Noticing an optimizer that would change the whole update of a strategy such as `demo` again."""

import warnings
import weakref

from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.hierarchical import HierarchicalAggregation


def watch(strategy: Aggregation, model: nn.Module) -> None:
    """If the strategy needs plain SGD, warn when the model's first step is another optimizer's."""
    found = strategy.between if isinstance(strategy, HierarchicalAggregation) else strategy
    if found._agg_optimizer != "plain_sgd":
        return
    name, hosts, unseen = type(found).__name__, strategy._agg_hosts, {*map(id, model.parameters())}

    def look(optimizer: Optimizer, *_: object) -> None:
        groups = optimizer.param_groups
        if not unseen or not any(id(p) in unseen for group in groups for p in group["params"]):
            return
        unseen.clear()
        if hosts is not None and hosts.count == 1:
            warnings.warn(
                f"on one host {name} never runs, so the optimizer gets plain gradients and not "
                "their signs: leave out hierarchical",
                stacklevel=3,
            )
        elif not isinstance(optimizer, SGD) or any(group["momentum"] for group in groups):
            warnings.warn(
                f"{name} gives the whole update, and this {type(optimizer).__name__} changes it "
                "again: use torch.optim.SGD with no momentum, at a rate that would suit Adam, and "
                "do not clip",
                stacklevel=3,
            )

    weakref.finalize(strategy, register_optimizer_step_pre_hook(look).remove)
