"""The tasks that a rank runs for `aggbench run`."""

import gc
from dataclasses import dataclass
from typing import Any

import torch

from aggbench.aggregators.registry import claims_of
from aggbench.bench import accuracy, choices, memory, timing
from aggbench.bench.cases import Case
from aggbench.bench.subject import Subject
from aggbench.comm.worker import report
from aggbench.kernels import dispatch

# The workload last built, kept from case to case.
_subjects: dict[object, Subject] = {}


@dataclass(frozen=True)
class Measurement:
    """`shared` is the same on all ranks. Unless `counted`, some traffic bypassed the meter."""

    timing: timing.Timing
    peak_memory_bytes: int
    counted: bool
    claims_exact: bool
    shared: dict[str, Any]


def prepare(rank: int, case: Case) -> None:
    """Build the workload, unless the last case had the same."""
    key = case.workload, case.dtype, case.device, case.settings.seed
    if key not in _subjects:
        _subjects.clear()
        gc.collect()
        _subjects[key] = Subject(case, choices.reference_group())


def _peak_memory(subject: Subject, case: Case) -> int:
    """Over a new strategy's first two exchanges, on gradient tensors that outlive them."""
    grads = subject.load(case.target, 0)

    def work() -> None:
        strategy, step = subject.strategy(case)
        for _ in range(strategy.period + 1):
            for parameter, grad in zip(subject.parameters, grads, strict=True):
                parameter.grad = grad
            step()
            report()

    return memory.peak_bytes(work)


def measure(rank: int, case: Case) -> Measurement:
    """Errors, time and memory, each with a new strategy."""
    (subject,) = _subjects.values()
    judge = accuracy.Judge(subject, case, choices.reference_group())
    torch.manual_seed(case.settings.seed * 65_537 + rank)
    with dispatch.using(case.settings.kernels):
        strategy, _ = subject.strategy(case)
        shared = accuracy.errors(subject, case, judge) | {"period": strategy.period}
        timed = timing.time_steps(subject, case)
        if strategy.neighbors_only and case.settings.op == "avg":
            shared["consensus"] = accuracy.consensus(subject, case, judge)
        report()
        peak = _peak_memory(subject, case)
    subject.model.zero_grad()
    gc.collect()
    exact = "exact" in claims_of(strategy)
    return Measurement(timed, peak, choices.all_counted(), exact, shared)
