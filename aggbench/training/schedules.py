"""Learning-rate schedules. Each rate follows from the step alone, so they resume anywhere."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from aggbench.errors import InputError, number_in, whole_number


class _Schedule(LRScheduler):
    def __init__(self, optimizer: Optimizer, last_epoch: int) -> None:
        # torch would refuse a `last_epoch` on an optimizer that has not had a scheduler before.
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", 1 * group["lr"])
        super().__init__(optimizer, last_epoch)


class NoamLR(_Schedule):
    """A learning-rate schedule with a linear warm-up, and then an inverse square root decay.

    It is that of [Vaswani et al., 2017](https://arxiv.org/abs/1706.03762):

        lr = base · min(step / warmup_steps, √(warmup_steps / step)),  step = max(last_epoch, 1)

    Args:
        optimizer: its rate is `base`, the peak.
        warmup_steps: the step at which the rate peaks.
        last_epoch: the last step that was taken, to resume; or −1 to start.

    Examples:
        >>> import torch
        >>> from aggbench.training import NoamLR
        >>> sgd = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        >>> [NoamLR(sgd, 4, last_epoch=step - 1).get_last_lr() for step in (1, 4, 16)]
        [[0.25], [1.0], [0.5]]
    """

    def __init__(self, optimizer: Optimizer, warmup_steps: float, last_epoch: int = -1) -> None:
        self.warmup_steps = number_in("warmup_steps", warmup_steps, "(0, inf)")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        """Compute the rates of the current step.

        Returns:
            A rate for each parameter group.
        """
        progress = max(self.last_epoch, 1) / self.warmup_steps
        return [base * min(progress, 1 / math.sqrt(progress)) for base in self.base_lrs]


class StepwiseGradualLR(_Schedule):
    """A piecewise constant learning-rate schedule.

    Each rate holds from its step until the next one's, and the first holds from the start.

    Args:
        optimizer: the optimizer whose rates are set.
        schedule: `(step, lr)` pairs with rising steps. An `lr` may be a list, with a rate for
            each parameter group.
        last_epoch: the last step that was taken, to resume; or −1 to start.

    Examples:
        >>> import torch
        >>> from aggbench.training import StepwiseGradualLR
        >>> sgd = torch.optim.SGD([torch.zeros(1)])
        >>> schedule = StepwiseGradualLR(sgd, [(0, 0.1), (2, 0.01)])
        >>> for _ in range(3):
        ...     print(schedule.get_last_lr())
        ...     sgd.step()
        ...     schedule.step()
        [0.1]
        [0.1]
        [0.01]
    """

    def __init__(
        self, optimizer: Optimizer, schedule: Iterable[Sequence[Any]], last_epoch: int = -1
    ) -> None:
        pairs, groups = list(schedule), len(optimizer.param_groups)
        if not pairs or not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in pairs):
            raise InputError("the schedule must be pairs, such as [(0, 0.1), (1000, 0.01)]")
        self.steps = [whole_number("a step", step, 0) for step, _ in pairs]
        if any(later <= earlier for earlier, later in pairwise(self.steps)):
            raise InputError("the schedule's steps must rise: sort them, and give each once")
        rows = [lr if isinstance(lr, list | tuple) else [lr] for _, lr in pairs]
        if any(len(row) not in (1, groups) for row in rows):
            raise InputError(f"give one rate for each step, or one for each of {groups} groups")
        self.rates = [[number_in("a rate", lr, "[0, inf)") for lr in row] for row in rows]
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        """Look up the rates of the current step.

        Returns:
            A rate for each parameter group.
        """
        rates = self.rates[max(0, bisect_right(self.steps, self.last_epoch) - 1)]
        return rates * len(self.optimizer.param_groups) if len(rates) == 1 else list(rates)
