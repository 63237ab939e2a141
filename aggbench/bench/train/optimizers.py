"""The task's optimizer, changed as a strategy requires."""

from typing import Any

from torch import nn
from torch.optim import SGD, Optimizer

from aggbench.aggregators import children
from aggbench.aggregators.hierarchical import HierarchicalAggregation
from aggbench.aggregators.partition import PartitionAggregation
from aggbench.bench.train.task import Task
from aggbench.errors import InputError

# An update of ±1 has the size of Adam's, and SGD's own rates are far too large for it.
_SIGN_LR = 1e-3


def _need(strategy: Any, name: str, hosts_are_known: bool = True) -> str | None:
    """What the strategy that gets a parameter requires of its optimizer."""
    if isinstance(strategy, HierarchicalAggregation):
        runs = strategy._agg_hosts.count > 1 or not hosts_are_known  # On one host, it never does.
        return _need(strategy.between, name, hosts_are_known) if runs else None
    if isinstance(strategy, PartitionAggregation):
        part = strategy.matched if strategy.match.search(name) else strategy.rest
        return _need(part, name, hosts_are_known)
    return need if isinstance(need := strategy._agg_optimizer, str) else None


def default_lr(task: Task, strategy: Any, lr: float) -> float:
    """The task's own, unless that is meant for raw gradients and the strategy gives signs."""
    named = dict(task.model.named_parameters())
    if any(_need(strategy, name, hosts_are_known=False) == "plain_sgd" for name in named):
        return _SIGN_LR if isinstance(task.optimizer([*named.values()]), SGD) else lr
    return lr


def build(task: Task, model: nn.Module, strategy: Any, lr_scale: float) -> Optimizer:
    """All ranks call this, with a model and a strategy that have not been used."""
    children.connect(strategy)
    needs = {id(p): _need(strategy, name) for name, p in model.named_parameters()}
    optimizer = task.optimizer(list(model.parameters()))
    groups = []
    for group in optimizer.param_groups:
        group["lr"] *= lr_scale
        for need in dict.fromkeys(needs.get(id(p)) for p in group["params"]):
            own = group | {"params": [p for p in group["params"] if needs.get(id(p)) == need]}
            groups.append((need, own))
    if all(need == "plain_sgd" for need, _ in groups):
        kept = ("params", "lr", "weight_decay")
        return SGD([{key: group[key] for key in kept if key in group} for _, group in groups])
    for need, group in groups:
        if need and "momentum" in group:
            group["momentum"] = 0
        if need == "plain_sgd" and "betas" in group:
            group["betas"] = 0.0, 0.0  # Adam's step is then the sign of its input.
        elif need == "plain_sgd" and not isinstance(optimizer, SGD):
            raise InputError(
                f"some parameters need plain SGD, which {type(optimizer).__name__} cannot stand in "
                "for: give the task SGD or AdamW, or one strategy for all parameters"
            )
    if any(needs.values()):
        optimizer.param_groups[:] = [group for _, group in groups]
    return optimizer
