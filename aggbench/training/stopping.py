"""Ending training on all ranks at once."""

import math
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from aggbench.errors import choose, number_in, require_state, whole_number
from aggbench.stats import Average

_STATE_VERSION = 1


class EarlyStopping:
    """Says to stop once the ranks' mean score has failed to improve `patience` times in a row.

    Args:
        min_delta: a score improves only if it beats the best by more than this. NaN never does.
        mode: `max` if a higher score is better, or `min` for a loss.

    Attributes:
        best: the best mean score so far, or None.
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
        """Whether to stop, which is the same on all ranks. Every rank calls it.

        Args:
            weight: the samples behind this rank's score, if the ranks had different numbers.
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
        """The same on all ranks."""
        head = {"version": _STATE_VERSION, "kind": {"mode": self.mode}}
        return head | {"best": self.best, "failures": self._failures}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on what `state_dict` gave."""
        require_state(state_dict, _STATE_VERSION, {"mode": self.mode})
        self.best, self._failures = state_dict["best"], state_dict["failures"]
