"""What a step costs, as work plus traffic, and the bandwidth at which two such costs meet."""

from dataclasses import dataclass

from aggbench.network import Link, Load
from aggbench.units import format_rate

# Differences this small are control messages.
_SAME_BYTES = 0.01


@dataclass(frozen=True)
class BreakEven:
    """A strategy `wins` `below` or `above` a bandwidth, or `always` or `never`."""

    wins: str
    bits_per_s: float | None = None

    def __str__(self) -> str:
        if self.bits_per_s is None:
            return self.wins
        return (
            f"{'<' if self.wins == 'below' else '>'} {format_rate(float(f'{self.bits_per_s:.2g}'))}"
        )


@dataclass(frozen=True)
class Cost:
    """Of one step: the rank computes, and its link carries a load, one after the other."""

    compute_s: float
    load: Load

    def seconds(self, link: Link) -> float:
        return self.compute_s + link.seconds(self.load)

    def break_even(self, other: "Cost", latency_s: float) -> BreakEven:
        saved = other.load.bytes - self.load.bytes
        saved = 0 if abs(saved) <= _SAME_BYTES * other.load.bytes else saved
        extra_s = self.compute_s - other.compute_s + (self.load.hops - other.load.hops) * latency_s
        if saved * extra_s > 0:
            return BreakEven("below" if saved > 0 else "above", 8 * saved / extra_s)
        return BreakEven("always" if saved > 0 or extra_s < 0 else "never")
