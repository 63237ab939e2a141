"""Which comparison a set of files and options asks for."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aggbench.analysis import formats, sources, text, training
from aggbench.analysis.compare import differences, gate, matching
from aggbench.analysis.compare import recordings as recorded
from aggbench.analysis.compare.entries import ORDERS, Entry
from aggbench.analysis.compare.output import Outcome
from aggbench.analysis.time_to_target import Test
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


@dataclass(frozen=True)
class Answer:
    """`output` has the warnings too, unless it is CSV."""

    output: str
    warnings: Sequence[str] = ()
    regressions: Sequence[str] = ()


def _order(sort: str, pair: matching.Pair) -> object:
    if sort == "change":
        return -pair.change.ratio if pair.change else 0
    return ORDERS[sort](pair.entry)


def _sorted(pairs: list[matching.Pair], sort: str) -> list[matching.Pair]:
    """Tables stay in the order of the file, and their rows are sorted."""
    places = {key: i for i, key in enumerate(dict.fromkeys(p.entry.conditions() for p in pairs))}

    def place(pair: matching.Pair) -> tuple[object, ...]:
        is_last = pair.is_ranking and sort != "name" and bool(pair.entry.row.flaw)
        return places[pair.entry.conditions()], is_last, _order(sort, pair)

    return sorted(pairs, key=place)


def _rank(source: sources.Source, keep: Test, request: Request) -> Answer:
    if request.limits:
        raise InputError("--fail-if needs something to compare with: add a file, or --across")
    cases = source.document["cases"]
    if not any(map(keep, cases)):
        raise InputError(f"{source.name} has no case to show: pass another file or filter")
    is_baseline: Test = partial(sources.is_strategy, wanted="allreduce")
    if request.baseline:
        is_baseline = sources.require_some("strategy", request.baseline, cases)
    if "advice" in source.document:  # Its runs' own times are not those of its cluster.
        return Answer(formats.render(source.document, request.style))
    if source.document["kind"] == "train":
        if request.sort == "memory":
            raise InputError("train does not compare memory: sort by time, bytes, error or name")
        return Answer(
            training.ranked(source.document, request.style, is_baseline, keep, request.sort)
        )
    pairs = [p for p in matching.against_baseline(source, is_baseline) if keep(p.entry.row.case)]
    warnings = differences.warnings([source], pairs, is_ranking=True)
    outcome = Outcome(_sorted(pairs, request.sort or "time"), True, (), [], warnings)
    return Answer(outcome.render(request.style), warnings)


def _rank_recordings(found: list[sources.Source], keep: Test, request: Request) -> Answer:
    rows = recorded.rows_in(found)
    if request.limits:
        raise InputError("--fail-if compares recordings of one strategy: pass two such files")
    if request.sort in ("memory", "change"):
        raise InputError(f"recordings have no {request.sort}: sort by time, bytes, error or name")
    is_baseline: Test = partial(sources.is_strategy, wanted="allreduce")
    if request.baseline:
        is_baseline = sources.require_some("strategy", request.baseline, [r.case for r in rows])
    rows = [row for row in rows if keep(row.case) or is_baseline(row.case)]
    if not rows:
        raise InputError(f"{found[0].name} has no step yet: let the job train for longer")
    rows.sort(key=lambda row: ORDERS[request.sort or "time"](Entry([row])))
    rankings = recorded.RecordedRanking.all_in(rows, lambda row: is_baseline(row.case))
    warnings = differences.between_machines(found)
    if request.style not in ("csv", "json"):
        blocks = [*recorded.blocks(rankings), *(f"Warning: {each}" for each in warnings)]
        return Answer(text.lay_out(blocks, request.style))
    records = recorded.records(rankings)
    warnings += [note for ranking in rankings for note in ranking.notes()]
    if request.style == "csv":
        return Answer(text.comma_separated(records), warnings)
    return Answer(json.dumps({"recordings": records, "warnings": warnings}, indent=2) + "\n")


def compare(request: Request) -> Answer:
    found, limits = sources.load(request.files), list(request.limits)
    keep = sources.selection(found, request.strategies, request.models)
    if "record" in (kinds := {each.document["kind"] for each in found}):
        if len(kinds) > 1:
            raise InputError(
                "a recording times whole steps of your own loop, and the other files do not: "
                "compare it with other recordings, or pass it to predict as --step-time"
            )
        # Recordings of one strategy are before and after a change, as two runs are.
        keys = {Entry([row]).key() for row in recorded.rows_in(found)}
        if not request.across and (len(found) == 1 or len(keys) > 1):
            return _rank_recordings(found, keep, request)
    if len(found) == 1 and not request.across:
        return _rank(found[0], keep, request)
    if request.baseline:
        raise InputError("--baseline ranks one file: leave it out to compare files, or --across")
    found, way = sources.narrowed(found, keep), request.across
    pairs = matching.across(found, way) if way else matching.between_files(found)
    gate.require_testable(pairs, limits)
    pairs = _sorted(pairs, request.sort) if request.sort else pairs
    warnings = differences.warnings(found, pairs, is_ranking=False)
    outcome = Outcome(pairs, False, matching.ACROSS[way] if way else (), limits, warnings)
    regressions = [f"{pair.entry.row['spec']} {what}" for pair, what in outcome.regressions]
    return Answer(outcome.render(request.style), warnings, regressions)
