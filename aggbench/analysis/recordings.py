"""The figures of one file of `training.record`, and what they give reason to warn of."""

import statistics
from collections.abc import Callable
from itertools import pairwise

from aggbench.analysis import findings
from aggbench.analysis.conditions import describe
from aggbench.analysis.predict.prediction import BACKWARD_SHARE, DDP_BUCKET_MB
from aggbench.analysis.rows import Row
from aggbench.units import format_bytes, format_seconds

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
    hidden_s = BACKWARD_SHARE * passes / max(1, row["backward_passes"] or 1)
    stock_s = max(exposed * row["allreduce_s"], row["allreduce_s"] - hidden_s)
    saved_s = stock_s - row["waiting_s"]
    if saved_s > 0.02 * row["median_s"]:
        return None
    return (
        f"{row['spec']} saves no time here: a step of {format_seconds(row['median_s'])} waits "
        f"{format_seconds(row['waiting_s'])} for it and for slower ranks, and plain all-reduce "
        f"would add an estimated {format_seconds(stock_s)}. Record a run without it to be sure."
    )


def _residual_grows(row: Row) -> str | None:
    known = [each for each in row["history"] if each.get("residual_norm")]
    if len(known) < _FEWEST_RESIDUALS:
        return None
    quarters = [known[i * len(known) // 4 : (i + 1) * len(known) // 4] for i in range(4)]
    norms = [statistics.fmean(each["residual_norm"] for each in part) for part in quarters]
    # A residual of weights is on the scale of their change, and not of the weights.
    is_large = row["target"] == "weights" or norms[-1] > (known[-1].get("exact_norm") or 0)
    if not (is_large and all(later > _GROWTH * earlier for earlier, later in pairwise(norms))):
        return None
    return (
        f"The residual of {row['spec']} keeps growing: by step {known[-1]['step']:,} its norm has "
        f"gone from {norms[0]:.3g} to {norms[-1]:.3g}, so ever more is held back. Compress less, "
        "or set decay below 1."
    )


def warnings_about(row: Row) -> dict[str, str]:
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


def cells(row: Row) -> dict[str, str]:
    shown = figures(row).items()
    return {name: "?" if it is None else show(it) for name, (it, show) in shown}


def in_words(row: Row) -> str:
    if not row.ok:
        return f"The recording of {row['spec']} has no times, since {row.reason}."
    (_, steps), *others = cells(row).items()
    known = [f"{name} {text}" for name, text in others if text != "?"]
    link = f" on {describe(row, ['link'])}" * row.is_emulated
    return f"{row['spec']}{link}, {steps} steps: {', '.join(known)}."
