"""The senses in which a strategy can reach the mean."""

import math
import random
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators import ops
from aggbench.aggregators.registry import Recipe
from aggbench.bench.check.examiner import (
    Examiner,
    FailedError,
    NotApplicableError,
    exact,
    holds,
    show,
    wide,
)
from aggbench.bench.check.models import MODELS
from aggbench.bench.check.trial import LAYOUTS, Player, Trial, Values, zeros

#: An error below this share of the mean counts as having reached it; 16-bit rounding is.
REACHED = 0.01

# On the small model even the harshest sparsifier comes round to each element often. The larger
# one is for strategies that send small tensors whole.
_SMALL, _LARGE = zeros((8, 6)), zeros((40, 24), (33,))
_EARLY, _LATE = 100, 800
_DRAWS = 300
_MOST_ROUNDS = 1600


def _joined(values: Values) -> Tensor:
    return torch.cat([wide(value) for value in values.values()])


def _mean(examiner: Examiner, trial: Trial) -> Tensor:
    return exact(trial, [_joined(trial.inputs(rank, 0)) for rank in range(examiner.size)])


def _is_exact(examiner: Examiner) -> bool:
    """An exact strategy needs none of the long trials."""
    if examiner.op not in ops.OPS:
        raise NotApplicableError(f"there is no exact result for the op {examiner.op}")
    return examiner.once("exact", _exact)


def _exact(examiner: Examiner) -> None:
    for parameters in MODELS:
        for layout in LAYOUTS:
            examiner.verify(examiner.trial(parameters, layout=layout, exchanges=3), values=True)
    # Some strategies are exact only at first.
    trial = examiner.trial(_LARGE)
    mean = _mean(examiner, trial)
    for rank, results in enumerate(examiner.run(_draws, trial, [1] * _LATE)):
        errors = (results - mean).norm(dim=1) / mean.norm()
        if (wrong := ~(errors < 1e-5)).any():
            first = int(wrong.nonzero()[0])
            raise FailedError(f"in exchange {first + 1}, rank {rank} is off by {errors[first]:.2g}")


@holds("exact", "Sum over all the ranks of self.group, and divide by their number for avg.")
def is_exact(examiner: Examiner) -> None:
    if not _is_exact(examiner):
        _exact(examiner)


@holds(
    "agrees",
    "Every rank must combine the same messages, its own as it was sent, in the same order.",
)
def agrees(examiner: Examiner) -> None:
    for parameters in MODELS:
        for layout in LAYOUTS:
            first, *others = examiner.verify(
                examiner.trial(parameters, layout=layout, exchanges=3), values=False
            )
            for rank, results in enumerate(others, start=1):
                for ours, theirs in zip(map(_joined, first), map(_joined, results), strict=True):
                    if (differs := (ours - theirs).abs() > 1e-6 * (1 + ours.abs())).any():
                        raise FailedError(
                            f"rank 0 got {show(ours[differs])}, and rank {rank} "
                            f"{show(theirs[differs])}"
                        )


def _draws(rank: int, recipe: Recipe, trial: Trial, signs: list[int]) -> Tensor:
    player, inputs = Player(recipe, trial), trial.inputs(rank, 0)
    player.warm_up()
    return torch.stack(
        [_joined(player.exchange({k: s * v for k, v in inputs.items()})) for s in signs]
    )


@holds("unbiased", "Round at random, and scale what is kept by the inverse of its chance.")
def unbiased(examiner: Examiner) -> None:
    """The input changes sign at random, so that error feedback cannot pass for a lack of bias."""
    signs = random.Random(0).choices([-1, 1], k=_DRAWS)
    for parameters in () if _is_exact(examiner) else (_SMALL, _LARGE):
        trial = examiner.trial(parameters)
        mean = _mean(examiner, trial)
        for rank, results in enumerate(examiner.run(_draws, trial, signs)):
            for sign in (-1, 1):
                errors = results[torch.tensor(signs) == sign] - sign * mean
                bias, along = errors.mean(0).norm(), errors @ mean / mean.norm()
                noise = (errors.var(0).sum() / len(errors)).sqrt()
                floor = 1e-5 * mean.norm()
                if not (
                    bias < 4 * noise + floor
                    and along.mean().abs() < 6 * along.std() / math.sqrt(len(errors)) + floor
                ):
                    raise FailedError(
                        f"on rank {rank}, the mean of {len(errors)} results for one input is off "
                        "by "
                        f"{bias / mean.norm():.2g} of the true mean, and not by chance"
                    )


def _running_means(rank: int, recipe: Recipe, trial: Trial) -> list[Tensor]:
    sums = _draws(rank, recipe, trial, [1] * _LATE).cumsum(0)
    second_half = (sums[-1] - sums[_LATE // 2 - 1]) / (_LATE // 2)
    return [sums[_EARLY - 1] / _EARLY, sums[-1] / _LATE, second_half]


@holds(
    "tracks_mean",
    "Keep what was not sent in self.bucket.state, add it to the next input, and divide for avg.",
)
def tracks_mean(examiner: Examiner) -> None:
    # Noise falls to 0.35 over these steps and a residual's share to 0.125, but a bias stays.
    for parameters, fall in () if _is_exact(examiner) else ((_SMALL, 0.6), (_LARGE, 0.95)):
        trial = examiner.trial(parameters)
        mean = _mean(examiner, trial)
        for rank, means in enumerate(examiner.run(_running_means, trial)):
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
    player, distances = Player(recipe, trial), []
    player.warm_up()
    player.load(trial.inputs(rank, 0))
    latest = [player.values()]
    for _ in range(_MOST_ROUNDS // 20):
        # Over two rounds, since one that flips the sign is right in every other.
        distance = torch.stack([(_joined(values) - mean).norm() for values in latest[-2:]]).max()
        distance.nan_to_num_(math.inf, math.inf)
        dist.all_reduce(distance, dist.ReduceOp.MAX)
        distances.append(float(distance))
        settled = len(distances) > 5 and distances[-1] == distances[-5]
        if settled or not 1e-4 < distances[-1] / distances[0] < 1e3:
            break
        latest = [player.exchange(None) for _ in range(20)]
    return distances


@holds("consensus", "Mix with weights whose rows and columns sum to 1, on a connected graph.")
def consensus(examiner: Examiner) -> None:
    for parameters in () if _is_exact(examiner) else (_SMALL, _LARGE):
        trial = replace(examiner.trial(parameters), target=examiner.strategy.target or "weights")
        distances = examiner.run(_distances, trial, _mean(examiner, trial))[0]
        left, halfway = distances[-1] / distances[0], distances[len(distances) // 2] / distances[0]
        if not (left < REACHED or left < 0.5 * halfway < 0.25):
            raise FailedError(
                f"after {20 * (len(distances) - 1)} rounds a rank is {left:.2g} times as far from "
                "the mean as at the start"
            )


PROPERTIES = [is_exact, unbiased, tracks_mean, agrees, consensus]
