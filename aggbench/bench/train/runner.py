"""Training runs, so that one that fails or diverges costs only itself."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from aggbench.analysis.time_to_target import Comparison
from aggbench.bench.ranks import Ranks
from aggbench.bench.site import Site
from aggbench.bench.summary import summarize
from aggbench.bench.train import loop
from aggbench.bench.train.cases import Case

Entry = dict[str, Any]

_LONGER = 1.5
_SHORTEST_S = 1e-9


def _longer_runs(cases: list[Case], entries: list[Entry], target_loss: float | None) -> list[Case]:
    """Each strategy that is short of the target again, at its best rate and for more steps."""
    case_of = {id(entry): case for entry, case in zip(entries, cases, strict=True)}
    longer = []
    for comparison in Comparison.all_in({"cases": entries, "target_loss": target_loss}):
        for runs in comparison.short_of_target:
            for case in (case_of[id(row.case)] for row in runs.rows):
                steps, most = case.about["steps"], case.settings.max_steps or 0
                about = {"base_steps": steps} | case.about
                about["steps"] = min(most, math.ceil(_LONGER * steps))
                longer += [replace(case, about=about)] * (steps < most)
    return [case for case in longer if case not in cases]


def _joined(case: Case, outcomes: list[loop.Outcome]) -> Entry:
    first, timings = outcomes[0], [each.timing for each in outcomes if each.timing]
    if len(timings) < len(outcomes):
        return first.shared
    step = summarize(timings, case) | first.declared
    del step["launches"]
    step["median_s"] = max(step["median_s"], _SHORTEST_S)
    step |= {"samples_s": [step["median_s"]]} | {k: case.about[k] for k in ("tensors", "elements")}
    return first.shared | {"aggregation": step}


def train_once(ranks: Ranks, case: Case, on_progress: Callable[[str], None]) -> Entry:
    """One run's entry for the result file."""
    judge = partial(_joined, case)
    outcome = ranks.attempt(case, case.seed, loop.prepare, loop.train, judge, on_progress)
    return ranks.entry(case) | {"curve": [], "aggregating_s": None} | outcome


def run(
    cases: list[Case],
    site: Site,
    on_progress: Callable[[str], None],
    saved: list[Entry],
    target_loss: float | None = None,
) -> Generator[Entry, None, None]:
    """Each run's entry for the result file, as it finishes.

    Before it gives the last one, it adds to `cases` the runs that need more steps.

    Args:
        saved: the first entries, from a comparison that was interrupted.
    """
    entries: list[Entry] = []
    with closing(Ranks(site)) as ranks:
        for index, case in enumerate(cases):
            if index < len(saved):
                entries.append(saved[index])
            else:
                entries.append(train_once(ranks, case, on_progress))
            if len(entries) == len(cases) and case.settings.max_steps:
                cases += _longer_runs(cases, entries, target_loss)
            yield entries[-1]
