"""Exact BatchNorm statistics."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aggbench import comm
from aggbench.backend import routes
from aggbench.errors import InputError, summarize, whole_number
from aggbench.packing.model import unwrap
from aggbench.training import feeding

_LAYERS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


class _Moments:
    """The count, mean and summed squared deviations of what a layer has seen on this rank."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.count = layer, 0
        self.before = layer.running_mean.clone(), layer.running_var.clone()
        self.mean = torch.zeros_like(layer.running_mean, dtype=torch.float64)
        self.squares = torch.zeros_like(self.mean)

    def observe(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A hook. The layer is in evaluation mode, so it is lent the batch's own statistics.

        It then normalizes as in training, but takes a batch of one and never waits for a rank.
        """
        values: Tensor = args[0] if args else kwargs["input"]
        if not values.numel() or values.dim() < 2 or values.shape[1] != len(self.mean):
            return
        variance, mean = torch.var_mean(values.double(), [0, *range(2, values.dim())], correction=0)
        self.write(mean, variance)
        count, gap = values.numel() // len(mean), mean - self.mean
        self.count += count
        self.squares += count * (variance + gap.square() * (self.count - count) / self.count)
        self.mean += gap * count / self.count

    def write(self, mean: Tensor, variance: Tensor) -> None:
        self.layer.running_mean.copy_(mean)
        self.layer.running_var.copy_(variance)


def _first_item(model: nn.Module, batch: Any) -> None:
    feeding.call(model, batch[0] if isinstance(batch, list | tuple) else batch)


def _feed(sizes: Iterator[int], budget: int | None, group: dist.ProcessGroup | None) -> int:
    """Run batches to the end or to the budget, and give the samples of all ranks.

    If one rank fails, the others hear of it and fail too.
    """
    seen = 0
    while True:
        error, fresh = None, 0
        try:
            fresh = sum(sizes) if budget is None else next(filter(None, sizes), 0)
        except Exception as raised:
            error = raised
        ranks = routes.gather_objects((fresh, error and summarize(error)), group)
        if error is not None:
            raise error
        for rank, (_, failure) in enumerate(ranks):
            if failure:
                raise RuntimeError(f"precise_bn failed on rank {rank}: {failure}")
        fresh = sum(count for count, _ in ranks)
        seen += fresh
        if budget is None or seen >= budget or not fresh:
            return seen


def _pool(layers: list[_Moments], group: dist.ProcessGroup | None) -> None:
    """Deviations are summed around the pooled mean, which a sum of squares would cancel against."""
    sums = comm.all_reduce([(m.count, m.count * m.mean) for m in layers], group=group)
    means = [total / max(count, 1) for count, total in sums]
    spreads = [
        m.squares + m.count * (m.mean - mean) ** 2 for m, mean in zip(layers, means, strict=True)
    ]
    pooled = zip(layers, sums, means, comm.all_reduce(spreads, group=group), strict=True)
    for moments, (count, _), mean, squares in pooled:
        if count > 1:
            moments.write(mean, squares / (count - 1))


@torch.no_grad()
def precise_bn(
    model: nn.Module,
    batches: Iterable[Any],
    samples: int | None = None,
    *,
    forward: Callable[[nn.Module, Any], object] = _first_item,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Set each BatchNorm's statistics to the mean and unbiased variance of its input on all ranks.

    Moving averages lag behind the weights, so statistics that are measured anew evaluate better
    ([Wu and Johnson, 2021](https://arxiv.org/abs/2105.07576)). The result is that of one process on
    the same batches. Layers normalize by each batch's statistics meanwhile, and dropout is off. A
    layer that sees nothing keeps what it had. Modes and momentum stay as they were, and after an
    error on any rank so do the statistics.

    Args:
        model: the model, which may be in DDP.
        batches: this rank's, of any number and size. Each is the input, or a tuple that starts
            with it; a dict is passed by keyword. They are moved to the model's device.
        samples: stop after the round of batches in which all ranks together reach so many.
        forward: `forward(model, batch)`, for batches of another form.
        group: the process group, or `None` for the default one.

    Examples:
        >>> import torch
        >>> from aggbench.training import precise_bn
        >>> layer = torch.nn.BatchNorm1d(1)
        >>> precise_bn(layer, [torch.tensor([[1.0], [3.0]]), torch.tensor([[5.0]])])
        >>> layer.running_mean, layer.running_var
        (tensor([3.]), tensor([4.]))
    """
    budget = None if samples is None else whole_number("samples", samples, 1)
    model = unwrap(model)  # DDP's forward pass would wait for ranks that have no more batches.
    found = [m for m in model.modules() if isinstance(m, _LAYERS) and m.running_mean is not None]
    if not (layers := [_Moments(layer) for layer in found]):
        return

    def sizes() -> Iterator[int]:
        for batch in batches:
            forward(model, feeding.moved(batch, layers[0].mean.device))
            yield feeding.samples_in(batch)

    with feeding.in_mode(model, False), ExitStack() as undo:
        for moments in layers:
            undo.callback(moments.write, *moments.before)
            hook = moments.layer.register_forward_pre_hook(moments.observe, with_kwargs=True)
            undo.callback(hook.remove)
        if not _feed(sizes(), budget, group):
            raise InputError("precise_bn got no batches on any rank: pass a loader that has some")
    _pool(layers, group)
