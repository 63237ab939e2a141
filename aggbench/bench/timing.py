"""Timing a strategy's steps, and counting what they send."""

import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from aggbench import comm
from aggbench.aggregators import schedule
from aggbench.backend import emulation, meter, stock_meter
from aggbench.bench.cases import Case
from aggbench.bench.choices import all_counted
from aggbench.bench.subject import BATCHES, Subject
from aggbench.bench.yardstick import Yardstick
from aggbench.launcher.worker import report
from aggbench.network import Link

_BUDGET_S = 1.5
_SAMPLES_PER_READING = 8
_CACHE_BYTES = 2**27
_FEWEST_SAMPLES, _MOST_SAMPLES = 10, 200


@dataclass(frozen=True)
class Timing:
    """One rank's seconds per step in each sample, and its calls over `periods` periods.

    `counted` is None if some traffic bypassed the meter, and `blocked_s` or `decode_s` if that
    part of the time cannot be told from the rest.
    """

    elapsed_s: list[float]
    blocked_s: list[float] | None
    decode_s: float | None
    counted: meter.Meter | None
    periods: int
    period: int
    yardstick_s: float

    @property
    def steps(self) -> int:
        return self.periods * self.period


class _Stopwatch:
    """Samples of a new strategy. A sample is one step, or the mean over one whole period."""

    def __init__(self, subject: Subject, case: Case) -> None:
        self._subject, self._target = subject, case.target
        self.strategy, self._step = subject.strategy(case)
        self.period = schedule.cycle(self.strategy)
        subject.warm_up(case, self.strategy, self._step)
        self.strategy._agg_wait()
        # A sample of a model would stay in the cache, as the whole of it cannot.
        size = _CACHE_BYTES // 4 if case.workload.sample else 0
        self._evictor = torch.zeros(size, device=subject.device)

    def sample(self, batch: int, link: Link | None, counting: AbstractContextManager[Any]) -> float:
        # Held until the clock has stopped: a training loop frees them in `zero_grad`.
        fresh = self._subject.load(self._target, batch)
        self._evictor.add_(1)
        self._subject.synchronize()
        report()
        # The second barrier lines up a rank that had gone to sleep in the first.
        dist.barrier()
        dist.barrier()
        with counting:
            with emulation.over(link):
                start = time.perf_counter()
                for _ in range(self.period):
                    self._step()
                # There is no backward pass to hide behind, and a time must cover its bytes.
                self.strategy._agg_wait()
            self._subject.synchronize()
            elapsed = time.perf_counter() - start
        # A rank that is done must not take a core from one that is not.
        dist.barrier()
        del fresh
        return elapsed / self.period

    def warm_up(self, steps: int, link: Link | None) -> int:
        """The samples to take, from the pace of the last step, which alone goes over the link."""
        # The first call compares the models, which is no part of a step.
        for left in reversed(range(max(1, steps))):
            report(f"untimed steps, {left + 1:,} to go")
            start = time.perf_counter()
            self.sample(left, None if left else link, nullcontext())
        # A step that is mostly a link's delay hardly varies.
        fewest = _FEWEST_SAMPLES // (2 if link else 1)
        fitting = int(_BUDGET_S / (time.perf_counter() - start))
        return comm.all_reduce(min(_MOST_SAMPLES, max(fewest, fitting)), "min")


def time_steps(subject: Subject, case: Case) -> Timing:
    """On a GPU, counting would make the host wait in every call, so it gets steps of its own."""
    watch, link, is_stock = (
        _Stopwatch(subject, case),
        Link.parse(case.link),
        stock_meter.is_needed(),
    )
    enough, period = watch.warm_up(case.settings.warmup, link), watch.period
    batches = range(case.settings.warmup, case.settings.warmup + (case.settings.iters or enough))
    counted, blocked = meter.Meter(device=subject.device), list[float]()

    @contextmanager
    def counting() -> Iterator[None]:
        before = counted.blocked_s
        with (stock_meter if is_stock else meter).recording(counted):
            yield
        blocked.append((counted.blocked_s - before) / period)

    apart = is_stock or subject.device.type != "cpu"
    yardstick, elapsed = Yardstick(), list[float]()
    for batch in batches:
        report(f"sample {len(elapsed) + 1:,} of {len(batches):,}")
        if len(elapsed) % _SAMPLES_PER_READING == 0:
            yardstick.read()
            watch.sample(batch - 1, None, nullcontext())  # The reading has emptied the caches.
        elapsed.append(watch.sample(batch, link, nullcontext() if apart else counting()))
    yardstick.read()
    for batch in range(BATCHES) if apart else ():
        watch.sample(batch, link, counting())
    periods = len(blocked)
    split: list[float] | None = [statistics.median(blocked)] * len(elapsed) if apart else blocked
    split = [0.0] * len(elapsed) if case.world_size == 1 else split
    decode_s: float | None = counted.decode_s / (periods * period)
    if is_stock:
        # NCCL launches a batch of sends and receives at its end, out of the meter's sight.
        sends = any(kind == "send" for kind, _, _ in counted.operations)
        counted.send_rounds, split, decode_s = periods * sends, None if sends else split, None
    seen = counted if is_stock or all_counted() else None
    return Timing(elapsed, split, decode_s, seen, periods, period, yardstick.seconds)
