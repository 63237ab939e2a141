"""Running the properties over groups of several sizes."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import cycle, islice
from typing import Any

import torch.distributed as dist

from aggbench.aggregators import children
from aggbench.aggregators.registry import Recipe, claims_of
from aggbench.bench import capacity, choices
from aggbench.bench.check import claims, groups, models, names, operations, state, training, values
from aggbench.bench.check.checker import Checker, FailedError, NotApplicableError, Property
from aggbench.bench.check.findings import FAILED, NOT_APPLICABLE, NOT_RUN, PASSED, Finding
from aggbench.bench.check.ranks import HangError, Ranks
from aggbench.errors import InputError, choose, number_in, whole_number
from aggbench.launcher.pool import Pool, RankError

DEFAULT_TIMEOUT_S = 10.0
_COMPILING_S = 30
_MOST_RANKS = 32

_AFTER_THE_CLAIMS = [
    operations.each_op,
    *models.PROPERTIES,
    *values.PROPERTIES,
    *state.PROPERTIES,
    groups.subgroup,
    *training.PROPERTIES,
]

_OUT_OF_STEP_HINT = "Every rank must make the same calls in the same order, whatever its data."
_NO_MEAN_HINT = (
    "Sum over self.group and divide; keep what is not sent for the next step. A strategy that "
    'does not aim at the mean, as a median does not, says so with claims = {"agrees"}.'
)


def _usual_sizes(strategy: Any) -> list[int]:
    """A graph of the user's own fits only one size. What runs between hosts needs two of them."""
    usual, fitting = [2, 3, 4, 5] if strategy.neighbors_only else [2, 3, 4], []
    if hosts := [each._agg_hosts for each in children.family(strategy) if each._agg_hosts]:
        usual = [2 * (hosts[0].ranks_per_host or 2)]
    for size in range(2, 17):
        with suppress(InputError):
            choices.require_fit(strategy, size)
            fitting.append(size)
    if not fitting:
        choices.require_fit(strategy, 16)
    return [size for size in usual if size in fitting] or fitting[:1]


def _given_sizes(strategy: Any, given: int | Iterable[int]) -> list[int]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    sizes = sorted({whole_number("world_size", size, 2) for size in listed})
    if not sizes:
        raise InputError("world_size is empty: give at least one, or leave it out")
    if sizes[-1] > _MOST_RANKS:
        raise InputError(
            f"all ranks of a check run on this machine: use a world_size of at most {_MOST_RANKS}"
        )
    # The subgroup needs a larger world, and all pools stay alive together.
    processes = sum({*sizes, max(sizes[-1], sizes[0] + 1)})
    capacity.require("the check", processes, 0, "use fewer or smaller world sizes")
    for size in sizes:
        choices.require_fit(strategy, size)
    return sizes


def _origin(error: RankError) -> tuple[object, ...]:
    """The kind of error and the line that raised it. Its message may vary with the trial."""
    frames = re.findall(r'^  File ".*", line \d+', error.args[1], re.MULTILINE)
    return type(error).__bases__[-1].__name__, *frames[-1:]


class Suite:
    """The findings for one strategy, as they come. `pool_of` lends groups, if given."""

    def __init__(
        self,
        spec: str | type,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        pool_of: Callable[[int], Pool] | None = None,
        device: str = "cpu",
        world_size: int | Iterable[int] | None = None,
    ) -> None:
        self._device = choose("device", device, ("cpu", "cuda"))
        choices.backend("auto", self._device, 2, 2)
        # A GPU compiles kernels during the trials.
        timeout_s = number_in("timeout", timeout_s, "(0, inf)")
        timeout_s += _COMPILING_S * (self._device == "cuda")
        self.recipe = Recipe.of(spec)
        self._strategy = strategy = self.recipe.preview()
        choices.require_measurable(self.recipe, strategy)
        self._claims = claims_of(strategy)
        self.sizes = (
            _usual_sizes(strategy) if world_size is None else _given_sizes(strategy, world_size)
        )
        self._namings = names.namings(strategy)
        self._ranks = Ranks(self.recipe, timeout_s, self._device, pool_of)
        self._checkers: dict[tuple[int, int], Checker] = {}
        self._hang: Finding | None = None
        self._stopped = ""
        self._first_to_crash: dict[object, str] = {}

    def _checkers_for(self, subject: Property) -> Iterator[Checker]:
        """Each size and each naming at least once, without all their combinations."""
        sizes, count = subject.sizes(self.sizes), len(self._namings)
        for size, naming in islice(zip(cycle(sizes), cycle(range(count))), max(len(sizes), count)):
            if (size, naming) not in self._checkers:
                self._checkers[size, naming] = Checker(
                    *(self.recipe, self._strategy, self._claims, self._ranks, self.sizes),
                    *(size, groups.hosts_for(size), self._namings[naming], self._device),
                )
            yield self._checkers[size, naming]

    def _check(self, subject: Property, is_optional: bool = False) -> Finding:
        """An optional property need not hold, but the strategy must neither raise nor hang."""
        name = subject.name
        if self._stopped:
            return Finding(name, NOT_RUN, self._stopped)
        try:
            for checker in self._checkers_for(subject):
                checker.require(subject)
        except NotApplicableError as reason:
            return Finding(name, NOT_APPLICABLE, str(reason))
        except FailedError as error:
            status = NOT_APPLICABLE if is_optional else FAILED
            return Finding(name, status, str(error), self._ranks.example, subject.hint)
        except HangError as error:
            example, self._stopped = self._ranks.example, "it hangs"
            self._hang = Finding("no hang", FAILED, str(error), example, _OUT_OF_STEP_HINT)
            hint = subject.hint if subject is groups.two_hosts else _OUT_OF_STEP_HINT
            return Finding(name, FAILED, "it hangs", example, hint)
        except RankError as error:
            hint = self._hint_for(subject, error)
            return Finding(name, FAILED, error.summary[:600], self._ranks.example, hint)
        return Finding(name, PASSED)

    def _hint_for(self, subject: Property, error: RankError) -> str:
        """A property's hint is for a fault of its own, not for one that others have met."""
        if (first := self._first_to_crash.setdefault(_origin(error), subject.name)) != subject.name:
            return f'Mend "{first}" first, which fails in the same way.'
        if isinstance(error, dist.DistError) and subject is not groups.two_hosts:
            return _OUT_OF_STEP_HINT
        return "" if isinstance(error, InputError) else subject.hint  # That has its own remedy.

    def _check_declared_claims(self) -> Iterator[Finding]:
        for claim, subject in claims.PROPERTIES.items():
            is_claimed = claim in self._claims
            yield (
                self._check(subject)
                if is_claimed
                else Finding(subject.name, NOT_APPLICABLE, "not claimed")
            )
        if "agrees_eventually" in self._claims:
            yield self._check(claims.agrees_eventually)
        if self._claims <= {"agrees", "agrees_eventually"}:
            yield self._check(claims.every_rank_counts)

    def _find_claims(self) -> Iterator[Finding]:
        found = {}
        for claim, subject in claims.PROPERTIES.items():
            found[claim] = finding = self._check(subject, is_optional=True)
            if finding.status == PASSED:
                finding = Finding(subject.name, PASSED, "not claimed, but it holds")
            elif finding.status == NOT_APPLICABLE and finding.example:
                finding = Finding(subject.name, NOT_APPLICABLE, "not claimed, and it does not hold")
            yield finding
        # The checkers share this set, and hold the later properties to what was found.
        self._claims.update(claim for claim in found if found[claim].status == PASSED)
        name, tracking = "reaches the mean in some sense", found["tracks_mean"]
        if self._claims - {"agrees"}:
            yield Finding(name, PASSED)
        elif tracking.status == NOT_APPLICABLE and tracking.example:
            yield Finding(name, FAILED, tracking.detail, tracking.example, _NO_MEAN_HINT)
        elif tracking.status != FAILED:
            yield Finding(name, tracking.status, tracking.detail)

    def __iter__(self) -> Iterator[Finding]:
        for part in names.unreached(self._strategy):
            yield Finding(part, NOT_APPLICABLE, "no name for a parameter was found that goes there")
        with closing(self._ranks):
            basics = []
            for subject in models.BASICS:
                basics.append(self._check(subject))
                yield basics[-1]
            if all(found.status == FAILED for found in basics):
                self._stopped = self._stopped or "it works in no layout"
            yield self._check(groups.two_hosts)
            yield from self._check_declared_claims() if self._claims else self._find_claims()
            yield from map(self._check, _AFTER_THE_CLAIMS)
            yield self._hang or Finding(
                "no hang", NOT_RUN if self._stopped else PASSED, self._stopped
            )
