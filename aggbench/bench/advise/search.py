"""Which run is worth making next. It only reads the results so far, and runs nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from aggbench.analysis.predict.prediction import LEAD
from aggbench.analysis.predict.to_target import TIE, Estimate, TargetRanking
from aggbench.analysis.rows import Row
from aggbench.analysis.time_to_target import crossing
from aggbench.bench.advise.candidates import GROWTH, Candidate

Curve = list[dict[str, Any]]

#: A run is at most so many times as long as the task's own.
LONGEST = 5
# A run of the right length reaches the target by this share of its steps.
_ARRIVAL = 0.8
# Another rate, or a run of another length, is expected to save 5% and may save a quarter.
_EXPECTED, _AT_BEST = 0.95, 0.75
# A loser is given up only after a third of its run, and if it lags by half as much again as the
# most that it can afford, since error feedback and local steps start slowly.
_GRACE_SHARE, _SLACK = 1 / 3, 1.5
_LEAST_EXTRA = 0.02
# A method's first run tells more than another of the leader, so its expected time counts for less.
_NEW_METHOD = 0.75
#: A run is expected to end within so many times the steps that it is expected to need.
STEP_MARGIN = 1.25
# Other seeds can close a gap of this factor, for so many strategies at most.
_FINALIST_RATIO, _MOST_FINALISTS = 1.15, 4


@dataclass(frozen=True)
class Trial:
    """A run to make, with the time to the target that it is expected to show, and may at best."""

    spec: str
    lr: float
    steps: int
    expected_s: float
    at_best_s: float


def steps_needed(curve: Curve, plain: Curve, plain_steps: float) -> float:
    """A guess from a curve that is short of the target, by how far it lags behind all-reduce's."""
    point = crossing(plain, min(each["loss"] for each in curve))
    reached = point["step"] if point else plain_steps
    return (
        float(curve[-1]["step"] * plain_steps / min(plain_steps, reached)) if reached else math.inf
    )


@dataclass(frozen=True)
class Cutoff:
    """Says of a curve whether it is at the target, or can no longer get there in `most_steps`."""

    target: float
    most_steps: float
    length: int
    plain: Curve
    plain_steps: float

    def __call__(self, curve: Curve) -> bool:
        if crossing(curve, self.target):
            return True
        step = curve[-1]["step"]
        if step < _GRACE_SHARE * self.length:
            return bool(step >= self.most_steps)
        needed = steps_needed(curve, self.plain, self.plain_steps)
        return bool(step >= self.most_steps or needed > _SLACK * self.most_steps)


@dataclass(frozen=True)
class Search:
    """The state of a search in which all-reduce has reached the target.

    Attributes:
        step_s: each candidate's predicted step, from its timing alone.
        rates: each candidate's rate to start from.
        rows: all the runs so far.
        base_steps: the length of all-reduce's best run.
        tunes: whether all-reduce's rate was tuned, so that it is fair to tune the others'.
    """

    ranking: TargetRanking
    candidates: list[Candidate]
    step_s: dict[str, float]
    rates: dict[str, float]
    rows: list[Row]
    base_steps: int
    tunes: bool

    @cached_property
    def _plain(self) -> tuple[Curve, float]:
        plain = self.ranking.baseline
        assert plain is not None
        return plain.row["curve"], plain.steps or 0

    def _plain_with(self, seed: int) -> tuple[Curve, float, float]:
        """All-reduce's curve, its steps with that seed alone, and the factor from those to all."""
        (curve, steps), scale = self._plain, self.ranking.comparison.scale_to_all_seeds({seed})
        return curve, steps / scale, scale

    @cached_property
    def _trained(self) -> dict[str, Estimate]:
        return {each.spec: each for each in self.ranking.estimates}

    @property
    def best_s(self) -> float:
        return self.ranking.estimates[0].seconds

    def _step_s(self, spec: str) -> float:
        step = self._trained[spec].step if spec in self._trained else None
        return step.seconds if step else self.step_s.get(spec, math.inf)

    def _needed(self, each: Estimate) -> float:
        """Its steps to the target, as measured or else as guessed."""
        if not each.runs.ok:
            return math.inf
        if each.steps:
            return each.steps
        curve, plain_steps, scale = self._plain_with(each.row["seed"])
        return 1.1 * scale * steps_needed(each.row["curve"], curve, plain_steps)

    def _length(self, needed: float) -> int:
        """Of a run that should arrive after so many steps."""
        arrival = min(_ARRIVAL, max(0.5, self._plain[1] / self.base_steps))
        steps = min(needed / arrival, LONGEST * self.base_steps)
        return self.base_steps if steps < 1.15 * self.base_steps else round(steps)

    def cutoff(self, trial: Trial) -> Cutoff:
        """A run may go on for as long as it could still become a finalist."""
        seed = self.rows[0]["seed"]
        curve, plain_steps, scale = self._plain_with(seed)
        most = _FINALIST_RATIO * self.best_s / self._step_s(trial.spec) / scale
        return Cutoff(self.ranking.comparison.target[seed], most, trial.steps, curve, plain_steps)

    def _first_run(self, candidate: Candidate) -> Trial:
        """What its method did at other values of the option replaces the guess."""
        plain_steps = self._plain[1]
        same_method = [
            (other.level, self._trained[other.spec])
            for other in self.candidates
            if other.method == candidate.method and other.spec in self._trained
        ]
        extra, lr = candidate.extra_steps, self.rates[candidate.spec]
        if same_method:
            level, nearest = min(
                same_method, key=lambda pair: (not pair[1].runs.ok, abs(pair[0] - candidate.level))
            )
            seen = min(LONGEST, max(_LEAST_EXTRA, self._needed(nearest) / plain_steps - 1))
            extra, lr = seen * GROWTH ** (candidate.level - level), nearest.row["lr"]
        milder = [
            _AT_BEST * self._needed(each) for level, each in same_method if level < candidate.level
        ]
        fewest, step_s = max([plain_steps, *milder]), self._step_s(candidate.spec)
        if fewest > LONGEST * self.base_steps:
            fewest = math.inf
        needed = (1 + extra) * plain_steps
        length = self._length(min(needed, TIE * self.best_s / step_s))
        if candidate.is_required:
            return Trial(candidate.spec, lr, self.base_steps, 0, 0)
        return Trial(candidate.spec, lr, length, needed * step_s, fewest * step_s)

    def _further_runs(self, each: Estimate) -> Iterator[Trial]:
        spec, lr, length = each.spec, each.row["lr"], each.row["steps"]
        own = [row for row in self.rows if row["spec"] == spec]
        rates, step_s = {row["lr"] for row in own}, self._step_s(spec)
        if not each.runs.ok:
            if len(own) == 1 and each.row["status"] == "diverged":
                least_s = self._plain[1] * step_s
                yield Trial(spec, lr / 4, length, 2 * least_s, least_s)
            return
        needed = self._needed(each)
        if each.step is None or _AT_BEST * needed > LONGEST * self.base_steps:
            return
        time_s, lengths = needed * step_s, {row["steps"] for row in own if row["lr"] == lr}
        if each.steps is None and not each.row["cut_short"]:
            longer = min(
                LONGEST * self.base_steps, max(self._length(needed), round(1.5 * max(lengths)))
            )
            least_s = max(_AT_BEST * time_s, each.least_s)
            yield Trial(spec, lr, longer, max(time_s, least_s), least_s)
        elif each.steps and len(lengths) == 1 and 1.25 * self._length(needed) < length:
            yield Trial(spec, lr, self._length(needed), _EXPECTED * time_s, _AT_BEST * time_s)
        for other in (2 * lr, lr / 2) if self.tunes and len(rates) < 4 else ():
            if not any(math.isclose(other, rate) for rate in rates):
                steps = length if each.steps else self._length(_EXPECTED * needed)
                yield Trial(spec, other, steps, _EXPECTED * time_s, _AT_BEST * time_s)

    def trials(self) -> list[Trial]:
        """Those that could beat the leader, with the most promising first."""
        found = [self._first_run(c) for c in self.candidates if c.spec not in self._trained]
        for each in self._trained.values():
            found += (
                self._further_runs(each)
                if each.spec in self.step_s and not each.row.is_baseline
                else ()
            )
        done = {(row["spec"], row["lr"], row["steps"]) for row in self.rows}
        worth = [
            t
            for t in found
            if TIE * t.at_best_s < self.best_s and (t.spec, t.lr, t.steps) not in done
        ]
        tried = {each.method for each in self.candidates if each.spec in self._trained}
        new = {each.spec for each in self.candidates if each.method not in tried}
        return sorted(worth, key=lambda t: t.expected_s * (_NEW_METHOD if t.spec in new else 1))

    def likely_steps(self, trial: Trial) -> float:
        """How far a run will get before it ends, with some room for error."""
        expected = trial.expected_s / self._step_s(trial.spec) or self._plain[1]
        return min(trial.steps, STEP_MARGIN * expected)

    def finalists(self) -> list[Estimate]:
        """Those other than all-reduce whose place another seed could change."""
        first = self.ranking.estimates[:_MOST_FINALISTS]
        near = [each for each in first if each.seconds < _FINALIST_RATIO * self.best_s]
        chosen = filter(None, [self.ranking.recommended, *near])
        return [*{each.spec: each for each in chosen if not each.row.is_baseline}.values()]

    def close_rivals(self) -> list[Estimate]:
        """The finalists, unless there is only one and it is well ahead of all-reduce."""
        finalists, plain = self.finalists(), self.ranking.baseline
        is_close = plain is not None and plain.seconds < _FINALIST_RATIO * LEAD * self.best_s
        return finalists if finalists[1:] or is_close else []

    def arrived(self) -> list[Estimate]:
        """Those other than all-reduce that have a time, with the soonest first."""
        return [each for each in self.ranking.estimates if each.time and not each.row.is_baseline]
