"""A rank's copy of a workload: the model, its gradients on a few batches, and calls on them."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aggbench.aggregators import schedule, workers
from aggbench.aggregators.base import Aggregation
from aggbench.backend.meter import Meter
from aggbench.bench import choices
from aggbench.bench.cases import Case
from aggbench.bench.workloads import Loss
from aggbench.errors import InputError
from aggbench.launcher.worker import report
from aggbench.packing.flat import densified

BATCHES = 3
LEARNING_RATE = 0.01


class Subject:
    """All ranks have the same weights, and each has gradients from batches of its own."""

    def __init__(self, case: Case, gloo: dist.ProcessGroup) -> None:
        rank, seed = dist.get_rank(), case.settings.seed
        torch.manual_seed(seed)
        self.model, loss = case.workload.build()
        self.parameters = list(self.model.parameters())
        for parameter in self.parameters:
            weights = parameter.data.contiguous()
            dist.broadcast(weights, 0, group=gloo)
            parameter.data.copy_(weights)
        self.device = choices.device_of(case.device)
        self._dtype = getattr(torch, case.dtype)
        seeds = [(seed * 1_000_003 + batch * 65_537 + rank) % 2**31 for batch in range(BATCHES)]
        self.batches = [self._gradients(loss, each, case.workload.name) for each in seeds]
        self.model.zero_grad()
        for parameter in self.parameters:
            parameter.data = self._placed(parameter.data)
        self._start: list[Tensor] | None = None
        #: Exact results, which the judges of all its cases share.
        self.references: dict[object, Tensor] = {}

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self._dtype if tensor.is_floating_point() else None)

    def _gradients(self, loss: Loss | None, seed: int, name: str) -> list[Tensor | None]:
        """The backward pass is in the model's own dtype, since 16 bits are slow on a CPU."""
        torch.manual_seed(seed)
        self.model.zero_grad()
        if loss is None:
            grads = [torch.randn_like(p) if p.requires_grad else None for p in self.parameters]
        else:
            value = loss(self.model, seed)
            if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
                raise InputError(f"the loss of {name} must return one number that has a gradient")
            value.backward()
            grads = [p.grad for p in self.parameters]
        placed = [None if grad is None else self._placed(densified(grad)) for grad in grads]
        if not all(grad is None or grad.isfinite().all() for grad in placed):
            raise InputError(
                f"{name} has gradients that are not finite in {self._dtype}: check its loss, or "
                "use a wider dtype"
            )
        report()
        return placed

    def input(self, target: str, batch: int | None, index: int) -> Tensor | None:
        """A new tensor with one parameter's input. With no batch, the same on all ranks.

        Gradients are then zero, and weights have not taken their local step.
        """
        grad = None if batch is None else self.batches[batch % BATCHES][index]
        if target == "weights":
            if self._start is None:
                self._start = [parameter.detach().clone() for parameter in self.parameters]
            start = self._start[index]
            return start.clone() if grad is None else start.add(grad, alpha=-LEARNING_RATE)
        if batch is None and (like := self.batches[0][index]) is not None:
            return torch.zeros_like(like)
        return None if grad is None else grad.clone()

    def load(self, target: str, batch: int | None) -> list[Tensor | None]:
        """Put a step's inputs in the model. Gradients are fresh tensors, which are returned."""
        self.model.zero_grad()
        for index, parameter in enumerate(self.parameters):
            value = self.input(target, batch, index)
            if target == "grads":
                parameter.grad = value
            elif value is not None:
                parameter.data.copy_(value)
        return [parameter.grad for parameter in self.parameters]

    def values(self, target: str) -> list[Tensor | None]:
        return [p.grad if target == "grads" else p.data for p in self.parameters]

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def time_one_pass(self) -> float:
        return time_one_pass(self.batches, self.device)

    def strategy(self, case: Case) -> tuple[Aggregation, Callable[[], object]]:
        """A new strategy, and one step of it."""
        strategy = case.recipe.build(model=self.model, world_size=case.world_size)
        step = bind(strategy, self.model, case)
        if not workers.are_hosts(strategy):
            return strategy, step
        average = strategy.agg_grad(case.layout == "layer", **_buckets(case))
        grads = self._spare_grads

        def step_of_a_host() -> None:
            """Its ranks are one worker, so they average their gradients in every step too."""
            for parameter, grad in zip(self.parameters, grads, strict=True):
                parameter.grad = grad
            average(self.model)
            step()

        return strategy, step_of_a_host

    @cached_property
    def _spare_grads(self) -> list[Tensor | None]:
        return [self.input("grads", 0, index) for index in range(len(self.parameters))]

    def warm_up(self, case: Case, strategy: Aggregation, step: Callable[[], object]) -> None:
        """Bring a strategy to its first ordinary exchange, on inputs that leave no residual."""
        choices.require_measurable(case.recipe, strategy)  # Some can only be built on a rank.
        cycles = schedule.warm_up_cycles(strategy)
        for done in range(cycles):
            self.load(case.target, None)
            for _ in range(schedule.cycle(strategy)):
                step()
            report(f"its own warm-up, {done / cycles:.0%} done")


def time_one_pass(batches: Iterable[Sequence[Tensor | None]], device: torch.device) -> float:
    """The seconds in which all ranks at once read and write one of these lists of tensors."""
    samples, now = [], Meter(device).now
    for batch in batches:
        dist.barrier()
        start = now()
        for tensor in batch:
            if tensor is not None:
                tensor.mul_(1)
        samples.append(now() - start)
    return statistics.median(samples)


def _buckets(case: Case) -> dict[str, Any]:
    return {"bucket_mb": case.settings.bucket_mb} if case.layout == "bucketed" else {}


def bind(strategy: Aggregation, model: nn.Module, case: Case) -> Callable[[], object]:
    """One call of a strategy on a model, with the case's target, layout and op."""
    method = strategy.agg_grad if case.target == "grads" else strategy.agg_model
    aggregate = method(case.layout == "layer", **_buckets(case))
    return partial(aggregate, model, case.settings.op, denominator(case))


def denominator(case: Case) -> float | None:
    """For `custom_avg`, one that no other op gives."""
    return 2.0 * case.world_size if case.settings.op == "custom_avg" else None
