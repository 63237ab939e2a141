"""Meters of each sample's k best classes. Of equal scores, the lower class comes first."""

import math
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.errors import InputError, whole_number
from aggbench.stats import labels
from aggbench.stats.metric import Metric, NotComputableError


def _best(scores: Tensor, k: int) -> Tensor:
    """Whether each score is among the k best of its row. NaN never is."""
    scores = scores if scores.is_floating_point() else scores.double()
    ordered = scores.nan_to_num(-math.inf, math.inf, -math.inf)
    last = ordered.topk(k, dim=1).values[:, -1:]
    above, tied = scores > last, scores == last
    return above | (tied & (tied.cumsum(1) <= k - above.sum(1, keepdim=True)))


class _AtK(Metric):
    _reductions = MappingProxyType({"hits": "sum", "tries": "sum"})

    def __init__(
        self,
        k: int = 1,
        *,
        device: torch.device | str | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.k = whole_number("k", k, 1)
        super().__init__(device=device, group=group)

    def _options(self) -> dict[str, Any]:
        return {"k": self.k}

    def update(self, scores: Any, targets: Any) -> None:
        """Add a batch. Of equal scores, the lower class ranks first.

        Args:
            scores: (samples, classes), or with more dimensions after those.
            targets: a class number for each sample, where a negative one leaves the sample out;
                or 0 and 1, shaped like the scores.
        """
        scores, targets = self._tensor(scores), self._tensor(targets)
        if not scores.numel():
            return
        scores, wanted = labels.flagged(scores, targets)
        if scores.shape[1] < max(self.k, 2):
            raise InputError(
                f"{type(self).__name__}({self.k}) needs scores for at least {max(self.k, 2)} "
                f"classes, and got {scores.shape[1]}: pass them as (samples, classes)"
            )
        hits, tries = self._tally(_best(scores, self.k) & wanted, wanted)
        self._add(len(scores), hits=hits, tries=torch.as_tensor(tries, device=hits.device))

    def _tally(self, found: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor | int]:
        raise NotImplementedError

    def _result(self, count: int, hits: Tensor, tries: Tensor) -> float:
        if not tries:
            raise NotComputableError("no sample on any rank has a target, so recall is undefined")
        return int(hits) / int(tries)


class TopKAccuracy(_AtK):
    """A meter of the share of samples that have a target among their k best classes.

    Args:
        k: how many of each sample's best classes count.
        device: where the state is kept; by default, where the first data is.
        group: the process group, or `None` for the default one.

    Examples:
        >>> from aggbench.stats import TopKAccuracy
        >>> accuracy = TopKAccuracy(2)
        >>> accuracy.update([[0.5, 0.3, 0.2], [0.5, 0.3, 0.2]], [1, 2])
        >>> accuracy.compute()
        0.5
    """

    def _tally(self, found: Tensor, wanted: Tensor) -> tuple[Tensor, int]:
        return found.any(1).sum(), len(found)


class PrecisionAtK(_AtK):
    """A meter of the share of the samples' k best classes that are targets.

    Args:
        k: how many of each sample's best classes count.
        device: where the state is kept; by default, where the first data is.
        group: the process group, or `None` for the default one.

    Examples:
        >>> from aggbench.stats import PrecisionAtK
        >>> precision = PrecisionAtK(2)
        >>> precision.update([[0.5, 0.3, 0.2]], [[1, 0, 0]])
        >>> precision.compute()
        0.5
    """

    def _tally(self, found: Tensor, wanted: Tensor) -> tuple[Tensor, int]:
        return found.sum(), self.k * len(found)


class RecallAtK(_AtK):
    """A meter of the share of all samples' targets that are among their sample's k best classes.

    Args:
        k: how many of each sample's best classes count.
        device: where the state is kept; by default, where the first data is.
        group: the process group, or `None` for the default one.

    Examples:
        >>> from aggbench.stats import RecallAtK
        >>> recall = RecallAtK(2)
        >>> recall.update([[0.5, 0.3, 0.2]], [[1, 0, 1]])
        >>> recall.compute()
        0.5
    """

    def _tally(self, found: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        return found.sum(), wanted.sum()
