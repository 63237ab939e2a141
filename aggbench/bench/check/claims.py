"""The senses in which a strategy can reach the mean."""

import math
import random
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import trees
from aggbench.aggregators import ops
from aggbench.aggregators.registry import Recipe
from aggbench.bench.check.checker import (
    Checker,
    FailedError,
    NotApplicableError,
    all_joined,
    checks,
    exact,
    joined,
    largest,
    show,
)
from aggbench.bench.check.models import MODELS
from aggbench.bench.check.trial import LAYOUTS, Replica, Trial, Values, run_trial, zeros

#: An error below this share of the mean counts as having reached it; 16-bit rounding is.
REACHED = 0.01

# On the small model even the harshest sparsifier comes round to each element often. The larger
# one is for strategies that send small tensors whole. Neither divides among an even number of
# ranks, which shows up a lost remainder.
_SMALL, _LARGE = zeros((7, 7)), zeros((40, 24), (33,))
_EARLY, _LATE = 100, 800
_DRAWS = 300
_MOST_ROUNDS = 1600


def _long_trial(checker: Checker, parameters: dict[str, Tensor]) -> Trial:
    """Its task passes the warm-up itself, and at greater length than a short trial can."""
    return checker.trial(parameters, after_warm_up=False)


def _long_models(checker: Checker) -> list[dict[str, Tensor]]:
    """None for an exact strategy, of which all the other claims hold."""
    if checker.holds(is_exact):
        return []
    return [_SMALL, _LARGE] if checker.runs_longest_trials else [_SMALL]


def _mean(checker: Checker, trial: Trial) -> Tensor:
    return exact(trial, [joined(trial.inputs(rank, 0)) for rank in range(checker.size)])


@checks("claim exact", "Sum over all the ranks of self.group, and divide by their number for avg.")
def is_exact(checker: Checker) -> None:
    if checker.op not in ops.OPS:
        raise NotApplicableError(f"there is no exact result for the op {checker.op}")
    for parameters in MODELS:
        for layout in LAYOUTS:
            checker.verify(checker.trial(parameters, layout=layout, exchanges=3), values=True)
    # Some strategies are exact only at first.
    trial = _long_trial(checker, _LARGE)
    mean = _mean(checker, trial)
    steps = _LATE if checker.runs_longest_trials else _EARLY
    for rank, results in enumerate(checker.run(_draws, trial, [1] * steps)):
        errors = (results - mean).norm(dim=1) / mean.norm()
        if (wrong := ~(errors < 1e-5)).any():
            first = int(wrong.nonzero()[0])
            raise FailedError(f"in exchange {first + 1}, rank {rank} is off by {errors[first]:.2g}")


def _require_agreement(results: list[Tensor]) -> None:
    """Each rank's results have a row for each exchange."""
    first, *others = results
    for rank, theirs in enumerate(others, start=1):
        if (differs := (first - theirs).abs() > 1e-6 * (1 + first.abs())).any():
            row = int(differs.any(1).nonzero()[0])
            raise FailedError(
                f"in exchange {row + 1}, rank 0 got {show(first[row, differs[row]])}, and rank "
                f"{rank} {show(theirs[row, differs[row]])}"
            )


@checks(
    "claim agrees",
    "Every rank must combine the same messages, its own as it was sent, in the same order.",
)
def agrees(checker: Checker) -> None:
    for parameters in MODELS:
        for layout in LAYOUTS:
            results = checker.verify(checker.trial(parameters, layout=layout, exchanges=3), False)
            _require_agreement([torch.stack([*map(joined, each)]) for each in results])
    _require_agreement(checker.run(_draws, _long_trial(checker, _LARGE), [1] * _EARLY))


def _draws(rank: int, recipe: Recipe, trial: Trial, signs: list[int]) -> Tensor:
    replica, inputs = Replica(recipe, trial), trial.inputs(rank, 0)
    replica.warm_up()
    return torch.stack(
        [joined(replica.exchange({k: s * v for k, v in inputs.items()})) for s in signs]
    )


def _draws_with_no_residual(rank: int, recipe: Recipe, trial: Trial) -> Tensor | None:
    """Results from the states of a run on zeros, or None if the strategy keeps no tensor."""
    replica, on_zeros = Replica(recipe, trial), Replica(recipe, trial)
    inputs, nothing, results = trial.inputs(rank, 0), on_zeros.zero_inputs(), []
    replica.warm_up()
    replica.exchange(inputs)
    saved = trees.leaves(replica.strategy.state_dict())
    dist.all_reduce(keeps := torch.tensor(sum(isinstance(leaf, Tensor) for _, leaf in saved)))
    if not keeps:
        return None
    on_zeros.warm_up()
    for _ in range(_DRAWS // 2):
        on_zeros.exchange(nothing)
        replica.strategy.load_state_dict(on_zeros.strategy.state_dict())
        results.append(joined(replica.exchange(inputs)))
    replica.strategy._agg_wait()
    on_zeros.strategy._agg_wait()
    return torch.stack(results)


def _require_no_bias(rank: int, results: Tensor, mean: Tensor, when: str = "") -> None:
    errors, count, floor = results - mean, len(results), 1e-5 * mean.norm()
    bias, along = errors.mean(0), errors @ mean / mean.norm()
    # With no bias, its square is the noise's, give or take a spread that the products of different
    # draws show. That holds whether the elements share their random numbers or not.
    products = (errors - bias) @ (errors - bias).T / (count * (count - 1))
    noise = products.trace()
    spread = math.sqrt(2) * products.fill_diagonal_(0).norm()
    if not (
        bias @ bias < noise + 11 * spread + floor**2
        and along.mean().abs() < 6 * along.std() / math.sqrt(count) + floor
    ):
        raise FailedError(
            f"on rank {rank}, the mean of {count} results for one input{when} is off by "
            f"{bias.norm() / mean.norm():.2g} of the true mean, and not by chance"
        )


@checks(
    "claim unbiased",
    "Round at random, and scale what is kept by the inverse of its chance. What error feedback "
    "gives is tracks_mean.",
)
def unbiased(checker: Checker) -> None:
    """A residual can make up for a bias, so the input changes sign, and then there is none."""
    signs = random.Random(0).choices([-1, 1], k=_DRAWS)
    for parameters in _long_models(checker):
        trial = _long_trial(checker, parameters)
        mean = _mean(checker, trial)
        for rank, results in enumerate(checker.run(_draws, trial, signs)):
            for sign in (-1, 1):
                _require_no_bias(rank, results[torch.tensor(signs) == sign], sign * mean)
        if parameters is _LARGE:
            for rank, results in enumerate(checker.run(_draws_with_no_residual, trial)):
                if results is not None:
                    _require_no_bias(rank, results, mean, ", each with no residual,")


def _running_means(rank: int, recipe: Recipe, trial: Trial) -> list[Tensor]:
    sums = _draws(rank, recipe, trial, [1] * _LATE).cumsum(0)
    second_half = (sums[-1] - sums[_LATE // 2 - 1]) / (_LATE // 2)
    return [sums[_EARLY - 1] / _EARLY, sums[-1] / _LATE, second_half]


@checks(
    "claim tracks_mean",
    "Keep what was not sent in self.bucket.state, add it to the next input, and divide for avg.",
)
def tracks_mean(checker: Checker) -> None:
    # Noise falls to 0.35 over these steps and a residual's share to 0.125, but a bias stays.
    for parameters in _long_models(checker):
        fall = 0.6 if parameters is _SMALL else 0.95
        trial = _long_trial(checker, parameters)
        mean = _mean(checker, trial)
        for rank, means in enumerate(checker.run(_running_means, trial)):
            early, late, settled = (float((each - mean).norm() / mean.norm()) for each in means)
            # Noise points anywhere, and a wrong factor along the mean.
            along = float((means[2] - mean) @ mean / (mean @ mean))
            if parameters is _SMALL and abs(along) > REACHED + math.sqrt(
                max(0, settled**2 - along**2)
            ):
                raise FailedError(
                    f"rank {rank}'s running mean settles at {1 + along:.2f} times the true one"
                )
            if not (late < REACHED or late < fall * early):
                raise FailedError(
                    f"with the same input in each step, rank {rank}'s running mean is off by "
                    f"{early:.2g} after {_EARLY} steps, and by {late:.2g} after {_LATE}"
                )


def _distances(rank: int, recipe: Recipe, trial: Trial, mean: Tensor) -> list[float]:
    """The farthest rank's distance from the mean, at first and after every 20 rounds."""
    replica, distances = Replica(recipe, trial), []
    replica.warm_up()
    replica.load(trial.inputs(rank, 0))
    latest = [replica.values()]
    for _ in range(_MOST_ROUNDS // 20):
        # Over two rounds, since one that flips the sign is right in every other.
        distance = torch.stack([(joined(values) - mean).norm() for values in latest[-2:]]).max()
        distance.nan_to_num_(math.inf, math.inf)
        dist.all_reduce(distance, dist.ReduceOp.MAX)
        distances.append(float(distance))
        settled = len(distances) > 5 and distances[-1] == distances[-5]
        if settled or not 1e-4 < distances[-1] / distances[0] < 1e3:
            break
        latest = [replica.exchange(None) for _ in range(20)]
    return distances


@checks(
    "claim consensus", "Mix with weights whose rows and columns sum to 1, on a connected graph."
)
def consensus(checker: Checker) -> None:
    for parameters in _long_models(checker):
        trial = replace(
            _long_trial(checker, parameters), target=checker.strategy.target or "weights"
        )
        distances = checker.run(_distances, trial, _mean(checker, trial))[0]
        left, halfway = distances[-1] / distances[0], distances[len(distances) // 2] / distances[0]
        if not (left < REACHED or left < 0.5 * halfway < 0.25):
            raise FailedError(
                f"after {20 * (len(distances) - 1)} rounds a rank is {left:.2g} times as far from "
                "the mean as at the start"
            )


def _spreads(rank: int, recipe: Recipe, trial: Trial) -> list[float]:
    """The farthest rank's distance from the ranks' mean, at first and after every 20 exchanges."""
    replica, spreads = Replica(recipe, trial), list[float]()
    replica.warm_up()
    replica.load(values := trial.inputs(rank, 0))
    while len(spreads) <= _MOST_ROUNDS // 80:
        dist.all_reduce(mean := joined(values), dist.ReduceOp.SUM)
        spread = (joined(values) - mean / dist.get_world_size()).norm()
        dist.all_reduce(spread.nan_to_num_(math.inf, math.inf), dist.ReduceOp.MAX)
        spreads.append(float(spread))
        if not REACHED < spreads[-1] / spreads[0] < 1e3:
            break
        values = [replica.exchange(None) for _ in range(20)][-1]
    replica.strategy._agg_wait()
    return spreads


@checks("claim agrees_eventually", "Move each rank's weights towards those of the others.")
def agrees_eventually(checker: Checker) -> None:
    trial = replace(_long_trial(checker, _LARGE), target=checker.strategy.target or "weights")
    first, *_, last = spreads = checker.run(_spreads, trial)[0]
    if not (last < REACHED * first or last < 0.5 * spreads[len(spreads) // 2] < 0.25 * first):
        raise FailedError(
            f"after {20 * (len(spreads) - 1)} exchanges the ranks are {last / first:.2g} times as "
            "far apart as at the start"
        )


def _negate(changed: int, values: Values, rank: int, exchange: int) -> None:
    for value in values.values() if rank == changed else ():
        value.mul_(-3)


@checks("every rank's data counts", "Combine the messages of all the ranks of self.group.", largest)
def every_rank_counts(checker: Checker) -> None:
    """All that is asked of a strategy that does not aim at the mean."""
    if checker.size < 3:
        raise NotApplicableError("a robust rule may always pick the same one of two ranks")
    trial = checker.trial(_LARGE, exchanges=16)
    before = checker.run(run_trial, trial)
    for rank in range(checker.size):
        after = checker.run(run_trial, replace(trial, edit=partial(_negate, rank)))
        others = [each for each in range(checker.size) if each != rank]
        if all(all_joined([before[each]]).equal(all_joined([after[each]])) for each in others):
            raise FailedError(f"with other data on rank {rank}, no other rank's result changed")


#: By claim.
PROPERTIES = {
    "exact": is_exact,
    "unbiased": unbiased,
    "tracks_mean": tracks_mean,
    "agrees": agrees,
    "consensus": consensus,
}
