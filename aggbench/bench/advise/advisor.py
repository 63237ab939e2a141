"""Spending a budget on the runs that tell most about which strategy reaches a loss soonest."""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, Protocol

from aggbench.analysis.advice import Advice
from aggbench.analysis.predict.to_target import LEAD, Estimate, TargetRanking
from aggbench.analysis.rows import Row
from aggbench.analysis.time_to_target import MARGIN, crossing
from aggbench.bench.advise import shortlist
from aggbench.bench.advise.candidates import Candidate
from aggbench.bench.advise.question import Question
from aggbench.bench.advise.search import LONGEST, Curve, Search
from aggbench.bench.choices import BASELINE
from aggbench.bench.ranks import Ranks
from aggbench.bench.site import Site
from aggbench.bench.train import cases, runner
from aggbench.launcher.pool import RankError
from aggbench.units import format_seconds

# So many runs must fit the budget: for any advice, for a second seed, for tuning the rates, and
# for a third seed.
_FEWEST_RUNS, _SECOND_SEED, _TUNING, _THIRD_SEED = 2, 9, 16, 30
# The share of what is left after the first run that may go to timing the candidates' steps.
_TIMING_SHARE = 0.3
# A run that takes so many times as long as expected is stopped.
_OVERRUN = 4
# The target leaves at most this share of the way from the first loss to all-reduce's last.
_SHORTFALL = 0.05


class Progress(Protocol):
    def begin(self, name: str, total: int, done: int | None = None) -> None: ...

    def note(self, text: str, done: int | None = None) -> None: ...


class _OutOfTimeError(Exception):
    """The budget ended during a run."""


def _is_at(target: float, curve: Curve) -> bool:
    return crossing(curve, target) is not None


class Advisor:
    """Fills a result file's `cases`, `aggregation` and `advice`, and calls `save` as it goes."""

    def __init__(
        self,
        question: Question,
        document: dict[str, Any],
        began: float,
        progress: Progress,
        save: Callable[[], None],
    ) -> None:
        self._question, self._document, self._began = question, document, began
        self._progress, self._save, self._ranks = progress, save, Ranks(Site())
        self._candidates: list[Candidate] = []
        self._step_s: dict[str, float] = {}
        self._cases: dict[str, cases.Case] = {}
        # What a step takes here: of all-reduce with its evaluations, and what others add.
        sharing = max(1, 1 / Site().cores_per_rank(question.ranks_here))
        self._sharing, self._wall_step_s = sharing, sharing * question.passes_here_s
        self._encoding_s: dict[str, float] = {}
        self._untimed: list[str] = []
        self._tunes, self._seeds = False, 1

    @property
    def _advice(self) -> dict[str, Any]:
        advice: dict[str, Any] = self._document["advice"]
        return advice

    @property
    def _spent_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def _left_s(self) -> float:
        return self._question.budget_s - self._spent_s

    def _cost_s(self, spec: str, steps: int) -> float:
        """What a run is expected to take from the budget."""
        return steps * (self._wall_step_s + self._sharing * self._encoding_s.get(spec, 0))

    def _ranking(self) -> TargetRanking:
        ranking = Advice(self._document).ranking
        assert ranking is not None
        return ranking

    def _watch(self, name: str, limit_s: float) -> Callable[[str], None]:
        """It shows a piece of work, and ends it at the limit or with the budget."""
        self._progress.begin(name, round(self._question.budget_s), round(self._spent_s))
        first: list[float] = []

        def on_progress(text: str) -> None:
            first[:] = first or [self._spent_s]  # Starting the ranks is not held against it.
            if self._left_s < 0:
                raise _OutOfTimeError
            if self._spent_s - first[0] > limit_s:
                raise RankError(f"it was stopped after {format_seconds(limit_s)}, as too slow here")
            self._progress.note(text, round(self._spent_s))

        return on_progress

    def _plan(self, specs: list[str]) -> None:
        question, hosts = self._question, self._question.cluster_here
        with warnings.catch_warnings(action="ignore"):  # They speak of train's options.
            planned = cases.plan(
                Site(),
                specs,
                [question.ranks_here],
                ["auto"],
                [],
                [],
                range(question.seed, question.seed + 1),
                question.settings,
                baseline=False,
                built=question.built,
            )
        self._cases |= {str(case.recipe): replace(case, cluster=hosts) for case in planned}

    def _keep(self, entry: dict[str, Any]) -> Row:
        self._document["cases"].append(entry)
        self._advice["elapsed_s"] = self._spent_s
        self._save()
        return Row(entry)

    def _train(
        self,
        spec: str,
        lr: float,
        steps: int,
        seed: int = 0,
        cutoff: Callable[[Curve], bool] | None = None,
    ) -> Row:
        """`seed` counts from the first."""
        case = self._cases[spec]
        about = case.about | {"steps": steps}
        about |= {"base_steps": case.about["steps"]} if steps != case.about["steps"] else {}
        case = replace(case, lr=lr, seed=case.seed + seed, about=about, cutoff=cutoff)
        limit_s = _OVERRUN * self._cost_s(spec, steps) + case.settings.timeout_s
        name = f"{spec}, lr {lr:g}, seed {case.seed}, {steps:,} steps"
        watch = self._watch(name, math.inf if spec == BASELINE else limit_s)
        start = self._spent_s
        row = self._keep(runner.train_once(self._ranks, case, watch))
        if spec == BASELINE and row.ok:
            # The first run's time includes starting the ranks, and perhaps compiling.
            own_s = min(self._spent_s - start, 1.3 * row["curve"][-1]["seconds"] + 0.2)
            self._wall_step_s = own_s / row["curve"][-1]["step"]
        return row

    def _fits(self, spec: str, steps: int, reserve_s: float = 0) -> bool:
        return self._cost_s(spec, steps) + reserve_s < self._left_s

    def _best_plain(self) -> Estimate:
        plain = self._ranking().baseline
        assert plain is not None
        return plain

    def _target(self, seed: int) -> float | None:
        given = self._question.target_loss
        stored = dict(self._advice.get("targets", ())).get(self._question.seed + seed)
        return stored if given is None else given

    def _to_target(self, spec: str, lr: float, steps: int, seed: int = 0) -> Row:
        """A run that ends at the target, if there is one yet."""
        target = self._target(seed)
        return self._train(
            spec, lr, steps, seed, None if target is None else partial(_is_at, target)
        )

    def _set_target(self, row: Row) -> None:
        """From a whole run of all-reduce. In fine-tuning, 2% of the loss can be most of the way."""
        if self._question.target_loss is not None or not row.ok:
            return
        first, last = row["curve"][0]["loss"], row["curve"][-1]["loss"]
        margin = min(MARGIN * abs(last), _SHORTFALL * abs(first - last))
        if not self._advice.setdefault("targets", []):
            self._advice["notes"].append(
                f"The target is {100 * margin / abs(last or 1):.2g}% above the loss of allreduce after "
                f"{row['steps']:,} steps with the same seed."
            )
        self._advice["targets"].append([row["seed"], last + margin])

    def _tune_baseline(self, lr: float, steps: int) -> None:
        """Double or halve its rate for as long as that helps, or halve it while it diverges."""
        for factor, power in product((2, 0.5), range(3)):
            best = self._best_plain()
            if best.row["lr"] == lr * factor**power if best.runs.ok else factor < 1:
                self._to_target(BASELINE, lr * factor ** (power + 1), steps)

    def _baseline(self) -> bool:
        """Give all-reduce all that its rivals will get. It says whether there is a time to beat."""
        self._plan([BASELINE])
        lr, steps = self._cases[BASELINE].lr, self._question.about["steps"]
        if not self._fits(BASELINE, _FEWEST_RUNS * steps):
            raise _OutOfTimeError
        if self._to_target(BASELINE, lr, steps)["status"] == "failed":
            return False
        runs = self._left_s / self._cost_s(BASELINE, steps)
        self._tunes = runs >= _TUNING
        self._seeds = 1 + (runs >= _SECOND_SEED) + (runs >= _THIRD_SEED)
        if self._tunes or not self._best_plain().runs.ok:
            self._tune_baseline(lr, steps)
        if not self._tunes:
            self._advice["notes"].append("The budget left no room to tune learning rates.")
        self._set_target(self._best_plain().row)
        plain, length = self._best_plain(), steps
        # A rate that stays high for longer can arrive sooner, and rivals get longer schedules.
        while plain.runs.ok and plain.steps != 0 and length < LONGEST * steps:
            if plain.steps and (length > steps or runs < _SECOND_SEED / 2):
                break
            self._to_target(BASELINE, plain.row["lr"], length := math.ceil(1.5 * length))
            plain = self._best_plain()
        return bool(plain.steps)

    def _shortlist(self) -> None:
        """Time each candidate's step, and keep the form of it that is predicted to be quickest."""
        question, failures = self._question, []
        scenario = replace(Advice(self._document).scenario, step_time_s=self._ranking().passes_s)
        until_s = self._spent_s + _TIMING_SHARE * self._left_s
        for candidate in shortlist.considered(question):
            if self._spent_s > until_s and not (
                candidate.is_required or candidate.spec == BASELINE
            ):
                self._untimed.append(candidate.spec)
                continue
            watch = self._watch(f"a step of {candidate.spec}", 2 * question.settings.timeout_s)
            row = Row(shortlist.time_step(question, candidate.spec, self._ranks, watch))
            if not row.ok:
                failures.append(row)
                continue
            share = min(1, question.about["elements"] / question.workload.elements)
            for form, timed, step_s in shortlist.forms(question, candidate, row, scenario):
                self._document.setdefault("aggregation", []).append(timed.case)
                if form.spec != BASELINE and (form.is_required or step_s < math.inf):
                    self._candidates.append(form)
                    self._step_s[form.spec], self._encoding_s[form.spec] = (
                        step_s,
                        share * row["median_s"],
                    )
        self._plan([BASELINE, *self._step_s, *(row["spec"] for row in failures)])
        for row in failures:
            failure = row.pick(["status", "error", "traceback"]) | {"curve": []}
            self._keep(self._ranks.entry(self._cases[row["spec"]]) | failure)

    def _search(self) -> Search:
        ranking = self._ranking()
        assert ranking.baseline is not None
        scale = ranking.baseline.row["lr"] / self._cases[BASELINE].lr
        rates = {spec: scale * case.lr for spec, case in self._cases.items()}
        rows = [*map(Row, self._document["cases"])]
        steps = ranking.baseline.row["steps"]
        return Search(ranking, self._candidates, self._step_s, rates, rows, steps, self._tunes)

    def _explore(self) -> None:
        """Make the most promising run that leaves time to repeat the leaders, while there is one."""
        while True:
            search = self._search()
            leaders = [(e.spec, e.row["steps"]) for e in search.finalists()[:2]]
            leaders += [(BASELINE, search.base_steps)] * bool(leaders)
            reserve_s = (self._seeds - 1) * sum(self._cost_s(*each) for each in leaders)
            required = {each.spec for each in self._candidates if each.is_required}
            for trial in search.trials():
                is_first = trial.spec in required and not trial.expected_s
                if self._fits(trial.spec, trial.steps, 0 if is_first else reserve_s):
                    run = (
                        self._to_target
                        if is_first
                        else partial(self._train, cutoff=search.cutoff(trial))
                    )
                    run(trial.spec, trial.lr, trial.steps)
                    break
            else:
                return

    def _repeat(self, seed: int) -> None:
        """The leaders again with another seed, since the best of many runs had some luck."""
        done: set[str] = set()
        while self._best_plain().steps and (
            waiting := [each for each in self._search().finalists() if each.spec not in done]
        ):
            each = waiting[0] if done else self._best_plain()
            lr, steps = each.row["lr"], max(row["steps"] for row in each.runs.rows)
            # A leader that falls short with this seed must get a longer run, or it would drop out.
            reserve_s = self._cost_s(waiting[0].spec, waiting[0].row["steps"]) * (1 if done else 2)
            if not self._fits(each.spec, steps, reserve_s):
                return
            done.add(each.spec)
            if self._target(seed) is None:
                self._set_target(self._train(BASELINE, lr, self._question.about["steps"], seed))
                if self._target(seed) is not None and steps == self._question.about["steps"]:
                    continue
            if (target := self._target(seed)) is None:
                return
            for length in (steps, math.ceil(1.5 * steps)):
                row = self._to_target(each.spec, lr, length, seed)
                if not row.ok or _is_at(target, row["curve"]):
                    break

    def _untried(self) -> list[str]:
        """What is expected to beat the leader clearly, or was never looked at."""
        if not self._best_plain().steps:
            return []
        search = self._search()
        promising = [t.spec for t in search.trials() if LEAD * t.expected_s < search.best_s]
        return [*dict.fromkeys([*promising, *self._untimed])]

    def _everything(self) -> list[str]:
        steps = self._question.about["steps"]
        run, enough = (format_seconds(n * self._cost_s(BASELINE, steps)) for n in (1, _SECOND_SEED))
        self._advice["notes"].append(
            f"One run of {steps:,} steps takes about {run} here, and a useful search {enough}."
        )
        return [each.spec for each in shortlist.considered(self._question) if each.spec != BASELINE]

    def advise(self) -> None:
        """Do all of it."""
        advice, has_baseline = self._advice, False
        advice["matters"] = Advice(self._document).could_gain
        with closing(self._ranks):
            try:
                if advice["matters"] and (has_baseline := self._baseline()):
                    self._shortlist()
                    self._explore()
                    for seed in range(1, self._seeds):
                        self._repeat(seed)
                advice["untried"] = self._untried() if has_baseline else []
            except _OutOfTimeError:
                advice["untried"] = self._untried() if len(self._cases) > 1 else self._everything()
        advice["elapsed_s"] = self._spent_s
        self._save()
