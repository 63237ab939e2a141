"""The property that each op gives what it names, from a lossy strategy too."""

from dataclasses import replace

import torch.distributed as dist

from aggbench.aggregators import ops
from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.registry import Recipe
from aggbench.bench.check.checker import (
    Checker,
    FailedError,
    NotApplicableError,
    Results,
    all_joined,
    checks,
    difference,
    factor,
)
from aggbench.bench.check.models import MODELS
from aggbench.bench.check.trial import Trial, Values, run_trial


def _run_unless_refused(rank: int, recipe: Recipe, trial: Trial) -> list[Values] | None:
    try:
        return run_trial(rank, recipe, trial)
    except dist.DistError:
        raise
    except Exception:
        return None


def _results(checker: Checker, trial: Trial, may_refuse: bool) -> Results | None:
    """To raise on all ranks is a sound answer to an op that the strategy has never named."""
    if may_refuse and not any(checker.run(_run_unless_refused, trial)):
        return None
    return checker.verify(trial)


def _compare(checker: Checker, trial: Trial, results: Results, base: Trial, usual: Results) -> None:
    """With no true value to expect, an op is held to what the strategy gives for another."""
    found = factor(results, usual)
    if trial.op in ops.SUMMING_OPS and base.op in ops.SUMMING_OPS:
        ours, theirs = (ops.divisor(each.op, each.denom, checker.size) for each in (trial, base))
        if found is not None and abs(found * ours / theirs - 1) > 0.02:
            raise FailedError(
                f"{trial.op} gives {found:.3g} times what {base.op} gives, where "
                f"{theirs / ours:.3g} is right"
            )
    elif trial.op in ("min", "max"):
        if found is not None:
            raise FailedError(f"{trial.op} gives {found:.3g} times what {base.op} gives")
        # The inputs are as often negative as positive.
        if (average := all_joined(results).mean()) and (average < 0) != (trial.op == "min"):
            raise FailedError(f"{trial.op} of values around 0 gives {average:.2g} on average")


@checks(
    "each of its ops",
    'List the ops that _agg handles, as in ops = ("avg",); a class with no ops accepts all five. '
    "Mind that avg also arrives as avg_world, and custom_avg as avg_custom.",
)
def each_op(checker: Checker) -> None:
    is_undeclared = checker.strategy.ops is Aggregation.ops
    base = checker.trial(MODELS[-1], exchanges=3)
    usual = checker.verify(base)
    done = {base.op: (base, usual)}
    if is_undeclared:
        others = (checker.run(_run_unless_refused, replace(base, op=op)) for op in ("sum", "max"))
        if all(all(results) and not difference(base, results, usual) for results in others):
            raise NotApplicableError(
                f'it ignores op, so every op gives {base.op}: declare ops = ("{base.op}",) to have '
                "the others refused"
            )
    for op in ops.listed(checker.strategy.ops):
        trial = checker.trial(MODELS[-1], exchanges=3, op=op)
        if op not in done and (results := _results(checker, trial, is_undeclared)):
            done[op] = trial, results
            _compare(checker, trial, results, base, usual)
    for alias, op in ops.ALIASES.items():
        if op in done:
            trial, expected = replace(done[op][0], op=alias), done[op][1]
            results = checker.run(_run_unless_refused, trial)
            if all(results) and (differs := difference(trial, results, expected)):
                checker.require_repeatable(trial)
                raise FailedError(f"with the op {alias}, {differs[0]}, and with {op} {differs[1]}")
