"""Times as the training sees them: the host's on a CPU, and those of the stream on a GPU."""

import time
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from aggbench import torch_private

#: A time in seconds, or a CUDA event.
Mark = Any
Span = tuple[Mark, Mark]


class Clock:
    """On a GPU a mark is an event, which is read later, so that the host never waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.on_gpu = device, device.type == "cuda"

    def mark(self) -> Mark:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        return torch.cuda.current_stream(self._device).record_event(event)

    def has_passed(self, mark: Mark, wait: bool) -> bool:
        if self.on_gpu and wait:
            mark.synchronize()
        return not self.on_gpu or bool(mark.query())

    def _between(self, start: Mark, end: Mark) -> float:
        return float(start.elapsed_time(end) / 1e3 if self.on_gpu else end - start)

    def seconds(self, spans: list[Span]) -> float:
        """The sum of spans that have passed."""
        return sum(self._between(*span) for span in spans)

    def overlap(self, some: list[Span], others: list[Span]) -> float:
        """The seconds that lie in both, where the spans of each list are apart."""
        shared = (
            min(self._between(start, end) for start in (a[0], b[0]) for end in (a[1], b[1]))
            for a in some
            for b in others
        )
        return sum(max(0, each) for each in shared)


@torch_private.never_compiled
class BackwardTail:
    """Reports the span from the end of a backward pass's own work to the end of its callbacks.

    DDP waits for its buckets in one of those, whatever its backend and its hook.
    """

    def __init__(
        self, parameters: list[Tensor], clock: Clock, report: Callable[[Span], None]
    ) -> None:
        self._clock, self._report = clock, report
        self._pass: int | None = None
        self._parameters, self._first = parameters, set[Tensor]()
        self._handles: dict[Tensor, Any] = {}
        self._watch(parameters)

    def _watch(self, parameters: Collection[Tensor]) -> None:
        for parameter in self._handles.keys() - {*parameters}:
            self._handles.pop(parameter).remove()
        hook = torch_private.unsaved_hook(lambda parameter: self._arrive(parameter))
        for p in parameters:
            if p not in self._handles and p.requires_grad:
                self._handles[p] = p.register_post_accumulate_grad_hook(hook)

    def end_step(self, was_seen: bool) -> bool:
        """Watch only the parameters that have come first in a pass, or all if a pass was missed.

        A hook on each would make the backward pass take the GIL from a strategy's thread again and
        again. This returns whether the step's pass may have been missed.
        """
        is_missed = not was_seen and len(self._handles) == len(self._first)
        self._watch(self._first if was_seen else self._parameters)
        return is_missed

    def _arrive(self, parameter: Tensor) -> None:
        # DDP adds its callback after the last gradient, so this one comes before it.
        if (running := torch_private.backward_pass()) != self._pass:
            self._pass = running
            self._first.add(parameter)
            torch_private.after_backward_pass(self._begin)

    def _begin(self) -> None:
        start, self._pass = self._clock.mark(), None
        torch_private.after_backward_pass(lambda: self._report((start, self._clock.mark())))

    def remove(self) -> None:
        self._watch(())
