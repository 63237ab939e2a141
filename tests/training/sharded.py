"""A model with uneven and empty shards, tied and frozen weights, and its ways to be trained."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import aggbench
from aggbench.training import AggregatingOptimizer, attach

BUCKET_MB = 0.0005


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.gate = nn.Linear(12, 19), nn.Linear(19, 12), nn.Linear(12, 1)

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) * self.gate(x).sigmoid()


class Network(nn.Module):
    """A gate's one row leaves all but one shard empty. `spare` is used only if asked for."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.blocks = nn.Embedding(7, 12), nn.Sequential(Block(), Block())
        self.spare, self.head = nn.Linear(12, 1), nn.Linear(12, 7, bias=False)
        self.head.weight = self.embed.weight
        self.blocks[0].down.weight.requires_grad_(False)

    def forward(self, tokens, spare=False):
        x = self.blocks(self.embed(tokens))
        return self.head(x + self.spare(x) if spare else x)


@functools.cache
def _mesh(world, replicas):
    shape = replicas, world.size() // replicas
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))


def mesh_of(replicas):
    return _mesh(dist.group.WORLD, replicas)


def shard(model, mesh, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def loss_of(model, step, ranks=None, **options):
    """On this rank's batch, or on those of some ranks joined."""
    seeds = [100 * step + rank for rank in ranks or [dist.get_rank()]]
    batches = [torch.randint(7, (5,), generator=torch.Generator().manual_seed(s)) for s in seeds]
    tokens = torch.cat(batches)
    return nn.functional.cross_entropy(model(tokens, **options).float(), (tokens + 1) % 7)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.03, momentum=0.5, weight_decay=0.01)


def whole(model):
    """A replica's weights, gathered."""
    tensors = model.state_dict().values()
    return torch.cat([getattr(t, "full_tensor", t.clone)().flatten() for t in tensors])


class Loop:
    """The way `stock` is FSDP2's own hybrid sharding. With no `replicas` nothing is sharded."""

    def __init__(self, way, spec=None, replicas=2, model=None, scaler=None, **options):
        self.way, self.model, group = way, model or Network(), None
        self.scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        if replicas:
            mesh = mesh_of(replicas)
            shard(self.model, mesh if way == "stock" else mesh["shard"], **options)
            group = mesh["replicate"].get_group()
        self.optimizer, layout = sgd(self.model), {"bucket_mb": BUCKET_MB, "scaler": scaler}
        if way != "stock":
            make = spec if callable(spec) else functools.partial(aggbench.create, spec)
            self.strategy = make(group=group)
        if way == "hook":
            attach(self.model, self.strategy, **layout)
        elif way == "optimizer":
            self.optimizer = AggregatingOptimizer(
                self.optimizer, self.model, self.strategy, **layout
            )

    def aggregate(self):
        if self.way == "explicit":
            self.strategy.agg_grad(bucket_mb=BUCKET_MB)(self.model)
        elif self.way == "optimizer":
            self.optimizer.aggregate()

    def run(self, steps, **options):
        for step in steps:
            self.optimizer.zero_grad()
            loss_of(self.model, step, **options).backward()
            self.aggregate()
            nn.utils.clip_grad_norm_(self.model.parameters(), 2.0)
            self.optimizer.step()
        return whole(self.model)
