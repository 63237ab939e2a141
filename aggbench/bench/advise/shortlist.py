"""Timing a step of each candidate, to predict what it would cost on the user's cluster."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from aggbench.aggregators import children, schedule
from aggbench.aggregators.registry import Recipe
from aggbench.analysis.carrying import NotCarriedError
from aggbench.analysis.measured import Measured
from aggbench.analysis.predict import forecast
from aggbench.analysis.predict.prediction import LEAD, Scenario
from aggbench.analysis.rows import Row
from aggbench.analysis.scaling import Scaling
from aggbench.bench import cases, choices, runner
from aggbench.bench.advise import candidates
from aggbench.bench.advise.budget import Budget
from aggbench.bench.advise.candidates import Candidate
from aggbench.bench.advise.question import Question
from aggbench.bench.ranks import Ranks
from aggbench.bench.site import Site
from aggbench.errors import InputError

_SAMPLES = 5
# The share of the budget that is left which may go to timing.
_TIMING_SHARE = 0.3
# A run must have so many periods for a periodic strategy to be worth trying.
_FEWEST_PERIODS = 4


@dataclass
class Shortlist:
    """What the timing of steps has found so far.

    Attributes:
        timed: the cases of `run`, for the result file.
        step_s, encoding_s: by spec, the predicted step, and what aggregating adds to a step here.
        untimed: the specs for which there was no time.
        unranked: those whose step cannot be predicted, or whose steps here would not hold there.
    """

    candidates: list[Candidate] = field(default_factory=list)
    timed: list[dict[str, Any]] = field(default_factory=list)
    step_s: dict[str, float] = field(default_factory=dict)
    encoding_s: dict[str, float] = field(default_factory=dict)
    failures: list[Row] = field(default_factory=list)
    untimed: list[str] = field(default_factory=list)
    unranked: list[str] = field(default_factory=list)

    def fill(self, question: Question, scenario: Scenario, ranks: Ranks, budget: Budget) -> None:
        """Time each candidate, and keep the form of it that is predicted to be quickest."""
        until_s, seen = math.inf, set()
        share = min(1, question.about["elements"] / question.workload.elements)
        for candidate in considered(question):
            if until_s == math.inf and not candidate.is_required:
                until_s = budget.spent_s + _TIMING_SHARE * budget.left_s
            if budget.spent_s > until_s:
                self.untimed.append(candidate.spec)
                continue
            budget.begin(f"timing {candidate.spec}", 2 * question.settings.timeout_s)
            if not (row := Row(_time_step(question, candidate.spec, ranks, budget.note))).ok:
                if row.is_baseline:
                    raise InputError(f"cannot time allreduce on {row['model']}: {row.reason}")
                self.failures.append(row)
                continue
            for form, timed, step_s in _forms(question, candidate, row, scenario):
                if timed.method not in seen:
                    seen.add(timed.method)
                    self.timed.append(timed.case)
                    self._add(form, step_s, share * row["median_s"])

    def _add(self, candidate: Candidate, step_s: float, encoding_s: float) -> None:
        if step_s == math.inf and not candidate.is_required:
            self.unranked.append(candidate.spec)
        elif candidate.spec != choices.BASELINE:
            self.candidates.append(candidate)
            self.step_s[candidate.spec], self.encoding_s[candidate.spec] = step_s, encoding_s


def considered(question: Question) -> list[Candidate]:
    """The baselines, the user's own strategies, and then the others. None comes twice."""
    aimed = choices.aim(question.strategies, [], None, "avg")
    own = [Candidate(str(recipe), str(recipe), is_required=True) for recipe, _, _ in aimed]
    built_in = [
        each
        for each in candidates.built_in(question.about["dtype"] in ("float16", "bfloat16"))
        if each.is_required
        or _FEWEST_PERIODS * schedule.cycle(Recipe.of(each.spec).preview())
        <= question.about["steps"]
    ]
    found: dict[object, Candidate] = {}
    for each in [*(each for each in built_in if each.is_required), *own, *built_in]:
        found.setdefault(Row(_identity(each.spec)).method, each)
    return list(found.values())


def _identity(spec: str) -> dict[str, Any]:
    recipe = Recipe.of(spec)
    return {"strategy": recipe.name, "options": recipe.recorded_as_json(), "spec": str(recipe)}


def _time_step(
    question: Question, spec: str, ranks: Ranks, on_progress: Callable[[str], None]
) -> dict[str, Any]:
    """A case of `run` with no errors, on two ranks unless the strategy needs those that train."""
    recipe, site, size = Recipe.of(spec), Site(), 2
    hosts = replace(question, ranks_per_host_here=1).cluster_here
    strategy, device = recipe.preview(), question.settings.device
    try:
        choices.require_fit(strategy, size)
    except InputError:
        size, hosts = question.ranks_here, question.cluster_here
    settings = cases.Settings(iters=_SAMPLES, warmup=1, timeout_s=question.settings.timeout_s)
    place = size, question.about["dtype"], device, site.backend("auto", device, size, hosts)
    what = recipe, question.workload, "packed", schedule.usual_target(strategy)
    case = cases.Case(*what, *place, settings, None, hosts, site.threads(None, question.ranks_here))
    return runner.time_only(ranks, case, on_progress)


def _step_s(question: Question, row: Row, scenario: Scenario) -> float:
    """Infinite if there is no prediction, or if the steps that are measured here would not hold."""
    with suppress(NotCarriedError):
        if row.is_counted:
            scaling = Scaling([row])
            found = forecast.predict(scaling, question.world_size, question.cluster, scenario)
            there = question.world_size // found.carried.traffic.host_size
            here = question.hosts_here if Measured(row).is_hierarchical else question.ranks_here
            if here == there or scaling.is_exact or not scaling.mixes_with_neighbors:
                return found.step.total.seconds
    return math.inf


def _forms(
    question: Question, candidate: Candidate, row: Row, scenario: Scenario
) -> list[tuple[Candidate, Row, float]]:
    """The candidate or its hierarchical form, each with its case and its predicted step.

    The flat form is the simpler, so it stays unless the other is clearly quicker.
    """
    flat = candidate, row, _step_s(question, row, scenario)
    strategy = Recipe.of(candidate.spec).preview()
    has_hosts = not isinstance(strategy, type) and any(
        each._agg_hosts for each in children.family(strategy)
    )
    if not question.has_two_levels or has_hosts or not row["trace"]:
        return [flat]
    spec = candidates.hierarchical(candidate.spec)
    nested = forecast.between_hosts(row, _identity(spec))
    step_s = _step_s(question, nested, scenario)
    if question.framework == "fsdp" and not row.is_baseline:  # Its shards make the two levels.
        return [(replace(candidate, spec=spec), nested, step_s)]
    if not LEAD * step_s < flat[2]:
        return [flat]
    found = replace(candidate, spec=spec, is_required=False), nested, step_s
    return [flat, found] if candidate.is_required else [found]
