"""One small training problem, and the three ways to put a strategy into it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import aggbench
from aggbench.training import AggregatingOptimizer, attach

WAYS = ["explicit", "hook", "optimizer"]
BUCKET_MB = 0.002


def network(seed=0):
    torch.manual_seed(seed)
    layers = (
        nn.Conv2d(3, 6, 3),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(24, 40),
        nn.Tanh(),
        nn.Linear(40, 2),
    )
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def loss_of(model, step, ranks=None):
    """On this rank's batch, or on those of some ranks joined."""
    seeds = [100 * step + rank for rank in ranks or [dist.get_rank()]]
    batches = [torch.randn(4, 3, 4, 4, generator=torch.Generator().manual_seed(s)) for s in seeds]
    inputs = torch.cat(batches)
    return (model(inputs) - inputs[:, 0, 0, :2]).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


class Loop:
    """The explicit call has the hook's buckets, and the optimizer packs the whole model."""

    def __init__(self, way, spec, model=None, scaler=None, **ddp_options):
        self.model = self.forward = model or network()
        self.strategy, self.optimizer = aggbench.create(spec), sgd(self.model)
        self.scaler, self.aggregate = scaler or torch.amp.GradScaler("cpu", enabled=False), None
        if way == "explicit":
            self.aggregate = self.strategy.agg_grad(bucket_mb=BUCKET_MB, scaler=scaler)
        elif way == "hook":
            self.forward = DistributedDataParallel(self.model, bucket_cap_mb=0.001, **ddp_options)
            attach(self.forward, self.strategy, bucket_mb=BUCKET_MB, scaler=scaler)
        else:
            self.optimizer = AggregatingOptimizer(
                self.optimizer, self.model, self.strategy, scaler=scaler
            )

    def step(self, index, factor=1):
        self.optimizer.zero_grad()
        self.scaler.scale(factor * loss_of(self.forward, index)).backward()
        if self.aggregate:
            self.aggregate(self.model)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def run(self, steps):
        for index in steps:
            self.step(index)
        return flat(self.model)


def one_process(steps, ranks):
    model = network()
    optimizer = sgd(model)
    for index in steps:
        optimizer.zero_grad()
        loss_of(model, index, ranks).backward()
        optimizer.step()
    return flat(model)
