"""How far a strategy's results are from the exact ones, and from each other.

The exact results are computed in float64 over stock gloo, so they owe nothing to the backend.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators import ops, schedule
from aggbench.aggregators.registry import claims_of
from aggbench.bench.cases import Case
from aggbench.bench.subject import BATCHES, Subject, denominator
from aggbench.launcher.worker import report

ACCUMULATED_STEPS = 30
CUT = 1000
_CONSENSUS_BUDGET_S = 20
_MOST_CALLS = 10_000
_CHUNK_ELEMENTS = 2**21
_KEPT_BYTES = 2 * 10**8
_ABOUT_SIGNS = (
    "its result is signs, so its errors are those at the scale that fits best. Judge it by "
    "aggbench train"
)


class Judge:
    """Compares tensors given for each parameter, a few parameters at a time."""

    def __init__(self, subject: Subject, case: Case, gloo: dist.ProcessGroup) -> None:
        self._subject, self._case, self._gloo = subject, case, gloo

    def _chunks(self) -> Iterator[list[int]]:
        chunk, size = [], 0
        for index, parameter in enumerate(self._subject.parameters):
            chunk.append(index)
            size += parameter.numel()
            if size >= _CHUNK_ELEMENTS or index == len(self._subject.parameters) - 1:
                yield chunk
                chunk, size = [], 0

    def _joined(self, chunk: list[int], value: Callable[[int], Tensor | None]) -> Tensor:
        parts = []
        for index in chunk:
            tensor = value(index)
            tensor = torch.zeros_like(self._subject.parameters[index]) if tensor is None else tensor
            parts.append((torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten())
        return torch.cat(parts).to("cpu", torch.float64)

    def _ratio(self, distance: float, size: float) -> float | None:
        """The root of the worst rank's distance over a size: NaN if any is, None for no size."""
        worst = torch.tensor(math.inf if math.isnan(distance) else distance, dtype=torch.float64)
        dist.all_reduce(worst, dist.ReduceOp.MAX, group=self._gloo)
        return math.nan if worst.isinf() else math.sqrt(float(worst) / size) if size else None

    def _reduced(self, chunk: list[int], batches: int) -> Tensor:
        """The ranks' sum or extreme, summed over the first batches."""
        subject, target, op = self._subject, self._case.target, self._case.settings.op
        if (key := (target, op, batches, chunk[0])) in subject.references:
            return subject.references[key]
        extreme = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}.get(op)
        inputs = [self._joined(chunk, partial(subject.input, target, b)) for b in range(batches)]
        terms = inputs if extreme else [sum(inputs[1:], inputs[0])]
        for term in terms:
            dist.all_reduce(term, extreme or dist.ReduceOp.SUM, group=self._gloo)
        reduced = sum(terms[1:], terms[0])
        if sum(t.nbytes for t in (reduced, *subject.references.values())) <= _KEPT_BYTES:
            subject.references[key] = reduced
        return reduced

    def error(
        self, results: list[Any], batches: int, repeats: int, any_scale: bool = False
    ) -> float | None:
        """Of the sum of results over `repeats` passes through the first batches.

        With `any_scale`, the results are first multiplied by the positive number that fits best.
        """
        case, distance, size, along, own = self._case, 0.0, 0.0, 0.0, 0.0
        divisor = ops.divisor(case.settings.op, denominator(case), case.world_size)
        for chunk in self._chunks():
            exact = self._reduced(chunk, batches) * (repeats / divisor)
            size += float(exact @ exact)
            result = self._joined(chunk, results.__getitem__)
            if any_scale:
                along, own = along + float(exact @ result), own + float(result @ result)
            exact -= result
            distance += float(exact @ exact)
        if any_scale and 0 < own < math.inf:
            distance = max(0, size - max(0, along) ** 2 / own)
        return self._ratio(distance, size)

    def disagreement(self) -> float | None:
        """Of what is in the model now."""
        values, distance, size = self._subject.values(self._case.target), 0.0, 0.0
        for chunk in self._chunks():
            mine = self._joined(chunk, values.__getitem__)
            mean = mine.clone()
            dist.all_reduce(mean, group=self._gloo)
            mine -= mean.div_(self._case.world_size)
            distance, size = distance + float(mine @ mine), size + float(mean @ mean)
        return self._ratio(distance, size)

    def any_rank(self, condition: bool) -> bool:
        flag = torch.tensor(int(condition))
        dist.all_reduce(flag, dist.ReduceOp.MAX, group=self._gloo)
        return bool(flag)


def _add(total: Tensor, value: Tensor) -> None:
    """torch widens a copy of its operand first, which in pieces stays in the cache."""
    length = 2**16 if total.is_cpu else max(1, total.numel())
    pairs = zip(total.split(length), value.reshape(-1).split(length), strict=True)
    for part, more in pairs:
        part += more


def errors(subject: Subject, case: Case, judge: Judge) -> dict[str, Any]:
    """The errors of one exchange, and for gradients that of many."""
    strategy, step = subject.strategy(case)
    subject.warm_up(case, strategy, step)
    if (calls := schedule.calls_per_result(strategy)) > 1:
        step()  # The last fragment's turn, which belongs to the period before.
    subject.load(case.target, 0)
    before = judge.disagreement() if case.target == "weights" else None
    for _ in range(calls):
        step()
    sizes = [
        value.numel()
        for value in subject.values(case.target)
        if value is not None and value.numel()
    ]
    gives_signs = strategy._agg_needs_plain_sgd
    result: dict[str, Any] = {
        "warning": _ABOUT_SIGNS if gives_signs else None,
        "period": schedule.cycle(strategy),
        "claims": sorted(claims_of(strategy)),
        "neighbors_only": strategy.neighbors_only,
        "tensors": len(sizes),
        "elements": sum(sizes),
        "starting_disagreement": before,
        "relative_error": judge.error(subject.values(case.target), 1, 1, gives_signs),
        "disagreement": judge.disagreement(),
    }
    if case.target == "grads":
        sums = [
            p.new_zeros(p.numel(), dtype=torch.promote_types(p.dtype, torch.float64))
            for p in subject.parameters
        ]
        for batch in range(ACCUMULATED_STEPS):
            if batch:
                subject.load(case.target, batch)
                step()
            for total, value in zip(sums, subject.values(case.target), strict=True):
                if value is not None:
                    _add(total, value)
            report()
        result["accumulated_error"] = judge.error(
            sums, BATCHES, ACCUMULATED_STEPS // BATCHES, gives_signs
        )
    strategy._agg_wait()
    return result


def consensus(subject: Subject, case: Case, judge: Judge) -> dict[str, Any] | None:
    """Disagreement against exchanges with no local steps between, until it has fallen `CUT`-fold.

    Later ones are looked at less often. It stops early if rounding stalls it or time runs out.
    """
    strategy, step = subject.strategy(case)
    subject.warm_up(case, strategy, step)
    subject.load(case.target, 0)
    first = judge.disagreement()
    if not first:
        return None
    calls, curve, deadline = [0], [first], time.monotonic() + _CONSENSUS_BUDGET_S
    while curve[-1] > first / CUT and calls[-1] < _MOST_CALLS:
        stalled = len(curve) > 16 and min(curve[-16:]) >= min(curve[:-16])
        if judge.any_rank(stalled or time.monotonic() > deadline):
            break
        more = max(1, calls[-1] // 16)
        for _ in range(more * strategy.period):
            step()
            report()
        if (latest := judge.disagreement()) is None or math.isnan(latest):
            break
        calls.append(calls[-1] + more)
        curve.append(latest)
    strategy._agg_wait()
    per_call = case.identity()["options"].get("rounds", 1) if case.recipe.is_built_in else 1
    return {
        "rounds": [count * per_call for count in calls],
        "disagreement": curve,
        "steps_to_cut": calls[-1] * strategy.period if curve[-1] <= first / CUT else None,
    }
