"""Running cases on local ranks, so that one that fails or hangs costs only itself."""

import math
from collections.abc import Generator
from contextlib import closing
from itertools import groupby
from typing import Any

import torch

from aggbench.analysis.results import MEASURED_KEYS
from aggbench.bench import measure, timing
from aggbench.bench.cases import Case
from aggbench.bench.compiling import compile_kernels
from aggbench.comm.pool import Pool, RankError, cores

# A collective's own timeout says more than the parent's, so it should come first.
_MARGIN_S = 3
_BUILD_TIMEOUT_S = 1800


class _Ranks:
    """The processes for cases with one world size and backend. They restart after a failure."""

    def __init__(self) -> None:
        self.backend: str | None = None
        self._pool: Pool | None = None
        self._unbuildable: dict[object, RankError] = {}

    def _prepared(self, case: Case) -> Pool:
        settings, key = case.settings, (case.workload, case.dtype)
        if key in self._unbuildable:
            raise self._unbuildable[key]
        try:
            if self._pool is None or not self._pool.alive:
                self._pool = Pool(
                    case.world_size,
                    case.backend,
                    settings.timeout_s,
                    case.threads,
                    quiet_stdout=True,
                    use_gpus=case.backend == "nccl",
                )
                compile_kernels(self._pool, [case.dtype], settings.op)
                self.backend = self._pool.run(measure.backend)[0]
            self._pool.run(measure.prepare, case, patience_s=_BUILD_TIMEOUT_S)
        except RankError as error:
            self._unbuildable[key] = error
            raise
        return self._pool

    def outcome(self, case: Case) -> dict[str, Any]:
        if case.skip is not None:
            return {"status": "skipped", "error": case.skip}
        try:
            patience_s = case.settings.timeout_s + _MARGIN_S
            ranks = self._prepared(case).run(measure.measure, case, patience_s=patience_s)
        except RankError as error:
            return {"status": "failed", "error": error.summary, "traceback": error.args[1]}
        return _judged(case, ranks)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.kill()


def run(cases: list[Case]) -> Generator[dict[str, Any], None, None]:
    """Each case's entry for the result file, as it finishes."""
    for _, alike in groupby(cases, lambda case: (case.world_size, case.backend)):
        with closing(_Ranks()) as ranks:
            for case in alike:
                outcome = ranks.outcome(case)
                yield _entry(case, ranks.backend) | outcome


def _entry(case: Case, backend: str | None) -> dict[str, Any]:
    return case.identity() | {
        "backend": backend or case.backend,
        "spec": str(case.recipe),
        "status": None,
        "error": None,
        "tensors": case.workload.tensors,
        "elements": case.workload.elements,
        "size_bytes": case.workload.size_bytes,
        "synthetic": case.workload.synthetic,
        "seed": case.settings.seed,
        "threads": case.threads,
        "oversubscribed": case.world_size * case.threads > cores(),
        **dict.fromkeys(MEASURED_KEYS),
    }


def _judged(case: Case, ranks: list[measure.Measurement]) -> dict[str, Any]:
    counted = all(rank.counted for rank in ranks)
    outcome = timing.summarize([rank.timing for rank in ranks], counted) | ranks[0].shared
    outcome["peak_memory_bytes"] = max(rank.peak_memory_bytes for rank in ranks)
    spoilt = [
        key for key, value in outcome.items() if isinstance(value, float) and math.isnan(value)
    ]
    keys = ["relative_error"] + ["accumulated_error"] * (outcome["period"] == 1)
    worst = max(outcome.get(key) or 0 for key in keys)
    error = None
    if spoilt:
        error = "its result is not finite, though its input is"
    elif ranks[0].claims_exact and worst > _rounding(case):
        error = f"it claims to be exact, but its relative error is {worst:.2g}: run aggbench check"
    return outcome | dict.fromkeys(spoilt) | {"status": "failed" if error else "ok", "error": error}


def _rounding(case: Case) -> float:
    """The most that summing in the case's dtype, in any order, explains."""
    return float(torch.finfo(getattr(torch, case.dtype)).eps) * (2 + math.sqrt(case.world_size))
