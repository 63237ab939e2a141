"""What a rank sends in a training run, and how long its steps spend on that."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable

import torch.distributed as dist

from aggbench.backend import hosts, meter
from aggbench.backend.meter import Meter
from aggbench.bench.timing import Timing
from aggbench.bench.train.cases import Case
from aggbench.network.replay import Links
from aggbench.network.trace import Call

#: The bytes that one rank has put on each link.
Sent = dict[Hashable, float]


def new_meter(case: Case) -> Meter:
    """It keeps each call's group where hosts have several ranks, since some calls stay inside."""
    shares_links = case.cluster is not None and 1 < case.cluster.ranks_per_host < case.world_size
    return Meter(tally=Counter() if shares_links else None)


def sent(counted: Meter, case: Case, scale: float = 1) -> Sent:
    """This rank's bytes so far, times `scale`."""
    rank = dist.get_rank()
    if counted.tally is None or case.cluster is None:
        return {rank: scale * counted.wire_bytes}
    links, found = Links(case.cluster), defaultdict[Hashable, float](float)
    for call, count in counted.tally.items():
        if call.kind != "recv" or call.peer is not None:  # Its sender counts it in any case.
            for link, size in links.host_bytes_of(rank, call).items():
                found[link] += scale * count * size
    return dict(found)


def busiest(ranks: Iterable[Sent]) -> float:
    """The most that all the ranks together have put on one link."""
    totals = defaultdict[Hashable, float](float)
    for each in ranks:
        for link, size in each.items():
            totals[link] += size
    return max(totals.values(), default=0)


class Periods:
    """A meter and the time spent aggregating, for each period of a strategy.

    A call may end in the period after its own, so the last two meters are kept whole.
    """

    def __init__(self, case: Case, period: int, clock: Callable[[], float]) -> None:
        self._period, self._tally, self._clock = period, new_meter(case).tally, clock
        self._first, self._later = Meter(), Meter()
        self._open = deque[Meter]()
        self._elapsed_s, self._blocked_s = list[float](), list[float]()
        self._calls = list[tuple[Call, ...]]()
        self._distinct: dict[tuple[Call, ...], tuple[Call, ...]] = {}

    def meter_for(self, step: int) -> Meter:
        """The meter of a step's period. Steps come in order."""
        if step == len(self._elapsed_s) * self._period:
            self._open.append(Meter(calls=[], tally=self._tally, clock=self._clock))
            self._elapsed_s.append(0)
            if len(self._open) > 2:
                self._close_oldest()
        return self._open[-1]

    def _close_oldest(self) -> None:
        closed = self._open.popleft()
        if self._calls:
            self._later = meter.total([self._later, closed])
        else:
            self._first = closed
        self._calls.append(self._distinct.setdefault(made := tuple(closed.calls or ()), made))
        self._blocked_s.append(closed.blocked_s)

    def add(self, seconds: float) -> None:
        """Count time spent aggregating in the latest period."""
        self._elapsed_s[-1] += seconds

    @property
    def counted(self) -> Meter:
        """The counts of all steps so far."""
        summed = meter.total([self._first, self._later, *self._open])
        summed.tally = self._tally
        return summed

    def timing(self, steps: int, delay: int) -> Timing | None:
        """Of the whole periods after the first, if there are any. Ask once, at the end.

        In the first, the ranks compare their models, and some strategies average them.
        """
        while len(self._calls) < (whole := steps // self._period):
            self._close_oldest()
        if whole < 2:
            return None
        kept = slice(1, whole)
        elapsed, blocked = (
            [seconds / self._period for seconds in each[kept]]
            for each in (self._elapsed_s, self._blocked_s)
        )
        decode_s = self._later.decode_s / (len(elapsed) * self._period)
        rest = hosts.of_ranks(None), self._period, 1, delay, 0
        return Timing(elapsed, blocked, decode_s, self._later, self._calls[kept], *rest)

    def startup_bytes(self) -> float:
        """What the first period all-reduced beyond the most that a later one did."""
        sizes = [sum(c.bytes for c in calls if c.kind == "all_reduce") for calls in self._calls]
        return max(0, sizes[0] - max(sizes[1:])) if sizes[1:] else 0
