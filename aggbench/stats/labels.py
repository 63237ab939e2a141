"""Reading scores and targets. Classes lie along dimension 1, as in torch's losses."""

import torch
from torch import Tensor

from aggbench.errors import InputError


def as_rows(tensor: Tensor) -> Tensor:
    """(samples, classes, …) as one row for each sample and position."""
    return tensor.movedim(1, -1).flatten(0, -2)


def as_flags(targets: Tensor) -> Tensor:
    if ((targets != 0) & (targets != 1)).any():
        raise InputError(
            "targets shaped like the scores must be 0 or 1. For class numbers or padding, pass "
            "scores with a "
            "column for each class"
        )
    return targets.bool()


def holds_classes(scores: Tensor, targets: Tensor) -> bool:
    """Whether the targets are a class number for each sample, and not a flag for each score."""
    if scores.dim() > 1 and targets.shape == (len(scores), *scores.shape[2:]):
        return True
    if targets.shape == scores.shape:
        return False
    raise InputError(
        f"scores of shape {list(scores.shape)} do not go with targets of shape "
        f"{list(targets.shape)}: pass scores as (samples, classes), and targets as (samples,) or "
        "shaped like the scores"
    )


def numbered(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of scores and their class numbers, without the samples whose number is negative."""
    scores, targets = as_rows(scores), targets.flatten()
    numbers = targets.long()
    if ((numbers != targets) | (numbers >= scores.shape[1])).any():
        raise InputError(
            f"a target is not one of the {scores.shape[1]} classes that are scored: number the "
            "classes from 0"
        )
    kept = numbers >= 0
    return (scores, numbers) if kept.all() else (scores[kept], numbers[kept])


def flagged(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of scores, and whether each class is a target, from targets of either kind."""
    if not holds_classes(scores, targets):
        if scores.dim() < 2:
            return scores.reshape(-1, 1), as_flags(targets).reshape(-1, 1)
        return as_rows(scores), as_flags(as_rows(targets))
    scores, numbers = numbered(scores, targets)
    return scores, torch.zeros_like(scores, dtype=torch.bool).scatter_(1, numbers[:, None], True)


def require_numbers(scores: Tensor) -> None:
    if scores.isnan().any():
        raise InputError("a score is NaN, so the classes have no order: check the model's output")
