"""A task of your own: telling two interleaved spirals apart.

aggbench train --task examples/own_task.py:spirals --strategy topk:ratio=0.1 --strategy localsgd
"""

from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

import aggbench


def points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (count,), generator=generator)
    radii = 2 * torch.rand(count, generator=generator) + 0.2
    angles = 3 * radii + torch.pi * labels + 0.5 * torch.randn(count, generator=generator)
    return TensorDataset(torch.view_as_real(torch.polar(radii, angles)), labels)


def spirals():
    layers = nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    return aggbench.Task(
        model=nn.Sequential(*layers),
        train_data=points(4000, seed=0),
        validation_data=points(1000, seed=1),
        loss=nn.functional.cross_entropy,
        optimizer=partial(torch.optim.Adam, lr=0.01),
    )
