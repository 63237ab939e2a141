"""Timing a step of each candidate, to predict what it would cost on the user's cluster."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from aggbench.aggregators import children, schedule
from aggbench.aggregators.registry import Recipe
from aggbench.analysis.carrying import NotCarriedError
from aggbench.analysis.measured import Measured
from aggbench.analysis.predict import forecast
from aggbench.analysis.predict.prediction import Scenario
from aggbench.analysis.predict.to_target import LEAD
from aggbench.analysis.rows import Row
from aggbench.analysis.scaling import Scaling
from aggbench.bench import cases, choices, runner
from aggbench.bench.advise import candidates
from aggbench.bench.advise.candidates import Candidate
from aggbench.bench.advise.question import Question
from aggbench.bench.ranks import Ranks
from aggbench.bench.site import Site
from aggbench.errors import InputError

_SAMPLES = 5
# A run must have so many periods for a periodic strategy to be worth trying.
_FEWEST_PERIODS = 4


def considered(question: Question) -> list[Candidate]:
    """The user's own strategies come right after the baselines."""
    aimed = choices.aim(question.strategies, [], None, "avg")
    own = [Candidate(str(recipe), str(recipe), is_required=True) for recipe, _, _ in aimed]
    methods = {Row(_identity(each.spec) | {"layout": ""}).method for each in own}
    built_in = [
        each
        for each in candidates.built_in(question.about["dtype"] in ("float16", "bfloat16"))
        if _FEWEST_PERIODS * schedule.cycle(Recipe.of(each.spec).preview())
        <= question.about["steps"]
        if each.spec == choices.BASELINE
        or Row(_identity(each.spec) | {"layout": ""}).method not in methods
    ]
    own = [each for each in own if not Row(_identity(each.spec)).is_baseline]
    first = [each for each in built_in if not each.extra_steps]
    return [*{each.spec: each for each in [*first, *own, *built_in[len(first) :]]}.values()]


def _identity(spec: str) -> dict[str, Any]:
    recipe = Recipe.of(spec)
    return {"strategy": recipe.name, "options": recipe.recorded_as_json(), "spec": str(recipe)}


def time_step(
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


def forms(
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
    return [flat, found] if candidate.is_required or row.is_baseline else [found]
