"""The error of an exchange against the exact result, and what plain all-reduce would take."""

import math
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators import ops
from aggbench.aggregators.driver import Call
from aggbench.backend import routes
from aggbench.training.recording.sketch import Sketch

_PROBE_BYTES = 4 * 2**20
# All-reduce is timed in these samples only, since on a slow link that takes long.
_TIMED_SAMPLES = (1, 8, 64)


@dataclass
class SampleSchedule:
    """Which of a strategy's exchanges are sampled. It goes by counts that all its ranks share.

    The gaps vary, so that they never keep pace with something that the strategy does regularly.
    """

    every: int
    calls_left: int
    taken: int = 0
    _gaps: random.Random = field(default_factory=lambda: random.Random(0))

    def is_due(self, period: int) -> bool:
        """Count an exchange."""
        if is_due := self.calls_left <= 0:
            self.taken += 1
            self.calls_left = self.every + self._gaps.randint(-(self.every // 2), self.every // 2)
        self.calls_left -= period
        return is_due


@dataclass(frozen=True)
class SampleResult:
    """What a sample found, on the worst rank. A figure that is not finite is None.

    Attributes:
        residual: the norm of what error feedback holds back.
        norm: that of the exact result.
        allreduce_s: an estimate for a plain all-reduce of the same tensors, if one was timed.
    """

    error: float | None
    residual: float | None
    norm: float | None
    allreduce_s: float | None


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor)) for tensor in tensors))


def _time_allreduce(size: int, device: torch.device, group: dist.ProcessGroup) -> float:
    zeros = torch.zeros(-(-size // 4), dtype=torch.float32, device=device)
    zeros[0].item()  # A GPU must be idle before the clock starts, and again before it stops.
    start = time.perf_counter()
    dist.all_reduce(zeros, group=group)
    zeros[0].item()
    return time.perf_counter() - start


def _estimate_allreduce(size: int, device: torch.device, group: dist.ProcessGroup) -> float:
    """From a line through the times of a small one and of one of at most 4 MiB."""
    device, probed = routes.device_for(device, group), min(size, _PROBE_BYTES)
    times_s = [_time_allreduce(each, device, group) for each in (4, 4, probed, probed)]
    small_s, large_s = min(times_s[:2]), min(times_s[2:])
    return large_s + max(0, large_s - small_s) * (size / probed - 1)


class ErrorSample:
    """Sketches an exchange's input and its result. Only the sketch of the input is all-reduced.

    Args:
        number: of the sample, from 1.
        uncounted: gives a block whose time and traffic are left out of the recording.
    """

    def __init__(
        self,
        call: Call,
        op: str,
        number: int,
        uncounted: Callable[[], AbstractContextManager[None]],
        report: Callable[[SampleResult], None],
    ) -> None:
        self._state, self._group, self._number = call.state, call.group, number
        self._divisor = ops.divisor(op, call.denom, call.group.size())
        self._uncounted, self._report = uncounted, report
        self._sketches: list[Sketch] = []
        self._bytes = self._elements = 0

    def _add(self, side: int, tensors: list[Tensor], position: int) -> int:
        """Gives the position after the last tensor."""
        with self._uncounted():
            for tensor in filter(Tensor.is_floating_point, tensors):
                self._made_on(tensor.device)[side].add(tensor, position)
                position += tensor.numel()
        return position

    def _made_on(self, device: torch.device) -> list[Sketch]:
        self._sketches = self._sketches or [Sketch(self._number, device) for _ in range(2)]
        return self._sketches

    def before(self, tensors: list[Tensor]) -> int:
        self._bytes += sum(tensor.nbytes for tensor in tensors)
        position, self._elements = self._elements, self._add(0, tensors, self._elements)
        return position

    def after(self, tensors: list[Tensor], position: int) -> None:
        self._add(1, tensors, position)

    def finish(self) -> None:
        with self._uncounted():
            given, result = (sketch.values for sketch in self._made_on(torch.device("cpu")))
            control, carrier = routes.for_values(torch.device("cpu"), (), self._group)
            exact = given.to(carrier, torch.float64)
            dist.all_reduce(exact, dist.ReduceOp.SUM, control)
            exact /= self._divisor
            norm = _norm([exact])
            error = _norm([result.to(exact) - exact]) / norm if norm else math.inf
            mine = [error, _norm(self._state.residuals()), norm, self._bytes]
            # Backends differ in what the maximum of a NaN is.
            worst = exact.new_tensor(mine).nan_to_num_(math.inf, math.inf)
            dist.all_reduce(worst, dist.ReduceOp.MAX, control)
            *figures, size = (each if each < 1e30 else None for each in worst.tolist())
            allreduce_s = None
            if size and self._group.size() > 1 and self._number in _TIMED_SAMPLES:
                allreduce_s = _estimate_allreduce(int(size), given.device, self._group)
            self._report(SampleResult(figures[0], figures[1], figures[2], allreduce_s))
