"""From the calls that the ranks made in each period to the trace of a mean step."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from aggbench.network.trace import MOST_CALLS, Call, Pattern, Trace

#: Each rank's calls in one period.
Period = tuple[tuple[Call, ...], ...]

_MOST_PATTERNS = 32
# Sizes that depend on the data vary by less than this, and a dense step by more.
_ALIKE = 1.25


def are_alike(sizes: Sequence[float]) -> bool:
    return max(sizes) <= _ALIKE * min(sizes)


def cycle_of(sizes: Sequence[float]) -> int | None:
    """After how many periods their bytes repeat, if they have been seen to do so."""
    for length in range(1, max(1, len(sizes) // 2) + 1):
        if all(are_alike(sizes[start::length]) for start in range(length)):
            return length
    return None


def means(values: Sequence[float], length: int) -> list[float]:
    """The mean of each run of `length` values."""
    return [statistics.fmean(values[i : i + length]) for i in range(0, len(values), length)]


def bytes_in(period: Period) -> float:
    return sum(call.bytes for calls in period for call in calls)


def _mean(periods: Counter[Period]) -> Period:
    """Of periods that differ only in their sizes."""
    if len(periods) == 1:
        return next(iter(periods))
    weights = list(periods.values())
    return tuple(
        tuple(
            same[0]._replace(bytes=round(statistics.fmean([c.bytes for c in same], weights)))
            for same in zip(*ranks, strict=True)
        )
        for ranks in zip(*periods, strict=True)
    )


def trace_of(periods: Sequence[Period], steps: int, hosts: Sequence[int]) -> Trace | None:
    """The trace of periods that took `steps` steps in all, unless it is too long to keep."""
    pools = defaultdict[Hashable, Counter[Period]](Counter)
    for period, count in Counter(periods).items():
        shape = tuple(tuple(call._replace(bytes=0) for call in calls) for calls in period)
        pools[shape, int(bytes_in(period)).bit_length()][period] = count
    counts = Counter({_mean(pool): pool.total() for pool in pools.values()})
    if len(counts) > _MOST_PATTERNS:  # Peers may be drawn at random in every step.
        ordered = sorted(counts.elements(), key=bytes_in)
        places = ((2 * i + 1) * len(ordered) // (2 * _MOST_PATTERNS) for i in range(_MOST_PATTERNS))
        counts = Counter(ordered[place] for place in places)
    if sum(len(calls) for period in counts for calls in period) > MOST_CALLS:
        return None
    each = len(periods) / steps / counts.total()
    return Trace([Pattern(dict(enumerate(p)), each * n) for p, n in counts.items()], hosts)
