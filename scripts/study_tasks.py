"""The tasks of `make study` and `make advice`, small enough to train hundreds of times."""

from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

from aggbench import Task
from aggbench.bench.models.gpt import GPT
from aggbench.bench.train import text

_CONTEXT = 32


def language_model() -> Task:
    """The task `text` with a narrower model and shorter windows."""
    task, _ = text.make(None)
    train, validation = (
        TensorDataset(*(each[:, :_CONTEXT] for each in data.tensors))
        for data in (task.train_data, task.validation_data)
    )
    model = GPT(vocabulary=256, context=_CONTEXT, width=64, heads=4, depth=2)
    return Task(model, train, validation, task.loss, task.optimizer, steps=300, batch_size=8)


def _teacher_labels(count: int, seed: int) -> TensorDataset:
    fixed, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    hidden, last = torch.randn(32, 64, generator=fixed), torch.randn(64, 10, generator=fixed)
    inputs = torch.randn(count, 32, generator=own)
    return TensorDataset(inputs, ((inputs @ hidden / 4).tanh() @ last).argmax(1))


def classifier() -> Task:
    """A perceptron learns the ten classes of a fixed random network, by SGD with momentum."""
    layers = nn.Linear(32, 384), nn.GELU(), nn.Linear(384, 384), nn.GELU(), nn.Linear(384, 10)
    optimizer = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    data = _teacher_labels(200_000, 1), _teacher_labels(2048, 2)
    return Task(nn.Sequential(*layers), *data, nn.functional.cross_entropy, optimizer, 300, 128)
