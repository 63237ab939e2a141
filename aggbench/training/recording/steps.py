"""Watching a training loop: each step's time, waiting, bytes, loss and sampled error."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from aggbench import comm, torch_private
from aggbench.aggregators import observer, ops, schedule
from aggbench.aggregators.allreduce import AllReduceAggregation
from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.driver import Call, Driver
from aggbench.backend import hosts, meter
from aggbench.network.trace import Call as Collective
from aggbench.packing.model import unwrap
from aggbench.training.recording import description
from aggbench.training.recording.clock import BackwardTail, Clock, Mark, Span
from aggbench.training.recording.history import SETUP_STEPS, History, Window
from aggbench.training.recording.sampling import ErrorSample, SampleResult, SampleSchedule
from aggbench.training.recording.traffic import Traffic


@dataclass
class _Step:
    """What has been seen of a step. On a GPU it is read once the stream has got past its end."""

    start: Mark
    end: Mark = None
    waits: list[Span] = field(default_factory=list)
    pauses: list[Span] = field(default_factory=list)
    samplings: list[Span] = field(default_factory=list)
    losses: list[Any] = field(default_factory=list)
    samples: list[SampleResult] = field(default_factory=list)
    encoding_s: float = 0
    backward_passes: int = 0
    has_synced: bool = False
    is_incomplete: bool = False
    counted: meter.Meter | None = None


@torch_private.never_compiled
class StepObserver:
    """Measures from when it is made, on all ranks at once, until it is closed.

    Args:
        on_step: gets each step's figures, once they are known.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        error_every: int | None,
        on_step: Callable[[Window], None],
    ) -> None:
        bare, self._error_every, self._on_step = unwrap(model), error_every, on_step
        trained = description.trained_parameters(bare)
        self._modules, self._size = {*map(id, bare.modules())}, comm.world_size()
        self._setting = description.of_setting(model, hosts.of_ranks(None))
        wrappers = (m for m in model.modules() if isinstance(m, DistributedDataParallel))
        self._ddp = next(wrappers, None)
        self._gradient_bytes = sum(p.numel() * p.element_size() for p in trained)
        self._strategy: Aggregation | None = None
        self._hook: str | None = None
        self._schedules: dict[Driver, SampleSchedule] = {}
        self._history, self._lock = History(), threading.Lock()
        self._allreduce_s: float | None = None
        self._has_diverged = self._is_closed = False
        self._inside = threading.local()  # `aggregating` is set on a thread that is doing so.
        self._own_s, self._pauses = 0.0, 0
        self._clock, self._traffic = Clock(trained[0].device), Traffic()
        self._step, self._ended = _Step(self._clock.mark()), deque[_Step]()
        self._stepped_at = time.perf_counter()
        self._undo = ExitStack()
        self._undo.callback(self._traffic.close)
        self._undo.callback(optimizer.register_step_post_hook(self._end_step).remove)
        self._tail: BackwardTail | None = None
        if self._ddp is not None:
            self._tail = BackwardTail(trained, self._clock, self._end_backward)
            self._undo.callback(self._tail.remove)
        observer.active = self

    def close(self) -> None:
        self._is_closed, observer.active = True, None
        self._undo.close()
        self._clock.has_passed(self._clock.mark(), wait=True)
        self._read_ended(wait=True)
        with self._lock:
            self._history.add_to_last(self._losses(self._step))

    def case(self) -> dict[str, Any]:
        """The result so far. Any thread may ask."""
        if self._strategy is not None:
            named = description.of_strategy(self._strategy)
        else:
            named = description.of_no_strategy(self._hook, bool(self._setting["shards"]))
        with self._lock:
            measured = self._history.summary()
        ending = {"allreduce_s": self._allreduce_s, "diverged": self._has_diverged}
        return named | self._setting | ending | {"closed": self._is_closed} | measured

    def add_loss(self, loss: Tensor | float) -> None:
        if isinstance(loss, Tensor):
            loss = torch_private.local_tensor(loss).detach().to("cpu", non_blocking=True, copy=True)
        if not self._is_closed:
            self._step.losses.append(loss)

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._is_closed or self._pauses:
            yield
            return
        start, self._pauses = self._clock.mark(), 1
        try:
            with self._traffic.paused():
                yield
        finally:
            self._pauses = 0
            self._step.pauses.append((start, self._clock.mark()))

    @contextmanager
    def aggregating(
        self, strategy: Aggregation, model: nn.Module, blocks_training: bool
    ) -> Iterator[None]:
        """Time a strategy's work. A call within another is part of that."""
        if getattr(self._inside, "aggregating", False):
            yield
            return
        if strategy._agg_driver not in self._schedules and id(unwrap(model)) in self._modules:
            self._register(strategy)
        step, counter = self._step, self._traffic.counter or meter.Meter()
        start = self._clock.mark() if blocks_training else None
        idle_s = time.perf_counter() - counter.blocked_s - self._own_s
        self._inside.aggregating = True
        try:
            yield
        finally:
            self._inside.aggregating = False
            if not self._pauses:
                step.encoding_s += time.perf_counter() - counter.blocked_s - self._own_s - idle_s
                step.waits += [(start, self._clock.mark())] * blocks_training

    def _register(self, strategy: Aggregation) -> None:
        """Of several strategies on one model, the first that is not all-reduce names the case."""
        cycle = schedule.cycle(strategy)
        warmup = SETUP_STEPS + schedule.warm_up_cycles(strategy) * cycle
        self._schedules[strategy._agg_driver] = SampleSchedule(self._error_every or 0, warmup)
        if self._strategy is None or type(self._strategy) is AllReduceAggregation:
            self._strategy = strategy
            self._history.expect(cycle, warmup)

    def sample(self, call: Call, op: str) -> ErrorSample | None:
        """Nothing that this rank alone has seen decides it, not even a pause or a skipped step."""
        due, op = self._schedules.get(call.strategy._agg_driver), ops.canonical(op)
        if due is None or not due.every or op not in ops.SUMMING_OPS:
            return None
        # No one call of a strategy that streams shows its error, and signs have no scale.
        has_no_error = schedule.streams(call.strategy) or call.strategy._agg_needs_plain_sgd
        if has_no_error or not due.is_due(call.strategy.period):
            return None
        is_named = call.strategy is self._strategy
        report = self._step.samples.append if is_named else lambda _: None
        return ErrorSample(call, op, due.taken, self._sampling, report)

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        """As far as the training thread waits for this block, it is taken off the step."""
        start, start_s = self._clock.mark(), time.perf_counter()
        with meter.recording():
            yield
        self._own_s += time.perf_counter() - start_s
        if not self._pauses:
            self._step.samplings.append((start, self._clock.mark()))

    def _end_backward(self, tail: Span) -> None:
        ddp, counter = self._ddp, self._traffic.counter
        self._step.backward_passes += not self._pauses
        if self._pauses or ddp is None or not ddp.require_forward_param_sync:
            return
        self._step.waits.append(tail)
        self._step.has_synced = True
        if counter and self._traffic.is_stock and not torch_private.has_python_comm_hook(ddp):
            # DDP's own all-reduce never passes through Python, so it is worked out.
            ranks = dist.get_process_group_ranks(ddp.process_group)
            size = self._gradient_bytes
            counter.count(Collective("all_reduce", size, ranks), "DDP", size)

    def _end_step(self, *_: object) -> None:
        if self._pauses or torch_private.is_making_optimizer_state():
            return
        if self._hook is None and self._ddp is not None:
            self._hook = torch_private.comm_hook_name(self._ddp)
        step, self._step = self._step, _Step(self._clock.mark())
        before, self._stepped_at = self._stepped_at, time.perf_counter()
        steady_steps = self._history.steady_steps + len(self._ended) + 1
        step.counted = self._traffic.end_step(
            self._stepped_at - before, steady_steps, self._history.cycle
        )
        step.end = self._step.start
        step.is_incomplete = self._tail is not None and self._tail.end_step(step.has_synced)
        self._ended.append(step)
        self._read_ended(wait=False)

    def _read_ended(self, wait: bool) -> None:
        while self._ended and self._clock.has_passed(self._ended[0].end, wait):
            step = self._ended.popleft()
            figures = self._figures(step)
            with self._lock:
                self._history.add(figures, step.counted)
            self._on_step(figures)

    def _losses(self, step: _Step) -> Window:
        found = Window()
        for loss in map(float, step.losses):
            self._has_diverged = not abs(loss) < 1e30
            found.add("loss", None if self._has_diverged else loss)
        return found

    def _figures(self, step: _Step) -> Window:
        found, clock = self._losses(step), self._clock
        own_s, waiting_s = clock.overlap(step.samplings, step.waits), clock.seconds(step.waits)
        whole_s = clock.seconds([(step.start, step.end)]) - clock.seconds(step.pauses)
        found.add("step_s", max(1e-9, whole_s - own_s))
        is_known = self._strategy is not None or self._ddp is not None or self._size == 1
        if is_known and not step.is_incomplete:
            found.add("waiting_s", max(0, waiting_s - own_s))
        found.add("backward_passes", step.backward_passes or None)
        if (counted := step.counted) is not None:
            found.add("wire_bytes", counted.wire_bytes)
            found.add("payload_bytes", counted.payload_bytes)
            # To tell a GPU's encoding from its communication, the host would have to wait for it.
            if not (self._hook if self._strategy is None else clock.on_gpu):
                found.add("encoding_s", max(0, step.encoding_s))
        for sample in step.samples:
            found.add("relative_error", sample.error)
            found.add("residual_norm", sample.residual or None)
            found.add("exact_norm", sample.norm)
            if sample.allreduce_s is not None:
                self._allreduce_s = min(sample.allreduce_s, self._allreduce_s or math.inf)
        return found
