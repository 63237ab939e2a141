"""A small perceptron."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def _loss(model: nn.Module, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(32, 784, generator=generator)
    return nn.functional.cross_entropy(model(inputs), torch.randint(10, (32,), generator=generator))


def mlp() -> tuple[nn.Module, Callable[[nn.Module, int], Tensor]]:
    layers = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return nn.Sequential(*layers), _loss
