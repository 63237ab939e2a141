"""The task's optimizer, changed as a strategy requires."""

from typing import Any

from torch import nn
from torch.optim import SGD, Optimizer

from aggbench.aggregators import children
from aggbench.aggregators.plain_sgd import strategy_of
from aggbench.bench.train.task import Task
from aggbench.errors import InputError
from aggbench.feedback import MomentumCorrection

# An update of ±1 has the size of Adam's, and SGD's own rates are far too large for it.
_SIGN_LR = 1e-3


def _gives_only_signs(strategy: Any) -> bool:
    return bool(strategy._agg_needs_plain_sgd) and len(children.family(strategy)) == 1


def _need(strategy: Any, name: str) -> str | None:
    """What the strategy that gets a parameter requires of its optimizer."""
    part = strategy_of(strategy, name)
    if part._agg_needs_plain_sgd and part._agg_hosts is None:
        return "plain SGD"
    has_momentum = isinstance(getattr(part, "_agg_feedback", None), MomentumCorrection)
    return "no momentum" if has_momentum else None


def change(strategy: Any, model: nn.Module) -> str | None:
    """What `build` did to the optimizer of some parameters, if anything."""
    return next(filter(None, (_need(strategy, name) for name, _ in model.named_parameters())), None)


def default_lr(task: Task, strategy: Any, lr: float) -> float:
    """The task's own, unless that is meant for raw gradients and the strategy gives signs."""
    if _gives_only_signs(strategy) and isinstance(task.optimizer([*task.model.parameters()]), SGD):
        return _SIGN_LR
    return lr


def build(task: Task, model: nn.Module, strategy: Any, lr_scale: float) -> Optimizer:
    """All ranks call this, with a model and a strategy that have not been used."""
    children.connect(strategy)
    needs = {id(p): _need(strategy, name) for name, p in model.named_parameters()}
    optimizer, groups = task.optimizer(list(model.parameters())), []
    is_sgd, own_lr = isinstance(optimizer, SGD), optimizer.param_groups[0]["lr"]
    for group in optimizer.param_groups:
        group["lr"] *= lr_scale
        for need in dict.fromkeys(needs.get(id(p)) for p in group["params"]):
            own = group | {"params": [p for p in group["params"] if needs.get(id(p)) == need]}
            if need == "plain SGD" and is_sgd and not _gives_only_signs(strategy):
                own["lr"] = group["lr"] * _SIGN_LR / own_lr
            groups.append((need, own))
    if all(need == "plain SGD" for need, _ in groups):
        kept = ("params", "lr", "weight_decay")
        return SGD([{key: group[key] for key in kept if key in group} for _, group in groups])
    for need, group in groups:
        if need and "momentum" in group:
            group["momentum"] = 0
        if need == "plain SGD" and "betas" in group:
            group["betas"] = 0.0, 0.0
        elif need == "plain SGD" and not is_sgd:
            raise InputError(
                f"some parameters need plain SGD, which {type(optimizer).__name__} cannot stand in "
                "for: give the task SGD or AdamW, or one strategy for all parameters"
            )
    if any(needs.values()):
        optimizer.param_groups[:] = [group for _, group in groups]
    return optimizer
