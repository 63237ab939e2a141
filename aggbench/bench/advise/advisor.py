"""Spending a budget on the runs that tell most about which strategy reaches a loss soonest."""

import math
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import product, starmap
from typing import Any

from aggbench.analysis.advice import Advice
from aggbench.analysis.findings import listed
from aggbench.analysis.predict.prediction import LEAD
from aggbench.analysis.predict.to_target import Estimate, TargetRanking
from aggbench.analysis.rows import Row
from aggbench.analysis.time_to_target import crossing, search_margin
from aggbench.bench.advise import shortlist
from aggbench.bench.advise.budget import Budget, OutOfTimeError
from aggbench.bench.advise.question import Question
from aggbench.bench.advise.search import LONGEST, STEP_MARGIN, Curve, Search
from aggbench.bench.choices import BASELINE, aim
from aggbench.bench.ranks import Ranks
from aggbench.bench.site import Site
from aggbench.bench.train import cases, runner
from aggbench.units import format_seconds

# So many runs must fit the budget: for any advice, for a second seed, for tuning the rates, and
# for a third seed.
_FEWEST_RUNS, _SECOND_SEED, _TUNING, _THIRD_SEED = 2, 9, 16, 30
# A close call gets up to so many seeds, from what is left of the budget.
_MOST_SEEDS = 5
# Starting the ranks and timing the candidates of a small model take about this long.
_START_S = 20
# A run that takes so many times as long as expected is stopped.
_OVERRUN = 4


def _is_at(target: float, curve: Curve) -> bool:
    return crossing(curve, target) is not None


class Advisor:
    """Fills a result file's `cases`, `aggregation` and `advice`, and calls `save` as it goes."""

    def __init__(
        self, question: Question, document: dict[str, Any], budget: Budget, save: Callable[[], None]
    ) -> None:
        self._question, self._document, self._budget, self._save = question, document, budget, save
        self._ranks, self._shortlist = Ranks(Site(), budget.check), shortlist.Shortlist()
        self._cases: dict[str, cases.Case] = {}
        self._ranks_per_core = max(1, 1 / Site().cores_per_rank(question.ranks_here))
        # What a step of all-reduce takes here, with its share of the evaluations.
        self._wall_step_s: float | None = None
        self._tunes, self._seeds = False, 1

    @property
    def _advice(self) -> dict[str, Any]:
        advice: dict[str, Any] = self._document["advice"]
        return advice

    def _note(self, sentence: str) -> None:
        self._advice["notes"] += [sentence] * (sentence not in self._advice["notes"])

    def _cost_s(self, spec: str, steps: float) -> float:
        """What a run is expected to take from the budget."""
        plain_s = self._wall_step_s or self._ranks_per_core * self._question.step_here_s
        return steps * (plain_s + self._ranks_per_core * self._shortlist.encoding_s.get(spec, 0))

    def _ranking(self) -> TargetRanking:
        ranking = Advice(self._document).ranking
        assert ranking is not None
        return ranking

    def _plan(self, spec: str) -> None:
        question = self._question
        lists = [spec], [question.ranks_here], ["auto"], list[str](), list[float]()
        seeds = range(question.seed, question.seed + 1)
        with warnings.catch_warnings(action="ignore"):  # They speak of train's options.
            (case,) = cases.plan(
                Site(), *lists, seeds, question.settings, False, built=question.built
            )
        self._cases[spec] = replace(case, cluster=question.cluster_here)

    def _keep(self, entry: dict[str, Any]) -> Row:
        self._document["cases"].append(entry)
        self._advice["elapsed_s"] = self._budget.spent_s
        self._save()
        return Row(entry)

    def _train(
        self,
        spec: str,
        lr: float,
        steps: int,
        seed: int = 0,
        cutoff: Callable[[Curve], bool] | None = None,
    ) -> dict[str, Any]:
        """A run's entry, which is not yet kept. `seed` counts from the first."""
        case = self._cases[spec]
        about = case.about | {"steps": steps}
        about |= {"base_steps": case.about["steps"]} if steps != case.about["steps"] else {}
        case = replace(case, lr=lr, seed=case.seed + seed, about=about, cutoff=cutoff)
        limit_s = _OVERRUN * self._cost_s(spec, steps) + case.settings.timeout_s
        name = f"{spec}, lr {lr:g}, seed {case.seed}, {steps:,} steps"
        self._budget.begin(name, math.inf if spec == BASELINE else limit_s)
        entry = runner.train_once(self._ranks, case, self._budget.note)
        if spec == BASELINE and entry["status"] == "ok":
            last = entry["curve"][-1]
            self._wall_step_s = 1.1 * max(last["seconds"], self._budget.worked_s) / last["step"]
        return entry

    def _fits(self, spec: str, steps: float, reserve_s: float = 0) -> bool:
        return self._cost_s(spec, steps) + reserve_s < self._budget.left_s

    def _best_plain(self) -> Estimate:
        plain = self._ranking().baseline
        assert plain is not None
        return plain

    def _target(self, seed: int) -> float | None:
        given = self._question.target_loss
        stored = dict(self._advice.get("targets", ())).get(self._question.seed + seed)
        return stored if given is None else given

    def _to_target(self, spec: str, lr: float, steps: int) -> Row:
        """A run with the first seed that ends at the target, if there is one yet."""
        cutoff = None if (target := self._target(0)) is None else partial(_is_at, target)
        return self._keep(self._train(spec, lr, steps, 0, cutoff))

    def _set_target(self, row: Row) -> None:
        """From a whole run of all-reduce."""
        if self._question.target_loss is not None or not row.ok:
            return
        first, last = row["curve"][0]["loss"], row["curve"][-1]["loss"]
        margin = search_margin(first, last)
        if not self._advice.setdefault("targets", []):
            self._note(
                f"The target is {100 * margin / abs(last or 1):.2g}% above the loss of allreduce "
                f"after {row['steps']:,} steps at lr {row['lr']:g}, with the same seed."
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
        self._plan(BASELINE)
        lr, steps = self._cases[BASELINE].lr, self._question.about["steps"]
        if not self._fits(BASELINE, _FEWEST_RUNS * steps):
            raise OutOfTimeError
        if self._to_target(BASELINE, lr, steps)["status"] == "failed":
            return False
        runs = self._budget.left_s / self._cost_s(BASELINE, steps)
        self._tunes = runs >= _TUNING
        self._seeds = 1 + (runs >= _SECOND_SEED) + (runs >= _THIRD_SEED)
        if self._tunes or not self._best_plain().runs.ok:
            self._tune_baseline(lr, steps)
        if not self._tunes:
            self._note("The budget left no room to tune learning rates.")
        self._set_target(self._best_plain().row)
        plain, length = self._best_plain(), steps
        # A rate that stays high for longer can arrive sooner, and rivals get longer schedules.
        while plain.runs.ok and plain.steps != 0 and length < LONGEST * steps:
            if plain.steps and (length > steps or runs < _SECOND_SEED / 2):
                break
            self._to_target(BASELINE, plain.row["lr"], length := math.ceil(1.5 * length))
            plain = self._best_plain()
        return bool(plain.steps)

    def _make_shortlist(self) -> None:
        found, scenario = self._shortlist, Advice(self._document).scenario
        self._document["aggregation"] = found.timed
        scenario = replace(scenario, step_time_s=self._ranking().passes_s)
        found.fill(self._question, scenario, self._ranks, self._budget)
        for spec in [*found.step_s, *(row["spec"] for row in found.failures)]:
            self._plan(spec)
        for row in found.failures:
            failure: dict[str, Any] = row.pick(["status", "error", "traceback"]) | {"curve": []}
            self._keep(self._ranks.entry(self._cases[row["spec"]]) | failure)

    def _search(self) -> Search:
        ranking = self._ranking()
        assert ranking.baseline is not None
        scale = ranking.baseline.row["lr"] / self._cases[BASELINE].lr
        rates = {spec: scale * case.lr for spec, case in self._cases.items()}
        rows = [*map(Row, self._document["cases"])]
        steps = ranking.baseline.row["steps"]
        return Search(
            ranking,
            self._shortlist.candidates,
            self._shortlist.step_s,
            rates,
            rows,
            steps,
            self._tunes,
        )

    def _repeat_s(self, each: Estimate, seed: int) -> float:
        """What it would take to give a leader that seed, with all-reduce's run for the target."""
        if self._has_run(each, seed):
            return 0
        sets_target = each.row.is_baseline and self._target(seed) is None
        return self._cost_s(
            each.spec, STEP_MARGIN * (each.steps or 0) + sets_target * self._question.about["steps"]
        )

    def _explore(self) -> None:
        """Keep making the most promising run that leaves time to repeat the leaders."""
        while self._best_plain().steps:
            search = self._search()
            leaders = search.finalists()[:2]
            leaders += [self._best_plain()] * bool(leaders)
            reserve_s = sum(starmap(self._repeat_s, product(leaders, range(1, self._seeds))))
            required = {each.spec for each in self._shortlist.candidates if each.is_required}
            for trial in search.trials():
                is_first = trial.spec in required and not trial.expected_s
                if self._fits(trial.spec, search.likely_steps(trial), 0 if is_first else reserve_s):
                    run = trial.spec, trial.lr, trial.steps
                    if is_first:
                        self._to_target(*run)
                    else:
                        self._keep(self._train(*run, 0, search.cutoff(trial)))
                    break
            else:
                return

    def _has_run(self, each: Estimate, seed: int) -> bool:
        wanted = each.spec, each.row["lr"], self._question.seed + seed
        return any((c["spec"], c["lr"], c["seed"]) == wanted for c in self._document["cases"])

    def _repeat_one(self, each: Estimate, seed: int) -> None:
        """On its first seed's schedule, and then on a longer one if it falls short."""
        lr, steps, base_steps = each.row["lr"], each.row["steps"], self._question.about["steps"]
        name = f"At lr {lr:g} with seed {self._question.seed + seed}, {each.spec}"
        rows = []
        if self._target(seed) is None:
            rows.append(self._keep(self._train(BASELINE, lr, base_steps, seed)))
            self._set_target(rows[0])
            if not rows[0].ok:
                self._note(f"{name} {rows[0]['status']}, so that seed is left out.")
            if not rows[0].ok or steps == base_steps:
                return
        target = self._target(seed)
        assert target is not None
        # A run that fell short is kept only with its retry: alone, it would cost the row its time.
        entries = [self._train(each.spec, lr, steps, seed, partial(_is_at, target))]
        if Row(entries[0]).ok and not _is_at(target, entries[0]["curve"]):
            try:
                longer = math.ceil(1.5 * steps)
                entries.append(self._train(each.spec, lr, longer, seed, partial(_is_at, target)))
            except OutOfTimeError:
                self._note(
                    f"{name} fell short in {steps:,} steps, and the budget ended during a longer "
                    "run. Its row is without that seed, and may be too good."
                )
                raise
        rows += map(self._keep, entries)
        if not any(row.ok and _is_at(target, row["curve"]) for row in rows):
            outcome = "fell short" if rows[-1].ok else rows[-1]["status"]
            self._note(f"{name} {outcome}{', so that seed is left out' * each.row.is_baseline}.")

    def _repeat(self, seed: int, choose: Callable[[Search], list[Estimate]]) -> None:
        """Some strategies again with another seed, since the best of many runs had luck."""
        while (plain := self._best_plain()).steps:
            waiting = [each for each in choose(self._search()) if not self._has_run(each, seed)]
            if not waiting:
                return
            # All-reduce goes first, but its run alone would be of no use.
            if not self._has_run(plain, seed):
                due = [plain, waiting[0]]
            elif self._question.seed + seed in plain.runs.seeds:
                due = [waiting[0]]
            else:
                return
            if sum(self._repeat_s(each, seed) for each in due) > self._budget.left_s:
                return
            self._repeat_one(due[0], seed)

    def _alternate(self) -> None:
        """Other seeds can change the leader, and with it what is worth trying."""
        runs, reserved_seeds = self._document["cases"], range(1, self._seeds)
        extras = [(seed, Search.close_rivals) for seed in range(self._seeds, _MOST_SEEDS)]
        extras += [(seed, Search.arrived) for seed in reserved_seeds]
        while True:
            runs_before = len(runs)
            self._explore()
            for seed in reserved_seeds:
                self._repeat(seed, Search.finalists)
            # The rest of the budget goes to these only once the search has settled.
            for seed, choose in extras:
                if len(runs) == runs_before:
                    self._repeat(seed, choose)
            if len(runs) == runs_before:
                return

    def _untried(self) -> list[str]:
        """What is expected to beat the leader clearly, or was never looked at, or broke down."""
        found = self._shortlist
        own = [str(recipe) for recipe, _, _ in aim(self._question.strategies, [], None, "avg")]
        if not found.step_s or not found.step_s.keys() <= self._cases.keys():
            return [each.spec for each in shortlist.considered(self._question)[1:]]
        if not self._best_plain().steps:
            return []
        search = self._search()
        promising = [t.spec for t in search.trials() if LEAD * t.expected_s < search.best_s]
        failed = [e.spec for e in search.ranking.estimates if e.row["status"] == "failed"]
        broken = [spec for spec in failed if not any(each in spec for each in own)]
        return [*dict.fromkeys([*promising, *found.untimed, *broken])]

    def _account(self) -> None:
        """Say what became of the candidates that have no row."""
        found, steps = self._shortlist, self._question.about["steps"]
        trained = {case["spec"] for case in self._document["cases"]}
        if found.step_s and (rest := len(found.step_s.keys() - trained)):
            self._note(
                f"It timed the steps of {len(found.timed)} strategies, and left {rest} untrained, "
                "as unable to win or as less promising."
            )
        if names := listed(spec.partition(":")[0] for spec in found.unranked):
            self._note(
                f"Left out, since what {self._question.ranks_here} ranks show does not carry over "
                f"to your cluster: {names}. See --train-world-size."
            )
        if self._advice["untried"] and len(trained) < _SECOND_SEED and not self._tunes:
            run_s = self._cost_s(BASELINE, steps)
            self._note(
                f"A run of {steps:,} steps takes about {format_seconds(run_s)} here, and a fuller "
                f"search about {format_seconds(_START_S + _TUNING * run_s)}."
            )

    def advise(self) -> None:
        """Search, if communication matters."""
        advice, untried = self._advice, []
        with closing(self._ranks):
            try:
                if advice["matters"] and self._baseline():
                    self._make_shortlist()
                    self._alternate()
                    untried = self._untried()
            except OutOfTimeError:
                untried = self._untried()
        advice |= {"untried": untried, "elapsed_s": self._budget.spent_s}
        self._account()
        self._save()
