"""What is trained."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Task:
    """What `aggbench train --task file.py:factory` expects of the factory.

    Attributes:
        model: called on a batch of inputs.
        train_data, validation_data: anything with a length that gives `(input, target)` by index.
            If it gives a dict, a batch is passed to the model by keyword, and is the targets too.
        loss: `loss(output, targets)` is the mean over a batch.
        optimizer: `optimizer(parameters)` makes one. `--lr` replaces its learning rate.
        steps, batch_size: the defaults for `--steps` and `--batch-size`, which is per rank.
    """

    model: nn.Module
    train_data: Any
    validation_data: Any
    loss: Callable[[Any, Any], Tensor]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    steps: int = 300
    batch_size: int = 32
