"""A few exchanges on a small model, as data, and how a rank runs them."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aggbench import torch_private
from aggbench.aggregators import schedule
from aggbench.aggregators.registry import Recipe
from aggbench.bench.check.names import USUAL_NAMES
from aggbench.errors import InputError
from aggbench.launcher.worker import report

LAYOUTS = ("packed", "layer", "bucketed")

# Small enough to cut the models here into several buckets.
BUCKET_MB = 0.002

# Beyond one for each rank, which a strategy with a group for each pair has.
_MOST_NEW_GROUPS = 32

Values = dict[str, Any]


def zeros(*shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Parameters for a trial, under the keys a, b, c and so on."""
    return {chr(97 + i): torch.zeros(shape, dtype=dtype) for i, shape in enumerate(shapes)}


@dataclass(frozen=True)
class Trial:
    """The inputs are seeded normal values, which `edit(inputs, rank, exchange)` may change.

    An input of None is a missing gradient; with `freeze`, that of a frozen parameter. A tensor
    listed under two keys is one shared parameter. With `backward`, gradients come from two
    backward passes into the tensors that the last exchange left. `names` gives each key's name in
    the model.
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
    after_warm_up: bool = False
    device: str = "cpu"
    names: dict[str, str] = field(default_factory=USUAL_NAMES.copy)

    def __str__(self) -> str:
        tensors = ", ".join(
            f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in self.tensors().values()
        )
        call = f"{self.layout} {self.target}, op {self.op}"
        call += ", after the warm-up" * self.after_warm_up
        return f"{call}, on {tensors or 'no parameters'}"

    def tensors(self) -> dict[str, Tensor]:
        """Each parameter and buffer under its first key."""
        first = {id(t): key for key, t in reversed((self.parameters | self.buffers).items())}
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


class _Model(nn.Module):
    def forward(self, gradients: dict[str, Tensor]) -> Tensor:
        """A loss that has these gradients, which are given by name."""
        products = [(self.get_parameter(name) * each).sum() for name, each in gradients.items()]
        return torch.stack(products).sum()

    def place_of(self, name: str) -> tuple[nn.Module, str]:
        """The module that is to hold a tensor, made if need be, and the attribute."""
        *path, attribute = name.split(".")
        module: nn.Module = self
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, nn.Module())
            module = getattr(module, step)
        return module, attribute


class Replica:
    """A rank's model for a trial, and a new strategy."""

    def __init__(
        self, recipe: Recipe, trial: Trial, group: dist.ProcessGroup | None = None
    ) -> None:
        self.trial, self.model = trial, _Model()
        made = {id(t): nn.Parameter(self._placed(t)) for t in trial.parameters.values()}
        buffers = {id(t): self._placed(t) for t in trial.buffers.values()}
        for key, like in trial.parameters.items():
            nn.Module.register_parameter(*self.model.place_of(trial.names[key]), made[id(like)])
        for key, like in trial.buffers.items():
            nn.Module.register_buffer(*self.model.place_of(trial.names[key]), buffers[id(like)])
        self.members = {key: (made | buffers)[id(like)] for key, like in trial.tensors().items()}
        size = dist.get_world_size(group)
        self._most_groups = len(torch_private.all_groups()) + size + _MOST_NEW_GROUPS
        self.strategy = recipe.build(group, model=self.model, world_size=size)
        self.period = schedule.cycle(self.strategy)
        options: dict[str, Any] = {"buffers": True} if trial.buffers else {}
        options |= {"bucket_mb": BUCKET_MB} if trial.layout == "bucketed" else {}
        bind = self.strategy.agg_grad if trial.target == "grads" else self.strategy.agg_model
        self.call = partial(
            bind(trial.layout == "layer", **options), self.model, trial.op, trial.denom
        )
        self.streams = schedule.calls_per_result(self.strategy) > 1
        if trial.after_warm_up:
            self.warm_up(most_cycles=16)

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.trial.device, copy=True)

    def by_name(self, values: Values) -> dict[str, Tensor]:
        """Inputs as the model's `forward` takes them."""
        return {self.trial.names[key]: self._placed(value) for key, value in values.items()}

    def load(self, values: Values) -> None:
        self.model.zero_grad(set_to_none=not self.trial.backward)
        for key, value in values.items():
            member = self.members[key]
            if self.trial.target == "weights":
                member.data.copy_(value)
            elif self.trial.backward:
                for _ in range(2):
                    (member * self._placed(value) / 2).sum().backward()
            else:
                member.requires_grad_(value is not None or not self.trial.freeze)
                member.grad = None if value is None else self._placed(value)

    def values(self, target: str | None = None) -> Values:
        grads = (target or self.trial.target) == "grads"
        found = {key: each.grad if grads else each.data for key, each in self.members.items()}
        return {key: None if v is None else v.to("cpu", copy=True) for key, v in found.items()}

    def end_step(self) -> None:
        """Show the parent that the rank has not hung, and stop a leak before the system does."""
        report(True)
        if len(torch_private.all_groups()) > self._most_groups:
            raise InputError(
                "it keeps making process groups, each with threads and sockets of its own: call "
                "new_group once, and keep the result on self"
            )

    def exchange(self, values: Values | None) -> Values:
        """One whole period, on new inputs or on what is there, and what its exchange gave."""
        if values is not None:
            self.load(values)
        self.call()
        # Fragments have had their turns only at the end of a period.
        state = self.strategy._agg_driver.states[self.trial.target]
        for _ in range((1 - state.calls) % self.period if self.streams else 0):
            self.call()
        results = self.values()
        for _ in range(0 if self.streams else self.period - 1):
            self.call()
        self.end_step()
        return results

    def zero_inputs(self) -> Values:
        """Zeros, which leave no residual. A gradient that is missing at first is missing here."""
        return {k: v if v is None else v * 0 for k, v in self.trial.inputs(0, 0).items()}

    def warm_up(self, most_cycles: int = 2000) -> None:
        """Pass the strategy's warm-up. The middle of a long one is counted and not run."""
        cycles, inputs = schedule.warm_up_cycles(self.strategy), self.zero_inputs()
        for index in range(min(cycles, most_cycles)):
            if index == most_cycles // 2 and cycles > most_cycles:
                state = self.strategy._agg_driver.states[self.trial.target]
                calls = (cycles - most_cycles) * self.period
                state.calls += calls
                state.steps += calls // self.strategy.period
            self.exchange(inputs)


def run_trial(
    rank: int, recipe: Recipe, trial: Trial, group: dist.ProcessGroup | None = None
) -> list[Values]:
    """What each exchange left in the model."""
    replica = Replica(recipe, trial, group)
    results = [replica.exchange(trial.inputs(rank, index)) for index in range(trial.exchanges)]
    replica.strategy._agg_wait()
    return results
