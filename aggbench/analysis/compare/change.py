"""Whether two times differ by more than their noise.

The steps of one launch share its memory placement and its cores, so the interval comes from the
launches' medians. It is Mann and Whitney's from four launches on each side, and Student's with
fewer. With one on each side, it comes from the steps' spread and `ASSUMED_LAUNCH_STDEV`.

Drift is divided out only if both sides have several launches on the same CPU and versions, with no
link. The exponent was fitted to other runs than those that `make gate` checks.
"""

import math
import statistics
from dataclasses import dataclass

from aggbench.analysis.rows import SMALLEST_CHANGE

#: The standard deviation of a launch's log time that is assumed until launches measure it.
ASSUMED_LAUNCH_STDEV = 0.03

# A step slows by about this power of the calibration work's slowdown, since that work is quicker
# to lose its cache.
_DRIFT_EXPONENT = 0.6
# How much a step is taken to vary where there is only one.
_ASSUMED_STEP_STDEV = 0.1
# Launches on each side from which their order alone gives an interval.
_ENOUGH_TO_RANK = 4
# The upper end of a 95% interval, as a probability and in standard deviations.
_UPPER = 0.975
_Z = statistics.NormalDist().inv_cdf(_UPPER)


@dataclass(frozen=True)
class Times:
    """`launches` has the median of each launch, and `samples` the steps of all of them.

    `calibrations_s` has each launch's time for a fixed piece of work, where that predicts a step's.
    """

    median_s: float
    launches: list[float]
    samples: list[float]
    calibrations_s: list[float] | None = None

    def drift_corrected(self) -> "Times":
        """The times with most of the drift in the machine's speed divided out."""
        pairs = zip(self.launches, self.calibrations_s or (), strict=True)
        launches = [time / calibration**_DRIFT_EXPONENT for time, calibration in pairs]
        return Times(statistics.median(launches), launches, self.samples)

    @property
    def logs(self) -> list[float]:
        return [math.log(each) for each in self.launches]

    @property
    def variance_of_median(self) -> float:
        """Of its logarithm, from the interquartile range, so that stray slow steps do not count."""
        if len(self.samples) < 2:
            return _ASSUMED_STEP_STDEV**2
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


def _by_rank(old: list[float], new: list[float]) -> tuple[float, float]:
    """Mann and Whitney's interval, which one stalled launch cannot stretch."""
    # scipy has the test, but not its interval.
    gaps = sorted(after - before for before in old for after in new)
    outside = int(len(gaps) / 2 - _Z * math.sqrt(len(gaps) * (len(old) + len(new) + 1) / 12))
    return gaps[outside - 1], gaps[-outside]


def _by_spread(old: Times, new: Times) -> tuple[float, float]:
    """Student's interval. The assumed spread counts as two launches: few may agree by chance."""
    sides = old.logs, new.logs
    means, freedom = [statistics.fmean(side) for side in sides], len(sides[0]) + len(sides[1])
    if freedom > 2:
        from scipy.special import stdtrit  # Only here, since it is slow to import.

        squares = sum(
            (x - mean) ** 2 for side, mean in zip(sides, means, strict=True) for x in side
        )
        variance = (squares + 2 * ASSUMED_LAUNCH_STDEV**2) / freedom
        standard_error = math.sqrt(variance * sum(1 / len(side) for side in sides))
        margin = stdtrit(freedom, _UPPER) * standard_error
    else:
        steps = old.variance_of_median + new.variance_of_median
        margin = _Z * math.sqrt(steps + 2 * ASSUMED_LAUNCH_STDEV**2)
    return means[1] - means[0] - margin, means[1] - means[0] + margin


def between(old: Times, new: Times) -> Change:
    """The interval comes from the launches' medians, since one launch's steps are correlated."""
    fewest, ratio = min(len(old.launches), len(new.launches)), new.median_s / old.median_s
    ends = _by_rank(old.logs, new.logs) if fewest >= _ENOUGH_TO_RANK else _by_spread(old, new)
    low, high = (math.exp(min(end, 200)) for end in ends)
    return Change(ratio, min(ratio, low), max(ratio, high), fewest > 1)
