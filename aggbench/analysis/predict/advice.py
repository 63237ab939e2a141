"""What to use, and what a reader should know about the predictions, in sentences."""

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
    """The most faithful of the candidates that are about as fast as the fastest."""
    candidates = [each for each in ranking if each.is_candidate]
    best = min(map(seconds, candidates), default=0)
    near = [each for each in candidates if seconds(each) <= _TIE * best]
    return min(
        near,
        key=lambda each: (not each.row.is_baseline, each.best_known_error or 0, seconds(each)),
        default=None,
    )


def recommended(ranking: list[Prediction]) -> Prediction | None:
    """None stands for plain all-reduce, whether it was run or not."""
    best = choose(ranking, lambda each: each.total_s(False))
    worthwhile = best and best.total_s(False, best.exact) > _TIE * best.total_s(False)
    return best if best and worthwhile and not best.row.is_baseline else None


def _fidelity(best: Prediction) -> str:
    error, sizes = best.best_known_error, [str(row["world_size"]) for row in best.scaling.rows]
    text = f"at an error of {findings.format_error(error)}"
    if best.error is None:
        there = f"{findings.format_error(error)} on {' and '.join(sizes)} ranks"
        text = f"with an error that is unknown here, and was {there}"
    if (period := best.row["period"]) > 1:
        text += f"; it exchanges on one step in {period}, which that error does not show"
    return text


def _rival(
    ranking: list[Prediction], seconds: Callable[[Prediction], float], label: Label
) -> str | None:
    """The winner by another measure, if the recommended one is clearly behind it there."""
    best = recommended(ranking) or next((each for each in ranking if each.row.is_baseline), None)
    other = choose(ranking, seconds)
    if other is None or other is best:
        return None
    if best is not None and not other.row.is_baseline and seconds(best) <= _TIE * seconds(other):
        return None
    return label(other.row)


def depends_on_device(ranking: list[Prediction], label: Label) -> str | None:
    """The winner with free encoding, if that is another."""
    return _rival(ranking, lambda each: (each.scenario.step_time_s or 0) + each.comm_s, label)


def recommendation(ranking: list[Prediction], label: Label) -> str:
    best, scenario = recommended(ranking), ranking[0].scenario
    if best is None:
        limit = "" if scenario.max_error is None else " within --max-error"
        sentences = [f"Don't compress: nothing{limit} is predicted to beat allreduce by 10%."]
    else:
        whole = " end to end" * (scenario.step_time_s is not None)
        sentences = [
            f"Use {label(best.row)}: predicted {findings.times(best.total_speedup(False))} faster "
            f"than allreduce{whole}, {_fidelity(best)}."
        ]
    if other := depends_on_device(ranking, label):
        sentences.append(f"It depends on the device: with free encoding, {other} wins.")
    if scenario.step_time_s and (other := _rival(ranking, lambda each: each.total_s(True), label)):
        sentences.append(f"If traffic overlaps the backward pass, {other} is the choice.")
    if unknown := [label(each.row) for each in ranking if each.best_known_error is None]:
        sentences.append(
            f"Not considered, since the error on {ranking[0].world_size} ranks is unknown: "
            f"{', '.join(unknown)}."
        )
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
        found.append("allreduce was not run, so it is taken to need no compute time.")
    if not any(each.row.is_half for each in predictions):
        found.append("fp16 was not run, so 16-bit all-reduce is taken to convert in no time.")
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
    shown = {(each.row.method, each.row["model"]) for each in predictions}
    if left := [
        row["spec"] for row in rows_of(document) if (row.method, row["model"]) not in shown
    ]:
        found.append(
            f"Left out, for want of a counted and timed run on two ranks or more: {listed(left)}."
        )
    return found
