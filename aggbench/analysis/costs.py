"""What a step costs on a cluster, with its range, and the bandwidth at which two costs meet."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from aggbench.network import Cluster, Link
from aggbench.network.replay import Bound, Replay
from aggbench.units import format_rate, format_seconds

_SLOWEST_BITS_PER_S, _FASTEST_BITS_PER_S = 1.0, 1e18
# Differences this small are control messages.
_SAME_BYTES = 0.01
_PRECISION, _MOST_GUESSES = 1e-4, 30


@dataclass(frozen=True)
class Time:
    """A predicted time, and the range in which the real one is expected."""

    seconds: float = 0.0
    low_s: float = 0.0
    high_s: float = 0.0

    def __add__(self, other: "Time") -> "Time":
        return Time(
            self.seconds + other.seconds, self.low_s + other.low_s, self.high_s + other.high_s
        )

    def __mul__(self, factor: float) -> "Time":
        return Time(self.seconds * factor, self.low_s * factor, self.high_s * factor)

    def widened(self, low: float, high: float) -> "Time":
        """With the ends of its range multiplied by these factors."""
        return Time(self.seconds, self.low_s * low, self.high_s * high)

    def overlaps(self, other: "Time") -> bool:
        return self.low_s <= other.high_s and other.low_s <= self.high_s

    def range_in_words(self) -> str:
        """Such as `12.1–15.3 ms`, or `950 µs–1.20 ms`."""
        low, high = format_seconds(self.low_s), format_seconds(self.high_s)
        return f"{low.removesuffix(high[high.index(' ') :])}–{high}"


@dataclass(frozen=True)
class BreakEven:
    """A strategy `wins` `below` or `above` a bandwidth, or `always` or `never`."""

    wins: str
    bits_per_s: float | None = None

    def __str__(self) -> str:
        if self.bits_per_s is None:
            return self.wins
        return f"{'<' if self.wins == 'below' else '>'} {rounded_rate(self.bits_per_s)}"


def rounded_rate(bits_per_s: float) -> str:
    return format_rate(float(f"{bits_per_s:.2g}"))


def at_bandwidth(cluster: Cluster, bits_per_s: float) -> Cluster:
    """The same cluster with faster or slower links between its hosts, and as long to wait."""
    link = cluster.between or Link(bits_per_s)
    if cluster.measured_between:
        return replace(cluster, speedup=bits_per_s / link.bits_per_s)
    down = link.down_bits_per_s and link.down_bits_per_s * bits_per_s / link.bits_per_s
    return replace(cluster, link=replace(link, bits_per_s=bits_per_s, down_bits_per_s=down))


def _zero_of(excess_s: Callable[[float], float]) -> float:
    """The bandwidth at which a function is zero, whose signs differ on slow and on fast links.

    A time is piecewise linear in the seconds per bit, so the secant method needs few guesses.
    """
    (old, old_s), (new, new_s) = (
        (1 / rate, excess_s(rate)) for rate in (_FASTEST_BITS_PER_S, _SLOWEST_BITS_PER_S)
    )
    tolerance_s = _PRECISION * abs(old_s)
    for _ in range(_MOST_GUESSES):
        guess = (old * new_s - new * old_s) / (new_s - old_s)
        guess_s = excess_s(1 / guess)
        if abs(guess_s) <= tolerance_s:
            break
        # The Illinois rule keeps the zero between the two, and keeps either from getting stuck.
        old, old_s = (new, new_s) if guess_s * new_s < 0 else (old, old_s / 2)
        new, new_s = guess, guess_s
    return 1 / guess


@dataclass(frozen=True)
class Cost:
    """A rank computes and its calls are carried out, one after the other unless they are pipelined.

    Attributes:
        send: gives the cost of the calls on `cluster`, or on one with other links.
        pipelined: the share of `compute` during which pieces can travel.
        hide: gives the seconds of traffic that so many seconds of such work hide.
    """

    cluster: Cluster
    compute: Time
    send: Callable[[Cluster, Bound], Replay]
    pipelined: float = 0
    hide: Callable[[Cluster, Bound, float], float] = lambda cluster, bound, seconds: 0

    @classmethod
    def nothing(cls, cluster: Cluster) -> "Cost":
        return cls(cluster, Time(), lambda cluster, bound: Replay(0, 0))

    def _blocked_s(self, bound: Bound) -> float:
        seconds, working_s = self.send(self.cluster, bound).seconds, self.compute.seconds
        if self.pipelined:
            seconds -= self.hide(self.cluster, bound, self.pipelined * working_s)
        return max(0, seconds)

    @property
    def comm(self) -> Time:
        """The time for which the rank waits, as a measured `comm_s` is."""
        bounds: list[Bound] = [None, "low", "high"]
        seconds, *ends = map(self._blocked_s, bounds)
        return Time(seconds, min(seconds, *ends), max(seconds, *ends))

    @property
    def link_bytes(self) -> float:
        """The bytes on the busiest host's link, in one direction."""
        return self.send(self.cluster, None).host_link_bytes

    @property
    def seconds(self) -> float:
        """The middle of `step`, which is quicker to find."""
        return self.compute.seconds + self._blocked_s(None)

    @property
    def step(self) -> Time:
        return self.compute + self.comm

    @property
    def free_encoding(self) -> "Cost":
        return replace(self, compute=Time())

    def at(self, bits_per_s: float) -> "Cost":
        return replace(self, cluster=at_bandwidth(self.cluster, bits_per_s))

    @property
    def unlimited(self) -> "Cost":
        """What is left with unlimited bandwidth between the hosts."""
        return self.at(_FASTEST_BITS_PER_S)

    def break_even(self, other: "Cost") -> BreakEven:
        def excess_s(bits_per_s: float) -> float:
            return self.at(bits_per_s).seconds - other.at(bits_per_s).seconds

        ours_s, theirs_s = (each.at(_SLOWEST_BITS_PER_S).seconds for each in (self, other))
        is_same = math.isclose(ours_s, theirs_s, rel_tol=_SAME_BYTES)
        saved_s, extra_s = 0 if is_same else theirs_s - ours_s, excess_s(_FASTEST_BITS_PER_S)
        if saved_s * extra_s > 0:
            return BreakEven("below" if saved_s > 0 else "above", _zero_of(excess_s))
        return BreakEven("always" if saved_s > 0 or extra_s < 0 else "never")

    def bandwidth_for(self, comm_s: float) -> BreakEven:
        """The bandwidths at which its calls take less than this."""
        limit = replace(Cost.nothing(self.cluster), compute=Time(self.compute.seconds + comm_s))
        return self.break_even(limit)
