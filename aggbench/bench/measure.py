"""The tasks that a rank runs for `aggbench run`."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from aggbench.aggregators import schedule
from aggbench.aggregators.registry import claims_of
from aggbench.backend import emulation, hosts
from aggbench.bench import accuracy, choices, memory, sampling, timing
from aggbench.bench.cases import Case
from aggbench.bench.sharded import ShardedSubject
from aggbench.bench.subject import Subject
from aggbench.kernels import dispatch
from aggbench.launcher.worker import report

# The workload last built, kept from case to case.
_subjects: dict[object, Subject] = {}
# What no link changes: the errors and the memory of each case on that workload.
_untimed: dict[str, tuple[dict[str, Any], dict[str, int | None]]] = {}


@dataclass(frozen=True)
class Measurement:
    """`shared` is the same on all ranks."""

    timing: timing.Timing
    shared: dict[str, Any]
    peaks: dict[str, int | None]


def prepare(rank: int, case: Case) -> None:
    """Build the workload, unless the last case had the same."""
    key = case.workload, case.dtype, case.device, case.settings.seed, case.shards
    if key not in _subjects:
        _subjects.clear()
        _untimed.clear()
        gc.collect()
        kind = ShardedSubject if case.shards else Subject
        _subjects[key] = kind(case, choices.reference_group())


def _peak_memory(subject: Subject, case: Case) -> dict[str, int | None]:
    """Over a new strategy's first two exchanges, on gradient tensors that outlive them."""
    grads = subject.load(case.target, 0)

    def work() -> None:
        strategy, step = subject.strategy(case)
        for _ in range(schedule.cycle(strategy) + 1):
            for parameter, grad in zip(subject.parameters, grads, strict=True):
                parameter.grad = grad
            step()
            report()
        strategy._agg_wait()

    total, on_device = memory.peak_bytes_with_device(work, subject.device)
    return {"peak_memory_bytes": total, "peak_device_memory_bytes": on_device}


def _bytes_per_edge(case: Case) -> float:
    """What a step hands over for each row or column of a matrix, beyond what its size explains."""
    sent, names = [], case.workload.names
    for shape in (sampling.SQUARE, sampling.OBLONG):
        shapes = (*[(1,)] * (len(names) - 1), shape)
        trial = replace(case, workload=replace(case.workload, stand_ins=shapes))
        sent.append(timing.payload_bytes(Subject(trial, choices.reference_group()), trial))
    if math.isclose(*sent, rel_tol=0.1):
        return 0.0
    return (sent[1] - sent[0]) / (sum(sampling.OBLONG) - sum(sampling.SQUARE))


def _for_scaling(subject: Subject, case: Case) -> dict[str, Any]:
    """What carries a time to a GPU, and a sample's bytes to the whole model."""
    found = {"copy_s": subject.time_one_pass()}
    return found | (
        {} if case.workload.sample is None else {"bytes_per_edge": _bytes_per_edge(case)}
    )


@contextmanager
def _working_on(rank: int, case: Case) -> Iterator[Subject]:
    (subject,) = _subjects.values()
    torch.manual_seed(case.settings.seed * 65_537 + rank)
    with dispatch.using(case.settings.kernels), emulation.placed_on(case.cluster):
        yield subject
    subject.model.zero_grad()
    gc.collect()
    if subject.device.type == "cuda":
        torch.cuda.empty_cache()  # Other ranks may share the GPU.


def measure(rank: int, case: Case) -> Measurement:
    """Errors, memory and time, each with a new strategy."""
    with _working_on(rank, case) as subject:
        key = repr(case.identity() | {"link": None, "cluster": hosts.of_ranks(None)})
        if key not in _untimed:
            judge = accuracy.Judge(subject, case, choices.reference_group())
            shared = accuracy.errors(subject, case, judge)
            if shared.pop("neighbors_only") and case.settings.op == "avg":
                shared["consensus"] = accuracy.consensus(subject, case, judge)
            _untimed[key] = shared | _for_scaling(subject, case), _peak_memory(subject, case)
        return Measurement(timing.time_steps(subject, case), *_untimed[key])


def measure_time(rank: int, case: Case) -> Measurement:
    """What a prediction needs, without the errors and the memory."""
    with _working_on(rank, case) as subject:
        timed = timing.time_steps(subject, case)
        claims = sorted(claims_of(subject.strategy(case)[0]))
        declared = {"period": timed.period, "claims": claims}
        return Measurement(timed, declared | _for_scaling(subject, case), {})


def time_again(rank: int, case: Case) -> timing.Timing:
    with _working_on(rank, case) as subject:
        return timing.time_steps(subject, case)
