"""Running a user's model on a user's batches, and leaving it as it was."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from aggbench import trees


def moved(batch: Any, device: torch.device) -> Any:
    return trees.rebuilt(batch, lambda _, x: x.to(device) if isinstance(x, Tensor) else x)


def samples_in(batch: Any) -> int:
    """The length of the batch's first tensor."""
    lengths = (len(x) for _, x in trees.leaves(batch) if isinstance(x, Tensor) and x.dim())
    return next(lengths, 1)


def call(model: nn.Module, inputs: Any) -> Any:
    """A dict of inputs is passed by keyword."""
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Afterwards each module has the mode that it had, which need not be its parent's."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.train(training)
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
