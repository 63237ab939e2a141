"""What the files of `training.record` show: tables, concerns, and the input of a prediction."""

import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from aggbench.analysis import conditions, findings
from aggbench.analysis.compare import change
from aggbench.analysis.compare.entries import Entry
from aggbench.analysis.conditions import describe, grouped
from aggbench.analysis.predict.prediction import BACKWARD_SHARE, DDP_BUCKET_MB
from aggbench.analysis.rows import Row
from aggbench.analysis.sources import Source
from aggbench.analysis.text import Table
from aggbench.errors import InputError
from aggbench.network.trace import ROOTED, Call, Pattern, Trace
from aggbench.units import format_bytes, format_seconds

#: What recordings must share to be ranked together.
SETTING = ("model", "world_size", "hosts", "device", "dtype", "shards", "link", "cluster")

LEGEND = (
    "step: the median, on rank 0. waiting: the part of it in which training stood still for the "
    "aggregation. sent: all that rank 0 sent in a mean step. error: relative, of one exchange, "
    "estimated from samples. loss: rank 0's, in the last tenth of the steps. ?: unknown."
)

_FEWEST_RESIDUALS = 8
# From one quarter of a run to the next, a residual that is a random walk grows by 18% or more.
_GROWTH = 1.1


def passes_s(row: Row) -> float | None:
    """A step less its waiting: the passes, the optimizer and the data."""
    return None if row["waiting_s"] is None else max(1e-9, row["median_s"] - row["waiting_s"])


def final_loss(row: Row) -> float | None:
    known = [each for each in row["history"] if each.get("loss") is not None]
    last = [each["loss"] for each in known if each["step"] > 0.9 * known[-1]["step"]]
    return statistics.fmean(last) if last and not row["diverged"] else None


def _saves_no_time(row: Row) -> str | None:
    """By the overlap that `predict` assumes for DDP."""
    if row.is_baseline or not row["allreduce_s"] or (passes := passes_s(row)) is None:
        return None
    exposed = min(1, DDP_BUCKET_MB * 2**20 / max(1, row.model_bytes))
    stock_s = max(exposed * row["allreduce_s"], row["allreduce_s"] - BACKWARD_SHARE * passes)
    saved_s = stock_s - row["waiting_s"]
    if saved_s > 0.02 * row["median_s"]:
        return None
    return (
        f"{row['spec']} saves no time here: a step of {format_seconds(row['median_s'])} waits "
        f"{format_seconds(row['waiting_s'])} for it, and would wait an estimated "
        f"{format_seconds(stock_s)} for plain all-reduce. Record a run without it to be sure."
    )


def _residual_grows(row: Row) -> str | None:
    known = [each for each in row["history"] if each.get("residual_norm")]
    if len(known) < _FEWEST_RESIDUALS:
        return None
    quarters = [known[i * len(known) // 4 : (i + 1) * len(known) // 4] for i in range(4)]
    norms = [statistics.fmean(each["residual_norm"] for each in part) for part in quarters]
    is_large = norms[-1] > (known[-1].get("exact_norm") or 0)
    if not (is_large and all(later > _GROWTH * earlier for earlier, later in pairwise(norms))):
        return None
    return (
        f"The residual of {row['spec']} keeps growing: by step {known[-1]['step']:,} its norm has "
        f"gone from {norms[0]:.3g} to {norms[-1]:.3g}, so ever more is held back. Compress less, "
        "or set decay below 1."
    )


def concerns(row: Row) -> dict[str, str]:
    """By topic, what one recording alone shows to be amiss."""
    found = {"residual": _residual_grows(row), "time": _saves_no_time(row) if row.ok else None}
    if row["diverged"]:
        found["loss"] = f"The last loss under {row['spec']} is not finite: training has diverged."
    if row["strategy"] == "none" and row["world_size"] > 1:
        found["strategy"] = (
            "No aggregation of this model was seen, so the waiting is unknown. Under DDP, pass "
            "record the model as DDP has wrapped it."
        )
    return {topic: sentence for topic, sentence in found.items() if sentence}


def figures(row: Row) -> dict[str, tuple[float | None, Callable[[float], str]]]:
    """By column, a figure and how to show it."""
    return {
        "steps": (row["recorded_steps"], "{:,}".format),
        "step": (row["median_s"], format_seconds),
        "waiting": (row["waiting_s"], format_seconds),
        "sent": (row["wire_bytes"], format_bytes),
        "error": (row["relative_error"], findings.format_error),
        "loss": (final_loss(row), "{:#.4g}".format),
    }


def _cells(row: Row) -> dict[str, str]:
    shown = figures(row).items()
    return {name: "?" if it is None else show(it) for name, (it, show) in shown}


def in_words(row: Row) -> str:
    if not row.ok:
        return f"The recording of {row['spec']} has no times, since {row.reason}."
    cells = _cells(row)
    known = [f"{name} {cells[name]}" for name in [*cells][1:] if cells[name] != "?"]
    link = f" on {describe(row, ['link'])}" * row.is_emulated
    return f"{row['spec']}{link}, {cells['steps']} steps: {', '.join(known)}."


def _is_stock(row: Row) -> bool:
    return str(row["spec"]).startswith("stock ")


class Ranking:
    """The recordings of one setting, each against the baseline among them."""

    def __init__(self, rows: list[Row], is_baseline: Callable[[Row], bool]) -> None:
        self.rows = rows
        candidates = sorted(rows, key=lambda row: not _is_stock(row))
        self.baseline = next((row for row in candidates if row.ok and is_baseline(row)), None)
        self._repeated = {each[0]["spec"] for each in grouped(rows, ["spec"]) if each[1:]}

    @classmethod
    def all_in(
        cls, rows: list[Row], is_baseline: Callable[[Row], bool] = lambda row: row.is_baseline
    ) -> list["Ranking"]:
        return [cls(group, is_baseline) for group in grouped(rows, [*SETTING, "elements"])]

    def label(self, row: Row) -> str:
        return f"{row['spec']} ({row['file']})" if row["spec"] in self._repeated else row["spec"]

    def change(self, row: Row) -> change.Change | None:
        if self.baseline is None or row is self.baseline or not row.ok:
            return None
        return change.between(Entry([self.baseline]).times, Entry([row]).times)

    def speed(self, row: Row) -> float | None:
        return self.baseline["median_s"] / row["median_s"] if self.baseline and row.ok else None

    def table(self, title: str) -> Table:
        body = [
            [self.label(row), *_cells(row).values(), findings.format_speed(self.speed(row))]
            for row in self.rows
        ]
        return Table(title, ["strategy", *_cells(self.rows[0]), "speed"], body)

    def verdicts(self) -> list[str]:
        found = []
        for row in self.rows:
            if self.baseline is not None and (moved := self.change(row)):
                name, other = self.label(row), self.label(self.baseline)
                times = " against ".join(_cells(each)["step"] for each in (row, self.baseline))
                if moved.verdict == "faster":
                    lead = f"is {findings.times(1 / moved.ratio)} faster than"
                else:
                    lead = "saves no time over" if moved.ratio >= 1 else "is about as fast as"
                found.append(f"{name} {lead} {other}: a step takes {times}.")
        return found or [in_words(row) for row in self.rows if row.ok]

    def notes(self) -> list[str]:
        """A measured baseline speaks in place of the estimate for all-reduce."""
        found = [in_words(row) for row in self.rows if not row.ok]
        for row in self.rows:
            said = concerns(row).items()
            found += [text for topic, text in said if topic != "time" or self.baseline is None]
            if row["closed"] is False:
                found.append(f"{row['file']} is of a job that was killed, or is still running.")
        return found


def rows_in(sources: list[Source]) -> list[Row]:
    """The cases of those that are recordings, each with the name of its `file`."""
    recorded = [each for each in sources if each.document["kind"] == "record"]
    return [Row(case | {"file": s.name}) for s in recorded for case in s.document["cases"]]


def blocks(rankings: list[Ranking]) -> list[Table | str]:
    rows = [row for ranking in rankings for row in ranking.rows]
    found: list[Table | str] = []
    for ranking in rankings:
        keys = conditions.shared(ranking.rows, [*SETTING, "backend"])
        found.append(ranking.table(f"Recorded: {describe(ranking.rows[0], keys)}"))
    found += [LEGEND, *(note for ranking in rankings for note in ranking.notes())]
    if len(rankings) > 1:
        apart = ", ".join(conditions.varying(rows, [*SETTING, "elements"]))
        found.append(f"Recordings that differ in {apart} are not ranked against each other.")
    return found + [each for r in rankings if r.rows[1:] for each in r.verdicts()]


def records(rankings: list[Ranking]) -> list[dict[str, Any]]:
    keys = (
        *("file", "strategy", "options", "spec", "target", *SETTING, "backend", "status", "error"),
        *("recorded_steps", "median_s", "waiting_s", "wire_bytes", "relative_error"),
    )
    return [
        row.pick(keys)
        | {"passes_s": passes_s(row) if row.ok else None, "loss": final_loss(row)}
        | {"speedup": ranking.speed(row), "verdict": getattr(ranking.change(row), "verdict", None)}
        for ranking in rankings
        for row in ranking.rows
    ]


def step_time_s(document: dict[str, Any]) -> float:
    """What `predict` takes for `--step-time`."""
    if document["kind"] != "record":
        raise InputError("that is no file of training.record: pass one, or a time such as 200ms")
    if not document["cases"]:
        raise InputError("the recording has no step yet: let the job train for longer")
    if not (row := Row(document["cases"][0])).ok:
        raise InputError(f"the recording has no times, since {row.reason}")
    if (seconds := passes_s(row)) is None:
        raise InputError(
            f"the recording of {row['spec']} cannot tell waiting from computing: record one rank "
            "alone, DDP or a strategy, or give --step-time a time"
        )
    return seconds


def _why_no_run(row: Row) -> str | None:
    if row["world_size"] == 1 or not row["operations"]:
        return "it shows no traffic"
    if row["shards"]:
        return "its model is sharded"
    if row["encoding_s"] is None:
        return "it has no time for encoding alone, as on a GPU or under PyTorch's hooks"
    for call in row["operations"]:
        is_unknown = call["kind"] == "send" or (call["kind"] in ROOTED and not call["bytes"])
        if is_unknown or call["peers"] + 1 != row["world_size"]:
            return "it has rank 0's calls only, and other ranks make other calls"
    return None


def as_run(document: dict[str, Any]) -> dict[str, Any]:
    """A recording's aggregation as `run` would have it, if all ranks make the same calls."""
    step_time_s(document)
    row = Row(document["cases"][0])
    if why := _why_no_run(row):
        raise InputError(
            f"this recording gives a step time and no more, since {why}: measure the strategies "
            "with aggbench run, and pass the recording to predict as --step-time FILE"
        )
    ranks, patterns = tuple(range(row["world_size"])), []
    for each in row["operations"]:
        call = Call(each["kind"], each["bytes"], ranks, 0 if each["kind"] in ROOTED else None)
        patterns.append(Pattern(dict.fromkeys(ranks, (call,)), each["count"]))
    hosts = [rank // (row["ranks_per_host"] or 1) for rank in ranks]
    case = {key: value for key, value in row.case.items() if key != "history"}
    case |= {"compute_s": row["encoding_s"], "trace": Trace(patterns, hosts).to_json()}
    return document | {"kind": "run", "cases": [case]}
