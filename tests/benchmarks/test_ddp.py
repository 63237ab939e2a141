"""A whole DDP step on one sample, through 24 square layers: 100 MB of weights unless stated."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from aggbench.training import attach
from tests.benchmarks.race import race, stock_gloo

pytestmark = pytest.mark.timeout(900)


def wrapped(group=None, width=1024, depth=24, **options):
    torch.manual_seed(0)
    return DistributedDataParallel(
        nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))),
        process_group=group,
        **options,
    )


def attached(spec, group=None):
    attach(model := wrapped(group), spec)
    return model


def pytorchs(spec, **options):
    """DDP with PyTorch's own hook for that method."""
    model = wrapped(**options)
    if spec == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif spec != "allreduce":
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=4, start_powerSGD_iter=2
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


def race_of(ours, theirs, group=None, rounds=30):
    models, generator = (ours, theirs), torch.Generator().manual_seed(dist.get_rank())
    sample = torch.randn(1, ours.module[0].in_features, generator=generator)
    steps = [lambda model=model: model(sample).square().sum().backward() for model in models]
    samples = race(steps, lambda _: [model.zero_grad() for model in models], rounds, group=group)
    for model, step in zip(models, steps, strict=True):
        model.zero_grad()
        step()
    # A bias travels whole under every hook.
    first, second = (model.module[-1].bias.grad for model in models)
    assert (first - second).norm() < 1e-2 * second.norm()
    return samples


RACES = {
    "DDP on aggbench, 2 MB; on stock gloo": (
        lambda: wrapped(None, 512, 2),
        lambda: wrapped(stock_gloo(), 512, 2),
        {"times_faster": 2},
    ),
    "DDP on aggbench; on stock gloo": (wrapped, lambda: wrapped(stock_gloo()), {"times_faster": 2}),
    "DDP with allreduce attached; stock": (
        lambda: attached("allreduce"),
        wrapped,
        {"times_slower": 1.05},
    ),
    "DDP with fp16; PyTorch's hook": (
        lambda: attached("fp16"),
        lambda: pytorchs("fp16"),
        {"times_slower": 1},
    ),
    "DDP with powersgd:rank=4; PyTorch's hook": (
        lambda: attached("powersgd:rank=4"),
        lambda: pytorchs("powersgd:rank=4"),
        {"times_slower": 1},
    ),
}


@pytest.mark.parametrize("work", RACES)
def test_ddp_step(ranks, versus, work):
    ours, theirs, target = RACES[work]
    versus(work, *ranks(2, lambda rank: race_of(ours(), theirs()))[0], **target)
