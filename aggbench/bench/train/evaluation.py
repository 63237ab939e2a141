"""Scoring the ranks' averaged model on held-out data."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from aggbench.aggregators.allreduce import AllReduceAggregation
from aggbench.bench.train import batches
from aggbench.bench.train.task import Task
from aggbench.launcher.worker import report
from aggbench.stats import Average, NotComputableError, TopKAccuracy
from aggbench.training import DistributedSamplerWrapper

_POINTS, _BATCH = 20, 64
# With no gradients to keep, so many of the training's batches fit in its memory.
_IN_TRAINING_BATCHES = 4


def _scores_classes(output: Any, targets: Any) -> bool:
    """Whether the output scores classes in its last dimension."""
    if not isinstance(output, Tensor) or not isinstance(targets, Tensor):
        return False
    fits = output.shape[:-1] == targets.shape and output.shape[-1] > 1
    return fits and not targets.is_floating_point()


def evaluation_steps(steps: int) -> list[int]:
    """The steps after which a run is evaluated, from 0 to the last."""
    return sorted({steps * point // _POINTS for point in range(_POINTS + 1)})


def validation_batches(task: Task, batch_size: int) -> list[list[int]]:
    """Whole batches are shared out, so that a loss with padding does not depend on the ranks."""
    size = min(_BATCH, _IN_TRAINING_BATCHES * batch_size)
    return list(batches.in_batches(range(len(task.validation_data)), size))


def evaluate(
    task: Task, model: nn.Module, average: nn.Module, device: torch.device, batch_size: int
) -> dict[str, float]:
    """Loss and accuracy of the ranks' averaged model, each rank taking a part of the data."""
    average.load_state_dict(model.state_dict())
    AllReduceAggregation().agg_model(buffers=True)(average)
    loss, accuracy = Average(), TopKAccuracy(1)
    everything = validation_batches(task, batch_size)
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        for indices in DistributedSamplerWrapper(everything, shuffle=False, pad=False):
            inputs, targets = batches.fetch(task.validation_data, indices, device)
            output = batches.forward(average, inputs, targets)
            loss.update(float(task.loss(output, targets)), len(indices))
            if _scores_classes(output, targets):
                classes = targets.flatten().to(torch.int64, copy=True)
                classes[
                    classes >= output.shape[-1]
                ] = -1  # The loss has an ignore_index of its own.
                accuracy.update(output.flatten(0, -2), classes)
            report()
    scores = {"loss": loss.compute()}
    with suppress(NotComputableError):
        scores["accuracy"] = accuracy.compute()
    return scores
