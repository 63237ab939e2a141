"""Timing a strategy's steps, and counting what they send."""

import statistics
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist

from aggbench import comm
from aggbench.aggregators import schedule
from aggbench.backend import emulation, hosts, meter, stock_meter
from aggbench.backend.meter import Meter
from aggbench.bench import tracing, unseen
from aggbench.bench.cases import Case
from aggbench.bench.subject import BATCHES, Subject
from aggbench.bench.yardstick import Yardstick
from aggbench.launcher.worker import report
from aggbench.network import Cluster
from aggbench.network.trace import Call

_BUDGET_S = 0.4
_PERIODS_PER_READING = 8
_CACHE_BYTES = 2**27
_FEWEST_SAMPLES, _MOST_SAMPLES = 10, 200
_FEWEST_CYCLES = 3
# Steps are watched for a cycle in rounds, for a longer time once they have been seen to differ.
_ROUND_STEPS, _MOST_ROUNDS, _WATCH_S, _WATCH_UNEVEN_S = 12, 20, 0.1, 5
# However slow the steps are, a cycle that fits in one round is then seen twice.
_FEWEST_UNEVEN_ROUNDS = 2


@dataclass(frozen=True)
class Timing:
    """What one rank found, with the seconds per step in each period.

    Attributes:
        blocked_s, decode_s: None if that part of the time cannot be told from the rest.
        counted: the totals of all the periods in `calls`.
        cycle: the periods in a sample, after which the traffic repeats.
        delay: the most steps for which an exchange was deferred.
    """

    elapsed_s: list[float]
    blocked_s: list[float] | None
    decode_s: float | None
    counted: Meter
    calls: list[tuple[Call, ...]]
    hosts: list[int]
    period: int
    cycle: int
    delay: int
    yardstick_s: float

    @property
    def steps(self) -> int:
        return len(self.calls) * self.period


def _recording(counter: Meter | None) -> AbstractContextManager[object]:
    if counter is None:
        return nullcontext()
    return stock_meter.recording(counter) if stock_meter.is_needed() else meter.recording(counter)


class _Stopwatch:
    """Times a new strategy, one step or one whole period at a time."""

    def __init__(self, subject: Subject, case: Case) -> None:
        self._subject, self._target = subject, case.target
        self.strategy, self._step = subject.strategy(case)
        self.period, self._batch = schedule.cycle(self.strategy), 0
        subject.warm_up(case, self.strategy, self._step)
        self.strategy._agg_wait()
        # A sample of a model would stay in the cache, as the whole of it cannot.
        size = _CACHE_BYTES // 4 if case.workload.sample else 0
        self._evictor = torch.zeros(size, device=subject.device)

    def time(self, cluster: Cluster | None, counter: Meter | None = None) -> float:
        """The seconds per step of the next period."""
        # Held until the clock has stopped: a training loop frees them in `zero_grad`.
        fresh = self._subject.load(self._target, self._batch)
        self._batch += 1
        self._evictor.add_(1)
        self._subject.synchronize()
        report()
        # The second barrier lines up a rank that had gone to sleep in the first.
        dist.barrier()
        dist.barrier()
        with _recording(counter):
            with emulation.over(cluster):
                start = time.perf_counter()
                for _ in range(self.period):
                    self._step()
                    emulation.end_step()
                    if counter is not None:
                        counter.end_step()
                # There is no backward pass to hide behind, and a time must cover its bytes.
                self.strategy._agg_wait()
                if counter is not None:
                    counter.finish()
            self._subject.synchronize()
            elapsed = time.perf_counter() - start
        # A rank that is done must not take a core from one that is not.
        dist.barrier()
        del fresh
        return elapsed / self.period

    def find_cycle(self) -> int:
        """The periods after which the bytes repeat, as with an undeclared dense step."""
        report("untimed steps, to see whether their bytes differ")
        sizes, start = list[float](), time.perf_counter()
        for done in range(1, _MOST_ROUNDS + 1):
            counters = [Meter() for _ in range(-(-_ROUND_STEPS // self.period))]
            for counter in counters:
                self.time(None, counter)
            mine = [time.perf_counter() - start, *(float(each.wire_bytes) for each in counters)]
            spent_s, *latest = comm.all_reduce(mine, "max")
            sizes += latest
            if tracing.cycle_of(sizes):
                if spent_s > _WATCH_S:
                    break
            elif spent_s > _WATCH_UNEVEN_S and done >= _FEWEST_UNEVEN_ROUNDS:
                break
        return tracing.cycle_of(sizes) or 1

    def warm_up(self, periods: int) -> None:
        # The first call compares the models, which is no part of a step.
        for left in range(max(1, periods), 0, -1):
            report(f"untimed steps, {left:,} to go")
            self.time(None)

    def count_samples(self, cluster: Cluster | None, cycle: int) -> int:
        """The samples to take, from the pace of one more untimed period."""
        start = time.perf_counter()
        self.time(cluster)
        fitting = min(_MOST_SAMPLES, int(_BUDGET_S / (time.perf_counter() - start)))
        # A step that is mostly a link's delay hardly varies.
        fewest = _FEWEST_SAMPLES // (2 if cluster and cluster.between else 1)
        return comm.all_reduce(max(_FEWEST_CYCLES, max(fewest, fitting) // cycle), "min")


def payload_bytes(subject: Subject, case: Case) -> float:
    """What the busiest rank hands over in a mean step of a new strategy's second period."""
    watch, counter = _Stopwatch(subject, case), Meter()
    watch.warm_up(1)
    watch.time(None, counter)
    return comm.all_reduce(counter.payload_bytes, "max") / watch.period


def time_steps(subject: Subject, case: Case) -> Timing:
    """On a GPU, counting would make the host wait in every call, so it gets steps of its own."""
    watch, is_stock = _Stopwatch(subject, case), stock_meter.is_needed()
    apart, period = is_stock or subject.device.type != "cpu", watch.period
    yardstick, elapsed, counters = Yardstick(), list[float](), list[Meter]()

    def new_meter() -> Meter:
        counters.append(Meter(subject.device, calls=[]))
        return counters[-1]

    watch.warm_up(case.settings.warmup)
    with unseen.detect_bypass() as bypass:
        cycle = watch.find_cycle()
        enough = watch.count_samples(case.cluster, cycle)
        samples = case.settings.iters or enough
        for index in range(samples * cycle):
            report(f"sample {index // cycle + 1:,} of {samples:,}")
            if index % (_PERIODS_PER_READING * cycle) == 0:
                yardstick.read()
                # The reading has emptied the caches. It comes between whole cycles.
                watch.time(None)
            elapsed.append(watch.time(case.cluster, None if apart else new_meter()))
        yardstick.read()
        for _ in range(BATCHES * cycle) if apart else ():
            watch.time(case.cluster, new_meter())
        counted = meter.total(counters)
        counted.unseen = counted.unseen or bypass()
    blocked = [counter.blocked_s / period for counter in counters]
    if apart:
        blocked = [statistics.median(tracing.means(blocked, cycle))] * len(elapsed)
    split: list[float] | None = [0.0] * len(elapsed) if case.world_size == 1 else blocked
    decode_s: float | None = counted.decode_s / (len(counters) * period)
    if is_stock:
        # NCCL launches a batch of sends and receives at its end, out of the meter's sight.
        sends = any(kind == "send" for kind, _, _ in counted.operations)
        counted.send_rounds, split, decode_s = len(counters) * sends, None if sends else split, None
    # Equal periods become one object, which the parent is then sent only once.
    known: dict[tuple[Call, ...], tuple[Call, ...]] = {}
    calls = [known.setdefault(made := tuple(each.calls or ()), made) for each in counters]
    delay = watch.strategy._agg_driver.states[case.target].delay
    rest = hosts.of_ranks(None), period, cycle, delay, yardstick.seconds
    return Timing(elapsed, split, decode_s, counted, calls, *rest)
