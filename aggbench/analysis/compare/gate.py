"""`--fail-if`: which changes are regressions."""

import math
import re
from dataclasses import dataclass, replace

from aggbench.analysis.compare.matching import Pair
from aggbench.analysis.scaling import measured_cost
from aggbench.errors import InputError, choose
from aggbench.units import NUMBER, format_bytes

#: Each figure, and a rise that is too small to count: rounding, or the interpreter's own memory.
FIGURES = {
    "median_s": 0,
    "wire_bytes": 0,
    "relative_error": 1e-6,
    "accumulated_error": 1e-6,
    "peak_memory_bytes": 2**16,
    "loss": 0,
}


def _by_transport(pair: Pair) -> float:
    """The factor by which another emulated transport alone slows a case. Infinite if unknown."""
    if not (pair.old and pair.new):
        return 1
    row, old, new = pair.new.row, pair.old.row.emulated_on, pair.new.row.emulated_on
    if not (old and new) or old.transport == new.transport or not row.is_emulated:
        return 1
    if row.is_training:
        return math.inf
    before, after = (measured_cost(row, replace(new, transport=c.transport)) for c in (old, new))
    if not (before and after):
        return math.inf
    return 1 + max(0, after.seconds - before.seconds) / pair.old.times.median_s


@dataclass(frozen=True)
class Limit:
    """A figure may rise by `share` of itself."""

    figure: str
    share: float

    @classmethod
    def parse(cls, text: str) -> "Limit":
        match = re.fullmatch(rf"\s*([\w-]+)\s*:\s*\+?({NUMBER})\s*%\s*", text)
        if not match:
            raise InputError(
                f"cannot read {text!r}: write a figure and a percentage, as median:10%"
            )
        names = {name.removesuffix("_s"): name for name in FIGURES}
        names |= {"time": "median_s", "bytes": "wire_bytes", "memory": "peak_memory_bytes"}
        return cls(
            names[choose("figure", match[1].removesuffix("_s"), names)], float(match[2]) / 100
        )

    def __str__(self) -> str:
        return f"{self.figure.removesuffix('_s')}:{100 * self.share:g}%"

    def applies_to(self, pair: Pair) -> bool:
        """Whether the earlier side has the figure, and the later one a case to hold to it."""
        return bool(pair.old and pair.new and pair.old.figure(self.figure) is not None)

    def breach(self, pair: Pair) -> str | None:
        if not (pair.old and pair.new and pair.succeeded and self.applies_to(pair)):
            return None
        if self.figure == "median_s" and pair.change:
            # The launches of a run share what is left of the drift, which their spread hides.
            least = 1 + self.share / 2 * pair.is_drift_corrected
            excused = _by_transport(pair)
            low, ratio = pair.change.low / excused, pair.change.ratio / excused
            real = low > least and ratio > 1 + self.share
            return f"is {pair.change.ratio - 1:.0%} slower, beyond {self}" if real else None
        old, new = pair.old.figure(self.figure) or 0, pair.new.figure(self.figure)
        if new is None:
            return f"no longer has a known {self.figure}"
        if new - old > max(self.share * abs(old), FIGURES[self.figure]):
            show = format_bytes if self.figure.endswith("bytes") else "{:.4g}".format
            return f"went from {show(old)} to {show(new)}, beyond {self}"
        return None


def regressions(pair: Pair, limits: list[Limit]) -> list[str]:
    """Each as the end of a sentence on the case."""
    if not limits or pair.old is None or not pair.old.ok:
        return []
    if pair.new is None or not pair.new.ok:
        return [
            "passed before, and its status is now "
            f"{pair.new.row['status'] if pair.new else 'missing'}"
        ]
    if gone := sorted(pair.old.seeds - pair.new.seeds):
        return [f"passed before with the seeds {gone}, which are now missing"]
    return [found for limit in limits if (found := limit.breach(pair))]


def doubts(pair: Pair, limits: list[Limit]) -> list[str]:
    """Where the gate has not tripped, and has not shown that all is well either."""
    found = []
    for limit in limits if pair.succeeded else ():
        if not limit.applies_to(pair):
            found.append(f"has no known {limit.figure} in {pair.before}")
        elif limit.figure == "median_s" and pair.change and not limit.breach(pair):
            why = "which may be noise; raise --repeat"
            if _by_transport(pair) > 1.01:
                why = "which another emulated transport may explain; give both one --transport"
            if pair.change.ratio > 1 + limit.share:
                found.append(f"is {pair.change.ratio - 1:.0%} slower, {why}")
    return found


def require_testable(pairs: list[Pair], limits: list[Limit]) -> None:
    """A gate that could not trip must not pass."""
    for limit in limits:
        if not any(map(limit.applies_to, pairs)):
            raise InputError(
                f"no case that the sides share succeeded with a known {limit.figure} in "
                f"{pairs[0].before}, so {limit} has nothing to test: choose another file or figure"
            )
