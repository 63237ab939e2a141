"""Properties about where a strategy's ranks are: on two hosts, or in a subgroup."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any

import torch.distributed as dist

from aggbench.aggregators.registry import Recipe
from aggbench.backend import meter, stock_meter
from aggbench.backend.default_group import resolve
from aggbench.bench.check import claims
from aggbench.bench.check.checker import (
    Checker,
    FailedError,
    NotApplicableError,
    checks,
    difference,
    factor,
)
from aggbench.bench.check.models import MODELS
from aggbench.bench.check.ranks import HangError, Placement
from aggbench.bench.check.trial import Trial, Values, run_trial
from aggbench.errors import InputError
from aggbench.launcher.pool import RankError

# Enough to reach a call that is made only now and then, such as to bring the ranks back in line.
_EXCHANGES = 21
# For a trial that has just run on the world, by a strategy that has asked for the world's ranks.
_SUSPECT_TIMEOUT_S = 3.0


def hosts_for(size: int) -> int:
    return 2 if size >= 4 and size % 2 == 0 else 1


@checks(
    "two hosts",
    "LOCAL_RANK and LOCAL_WORLD_SIZE describe one host. For the whole group, use "
    "dist.get_rank(self.group) and dist.get_world_size(self.group).",
    lambda sizes: [size for size in sizes if hosts_for(size) > 1] or sizes[:1],
)
def two_hosts(checker: Checker) -> None:
    if checker.hosts == 1:
        raise NotApplicableError("that takes an even world size of at least 4")
    trial, one_host = checker.trial(MODELS[-1], exchanges=4), replace(checker, hosts=1)
    reference, results = one_host.run(run_trial, trial), checker.verify(trial, values=False)
    if not difference(trial, results, reference):
        return
    if (found := factor(results, reference)) is not None and abs(found - 1) > 0.02:
        raise FailedError(f"the result is {found:.3g} times that on one host")
    # It may well compress between hosts only, as long as its claims hold there too.
    declared = [subject for claim, subject in claims.PROPERTIES.items() if claim in checker.claims]
    if not declared and checker.holds(claims.consensus):
        return
    for subject in declared or [claims.tracks_mean]:
        if not checker.holds(subject) and one_host.holds(subject):
            try:
                checker.require(subject)
            except FailedError as error:
                raise FailedError(f"{subject.name} holds on one host, but here {error}") from None


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "aggbench")


@contextmanager
def _group_arguments() -> Iterator[dict[str, bool]]:
    """Whether each of the user's calls has passed a `group`, however it imported the function."""
    calls: dict[str, bool] = {}

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event != "call" or "group" not in frame.f_code.co_varnames:
            return
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("torch.distributed.", "aggbench.comm.")):
            caller = frame.f_back
            while caller and caller.f_code.co_name == "wrapper" and not _is_users(caller):
                caller = caller.f_back
            if caller and _is_users(caller) and "group" in frame.f_locals:
                place = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
                calls[f"{frame.f_code.co_name} (at {place})"] = frame.f_locals["group"] is not None

    outer = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield calls
    finally:
        sys.setprofile(outer)


def _run_unless_refused(
    rank: int, recipe: Recipe, trial: Trial, group: dist.ProcessGroup
) -> list[Values] | str:
    """The results, or the message of an `InputError` that the strategy's own code raised."""
    try:
        return run_trial(rank, recipe, trial, group)
    except InputError as error:
        *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
        if not _is_users(frame):
            raise
        return str(error)


@dataclass(frozen=True)
class _Watched:
    results: list[Values] | str
    uses_default_group: bool
    passes_group: dict[str, bool]


def _run_watched(rank: int, recipe: Recipe, trial: Trial, group: dist.ProcessGroup) -> _Watched:
    counted = meter.Meter()
    with (stock_meter if stock_meter.is_needed() else meter).recording(counted):
        results = _run_unless_refused(rank, recipe, trial, group)
    calls: dict[str, bool] = {}
    if not recipe.is_built_in or recipe.given:  # Watching is slow, and only users' code needs it.
        with _group_arguments() as calls, suppress(InputError):
            run_trial(rank, recipe, trial, group)
    return _Watched(results, resolve(None).group_name in counted.groups, calls)


def _accepted(outcomes: list[Any]) -> list[list[Values]]:
    if all(isinstance(each, str) for each in outcomes):
        raise NotApplicableError(f"it refuses: {outcomes[0]}")
    for rank, each in enumerate(outcomes):
        if isinstance(each, str):
            raise FailedError(f"it refuses on rank {rank}, and not on all ranks: {each}")
    return outcomes


@checks(
    "a subgroup",
    "Pass self.group to every call of torch.distributed, get_rank and get_world_size too. Name "
    "peers by group_src= and group_dst=, since src= and dst= are ranks of the world.",
    lambda sizes: sizes[:-1] or sizes,
)
def subgroup(checker: Checker) -> None:
    """First on a copy of the world's group, where a call on the default group cannot hang."""
    size, trial = checker.size, checker.trial(MODELS[-1], exchanges=_EXCHANGES)
    copy = Placement(size, checker.hosts, tuple(range(size)))
    watched = checker.run(_run_watched, trial, placement=copy)
    reference = _accepted([each.results for each in watched])
    passes = {call: passed for each in watched for call, passed in each.passes_group.items()}
    calls = [call for call, passed in passes.items() if not passed]
    cause = f". It gives no group to {', '.join(calls[:4])}" if calls else ""
    if any(each.uses_default_group for each in watched):
        if not any(passes.values()):
            raise NotApplicableError(
                "it uses the default group throughout, which rules out subgroups and attach: pass "
                "group=self.group to torch.distributed"
            )
        raise FailedError(
            "it communicates on the default group, where a subgroup's ranks would wait for the "
            f"others or mix with them{cause}"
        )
    world_size = max(*checker.sizes, size + 1)
    # Without rank 0, and with a gap if the world is large enough.
    placement = Placement(world_size, checker.hosts, (1, *range(world_size - size + 1, world_size)))
    timeout_s = min(_SUSPECT_TIMEOUT_S, checker.ranks.timeout_s) if calls else None
    try:
        outcomes = checker.run(_run_unless_refused, trial, placement=placement, timeout_s=timeout_s)
    except HangError:
        raise FailedError(f"it hangs, though not in a world of {size} ranks{cause}") from None
    except RankError as error:
        raise FailedError(f"{error.summary[:400]}{cause}") from None
    results = _accepted(outcomes)
    if differs := difference(trial, results, reference):
        checker.require_repeatable(trial)
        seen = f"{differs[0]}, and in a world of {size} ranks {differs[1]}"
        if (found := factor(results, reference)) is not None and abs(found - 1) > 0.02:
            seen = f"the result is {found:.3g} times that in a world of {size} ranks"
        raise FailedError(seen + cause)
