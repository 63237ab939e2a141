"""The sums of a run's steps, in a bounded number of windows, and the figures that follow."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from aggbench.backend.meter import Meter

_MOST_WINDOWS, _MOST_SAMPLES = 128, 24
# The first step sets up, and DDP rebuilds its buckets in the second.
SETUP_STEPS = 2
_COVERED = 0.05

#: The figures of a window. Each is the mean of the values that it has, which may be none.
FIGURES = (
    *("step_s", "waiting_s", "encoding_s", "wire_bytes", "payload_bytes"),
    *("loss", "relative_error", "residual_norm", "exact_norm"),
)


@dataclass
class Window:
    """Consecutive steps."""

    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return self.counts.get("step_s", 0)

    def add(self, name: str, value: float | None, count: int = 1) -> None:
        if value is not None:
            self.sums[name] = self.sums.get(name, 0) + value
            self.counts[name] = self.counts.get(name, 0) + count

    def mean(self, name: str) -> float | None:
        return self.sums[name] / self.counts[name] if name in self.sums else None

    def absorb(self, other: "Window") -> None:
        for name, total in other.sums.items():
            self.add(name, total, other.counts[name])

    @classmethod
    def joined(cls, windows: list["Window"]) -> "Window":
        whole = cls()
        for window in windows:
            whole.absorb(window)
        return whole


def _samples(windows: list[Window]) -> list[Window]:
    """Longer windows, of which the median one has the mean bytes even if exchanges are rare."""
    count, mean = min(len(windows), _MOST_SAMPLES), Window.joined(windows).mean("wire_bytes") or 0
    while True:
        ends = [index * len(windows) // count for index in range(count + 1)]
        samples = [Window.joined(windows[ends[i] : ends[i + 1]]) for i in range(count)]
        sizes = [size for each in samples if (size := each.mean("wire_bytes")) is not None]
        if count <= 2 or math.isclose(statistics.median(sizes or [0]), mean, rel_tol=_COVERED):
            return samples
        count = max(2, count // 2)


class History:
    """After the warm-up, a window is a whole number of the strategy's cycles.

    When there are too many, neighbours are joined, and later ones are twice as long.
    """

    def __init__(self) -> None:
        self.steps, self.cycle = 0, 1
        self._warmup_steps, self._warmup = SETUP_STEPS, Window()
        self._windows, self._open, self._cycles = list[Window](), Window(), 1
        # By kind, peers and the size's power of two, since sizes may differ in every step.
        self._calls, self._bytes = Counter[tuple[str, int, int]](), Counter[tuple[str, int, int]]()
        self._counted_steps = 0
        self._operations: list[dict[str, Any]] | None = None

    def expect(self, cycle: int, warmup_steps: int) -> None:
        """Take on the schedule of a strategy that has just made its first call."""
        self.cycle = cycle
        if not self._windows:
            self._warmup_steps = warmup_steps

    @property
    def steady_steps(self) -> int:
        """Negative during the warm-up."""
        return self.steps - self._warmup_steps

    def add(self, step: Window, counted: Meter | None) -> None:
        is_warming_up, self.steps = self.steady_steps < 0, self.steps + 1
        window = self._warmup if is_warming_up else self._open
        window.absorb(step)
        if is_warming_up:
            return
        if counted is not None:
            self._counted_steps += 1
            for (kind, size, peers), count in counted.operations.items():
                self._calls[kind, peers, size.bit_length()] += count
                self._bytes[kind, peers, size.bit_length()] += count * size
            if self._counted_steps % self.cycle == 0:
                self._note_operations()
        if window.steps >= self._cycles * self.cycle:
            self._windows.append(window)
            self._open = Window()
        if len(windows := self._windows) == _MOST_WINDOWS:
            self._windows = [Window.joined(windows[i : i + 2]) for i in range(0, len(windows), 2)]
            self._cycles *= 2

    def add_to_last(self, figures: Window) -> None:
        """For a loss that is given after its step has ended."""
        (self._open if self._open.steps else [self._warmup, *self._windows][-1]).absorb(figures)

    def _note_operations(self) -> None:
        steps = self._counted_steps
        self._operations = [
            {"kind": key[0], "bytes": self._bytes[key] / n, "peers": key[1], "count": n / steps}
            for key, n in self._calls.items()
        ]

    def summary(self) -> dict[str, Any]:
        """The keys of a result. Until one whole cycle has followed the warm-up, it has no times."""
        rows, step, seconds = [], 0, 0.0
        for window in filter(lambda each: each.steps, [self._warmup, *self._windows, self._open]):
            step, seconds = step + window.steps, seconds + window.sums["step_s"]
            figures = {name: window.mean(name) for name in FIGURES}
            rows.append({"step": step, "seconds": seconds} | figures)
        found: dict[str, Any] = {"recorded_steps": step, "warmup_steps": self._warmup.steps}
        found |= {"period": self.cycle, "history": rows}
        if not self._windows:
            needed = self._warmup_steps + self.cycle
            error = f"it has {step:,} of the {needed:,} steps that a time needs: train for longer"
            return found | {"status": "skipped", "error": error}
        samples, whole = _samples(self._windows), Window.joined(self._windows)
        times_s = [each.sums["step_s"] / each.steps for each in samples]
        found |= {"status": "ok", "error": None, "operations": self._operations}
        found |= {"samples_s": times_s, "median_s": statistics.median(times_s)}
        found |= {
            name: whole.mean(name) for name in ("wire_bytes", "payload_bytes", "backward_passes")
        }
        for name in ("waiting_s", "encoding_s"):
            known = [value for each in samples if (value := each.mean(name)) is not None]
            found[name] = statistics.median(known) if known else None
        sampled = Window.joined([*self._windows, self._open])
        return found | {"relative_error": sampled.mean("relative_error")}
