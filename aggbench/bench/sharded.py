"""A workload that is sharded as by FSDP2, so that a step has its collectives beside the strategy's.

There is no forward or backward pass, so FSDP2's calls are made here: two all-gathers of the
parameters, and a reduce-scatter of the gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aggbench import comm, torch_private
from aggbench.aggregators.base import Aggregation
from aggbench.analysis.rows import ALL_RANKS
from aggbench.backend.default_group import resolve
from aggbench.backend.subgroups import Subgroup
from aggbench.bench.cases import Case
from aggbench.bench.subject import Subject, bind
from aggbench.packing.layout import Layout
from aggbench.packing.model import Weights
from aggbench.training import fsdp

# What stands for a module that `fully_shard` was applied to.
_UNIT = Layout(bucket_mb=25)


def _chunks(tensor: Tensor, count: int) -> list[Tensor]:
    """FSDP2's shards, of which the last may be short or empty."""
    rows = torch.atleast_1d(tensor)
    return [*rows.chunk(count), *[rows[:0]] * count][:count]


class _Rows:
    """A buffer with a row for each rank, which holds that rank's padded shards of some tensors."""

    def __init__(self, tensors: list[Tensor], count: int) -> None:
        chunks = [_chunks(tensor, count) for tensor in tensors]
        widths = [own[0].numel() for own in chunks]
        self.buffer = tensors[0].new_zeros(count, sum(widths))
        self._widths, self._chunks = widths, chunks
        by_rank = [self.views(row, rank) for rank, row in enumerate(self.buffer)]
        self._pieces = [view for views in zip(*by_rank, strict=True) for view in views]

    def views(self, row: Tensor, rank: int) -> list[Tensor]:
        parts = zip(row.split(self._widths), self._chunks, strict=True)
        return [part[: own[rank].numel()].view(own[rank].shape) for part, own in parts]

    def fill(self, tensors: list[Tensor]) -> None:
        pieces = [chunk for tensor in tensors for chunk in _chunks(tensor, len(self.buffer))]
        torch_private.foreach_copy_(self._pieces, pieces)


def _module_of(parameters: dict[str, nn.Parameter]) -> nn.Module:
    """One that has those parameters under those names."""
    root = nn.Module()
    for name, parameter in parameters.items():
        *path, own = name.split(".")
        module = root
        for step in path:
            if step not in dict(module.named_children()):
                module.add_module(step, nn.Module())
            module = module.get_submodule(step)
        module.register_parameter(own, parameter)
    return root


class ShardedSubject(Subject):
    """Consecutive ranks share a replica. A strategy gets this rank's shards, as under FSDP2."""

    def __init__(self, case: Case, gloo: dist.ProcessGroup) -> None:
        super().__init__(case, gloo)
        world, rank = resolve(None), dist.get_rank()
        self._groups: list[Subgroup] = []
        if isinstance(count := case.shards, int):
            first = rank - rank % count
            members = range(first, first + count), range(rank % count, world.size(), count)
            self._groups = [Subgroup.of(world, ranks) for ranks in members]
        self._within = self._groups[0].group if self._groups else world
        self._count, self._rank = self._within.size(), self._within.rank()

        weights = Weights(self.model)
        self._shards = [
            nn.Parameter(_chunks(p.data, self._count)[self._rank].clone(), p.requires_grad)
            for p in self.parameters
        ]
        self._sharded = _module_of(dict(zip(weights.names, self._shards, strict=True)))
        self._units: list[tuple[Tensor, list[int], _Rows | None]] = []
        for pack in _UNIT.packs(dict(enumerate(weights.entries)), lambda device: device):
            gathered = _Rows([self.parameters[i].data for i in pack.indices], self._count).buffer
            trained = [i for i in pack.indices if self.parameters[i].requires_grad]
            rows = (
                _Rows([self.parameters[i].data for i in trained], self._count) if trained else None
            )
            self._units.append((gathered, trained, rows))

    def load(self, target: str, batch: int | None) -> list[Tensor | None]:
        """A replica's ranks take one local step, which is the mean of their own."""
        fresh = super().load(target, batch)
        self._sharded.zero_grad()
        if target == "weights":
            for parameter, shard in zip(self.parameters, self._shards, strict=True):
                mean = comm.all_reduce(parameter.data, "avg", group=self._within)
                shard.data.copy_(_chunks(mean, self._count)[self._rank])
        return fresh

    def values(self, target: str) -> list[Tensor | None]:
        """The replica's, gathered."""
        own = [shard.grad if target == "grads" else shard.data for shard in self._shards]
        return [
            None if shard is None else comm.all_gather(shard, group=self._within).view(whole.shape)
            for shard, whole in zip(own, self.parameters, strict=True)
        ]

    def strategy(self, case: Case) -> tuple[Aggregation, Callable[[], object]]:
        """A new strategy, and all the communication of one training step with it."""
        if case.shards == ALL_RANKS:
            strategy = case.recipe.build(model=self._sharded, world_size=case.world_size)
            compressed = fsdp.reduce_scatter_of(self._sharded, strategy)
            return strategy, lambda: self._make_calls(case.target, compressed)
        between = self._groups[1].group
        strategy = case.recipe.build(between, model=self._sharded, world_size=between.size())
        aggregate = bind(strategy, self._sharded, case)

        def step() -> None:
            self._make_calls(case.target)
            aggregate()

        return strategy, step

    def _make_calls(self, target: str, compressed: Any = None) -> None:
        group, mean = self._within, dist.ReduceOp.AVG
        grads = [p.grad for p in self.parameters] if target == "grads" else self._spare_grads
        for gathered, _, _ in self._units:
            dist.all_gather([*gathered], gathered[self._rank], group)
        for gathered, trained, rows in reversed(self._units):
            dist.all_gather([*gathered], gathered[self._rank], group)
            if rows is None:
                continue
            mine = ((grads[i], self.parameters[i]) for i in trained)
            rows.fill([torch.zeros_like(p) if grad is None else grad for grad, p in mine])
            reduced = torch.empty_like(rows.buffer[0])
            if compressed is None:
                dist.reduce_scatter(reduced, [*rows.buffer], mean, group)
            else:
                compressed(reduced, rows.buffer.view(-1), group, mean)
            for index, grad in zip(trained, rows.views(reduced, self._rank), strict=True):
                self._shards[index].grad = grad
