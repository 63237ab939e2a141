"""Counting a step's calls: always on this package's backend, and within a budget on a stock one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from aggbench.backend import meter, stock_meter
from aggbench.backend.meter import Meter

# About what it costs to count one call on a stock backend, and the share of the time for that.
_STOCK_CALL_S, _BUDGET = 1.5e-4, 0.004
_STRETCH_STEPS = 60


class Traffic:
    """Counting sends nothing, so each rank may decide alone when to do it.

    Attributes:
        counter: of the step that is running, or None if that is not counted.
    """

    def __init__(self) -> None:
        self.is_stock = stock_meter.is_needed()
        self._outer, self._patches = meter.active, ExitStack()
        self._debt_s, self._is_closed = 0.0, False
        self.counter: Meter | None = None
        self._start(is_counted=True)

    def _start(self, is_counted: bool) -> None:
        if not is_counted:
            self._patches.close()
        elif self.is_stock and self.counter is None:
            self._patches.enter_context(stock_meter.watching_groups())
        # There is always a meter, since another thread may be between two looks at it.
        meter.active = Meter()
        self.counter = meter.active if is_counted else None

    def end_step(self, seconds: float, steady_steps: int, cycle: int) -> Meter | None:
        """Give the step's count. A stretch of whole cycles is either all counted or not at all."""
        counted, is_counted = self.counter, self.counter is not None
        if self.is_stock and steady_steps > 0:
            calls = counted.operations.total() if counted else 0
            self._debt_s += calls * _STOCK_CALL_S - seconds * _BUDGET
            if steady_steps % (cycle * -(-_STRETCH_STEPS // cycle)) == 0:
                self._debt_s = max(0, self._debt_s)
                is_counted = not self._debt_s
        self._start(is_counted)
        return counted

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The recording may be closed within the block, which must then put no meter back."""
        counter, meter.active = meter.active, Meter()
        try:
            yield
        finally:
            if not self._is_closed:
                meter.active = counter

    def close(self) -> None:
        self._patches.close()
        meter.active, self._is_closed = self._outer, True
