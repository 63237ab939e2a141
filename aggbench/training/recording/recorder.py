"""`record`, which ties the clock, the meter and the sampled error to an optimizer's steps."""

import math
import os
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.util import Finalize
from numbers import Real
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from aggbench import comm, torch_private
from aggbench.aggregators import observer, ops, schedule
from aggbench.aggregators.allreduce import AllReduceAggregation
from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.driver import Call, Driver
from aggbench.analysis import recordings
from aggbench.analysis.rows import Row
from aggbench.analysis.text import printable
from aggbench.backend import hosts, meter, routes
from aggbench.errors import InputError, whole_number
from aggbench.network.trace import Call as Collective
from aggbench.packing import dtensors
from aggbench.packing.model import unwrap
from aggbench.training.recording import description, writer
from aggbench.training.recording.clock import BackwardTail, Clock, Mark, Span
from aggbench.training.recording.history import SETUP_STEPS, History, Window
from aggbench.training.recording.sampling import ErrorSample, Finding, Schedule
from aggbench.training.recording.traffic import Traffic

_LOGGED = ("step_s", "waiting_s", "wire_bytes", "relative_error", "residual_norm", "loss")
_FIRST_REVIEW = 64


@dataclass
class _Step:
    """What has been seen of a step. On a GPU it is read once the stream has got past its end."""

    start: Mark
    end: Mark = None
    waits: list[Span] = field(default_factory=list)
    pauses: list[Span] = field(default_factory=list)
    samplings: list[Span] = field(default_factory=list)
    losses: list[Any] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    encoding_s: float = 0
    counted: meter.Meter | None = None


@torch_private.never_compiled
class Recorder:
    """What `record` returns. It is closed when the process ends, or by a `with` block.

    Attributes:
        path: the file, which has a number added if the one that was asked for existed.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: nn.Module,
        optimizer: Optimizer,
        log: Callable[[dict[str, float]], object] | None,
        log_every: int,
        error_every: int | None,
    ) -> None:
        self._model, self._modules = unwrap(model), {*map(id, unwrap(model).modules())}
        trained = [p for p in dtensors.named_parameters(self._model).values() if p.requires_grad]
        if not trained:
            raise InputError("this model has no parameter to train: pass the one that is trained")
        self._rank, self._size = comm.rank(), comm.world_size()
        self._log, self._log_every, self._error_every = log, log_every, error_every
        file = self._claim_together(Path(path).expanduser())
        self._setting = description.of_setting(model, hosts.of_ranks(None))
        self._ddp = next(
            (m for m in model.modules() if isinstance(m, DistributedDataParallel)), None
        )
        self._gradient_bytes = sum(p.numel() * p.element_size() for p in trained)
        self._strategy: Aggregation | None = None
        self._hook: str | None = None
        self._schedules: dict[Driver, Schedule] = {}
        self._history, self._unlogged, self._lock = History(), Window(), threading.Lock()
        self._allreduce_s: float | None = None
        self._has_diverged = self._has_news = self._is_closed = False
        self._warned, self._next_review = set[str](), _FIRST_REVIEW
        self._inside = threading.local()  # `aggregating` is set on a thread that is doing so.
        self._own_s, self._pauses = 0.0, 0
        self._clock, self._traffic = Clock(trained[0].device), Traffic()
        self._step, self._ended = _Step(self._clock.mark()), deque[_Step]()
        self._stepped_at = time.perf_counter()

        self._undo = ExitStack()
        self._undo.callback(self._traffic.close)
        self._undo.callback(optimizer.register_step_post_hook(self._end_step).remove)
        if self._ddp is not None:
            self._undo.callback(BackwardTail(trained, self._clock, self._end_backward).remove)
        self._writer = writer.Writer(file, self._news) if file else None
        observer.active = self
        # Unlike `atexit`, this also runs in a rank that multiprocessing has started.
        self._undo.callback(Finalize(None, self.close, exitpriority=0).cancel)

    def _claim_together(self, path: Path) -> Any:
        """Rank 0's file. If it cannot make one, or the ranks would sample apart, all raise."""
        file, problem = None, None
        try:
            file = writer.claim(path) if self._rank == 0 else None
        except InputError as error:
            problem = str(error)
        mine = problem, file.path if file else path, self._error_every
        (problem, self.path, _), *_ = everyone = routes.gather_objects(mine, None)
        if len({every for *_, every in everyone}) > 1:
            problem = "the ranks gave record different error_every: pass the same on all"
        if problem is not None:
            if file is not None:
                file.close()
            raise InputError(problem)
        return file

    def add_loss(self, loss: Tensor | float) -> None:
        """Note a loss of this rank, once or several times in a step. No GPU is waited for."""
        if isinstance(loss, Tensor) and loss.numel() == 1:
            loss = torch_private.local_tensor(loss).detach().to("cpu", non_blocking=True, copy=True)
        elif not isinstance(loss, Real):
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"add_loss takes one number, and got {got}: pass the mean loss")
        if not self._is_closed:
            self._step.losses.append(loss)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A block between steps, such as an evaluation, whose time and bytes are left out."""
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

    def metrics(self) -> dict[str, float]:
        """This rank's means over the steps since it was last asked, named for a logger."""
        window, self._unlogged = self._unlogged, Window()
        means = ((name, window.mean(name)) for name in _LOGGED)
        return {f"aggbench/{name}": mean for name, mean in means if mean is not None}

    def close(self) -> None:
        """Stop, save the file and print a summary. If training goes on, all ranks must close."""
        if self._is_closed:
            return
        self._is_closed, observer.active = True, None
        self._undo.close()
        if self._writer is None:
            return
        self._writer.stop()
        self._read_ended(wait=True)
        if self._history.steps:
            self._clock.has_passed(self._clock.mark(), wait=True)
            self._history.add_to_last(self._losses(self._step))
            self._writer.write(case := self._case())
            self.path = self._writer.file.path
            summary = f"{recordings.in_words(Row(case))} Saved {self.path}"
            for line in [summary, *recordings.concerns(Row(case)).values()]:
                print(printable(f"aggbench: {line}"), file=sys.stderr)
        else:
            print("aggbench: nothing was recorded: the optimizer never stepped", file=sys.stderr)
        self._writer.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def aggregating(
        self, strategy: Aggregation, model: nn.Module, blocks_training: bool
    ) -> Iterator[None]:
        """The driver's side of the recording, as is `sample`."""
        if getattr(self._inside, "aggregating", False):
            yield
            return
        if strategy._agg_driver not in self._schedules and id(unwrap(model)) in self._modules:
            self._meet(strategy)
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

    def _meet(self, strategy: Aggregation) -> None:
        """Of several strategies on one model, the first that is not all-reduce names the case."""
        cycle = schedule.cycle(strategy)
        warmup = SETUP_STEPS + schedule.warm_up_cycles(strategy) * cycle
        self._schedules[strategy._agg_driver] = Schedule(self._error_every or 0, warmup)
        if self._strategy is None or type(self._strategy) is AllReduceAggregation:
            self._strategy = strategy
            self._history.expect(cycle, warmup)

    def sample(self, call: Call, op: str) -> ErrorSample | None:
        """Nothing that this rank alone has seen decides it, not even a pause or a skipped step."""
        due, op = self._schedules.get(call.strategy._agg_driver), ops.canonical(op)
        if due is None or not due.every or op not in ops.SUMMING_OPS:
            return None
        if not due.is_due(call.strategy.period):
            return None
        is_named = call.strategy is self._strategy
        report = self._step.findings.append if is_named else lambda _: None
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
        if self._pauses or ddp is None or not ddp.require_forward_param_sync:
            return
        self._step.waits.append(tail)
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
        self._ended.append(step)
        self._read_ended(wait=False)

    def _read_ended(self, wait: bool) -> None:
        while self._ended and self._clock.has_passed(self._ended[0].end, wait):
            step = self._ended.popleft()
            figures = self._figures(step)
            with self._lock:
                self._history.add(figures, step.counted)
                self._has_news = True
            self._unlogged.absorb(figures)
            if self._rank == 0 and not self._is_closed:
                self._tell()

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
        if self._strategy is not None or self._ddp is not None or self._size == 1:
            found.add("waiting_s", max(0, waiting_s - own_s))
        if (counted := step.counted) is not None:
            found.add("wire_bytes", counted.wire_bytes)
            found.add("payload_bytes", counted.payload_bytes)
            # To tell a GPU's encoding from its communication, the host would have to wait for it.
            if not (self._hook if self._strategy is None else clock.on_gpu):
                found.add("encoding_s", max(0, step.encoding_s))
        for finding in step.findings:
            found.add("relative_error", finding.error)
            found.add("residual_norm", finding.residual or None)
            found.add("exact_norm", finding.norm)
            if finding.allreduce_s is not None:
                self._allreduce_s = min(finding.allreduce_s, self._allreduce_s or math.inf)
        return found

    def _tell(self) -> None:
        steps = self._history.steps
        if self._log is not None and steps % self._log_every == 0:
            self._log(self.metrics())
        if steps >= self._next_review:
            self._next_review += max(_FIRST_REVIEW, steps // 4)
            for topic, sentence in recordings.concerns(Row(self._case())).items():
                if topic not in self._warned:
                    self._warned.add(topic)
                    warnings.warn(sentence, stacklevel=1)

    def _news(self) -> dict[str, Any] | None:
        has_news, self._has_news = self._has_news, False
        return self._case() if has_news else None

    def _case(self) -> dict[str, Any]:
        if self._strategy is not None:
            named = description.of_strategy(self._strategy)
        else:
            named = description.of_no_strategy(self._hook, bool(self._setting["shards"]))
        with self._lock:
            measured = self._history.summary()
        ending = {"allreduce_s": self._allreduce_s, "diverged": self._has_diverged}
        return named | self._setting | ending | {"closed": self._is_closed} | measured


def record(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer,
    *,
    log: Callable[[dict[str, float]], object] | None = None,
    log_every: int = 50,
    error_every: int | None = 50,
) -> Recorder:
    """Measure a training loop from now on, into a file that `compare`, `predict` and `report` take.

    Call it on all ranks. It finds the strategy by itself, and works with none. Rank 0 saves its own
    figures every two seconds. A process has one recording at a time, so this closes an earlier one.

    Args:
        path: a `.json` file. If it exists, `run.json` becomes `run-2.json`, and so on.
        model: as the loop calls it, so in DDP if that is used.
        optimizer: its `step` ends a step.
        log: rank 0 calls it with `Recorder.metrics()` every `log_every` steps.
        error_every: the mean number of steps between two samples of the error, or None for none.

    Example:
        recorder = aggbench.training.record("run.json", model, optimizer, log=wandb.log)
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected a path, a model and an optimizer, but got {type(path).__name__}")
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
        raise TypeError(
            "expected a path, a model and an optimizer, but got "
            f"{type(model).__name__} and {type(optimizer).__name__} after the path"
        )
    if log is not None and not callable(log):
        raise TypeError(f"log must be a function such as print, not a {type(log).__name__}")
    whole_number("log_every", log_every, 1)
    if error_every is not None:
        whole_number("error_every", error_every, 1)
    # A wrapper, as ours and Accelerate's are, has no steps of its own.
    while isinstance(inner := vars(optimizer).get("optimizer"), Optimizer):
        optimizer = inner
    if isinstance(observer.active, Recorder):
        observer.active.close()
    return Recorder(path, model, optimizer, log, log_every, error_every)
