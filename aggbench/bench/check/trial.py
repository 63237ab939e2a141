"""A few exchanges on a small model, as data, and how a rank plays them."""

import re
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aggbench.aggregators import children, schedule
from aggbench.aggregators.partition import PartitionAggregation
from aggbench.aggregators.registry import Recipe
from aggbench.bench.choices import device_of
from aggbench.launcher.worker import report

LAYOUTS = ("packed", "layer", "bucketed")

# Small enough to cut the models here into several buckets.
_BUCKET_MB = 0.002

Values = dict[str, Any]


def zeros(*shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Parameters for a trial, named a, b, c and so on."""
    return {chr(97 + i): torch.zeros(shape, dtype=dtype) for i, shape in enumerate(shapes)}


@dataclass(frozen=True)
class Trial:
    """The inputs are seeded normal values, which `edit(inputs, rank, exchange)` may change.

    An input of None is a missing gradient; with `freeze`, that of a frozen parameter. A tensor
    listed under two names is one shared parameter. With `backward`, gradients come from two
    backward passes into the tensors that the last exchange left.
    """

    parameters: dict[str, Tensor]
    layout: str = "packed"
    target: str = "grads"
    op: str = "avg"
    denom: float | None = None
    exchanges: int = 2
    edit: Callable[[Values, int, int], object] | None = None
    buffers: dict[str, Tensor] = field(default_factory=dict)
    freeze: bool = False
    backward: bool = False
    device: str = "cpu"

    def __str__(self) -> str:
        tensors = ", ".join(
            f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in self.tensors().values()
        )
        return f"{self.layout} {self.target}, op {self.op}, on {tensors or 'no parameters'}"

    def tensors(self) -> dict[str, Tensor]:
        """Each parameter and buffer under its first name."""
        first = {id(t): name for name, t in reversed((self.parameters | self.buffers).items())}
        return {n: t for n, t in (self.parameters | self.buffers).items() if first[id(t)] == n}

    def inputs(self, rank: int, exchange: int) -> Values:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{rank} {exchange}".encode()))
        values = {}
        for name, like in self.tensors().items():
            drawn = torch.randn(
                like.shape,
                generator=generator,
                dtype=torch.promote_types(like.dtype, torch.float32),
            )
            values[name] = torch.empty_like(like).copy_(drawn)
        if self.edit is not None:
            self.edit(values, rank, exchange)
        return values


def _fit_patterns(strategy: Any) -> None:
    """A partition's pattern is for a real model, so here each gets one that uses both its parts."""
    partitions = [e for e in children.family(strategy) if isinstance(e, PartitionAggregation)]
    for partition, pattern in zip(partitions, cycle(["^b", "^[cd]", "^a"])):
        partition.match = re.compile(pattern)
        warnings.filterwarnings("ignore", re.escape(f"match={pattern} "))


class Player:
    """A rank's model for a trial, and a new strategy."""

    def __init__(
        self, recipe: Recipe, trial: Trial, group: dist.ProcessGroup | None = None
    ) -> None:
        self.trial, self.model = trial, nn.Module()
        self._device = device_of(trial.device)
        made = {id(t): nn.Parameter(self._placed(t)) for t in trial.parameters.values()}
        for name, like in trial.parameters.items():
            self.model.register_parameter(name, made[id(like)])
        for name, like in trial.buffers.items():
            self.model.register_buffer(name, self._placed(like))
        self.members: dict[str, Tensor] = {
            name: getattr(self.model, name) for name in trial.tensors()
        }
        self.strategy = recipe.build(group, model=self.model, world_size=dist.get_world_size())
        self.period = schedule.cycle(self.strategy)
        _fit_patterns(self.strategy)
        options: dict[str, Any] = {"buffers": True} if trial.buffers else {}
        options |= {"bucket_mb": _BUCKET_MB} if trial.layout == "bucketed" else {}
        bind = self.strategy.agg_grad if trial.target == "grads" else self.strategy.agg_model
        aggregate = bind(trial.layout == "layer", **options)
        self.call = partial(aggregate, self.model, trial.op, trial.denom)

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, copy=True)

    def load(self, values: Values) -> None:
        self.model.zero_grad(set_to_none=not self.trial.backward)
        for name, value in values.items():
            member = self.members[name]
            if self.trial.target == "weights":
                member.data.copy_(value)
            elif self.trial.backward:
                for _ in range(2):
                    (member * self._placed(value) / 2).sum().backward()
            else:
                member.requires_grad_(value is not None or not self.trial.freeze)
                member.grad = None if value is None else self._placed(value)

    def values(self) -> Values:
        grads = self.trial.target == "grads"
        found = {
            name: member.grad if grads else member.data for name, member in self.members.items()
        }
        return {name: None if v is None else v.to("cpu", copy=True) for name, v in found.items()}

    def exchange(self, values: Values | None) -> Values:
        """One whole period, on new inputs or on what is there, and what its exchange gave."""
        if values is not None:
            self.load(values)
        self.call()
        results = self.values()
        for _ in range(self.period - 1):
            self.call()
        report()
        return results

    def warm_up(self) -> None:
        """Pass the strategy's warm-up on zeros, which leave no residual."""
        for _ in range(schedule.warm_up_cycles(self.strategy)):
            self.exchange({name: torch.zeros_like(t) for name, t in self.trial.tensors().items()})


def play(rank: int, recipe: Recipe, trial: Trial) -> list[Values]:
    """What each exchange left in the model."""
    player = Player(recipe, trial)
    return [player.exchange(trial.inputs(rank, i)) for i in range(trial.exchanges)]
