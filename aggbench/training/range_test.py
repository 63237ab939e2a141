"""Finding a learning rate by raising it until the loss runs away."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from aggbench import comm
from aggbench.aggregators.allreduce import AllReduceAggregation
from aggbench.errors import InputError, number_in, whole_number
from aggbench.packing.model import unwrap
from aggbench.training import feeding
from aggbench.training.optimizer import AggregatingOptimizer
from aggbench.training.ownership import require_in_model


@dataclass(frozen=True)
class Curve:
    """The result of `find_lr`.

    Attributes:
        rates: the learning rates that were tried.
        losses: the smoothed loss at each.
        suggestion: the rate at which that loss fell fastest, or `None` if it never fell.
    """

    rates: list[float]
    losses: list[float]
    suggestion: float | None


def _endless(batches: Iterable[Any]) -> Iterator[Any]:
    """Pass after pass, and None for ever once a pass is empty."""
    while True:
        batch = None
        for batch in batches:
            yield batch
        if batch is None:
            yield from repeat(None)


@contextmanager
def _restoring(model: nn.Module, optimizer: Optimizer, scaler: Any) -> Iterator[None]:
    """The parameter groups stay the same dicts, since the user may hold on to them."""
    holders: list[Any] = [model, optimizer, *([scaler] if scaler else [])]
    states = copy.deepcopy([holder.state_dict() for holder in holders])
    grads = {parameter: parameter.grad for parameter in model.parameters()}
    groups = list(optimizer.param_groups)
    try:
        with feeding.in_mode(model, True):
            yield
    finally:
        for holder, state in zip(holders, states, strict=True):
            holder.load_state_dict(state)
        for own, loaded in zip(groups, optimizer.param_groups, strict=True):
            own.update(loaded)
        optimizer.param_groups[:] = groups
        for parameter, grad in grads.items():
            parameter.grad = grad


def _loss_on(model: nn.Module, batch: Any, loss: Callable[[Any, Any], Tensor]) -> Tensor:
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise InputError("find_lr needs batches that start with (inputs, targets): wrap the loader")
    inputs, targets = feeding.moved(batch[:2], next(model.parameters()).device)
    return loss(feeding.call(model, inputs), targets)


def _suggest(rates: list[float], losses: list[float]) -> float | None:
    """The middle of the steepest stretch. The first points are little smoothed, so are left out."""
    span = max(1, len(losses) // 20)
    falls = {i: losses[i - span] - losses[i + span] for i in range(3 * span, len(losses) - span)}
    best = max(falls, key=falls.__getitem__, default=None)
    return rates[best] if best is not None and falls[best] > 0 else None


def find_lr(
    model: nn.Module,
    optimizer: Optimizer,
    batches: Iterable[Any],
    loss: Callable[[Any, Any], Tensor],
    *,
    start: float = 1e-7,
    end: float = 10.0,
    steps: int = 100,
    smoothing: float = 0.8,
    divergence: float = 4.0,
    group: dist.ProcessGroup | None = None,
) -> Curve:
    """Find a learning rate, by training at rates that rise geometrically until the loss runs away.

    This is the range test of [Smith, 2017](https://arxiv.org/abs/1506.01186). Losses and gradients
    are means over all ranks' samples, so every rank gets the same curve. The model and the
    optimizer are restored afterwards.

    Args:
        model: the model, which may be in DDP.
        optimizer: an `AggregatingOptimizer` uses its strategy, and any other gets exact gradients.
        batches: this rank's `(inputs, targets)`, which are gone through again if need be.
        loss: `loss(output, targets)` is the mean over a batch.
        start: the first parameter group's first rate. Other groups keep their ratio to it.
        end: its last rate.
        steps: the number of rates to try, with one batch each.
        smoothing: the weight of the past in the moving average of the loss.
        divergence: stop when that average is this many times its best, or is not finite.
        group: the process group; by default the strategy's, or else the default one.

    Returns:
        A `Curve`, whose `suggestion` is the rate at which the loss fell fastest.

    Examples:
        >>> import torch
        >>> from aggbench.training import find_lr
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> sgd, batch = torch.optim.SGD(model.parameters()), (torch.ones(4, 1), torch.ones(4, 1))
        >>> round(find_lr(model, sgd, [batch], torch.nn.MSELoss()).suggestion, 2)
        0.08
    """
    start = number_in("start", start, "(0, inf)")
    end, steps = number_in("end", end, f"({start}, inf)"), whole_number("steps", steps, 2)
    smoothing = number_in("smoothing", smoothing, "[0, 1)")
    divergence = number_in("divergence", divergence, "(1, inf)")
    model = unwrap(model)  # DDP would wait for a rank that has no batch.
    require_in_model([p for each in optimizer.param_groups for p in each["params"]], model)
    scaler = None
    if isinstance(optimizer, AggregatingOptimizer):
        group, scaler = optimizer.agg.group if group is None else group, optimizer._scaler
    size, device = comm.world_size(group=group), next(model.parameters()).device
    own_rates = [float(each["lr"]) for each in optimizer.param_groups]
    aggregate = AllReduceAggregation(group=group).agg_grad()
    rates, losses, average = np.geomspace(start, end, steps).tolist(), list[float](), 0.0
    with _restoring(model, optimizer, scaler):
        for rate, batch in zip(rates, _endless(batches), strict=False):
            count = 0 if batch is None else feeding.samples_in(batch)
            model.zero_grad()
            if count:
                value = _loss_on(model, batch, loss)
            total, summed = comm.all_reduce((count, count and count * value.item()), group=group)
            if not total or not math.isfinite(summed):
                break
            average = smoothing * average + (1 - smoothing) * summed / total
            losses.append(average / (1 - smoothing ** (len(losses) + 1)))
            if losses[-1] - min(losses) > (divergence - 1) * abs(min(losses)):
                break
            weight = torch.tensor(count * size / total, dtype=torch.float64, device=device)
            weight = scaler.scale(weight) if scaler else weight
            if count:
                (value * weight).backward()
            if not isinstance(optimizer, AggregatingOptimizer):
                aggregate(model)
            for each, own in zip(optimizer.param_groups, own_rates, strict=True):
                each["lr"] = rate * (own / own_rates[0] if own_rates[0] else 1)
            optimizer.step()
            if scaler:
                scaler.update()
    if not losses:
        raise InputError("find_lr needs a batch with a finite loss on some rank: check the data")
    return Curve(rates[: len(losses)], losses, _suggest(rates, losses))
