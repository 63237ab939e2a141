"""Which comparison a set of files and options asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aggbench.analysis import sources, training
from aggbench.analysis.compare import differences, gate, matching
from aggbench.analysis.compare.entries import ORDERS
from aggbench.analysis.compare.showing import Outcome
from aggbench.errors import InputError

SORTS = (*ORDERS, "change")


@dataclass(frozen=True)
class Request:
    """The options of `aggbench compare`."""

    files: Sequence[Path]
    baseline: str | None = None
    across: str | None = None
    limits: Sequence[gate.Limit] = ()
    sort: str | None = None
    strategies: Sequence[str] = ()
    models: Sequence[str] = ()
    style: str = "table"


def _order(sort: str, pair: matching.Pair) -> object:
    if sort == "change":
        return -pair.change.ratio if pair.change else 0
    return ORDERS[sort](pair.entry)


def compare(request: Request) -> tuple[str, list[str]]:
    """The text to print, and the regressions."""
    found = sources.load(request.files)
    keep = sources.selection(found, request.strategies, request.models)
    is_ranking, limits = len(found) == 1 and not request.across, list(request.limits)
    if is_ranking:
        if limits:
            raise InputError("--fail-if needs something to compare with: add a file, or --across")
        document, is_baseline = found[0].document, partial(sources.is_strategy, wanted="allreduce")
        if request.baseline:
            is_baseline = sources.require_some("strategy", request.baseline, document["cases"])  # type: ignore[assignment]
        pairs = matching.against_baseline(found[0], is_baseline)
        if not (pairs := [pair for pair in pairs if keep(pair.entry.row.case)]):
            raise InputError(f"{found[0].name} has no such case: pass another file or filter")
        if document["kind"] == "train":
            return training.ranked(document, request.style, is_baseline, keep, request.sort), []
    elif request.baseline:
        raise InputError("--baseline ranks one file: leave it out to compare files, or --across")
    else:
        found = sources.narrowed(found, keep)
        pairs = (
            matching.across(found, request.across)
            if request.across
            else matching.between_files(found)
        )
        gate.require_testable(pairs, limits)
    if sort := request.sort or ("time" if is_ranking else None):
        # Tables stay in the order of the file, and their rows are sorted.
        places = {pair.entry.key()[2:]: None for pair in pairs}
        place = {key: index for index, key in enumerate(places)}
        pairs.sort(key=lambda pair: (place[pair.entry.key()[2:]], _order(sort, pair)))
    varied = matching.ACROSS.get(request.across or "", ())
    outcome = Outcome(pairs, is_ranking, varied, limits, differences.warnings(found, pairs))
    regressions = [f"{pair.entry.row['spec']} {what}" for pair, what in outcome.regressions]
    return outcome.render(request.style), regressions
