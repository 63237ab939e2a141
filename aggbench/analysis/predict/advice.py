"""What to use, and what a reader should know about the predictions, in sentences."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from aggbench.analysis import findings
from aggbench.analysis.findings import listed
from aggbench.analysis.predict.forecast import Prediction
from aggbench.analysis.rows import Row, rows_of

Label = Callable[[Row], str]

# A lead smaller than this is within what the predictions get wrong.
_TIE = 1.1


def choose(ranking: list[Prediction], seconds: Callable[[Prediction], float]) -> Prediction | None:
    """The most faithful of the candidates that are about as fast as the fastest.

    None stands for plain all-reduce, whether it was run or not.
    """
    candidates = [each for each in ranking if each.is_candidate and not each.row.is_baseline]
    best = min(map(seconds, candidates), default=math.inf)
    near = [each for each in candidates if seconds(each) <= _TIE * best]
    ahead = [each for each in near if _TIE * seconds(each) < seconds(each.plain)]
    return min(ahead, key=lambda each: (each.best_known_error or 0, seconds(each)), default=None)


def recommended(ranking: list[Prediction]) -> Prediction | None:
    return choose(ranking, lambda each: each.total_s(False))


def _fidelity(best: Prediction) -> str:
    error, sizes = best.best_known_error, [str(row["world_size"]) for row in best.scaling.rows]
    kind = findings.error_kind(best.row)
    text = f"at {kind} of {findings.format_error(error)}"
    if best.error is None:
        there = f"{findings.format_error(error)} on {' and '.join(sizes)} ranks"
        text = f"with {kind} that is unknown here, and was {there}"
    if (period := best.row["period"]) > 1:
        text += f"; it exchanges on one step in {period}, which that error does not show"
    return text


def _rival(
    ranking: list[Prediction], seconds: Callable[[Prediction], float], label: Label
) -> str | None:
    """The winner by another measure, if the recommended one is clearly behind it there."""
    best, other = recommended(ranking), choose(ranking, seconds)
    if other is best or (best and other and seconds(best) <= _TIE * seconds(other)):
        return None
    return label(other.row) if other else "allreduce"


def depends_on_device(ranking: list[Prediction], label: Label) -> str | None:
    """The winner with free encoding, if that is another."""
    return _rival(ranking, lambda each: (each.scenario.step_time_s or 0) + each.comm_s, label)


def _objection(each: Prediction) -> str:
    if each.world_size in each.scaling.failed_sizes:
        return f"since the run on {each.world_size:,} ranks failed"
    if each.best_known_error is None:
        return f"since the error on {each.world_size:,} ranks is unknown"
    return "for a measured error above --max-error"


def recommendation(ranking: list[Prediction], label: Label) -> str:
    best, scenario = recommended(ranking), ranking[0].scenario
    if ranking[0].world_size <= scenario.ranks_per_host:
        return "All these ranks are on one host, so no link is used: raise --world-size."
    if best is None:
        which = "nothing" if all(each.is_candidate for each in ranking) else "no candidate"
        sentences = [f"Don't compress, use allreduce: {which} is predicted to beat it by 10%."]
    else:
        whole = " end to end" * (scenario.step_time_s is not None)
        sentences = [
            f"Use {label(best.row)}: predicted {findings.times(best.total_speedup(False))} faster "
            f"than allreduce{whole}, {_fidelity(best)}."
        ]
    chosen = best or ranking[0].plain
    half_is_ahead = _TIE * chosen.half.seconds(chosen.link) < chosen.step_s
    if half_is_ahead and not any(each.row.is_half for each in ranking):
        sentences.append("16-bit all-reduce may be faster: measure it with --strategy fp16.")
    if other := depends_on_device(ranking, label):
        sentences.append(f"It depends on the device: with free encoding, {other} wins.")
    if scenario.step_time_s and (other := _rival(ranking, lambda each: each.total_s(True), label)):
        sentences.append(f"If traffic overlaps the backward pass, {other} is the choice.")
    excluded = defaultdict(list)
    for each in ranking:
        if not each.is_candidate:
            excluded[_objection(each)].append(label(each.row))
    sentences += [f"Not considered, {why}: {listed(names)}." for why, names in excluded.items()]
    return " ".join(sentences)


def assumptions(predictions: list[Prediction]) -> list[str]:
    found, by_text = [], defaultdict(list)
    alone = [p for p in predictions if [r["world_size"] for r in p.scaling.rows] != [p.world_size]]
    if alone := [each for each in alone if len(each.scaling.rows) == 1]:
        found.append(
            f"Assumed from a run on {listed(p.row['world_size'] for p in alone)} ranks alone: a "
            "step makes the same calls on more, and a message keeps its size unless it is a shard. "
            "Run a second --world-size to have that measured."
        )
    for each in predictions:
        for text in each.scaling.assumptions(each.world_size, each.scenario.ranks_per_host):
            by_text[text].append(each.row["spec"])
    found += [f"Assumed for {listed(names)}: {text}." for text, names in by_text.items()]
    if not any(each.row.is_baseline for each in predictions):
        found.append("With no allreduce to go by, it is taken to need no compute time.")
    if not any(each.row.is_half for each in predictions):
        found.append("With no fp16 to go by, 16-bit all-reduce is taken to convert in no time.")
    return found


def warnings(predictions: list[Prediction], document: dict[str, Any]) -> list[str]:
    found, timed = [], [each.scaling.timed_rows(each.world_size)[0] for each in predictions]
    if crowded := [row["world_size"] for row in timed if row["oversubscribed"]]:
        found.append(
            f"The run on {listed(crowded)} ranks was oversubscribed, so its compute times are too "
            "long. Run with fewer ranks or threads, or correct them with --compute-scale."
        )
    elif crowded := [
        r["world_size"] for p in predictions for r in p.scaling.rows if r["oversubscribed"]
    ]:
        found.append(
            f"The run on {listed(crowded)} ranks was oversubscribed, so its bytes and errors are "
            "used, and its times are not."
        )
    pairs = zip(predictions, timed, strict=True)
    if idle := [
        r["spec"] for p, r in pairs if r["world_size"] == 1 and p.scaling.mixes_with_neighbors
    ]:
        found.append(
            f"One rank has no neighbours, so the compute time of {listed(idle)} is too short."
        )
    found += findings.about_workloads([each.row for each in predictions])
    if failed := [each.row["spec"] for each in predictions if each.scaling.failed_sizes]:
        found.append(f"The run of {listed(failed)} failed on some number of ranks: see the file.")
    shown = {(each.row.method, each.row["model"]) for each in predictions}
    if left := [
        row["spec"] for row in rows_of(document) if (row.method, row["model"]) not in shown
    ]:
        also = ", and of a matching case in the file of --compute-from" * bool(
            predictions[0].scaling.timed
        )
        found.append(
            f"Left out, for want of a counted run on two ranks or more{also}: {listed(left)}."
        )
    return found
