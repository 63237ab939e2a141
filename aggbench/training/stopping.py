"""Ending training on all ranks at once."""

import math
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from aggbench.errors import choose, number_in, require_state, whole_number
from aggbench.stats import Average

_STATE_VERSION = 1


class EarlyStopping:
    """Tells all ranks at once to stop training, when their mean score no longer improves.

    Args:
        patience: stop when the score has failed to improve so many times in a row.
        min_delta: a score improves only if it beats the best by more than this. NaN never does.
        mode: `max` if a higher score is better, or `min` for a loss.
        group: the process group, or `None` for the default one.

    Attributes:
        best: the best mean score so far, or `None`.

    Examples:
        >>> from aggbench.training import EarlyStopping
        >>> stopping = EarlyStopping(patience=2, mode="min")
        >>> [stopping.step(loss) for loss in (0.9, 0.5, 0.6, 0.7)]
        [False, False, False, True]
    """

    def __init__(
        self,
        patience: int,
        min_delta: float = 0.0,
        *,
        mode: str = "max",
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.patience = whole_number("patience", patience, 1)
        self.min_delta = number_in("min_delta", min_delta, "[0, inf)")
        self.mode, self.group = choose("mode", mode, ("max", "min")), group
        self.best: float | None = None
        self._failures = 0

    def step(self, score: Any, weight: float = 1) -> bool:
        """Report this rank's score. Every rank calls it.

        Args:
            score: a number, or a tensor with one element.
            weight: the samples behind this rank's score, if the ranks had different numbers.

        Returns:
            Whether to stop, which is the same on all ranks.
        """
        average = Average(group=self.group)
        average.update(float(score), weight)
        mean, sign = average.compute(), 1 if self.mode == "max" else -1
        gain = math.inf if self.best is None else sign * (mean - self.best)
        if gain > self.min_delta and not math.isnan(mean):
            self.best, self._failures = mean, 0
        else:
            self._failures += 1
        return self._failures >= self.patience

    def state_dict(self) -> dict[str, Any]:
        """Save the best score and the count of failures since.

        Returns:
            The state, which is the same on all ranks.
        """
        head = {"version": _STATE_VERSION, "kind": {"mode": self.mode}}
        return head | {"best": self.best, "failures": self._failures}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a saved state.

        Args:
            state_dict: what `state_dict` returned.
        """
        require_state(state_dict, _STATE_VERSION, {"mode": self.mode})
        self.best, self._failures = state_dict["best"], state_dict["failures"]
