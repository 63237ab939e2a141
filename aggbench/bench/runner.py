"""Running cases, so that one that fails or hangs costs only itself."""

import math
import statistics
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any

import torch

from aggbench.analysis.results import MEASURED_KEYS
from aggbench.analysis.rows import Row
from aggbench.bench import measure, sampling, timing
from aggbench.bench.cases import Case
from aggbench.bench.ranks import Ranks
from aggbench.bench.site import Site
from aggbench.bench.summary import summarize

_ABOUT_WORKLOAD = ("tensors", "elements", "synthetic", "size_bytes")
_COUNTED = (
    *("compute_s", "decode_s", "pipelined_s", "comm_s", "operations", "send_rounds", "trace"),
    *("payload_bytes", "wire_bytes", "host_link_bytes"),
)


def run(
    cases: list[Case], site: Site, on_progress: Callable[[str], None], launches: int = 1
) -> Generator[dict[str, Any], None, None]:
    """Each case's entry for the result file, as it finishes.

    Each further launch times all the cases again in new processes, and gives their entries anew.
    """
    entries = []
    with closing(Ranks(site)) as ranks:
        for case in cases:
            outcome: dict[str, Any] = {"status": "skipped", "error": case.skip}
            if case.skip is None:
                outcome = _attempt(ranks, case, measure.measure, _judged, on_progress)
            entries.append(_entry(ranks, case) | outcome)
            yield entries[-1]
    timings = [[entry] for entry in entries]
    for _ in range(1, launches):
        with closing(Ranks(site)) as ranks:
            for case, entry, outcomes in zip(cases, entries, timings, strict=True):
                if outcomes[-1]["status"] == "ok":
                    outcomes.append(_attempt(ranks, case, measure.time_again, _timed, on_progress))
                yield entry | _pooled(outcomes)


def time_only(ranks: Ranks, case: Case, on_progress: Callable[[str], None]) -> dict[str, Any]:
    """A case's entry with its times and calls, and with no errors."""

    def judge(case: Case, found: list[measure.Measurement]) -> dict[str, Any]:
        return _timed(case, [each.timing for each in found]) | found[0].shared

    outcome = _attempt(ranks, case, measure.measure_time, judge, on_progress)
    return _entry(ranks, case) | outcome


def _entry(ranks: Ranks, case: Case) -> dict[str, Any]:
    about = {key: getattr(case.workload, key) for key in _ABOUT_WORKLOAD}
    return ranks.entry(case) | about | {"seed": case.settings.seed} | dict.fromkeys(MEASURED_KEYS)


def _attempt(ranks: Ranks, case: Case, work: Any, judge: Any, on_progress: Any) -> dict[str, Any]:
    built, workload = (case.workload, case.dtype, case.device), case.workload
    outcome = ranks.attempt(case, built, measure.prepare, work, partial(judge, case), on_progress)
    if "samples_s" in outcome and workload.sample is not None:
        return sampling.scaled_up(outcome, workload, case.layout)
    return outcome


def _pooled(launches: list[dict[str, Any]]) -> dict[str, Any]:
    """The times of all launches together, or else the failure that ended them."""
    if launches[-1]["status"] != "ok":
        return launches[-1]
    pooled: dict[str, Any] = {
        key: [value for launch in launches for value in launch[key]]
        for key in ("samples_s", "launches")
    }
    pooled["median_s"] = statistics.median(pooled["samples_s"])
    for key in ("compute_s", "decode_s", "pipelined_s"):
        if all(launch.get(key) is not None for launch in launches):
            share = statistics.median(each[key] / each["median_s"] for each in launches)
            pooled[key] = share * pooled["median_s"]
    if "compute_s" in pooled:
        pooled["comm_s"] = pooled["median_s"] - pooled["compute_s"]
    return pooled


def _timed(case: Case, timings: list[timing.Timing]) -> dict[str, Any]:
    return summarize(timings, case) | {"status": "ok", "elements": case.workload.built_elements}


def _judged(case: Case, ranks: list[measure.Measurement]) -> dict[str, Any]:
    timed, shared = summarize([rank.timing for rank in ranks], case), ranks[0].shared
    warning = "; ".join(filter(None, (timed.get("warning"), shared["warning"])))
    outcome: dict[str, Any] = timed | shared | {"warning": warning or None}
    for key, first in ranks[0].peaks.items():
        outcome[key] = None if first is None else max(rank.peaks[key] or 0 for rank in ranks)
    # In 16 bits a local step can be as small as rounding, but an exact strategy still undoes it.
    apart = (outcome["disagreement"] or 0) > (outcome["starting_disagreement"] or math.inf) / 2
    if case.world_size > 1 and _agrees_in_silence(case, outcome):
        way = "its ranks agree on a mean without sending it through the backend"
        outcome |= dict.fromkeys(_COUNTED) | {"unseen": way}
    del outcome["starting_disagreement"]
    not_finite = [
        key for key, value in outcome.items() if isinstance(value, float) and math.isnan(value)
    ]
    keys = ["relative_error"] + ["accumulated_error"] * (outcome["period"] == 1)
    worst = max(outcome.get(key) or 0 for key in keys)
    error = None
    if not_finite:
        error = "its result is not finite, though its input is"
    elif "exact" in outcome["claims"] and (worst > _rounding(case) or apart):
        error = f"it claims to be exact, but its relative error is {worst:.2g}: run aggbench check"
    return (
        outcome
        | dict.fromkeys(not_finite)
        | {"status": "failed" if error else "ok", "error": error}
    )


def _agrees_in_silence(case: Case, outcome: dict[str, Any]) -> bool:
    """Whether only traffic that nothing watches, as on a socket or in a file, explains a result."""
    keys = ("payload_bytes", "relative_error", "disagreement")
    sent, error, disagreement = map(outcome.get, keys)
    if sent is None or error is None or disagreement is None:
        return False
    is_silent = sent * outcome["period"] <= Row(outcome).control_bytes < outcome["elements"] / 100
    # What the error would be if each rank kept its own values, or returned zeros.
    idle = 1 if case.target == "grads" else outcome["starting_disagreement"] or 0
    return bool(is_silent and error < idle / 10 and disagreement <= _rounding(case))


def _rounding(case: Case) -> float:
    """The most that summing in the case's dtype, in any order, explains."""
    return float(torch.finfo(getattr(torch, case.dtype)).eps) * (2 + math.sqrt(case.world_size))
