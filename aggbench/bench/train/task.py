"""What is trained."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Task:
    """A model with its data, loss and optimizer, for `aggbench advise` and `aggbench train`.

    `--task file.py:factory` names a function that returns one. The global generators of torch,
    numpy and Python are seeded before it runs, so every strategy starts from the same weights.

    Args:
        model: called on a batch of inputs.
        train_data: anything with a length that gives `(input, target)` by index. If it gives a
            dict, a batch is passed as `model(**batch)`, and scored by `loss(output, batch)`.
        validation_data: held-out data of the same form. Accuracy is shown if the targets are
            classes, and leaves out negative ones.
        loss: `loss(output, targets)` is the mean over a batch.
        optimizer: `optimizer(parameters)` makes one. `--lr` replaces its learning rate.
        steps: the default for `--steps`.
        batch_size: the default for `--batch-size`, which is per rank.

    Examples:
        >>> import torch, aggbench
        >>> inputs = torch.randn(100, 4)
        >>> data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
        >>> train, held_out = torch.utils.data.random_split(data, [80, 20])
        >>> loss = torch.nn.functional.mse_loss
        >>> task = aggbench.Task(torch.nn.Linear(4, 1), train, held_out, loss, torch.optim.AdamW)
        >>> task.steps, len(task.validation_data)
        (300, 20)
    """

    model: nn.Module
    train_data: Any
    validation_data: Any
    loss: Callable[[Any, Any], Tensor]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    steps: int = 300
    batch_size: int = 32
