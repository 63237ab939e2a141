"""The area under the curve of precision against recall."""

from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import comm
from aggbench.stats import labels
from aggbench.stats.metric import Metric, NotComputableError
from aggbench.stats.precision import averaging


def _average_precision(scores: Tensor, wanted: Tensor) -> Tensor:
    """Σ (recall[t] − recall[t − 1]) · precision[t], over the distinct scores t from the top."""
    scores, order = scores.sort(descending=True)
    taken = scores.unique_consecutive(return_counts=True)[1].cumsum(0)
    found = wanted[order].cumsum(0)[taken - 1].double()
    return (found.diff(prepend=found.new_zeros(1)) * found / taken).sum() / found[-1]


class AveragePrecision(Metric):
    """A meter of the area under each class's precision-recall curve, whose mean is the mAP.

        AP = Σ (recall[t] − recall[t − 1]) · precision[t],  over the distinct scores t from the top

    It keeps every score, and `compute` gathers all ranks'.

    Args:
        average: `macro` or `True` for the mean over the classes, or `None` or `False` for each
            one's. A class with no positive sample has NaN, and is left out of the mean.
        device: where the state is kept; by default, where the first data is.
        group: the process group, or `None` for the default one.

    Examples:
        >>> from aggbench.stats import AveragePrecision
        >>> meter = AveragePrecision()
        >>> meter.update([0.9, 0.8, 0.7, 0.1], [1, 0, 0, 1])
        >>> meter.compute()
        0.75
    """

    _reductions = MappingProxyType({"positives": "sum", "scores": "local", "wanted": "local"})

    def __init__(
        self,
        average: str | bool | None = "macro",
        *,
        device: torch.device | str | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.average = averaging(average, ("macro",))
        super().__init__(device=device, group=group)

    def update(self, scores: Any, targets: Any) -> None:
        """Add a batch.

        Args:
            scores: (samples, classes), or (samples,) for binary data.
            targets: a class number for each sample, where a negative one leaves the sample out;
                or 0 and 1, shaped like the scores.
        """
        scores, targets = self._tensor(scores), self._tensor(targets)
        if not scores.numel():
            return
        if scores.shape == (*targets.shape, 1):
            scores = scores.squeeze(-1)
        scores, wanted = labels.flagged(scores, targets)
        labels.require_numbers(scores)
        self._add(len(scores), positives=wanted.sum(0))
        self._state["scores"].append(scores.clone())
        self._state["wanted"].append(wanted.clone())

    def _gathered(self, name: str) -> Tensor:
        parts = self._state[name] or [torch.empty(0, dtype=torch.float32, device="cpu")]
        rows: Tensor = comm.all_gather(
            torch.cat([part.to(self.device) for part in parts]), group=self.group
        )
        return rows

    def _result(self, count: int, positives: Tensor) -> Tensor:
        if not positives.any():
            raise NotComputableError("no rank has a positive sample, so precision is undefined")
        columns = zip(self._gathered("scores").T, self._gathered("wanted").T, strict=True)
        each = torch.stack([_average_precision(*column) for column in columns])
        return each.nanmean() if self.average else each
