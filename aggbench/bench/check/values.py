"""Properties about the values that a strategy must cope with."""

import math
from collections.abc import Callable
from functools import partial

import torch

from aggbench.aggregators import children, ops, overrides
from aggbench.aggregators.registry import Recipe
from aggbench.backend import meter
from aggbench.bench.check.checker import (
    Checker,
    FailedError,
    NotApplicableError,
    checks,
    show,
    smallest,
)
from aggbench.bench.check.trial import LAYOUTS, Replica, Trial, Values, run_trial, zeros


def _all(value: float) -> Callable[[Values, int, int], object]:
    return lambda values, rank, exchange: [tensor.fill_(value) for tensor in values.values()]


def _has_own_arithmetic(checker: Checker) -> bool:
    if isinstance(checker.strategy, type):
        return True
    family = children.family(checker.strategy)
    return any(overrides.written_by_user(each, ("_agg", "_agg_bucket")) for each in family)


@checks("float16 near its limit", "Divide before summing, or sum in float32.")
def float16_limit(checker: Checker) -> None:
    if checker.op != "avg":
        raise NotApplicableError("it has no avg")
    # Scaling that removes a bias multiplies single elements, so there is only one.
    trial = checker.trial(zeros((1,), dtype=torch.float16), edit=_all(40_000), exchanges=1)
    # Only shared memory sums float16 in float32, and it takes host tensors.
    may_overflow = _has_own_arithmetic(checker) or checker.device != "cpu"
    if may_overflow and not checker.run(run_trial, trial)[0][0]["a"].isfinite():
        raise NotApplicableError(
            "it sums in float16, as a plain all-reduce does, so 40,000 on each rank overflows; "
            "divide first if you train in float16"
        )
    checker.verify(trial)


def _overflow(value: float, values: Values, rank: int, exchange: int) -> None:
    if (rank, exchange) == (1, 1):
        values["a"].view(-1)[-1] = value


def _through_overflow(rank: int, recipe: Recipe, trial: Trial) -> tuple[list[Values], Values]:
    """The results that the second exchange may reach, a deferred one included, and the next."""
    replica = Replica(recipe, trial)
    results = [replica.exchange(trial.inputs(rank, index)) for index in range(2)]
    delay = replica.strategy._agg_driver.states[trial.target].delay
    later = range(2, 3 + -(-delay // replica.period))
    results += [replica.exchange(trial.inputs(rank, index)) for index in later]
    return results[1:-1], results[-1]


@checks(
    "infinity and NaN",
    "Tell the other ranks when data is not finite, and reset the residual; a Codec gets both for "
    "free.",
)
def not_finite(checker: Checker) -> None:
    averages = not _has_own_arithmetic(checker) or checker.claims - {"agrees"}
    agrees = checker.claims & {"agrees", "exact"}
    if not (averages and agrees and checker.op in ops.SUMMING_OPS):
        raise NotApplicableError("its ranks do not all get one sum or mean")
    for layout in LAYOUTS:
        for bad in (math.inf, math.nan):
            trial = checker.trial(
                zeros((40, 30), (7,)), layout=layout, edit=partial(_overflow, bad)
            )
            for rank, (during, after) in enumerate(checker.run(_through_overflow, trial)):
                if all(value.isfinite().all() for each in during for value in each.values()):
                    raise FailedError(
                        f"rank {rank}'s result is finite, though rank 1 gave one {bad}"
                    )
                if not all(value.isfinite().all() for value in after.values()):
                    raise FailedError(
                        f"rank {rank}'s result is still not finite in the step after a {bad}"
                    )


@checks("all zeros", "Guard each division by a norm or a scale, and allow for an empty message.")
def all_zeros(checker: Checker) -> None:
    for layout in LAYOUTS:
        trial = checker.trial(zeros((12, 9), (5,)), layout=layout, edit=_all(0))
        for results in checker.verify(trial):
            if moved := [value for values in results for value in values.values() if value.any()]:
                raise FailedError(f"zeros on all ranks gave {show(moved[0])}")


@checks("equal elements and tiny tensors get through", "Send at least one element, and break ties.")
def ties(checker: Checker) -> None:
    for shape in [(1,), (3,), (20, 10)]:
        # The second value is for strategies with a threshold.
        trials = [checker.trial(zeros(shape), edit=_all(value), exchanges=4) for value in (1, 1e4)]
        if not any(values["a"].any() for trial in trials for values in checker.verify(trial)[0]):
            raise FailedError("four exchanges of equal values gave only zeros")


@checks(
    "the last of 70,000 float16 elements", "Send indices as integers: float16 cannot hold them."
)
def far_index(checker: Checker) -> None:
    def edit(values: Values, rank: int, exchange: int) -> None:
        values["a"].zero_()[-1] = 8

    trial = checker.trial(zeros((70_000,), dtype=torch.float16), edit=edit, exchanges=1)
    result = checker.verify(trial)[0][0]["a"].abs()
    if result[-1] == 0 and result.max() > 1:
        raise FailedError(f"the value at index 69,999 arrived at {int(result.argmax()):,}")


@checks("a bfloat16 model", "Convert data to float32 for factorizations, numpy and residuals.")
def bfloat16(checker: Checker) -> None:
    checker.verify_layouts(checker.trial(zeros((24, 20), (24,), dtype=torch.bfloat16), exchanges=3))


def _without_denom(rank: int, recipe: Recipe, trial: Trial) -> bool:
    replica = Replica(recipe, trial)
    with meter.recording() as counted:
        try:
            replica.exchange(trial.inputs(rank, 0))
        except ValueError:
            return not counted.operations
    return False


@checks(
    "custom_avg refuses a missing or zero denom",
    "Leave agg_grad and agg_model as they are inherited.",
    smallest,
)
def denominators(checker: Checker) -> None:
    if "custom_avg" not in ops.listed(checker.strategy.ops):
        raise NotApplicableError("it has no custom_avg")
    for denom in (None, 0):
        trial = checker.trial(zeros((3,)), op="custom_avg", denom=denom, after_warm_up=False)
        if not all(checker.run(_without_denom, trial)):
            raise FailedError(f"denom={denom} raised no ValueError before something was sent")


PROPERTIES = [float16_limit, not_finite, all_zeros, ties, far_index, bfloat16, denominators]
