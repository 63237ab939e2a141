"""Running cases on local ranks, so that one that fails or hangs costs only itself."""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from aggbench.analysis.results import MEASURED_KEYS
from aggbench.bench import measure, timing
from aggbench.bench.cases import Case
from aggbench.bench.ranks import Ranks


def run(cases: list[Case]) -> Generator[dict[str, Any], None, None]:
    """Each case's entry for the result file, as it finishes."""
    with closing(Ranks()) as ranks:
        for case in cases:
            outcome: dict[str, Any] = {"status": "skipped", "error": case.skip}
            if case.skip is None:
                built, judge = (case.workload, case.dtype, case.device), partial(_judged, case)
                outcome = ranks.attempt(case, built, measure.prepare, measure.measure, judge)
            about = {
                key: value
                for key, value in asdict(case.workload).items()
                if key not in ("name", "frozen")
            }
            about["seed"] = case.settings.seed
            yield ranks.entry(case) | about | dict.fromkeys(MEASURED_KEYS) | outcome


def _judged(case: Case, ranks: list[measure.Measurement]) -> dict[str, Any]:
    counted = all(rank.counted for rank in ranks)
    outcome = timing.summarize([rank.timing for rank in ranks], counted) | ranks[0].shared
    outcome["peak_memory_bytes"] = max(rank.peak_memory_bytes for rank in ranks)
    # In 16 bits a local step can be as small as rounding, but an exact strategy still undoes it.
    apart = (outcome["disagreement"] or 0) > (outcome.pop("starting_disagreement") or math.inf) / 2
    spoilt = [
        key for key, value in outcome.items() if isinstance(value, float) and math.isnan(value)
    ]
    keys = ["relative_error"] + ["accumulated_error"] * (outcome["period"] == 1)
    worst = max(outcome.get(key) or 0 for key in keys)
    error = None
    if spoilt:
        error = "its result is not finite, though its input is"
    elif ranks[0].claims_exact and (worst > _rounding(case) or apart):
        error = f"it claims to be exact, but its relative error is {worst:.2g}: run aggbench check"
    return outcome | dict.fromkeys(spoilt) | {"status": "failed" if error else "ok", "error": error}


def _rounding(case: Case) -> float:
    """The most that summing in the case's dtype, in any order, explains."""
    return float(torch.finfo(getattr(torch, case.dtype)).eps) * (2 + math.sqrt(case.world_size))
