"""Timing a task's passes in this process, before any rank is started."""

import copy
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from aggbench.backend.meter import Meter
from aggbench.bench.train import batches
from aggbench.bench.train.cases import Settings
from aggbench.bench.train.task import Task
from aggbench.errors import InputError, summarize

_FEWEST_SAMPLES = 3
_PASSES_S, _VALIDATION_S = 0.5, 0.05


@dataclass(frozen=True)
class StepTimer:
    """It works on a copy of the model, and takes no further sample after `most_s`."""

    task: Task
    settings: Settings
    batch_size: int
    threads: int
    most_s: float

    @property
    def _device(self) -> torch.device:
        return torch.device(self.settings.device)

    @contextmanager
    def _model(self, what: str) -> Iterator[nn.Module]:
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            yield copy.deepcopy(self.task.model).to(self._device)
        except Exception as error:
            raise InputError(f"{what} of {self.settings.task} fails: {summarize(error)}") from error
        finally:
            torch.set_num_threads(before)

    def _median_s(self, work: Callable[[], object], least_s: float) -> float:
        now = Meter(self._device).now
        samples: list[float] = []
        while len(samples) < _FEWEST_SAMPLES or sum(samples[1:]) < least_s:
            start = now()
            work()
            samples.append(now() - start)
            if sum(samples) > self.most_s:
                break
        return statistics.median(samples[1:] or samples)

    def _loss(self, model: nn.Module, data: Any, indices: list[int]) -> Tensor:
        inputs, targets = batches.fetch(data, indices, self._device)
        return self.task.loss(batches.forward(model, inputs, targets), targets)

    def passes_s(self) -> float:
        """The median seconds of a training step, with no aggregation."""
        data = self.task.train_data
        indices = [index % len(data) for index in range(self.batch_size)]
        with self._model("a training step") as model:
            optimizer = self.task.optimizer(list(model.train().parameters()))

            def step() -> None:
                optimizer.zero_grad()
                for _ in range(self.settings.accumulation_steps):
                    self._loss(model, data, indices).backward()
                optimizer.step()

            return self._median_s(step, _PASSES_S)

    def validation_s(self, indices: list[int]) -> float:
        """The median seconds of a forward pass on a batch of the validation data."""
        with self._model("a validation step") as model, torch.no_grad():
            loss = partial(self._loss, model.eval(), self.task.validation_data, indices)
            return self._median_s(loss, _VALIDATION_S)
