"""Giving every rank the mean of the ranks' weights for a while, to evaluate or to save it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from aggbench.aggregators.agreement import checksum, signature
from aggbench.aggregators.allreduce import AllReduceAggregation
from aggbench.backend import routes

_BUCKET_MB = 25


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, and the buffers that a checkpoint holds. A shared one is listed once."""
    persistent = model.state_dict().keys()
    buffers = {n: b for n, b in model.named_buffers() if n in persistent and not b.is_sparse}
    return {**dict(model.named_parameters()), **buffers}


def _fingerprint(tensor: Tensor) -> int:
    """The quick signature is blind to signs, in which alone ranks differ after a step of Lion."""
    is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    return signature(tensor) if is_frozen else checksum([tensor])


class WeightAverager:
    """Swaps a model's weights for their mean over the ranks, and back.

    Only the tensors that differ between ranks are sent or changed, so frozen ones cost nothing.

    Attributes:
        own: while the mean is in the model, this rank's values of those tensors, on the host.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.own: dict[str, Tensor] | None = None

    def holds_mean(self) -> bool:
        """Whether the model has the mean in place of this rank's own weights."""
        return self.own is not None

    def average(self) -> None:
        """All ranks call this. It does nothing if the mean is in the model already."""
        if self.holds_mean():
            return
        tensors = saved_tensors(self._model)
        signatures = routes.gather_objects([*map(_fingerprint, tensors.values())], None)
        differing = [n for n, *each in zip(tensors, *signatures, strict=True) if len({*each}) > 1]
        self.own = {name: tensors[name].detach().to("cpu", copy=True) for name in differing}
        if differing:
            holder = nn.Module()
            for index, name in enumerate(differing):
                holder.register_buffer(str(index), tensors[name].data)
            AllReduceAggregation().agg_model(bucket_mb=_BUCKET_MB, buffers=True)(holder)

    def restore(self) -> None:
        """Put this rank's own weights back. It does not communicate."""
        if self.own:
            tensors = saved_tensors(self._model)
            for name, value in self.own.items():
                tensors[name].data.copy_(value)
        self.own = None

    def keep_average(self) -> None:
        """End with the mean on all ranks, even if a callback has changed one that was there."""
        self.own = None
        self.average()
        self.own = None

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The mean is in the model for a block, and stays if it was there before."""
        is_outermost = not self.holds_mean()
        self.average()
        try:
            yield
        finally:
            if is_outermost:
                self.restore()
