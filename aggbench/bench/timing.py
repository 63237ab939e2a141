"""Timing a strategy's steps, and counting what they send."""

import statistics
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from aggbench.bench.cases import Case
from aggbench.bench.choices import all_counted
from aggbench.bench.subject import Subject
from aggbench.comm import emulation, meter
from aggbench.comm.worker import report
from aggbench.network import Link

_BUDGET_S = 1.5
_CACHE_BYTES = 2**27
_FEWEST_SAMPLES, _MOST_SAMPLES = 10, 200


@dataclass(frozen=True)
class Timing:
    """One rank's seconds per step in each sample, and its calls over `steps` steps.

    Unless `is_counted`, some traffic bypassed the meter.
    """

    elapsed_s: list[float]
    blocked_s: list[float]
    counted: meter.Meter
    steps: int
    is_counted: bool


def time_steps(subject: Subject, case: Case) -> Timing:
    """A sample is one step, or the mean over one whole period."""
    strategy, step = subject.strategy(case)
    subject.warm_up(case, strategy, step)
    link = Link.parse(case.link)
    # A sample of a model would stay in the cache, as the whole of it cannot.
    evictor = torch.zeros(_CACHE_BYTES // 4) if case.workload.sample else None

    def sample(batch: int, counted: meter.Meter, link: Link | None = None) -> tuple[float, float]:
        # Held until the clock has stopped: a training loop frees them in `zero_grad`.
        fresh = subject.load(case.target, batch)
        if evictor is not None:
            evictor.add_(1)
        subject.synchronize()
        report()
        # The second barrier lines up a rank that had gone to sleep in the first.
        dist.barrier()
        dist.barrier()
        with meter.recording(counted), emulation.over(link):
            blocked, start = counted.blocked_s, time.perf_counter()
            for _ in range(strategy.period):
                step()
            subject.synchronize()
            elapsed = time.perf_counter() - start
        # A rank that is done must not take a core from one that is not.
        dist.barrier()
        del fresh
        return elapsed / strategy.period, (counted.blocked_s - blocked) / strategy.period

    lap_s = _BUDGET_S
    # The first call compares the models, which is no part of a step.
    for batch in reversed(range(max(1, case.settings.warmup))):
        start = time.perf_counter()
        sample(batch, meter.Meter(), None if batch else link)
        lap_s = time.perf_counter() - start
    # A step that is mostly a link's delay hardly varies.
    fewest = _FEWEST_SAMPLES // (2 if link else 1)
    count = torch.tensor(
        case.settings.iters or min(_MOST_SAMPLES, max(fewest, int(_BUDGET_S / lap_s)))
    )
    dist.all_reduce(count, dist.ReduceOp.MIN)
    counted = meter.Meter()
    samples = [sample(case.settings.warmup + i, counted, link) for i in range(int(count))]
    elapsed, blocked = map(list, zip(*samples, strict=True))
    return Timing(elapsed, blocked, counted, len(samples) * strategy.period, all_counted())


def _operations(timing: Timing) -> list[dict[str, Any]]:
    """Calls per step. Sizes that vary from step to step are pooled with those near them."""
    pools: defaultdict[object, Counter[int]] = defaultdict(Counter)
    for (kind, size, peers), count in timing.counted.operations.items():
        regular = count >= len(timing.elapsed_s)
        pools[kind, peers, size if regular else -size.bit_length()][size] += count
    operations = []
    for (kind, peers, _), sizes in pools.items():  # type: ignore[misc]
        mean = sum(size * count for size, count in sizes.items()) / sizes.total()
        per_step = sizes.total() / timing.steps
        operations.append(
            {"kind": kind, "bytes": _whole(mean), "peers": peers, "count": _whole(per_step)}
        )
    return operations


def _whole(number: float) -> float:
    return int(number) if number == int(number) else number


def summarize(timings: list[Timing]) -> dict[str, Any]:
    """The result keys from all ranks' timings."""
    samples = [max(sample) for sample in zip(*(t.elapsed_s for t in timings), strict=True)]
    result: dict[str, Any] = {"samples_s": samples, "median_s": statistics.median(samples)}
    if not all(timing.is_counted for timing in timings):
        return result
    # The rank that computes longest sets the pace. The others' wait for it is not communication.
    working = [
        [max(0.0, e - b) for e, b in zip(t.elapsed_s, t.blocked_s, strict=True)] for t in timings
    ]
    compute = statistics.median(max(sample) for sample in zip(*working, strict=True))
    busiest = max(timings, key=lambda t: (t.counted.wire_bytes, t.counted.payload_bytes))
    return result | {
        "compute_s": compute,
        "decode_s": min(compute, max(t.counted.decode_s / t.steps for t in timings)),
        "send_rounds": _whole(busiest.counted.send_rounds / busiest.steps),
        "comm_s": result["median_s"] - compute,
        "operations": _operations(busiest),
        "payload_bytes": _whole(busiest.counted.payload_bytes / busiest.steps),
        "wire_bytes": _whole(busiest.counted.wire_bytes / busiest.steps),
    }
