"""Whether two times differ by more than their noise."""

import math
import statistics
from dataclasses import dataclass

from aggbench.analysis.rows import SMALLEST_CHANGE

#: How much launches are taken to differ where neither side was launched twice.
ASSUMED_LUCK = 0.03


@dataclass(frozen=True)
class Times:
    """`launches` has the median of each launch, and `samples` the steps of all of them."""

    median_s: float
    launches: list[float]
    samples: list[float]

    @property
    def logs(self) -> list[float]:
        return [math.log(each) for each in self.launches]

    @property
    def variance_of_median(self) -> float:
        """Of its logarithm, from the interquartile range, so that stray slow steps do not count."""
        if len(self.samples) < 2:
            return math.inf
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return math.pi / 2 * (math.log(high / low) / 1.349) ** 2 / len(self.samples)


@dataclass(frozen=True)
class Change:
    """The new time over the old, and a 95% confidence interval for that."""

    ratio: float
    low: float
    high: float
    from_launches: bool

    @property
    def verdict(self) -> str:
        if self.low > 1 and self.ratio > SMALLEST_CHANGE:
            return "slower"
        return "faster" if self.high < 1 and self.ratio < 1 / SMALLEST_CHANGE else "no change"


def student(freedom: int) -> float:
    """The 97.5th percentile of Student's t: exact up to 2 degrees, then by Cornish and Fisher."""
    if freedom <= 2:
        return 12.706 if freedom == 1 else 4.303
    return sum(
        term / freedom**power for power, term in enumerate((1.96, 2.372, 2.823, 2.556, 1.59))
    )


def between(old: Times, new: Times) -> Change:
    """The interval is Student's on the launches' log medians: one launch's steps share its luck."""
    sides = old.logs, new.logs
    means = [statistics.fmean(side) for side in sides]
    freedom = len(sides[0]) + len(sides[1]) - 2
    if freedom:
        squares = sum(
            (x - mean) ** 2 for side, mean in zip(sides, means, strict=True) for x in side
        )
        reach = student(freedom) * math.sqrt(squares / freedom * sum(1 / len(s) for s in sides))
    else:
        reach = 1.96 * math.sqrt(
            old.variance_of_median + new.variance_of_median + 2 * ASSUMED_LUCK**2
        )
    ratio, factor = new.median_s / old.median_s, math.exp(reach) if reach < 50 else math.inf
    middle = math.exp(means[1] - means[0])
    return Change(ratio, min(ratio, middle / factor), max(ratio, middle * factor), freedom > 0)
