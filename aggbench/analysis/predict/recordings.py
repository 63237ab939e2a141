"""A file of `training.record` as the input of a prediction."""

import warnings
from typing import Any

from aggbench.analysis.recordings import passes_s
from aggbench.analysis.rows import Row
from aggbench.errors import InputError
from aggbench.network.trace import ROOTED, Call, Pattern, Trace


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
