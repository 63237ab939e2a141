"""Precision and recall."""

from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.errors import InputError, choose, number_in
from aggbench.stats import labels
from aggbench.stats.metric import Metric


def averaging(average: Any, choices: tuple[str, ...]) -> str | None:
    """None stands for a value for each class."""
    if average is None or isinstance(average, bool):
        return "macro" if average else None
    return choose("average", str(average), choices)


class _Share(Metric):
    """True positives as a share of a total, which counts as 0 where that total is 0."""

    _reductions = MappingProxyType(
        {"hits": "sum", "totals": "sum", "seen": "sum", "sample_shares": "sum", "task": "list"}
    )

    def __init__(
        self,
        average: str | bool | None = "auto",
        is_multilabel: bool | None = None,
        *,
        threshold: float = 0.5,
        device: torch.device | str | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.average = averaging(average, ("auto", "micro", "macro", "samples"))
        self.is_multilabel = is_multilabel
        self.threshold = number_in("threshold", threshold, "[0, 1)")
        super().__init__(device=device, group=group)

    def update(self, scores: Any, targets: Any) -> None:
        """Add a batch, whose shapes say whether the task is multiclass, binary or multilabel.

        Args:
            scores: for multiclass data, (samples, classes), of which the highest wins. For binary
                data, probabilities as (samples,), and for multilabel data as (samples, labels).
            targets: for multiclass data, class numbers, where a negative one leaves the sample out.
                Otherwise 0 and 1, shaped like the scores.
        """
        scores, targets = self._tensor(scores), self._tensor(targets)
        if not scores.numel():
            return
        task, predicted, wanted = self._decide(scores, targets)
        if self.average == "samples" and task != "multilabel":
            raise InputError(f"the average `samples` is for multilabel data, not {task}: use micro")
        self._require_one_task([self._state["task"] or task, task])
        hits, totals = predicted & wanted, self._counted(predicted, wanted)
        shares = (hits.sum(1).double() / totals.sum(1).clamp(min=1)).sum()
        seen = (predicted | wanted).sum(0)
        self._add(
            len(hits), hits=hits.sum(0), totals=totals.sum(0), seen=seen, sample_shares=shares
        )
        self._state["task"] = task

    def _options(self) -> dict[str, Any]:
        return {"threshold": self.threshold}

    def _decide(self, scores: Tensor, targets: Tensor) -> tuple[str, Tensor, Tensor]:
        """The task, and for each sample and class whether it is predicted and is a target."""
        labels.require_numbers(scores)
        if scores.shape == (*targets.shape[:1], 1, *targets.shape[1:]):
            scores = scores.squeeze(1)
        if labels.holds_classes(scores, targets):
            scores, wanted = labels.flagged(scores, targets)
            best = scores.to(torch.promote_types(scores.dtype, torch.uint8)).argmax(1, keepdim=True)
            return "multiclass", torch.zeros_like(wanted).scatter_(1, best, True), wanted
        if ((scores < 0) | (scores > 1)).any():
            raise InputError(
                "predictions shaped like their targets must lie between 0 and 1: apply a sigmoid "
                "to logits, and torch.nn.functional.one_hot to class numbers"
            )
        predicted, wanted = labels.flagged(scores > self.threshold, targets)
        if wanted.shape[1] > 1 if self.is_multilabel is None else self.is_multilabel:
            return "multilabel", predicted, wanted
        predicted, wanted = (
            torch.stack([~t.flatten(), t.flatten()], 1) for t in (predicted, wanted)
        )
        return "binary", predicted, wanted

    def _require_one_task(self, tasks: list[str]) -> None:
        if len(set(tasks)) > 1:
            raise InputError(
                f"{type(self).__name__} has had {' and '.join(sorted(set(tasks)))} data: use a "
                "meter for each task"
            )

    def _counted(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        raise NotImplementedError

    def _result(
        self,
        count: int,
        hits: Tensor,
        totals: Tensor,
        seen: Tensor,
        sample_shares: Tensor,
        task: list[str],
    ) -> Tensor:
        self._require_one_task(task)
        if self.average == "samples":
            return sample_shares / count
        if self.average == "micro":
            hits, totals = hits.sum(), totals.sum()
        shares = hits.double() / totals.clamp(min=1)
        if self.average == "auto" and task[0] == "binary":
            return shares[1]
        if self.average == "macro":
            return (shares if task[0] == "multilabel" else shares[seen > 0]).mean()
        return shares


class Precision(_Share):
    """A meter of the share of positive predictions that are right.

    As in scikit-learn, a class with nothing to divide by counts as 0. `macro` leaves out a class
    that is neither predicted nor a target, unless it is a label of multilabel data.

    Args:
        average: `None` or `False` for each class's value, `macro` or `True` for their mean, `micro`
            for the classes pooled, or `samples` for the mean over multilabel samples. `auto` is
            the positive class's value for binary data, and otherwise each class's.
        is_multilabel: for predictions shaped like their targets. By default they are multilabel
            if they have several columns; pass `False` for binary masks.
        threshold: the probability above which such a prediction is positive.
        device: where the state is kept; by default, where the first data is.
        group: the process group, or `None` for the default one.

    Examples:
        >>> from aggbench.stats import Precision
        >>> precision = Precision()
        >>> precision.update([0.9, 0.8, 0.2], [1, 0, 0])
        >>> precision.compute()
        0.5
    """

    def _counted(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        return predicted


class Recall(_Share):
    """A meter of the share of positive targets that are found.

    Args:
        average: how the classes are combined, as for `Precision`.
        is_multilabel: whether predictions shaped like their targets are multilabel; by default,
            if they have several columns.
        threshold: the probability above which such a prediction is positive.
        device: where the state is kept; by default, where the first data is.
        group: the process group, or `None` for the default one.

    Examples:
        >>> from aggbench.stats import Recall
        >>> recall = Recall()
        >>> recall.update([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]], [0, 1, 1])
        >>> recall.compute().tolist()
        [1.0, 0.5]
    """

    def _counted(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        return wanted
