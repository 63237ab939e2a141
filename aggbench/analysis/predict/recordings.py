"""A file of `training.record` as the input of a prediction."""

import statistics
import warnings
from contextlib import suppress
from itertools import pairwise
from typing import Any

from aggbench.analysis.conditions import varying
from aggbench.analysis.recordings import passes_s
from aggbench.analysis.rows import Row
from aggbench.analysis.time_to_target import MARGIN, PLACE
from aggbench.errors import InputError
from aggbench.network.trace import ROOTED, Call, Pattern, Trace

_POINTS = 20


def _timed_row(document: dict[str, Any]) -> Row:
    if document["kind"] != "record":
        raise InputError("that is no file of training.record: pass one, or a time such as 200ms")
    if not document["cases"]:
        raise InputError("the recording has no step yet: let the job train for longer")
    if not (row := Row(document["cases"][0])).ok:
        raise InputError(f"the recording has no times, since {row.reason}")
    return row


def step_time_s(document: dict[str, Any]) -> float:
    """What `predict` takes for `--step-time`."""
    if (seconds := passes_s(row := _timed_row(document))) is None:
        raise InputError(
            f"the recording of {row['spec']} cannot tell waiting from computing: record one rank "
            "alone, DDP or a strategy, or give --step-time a time"
        )
    if row["shards"]:
        warnings.warn(
            "the recorded passes include FSDP2's own calls, which a sharded run counts again: "
            "the predicted steps are upper bounds",
            stacklevel=1,
        )
    if (row["backward_passes"] or 1) > 1.5:
        warnings.warn(
            f"a recorded step has {row['backward_passes']:.0f} backward passes, and only the last "
            "can hide traffic: go by the serial times",
            stacklevel=1,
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
    row = _timed_row(document)
    if why := _why_no_run(row):
        raise InputError(
            f"this recording gives a step time and no more, since {why}: measure the strategies "
            "with aggbench run, and pass the recording to predict as --step-time FILE"
        )
    if row["delay"]:
        warnings.warn(
            "a recording does not show how much of the traffic a delay hides, so none is taken "
            "to be: measure the strategy with aggbench run, and pass the recording as --step-time",
            stacklevel=1,
        )
    ranks, patterns = tuple(range(row["world_size"])), []
    for each in row["operations"]:
        call = Call(each["kind"], each["bytes"], ranks, 0 if each["kind"] in ROOTED else None)
        patterns.append(Pattern(dict.fromkeys(ranks, (call,)), each["count"]))
    hosts = [rank // (row["ranks_per_host"] or 1) for rank in ranks]
    case = {key: value for key, value in row.case.items() if key != "history"}
    case |= {"compute_s": row["encoding_s"], "trace": Trace(patterns, hosts).to_json()}
    return document | {"kind": "run", "cases": [case]}


def _curve(row: Row) -> list[dict[str, Any]]:
    """The mean loss of each twentieth of the steps, since one batch's loss dips by chance."""
    stretches: dict[int, list[tuple[float, float, float]]] = {}
    for before, point in pairwise([{"step": 0}, *row["history"]]):
        if point.get("loss") is not None and point["step"] > before["step"]:
            middle, steps = (before["step"] + 1 + point["step"]) / 2, point["step"] - before["step"]
            index = int(_POINTS * (middle - 1) / row["history"][-1]["step"])
            stretches.setdefault(index, []).append((middle, point["loss"], steps))
    curve = []
    for middles, losses, weights in (zip(*each, strict=True) for each in stretches.values()):
        step, loss = statistics.fmean(middles, weights), statistics.fmean(losses, weights)
        curve.append({"step": step, "loss": loss, "seconds": None, "wire_bytes": 0})
    return curve


def has_losses(document: dict[str, Any]) -> bool:
    return any(_curve(Row(case)) for case in document["cases"])


def as_training(documents: list[dict[str, Any]], target_loss: float | None) -> dict[str, Any]:
    """Recordings of one loop under different strategies, as `train` would have them.

    By default the target is 2% above all-reduce's last loss, or else above the highest.
    """
    rows, cases = [*map(_timed_row, documents)], list[dict[str, Any]]()
    if differing := varying(rows, ["model", "elements", "world_size"]):
        raise InputError(f"the recordings differ in their {differing[0]}: give those of one job")
    for document, row in zip(documents, rows, strict=True):
        if not (curve := _curve(row)):
            raise InputError(f"the recording of {row['spec']} has no loss: pass yours to add_loss")
        case = row.case | {key: rows[0].case.get(key) for key in PLACE} | {"curve": curve}
        case |= {
            "seed": sum(each["spec"] == row["spec"] for each in cases),
            "passes_s": passes_s(row),
        }
        if row["diverged"]:
            case |= {"status": "diverged", "error": "its last loss is not finite"}
        with suppress(InputError):
            case["aggregation"] = as_run(document)["cases"][0]
        cases.append(case)
    ended = [case for case in cases if case["status"] == "ok"]
    plain = [case for case in ended if Row(case).is_baseline] or ended
    if target_loss is None and plain:
        last = max(case["curve"][-1]["loss"] for case in plain)
        target_loss = last + MARGIN * abs(last)
    return {"kind": "train", "cases": cases, "target_loss": target_loss}
