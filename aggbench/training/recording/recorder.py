"""`record`: a training loop's figures, in a file and in a logger."""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.util import Finalize
from numbers import Real
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from aggbench import comm, torch_private
from aggbench.analysis import recordings
from aggbench.analysis.rows import Row
from aggbench.analysis.text import printable
from aggbench.backend import routes
from aggbench.errors import InputError, whole_number
from aggbench.packing.model import unwrap
from aggbench.training.recording import description, writer
from aggbench.training.recording.history import Window
from aggbench.training.recording.steps import StepObserver

_LOGGED = ("step_s", "waiting_s", "wire_bytes", "relative_error", "residual_norm", "loss")
_FIRST_REVIEW = 64
_current = set["Recorder"]()


@dataclass(frozen=True)
class _Options:
    log: Callable[[dict[str, float]], object] | None
    log_every: int
    error_every: int | None


@torch_private.never_compiled
class Recorder:
    """A running recording of a training loop, as `record` returns it.

    It is closed by `close`, at the end of a `with` block, or when the process ends.

    Args:
        *made_by_record: private. Call `record` to make a recorder.

    Attributes:
        path: the file, which has a number added if the one that was asked for existed.

    Examples:
        >>> import torch
        >>> from aggbench.training import record
        >>> model = torch.nn.Linear(2, 1)
        >>> sgd = torch.optim.SGD(model.parameters())
        >>> with record("losses.json", model, sgd) as recorder:
        ...     for loss in (3.0, 2.0, 1.0):
        ...         recorder.add_loss(loss)
        ...         sgd.step()
        ...     print(recorder.metrics()["aggbench/loss"])
        2.0
    """

    def __init__(self, *made_by_record: Any) -> None:
        path, model, optimizer, options = made_by_record
        self._options: _Options = options
        self._unlogged, self._is_closed = Window(), False
        self._steps = self._saved_steps = 0
        self._warned, self._next_review = set[str](), _FIRST_REVIEW
        file = self._create_file(path)
        self._observer = StepObserver(model, optimizer, options.error_every, self._after_step)
        self._writer = writer.Writer(file, self._unsaved_case) if file else None
        # Unlike `atexit`, this also runs in a rank that multiprocessing has started.
        self._at_exit = Finalize(None, self.close, exitpriority=0)

    def _create_file(self, path: Path) -> Any:
        """Rank 0's file. If it cannot make one, or the ranks would sample apart, all raise."""
        file, problem = None, None
        try:
            file = writer.claim(path) if comm.rank() == 0 else None
        except InputError as error:
            problem = str(error)
        mine = problem, file.path if file else path, self._options.error_every
        (problem, self.path, _), *_ = everyone = routes.gather_objects(mine, None)
        if len({every for *_, every in everyone}) > 1:
            problem = "the ranks gave record different error_every: pass the same on all"
        if problem is not None:
            if file is not None:
                file.close()
            raise InputError(problem)
        return file

    def add_loss(self, loss: Tensor | float) -> None:
        """Note a loss of this rank, once or several times in a step. No GPU is waited for.

        Args:
            loss: a number, or a tensor with one element.
        """
        if not (loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, Real)):
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"add_loss takes one number, and got {got}: pass the mean loss")
        self._observer.add_loss(loss)

    def paused(self) -> AbstractContextManager[None]:
        """Leave out the time and bytes of a block between steps, such as an evaluation.

        Returns:
            The context manager for that block.
        """
        return self._observer.paused()

    def metrics(self) -> dict[str, float]:
        """Give this rank's means over the steps since it was last asked, for a logger.

        Returns:
            Those of `step_s`, `waiting_s`, `wire_bytes`, `relative_error`, `residual_norm` and
                `loss` that are known, each with `aggbench/` before its name.
        """
        window, self._unlogged = self._unlogged, Window()
        means = ((name, window.mean(name)) for name in _LOGGED)
        return {f"aggbench/{name}": mean for name, mean in means if mean is not None}

    def close(self) -> None:
        """Stop, save the file and print a summary. If training goes on, all ranks must close."""
        if self._is_closed:
            return
        self._is_closed = True
        self._at_exit.cancel()
        self._observer.close()
        _current.discard(self)
        if self._writer is None:
            return
        self._writer.stop()
        lines = ["nothing was recorded, since the optimizer never stepped"]
        if self._steps:
            self._writer.write(case := self._observer.case())
            self.path = self._writer.file.path
            summary = f"{recordings.in_words(Row(case))} Saved {self.path}"
            lines = [summary, *recordings.warnings_about(Row(case)).values()]
        for line in lines:
            print(printable(f"aggbench: {line}"), file=sys.stderr)
        self._writer.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _after_step(self, figures: Window) -> None:
        self._steps += 1
        self._unlogged.absorb(figures)
        if self._writer is None or self._is_closed:
            return
        if self._options.log is not None and self._steps % self._options.log_every == 0:
            self._options.log(self.metrics())
        if self._steps >= self._next_review:
            self._next_review += max(_FIRST_REVIEW, self._steps // 4)
            for topic, sentence in recordings.warnings_about(Row(self._observer.case())).items():
                if topic not in self._warned:
                    self._warned.add(topic)
                    warnings.warn(sentence, stacklevel=1)

    def _unsaved_case(self) -> dict[str, Any] | None:
        saved, self._saved_steps = self._saved_steps, self._steps
        return None if saved == self._saved_steps else self._observer.case()


def close_current() -> None:
    """Close this process's recording, if it has one."""
    for recorder in [*_current]:
        recorder.close()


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

    Call it on all ranks, or those that do wait until the group's timeout. It finds the strategy by
    itself, and works with none. A process has one recording at a time, so this closes an earlier
    one. Recording changes no bit of the training, and draws from none of its generators.

    **Times and bytes** are rank 0's.

    - The step is the median of up to 24 stretches, each of whole periods. It leaves out the first
      two steps and the strategy's warm-up.
    - Under DDP, the waiting runs from the last gradient to the end of `backward`. Encoding on the
      hook's thread slows the backward pass, which shows in the step and not in the waiting.
    - Under FSDP2, the waiting is that for the strategy, and with none it is unknown. FSDP2's own
      calls count as part of the passes.
    - On a stock backend, the bytes of DDP's own all-reduce are worked out from the parameters'
      dense size. Its broadcast of buffers, and functional collectives, are not seen. If there are
      many calls, only some stretches of steps are counted.
    - On a GPU, times come from CUDA events that are read later, so only a sample of the error makes
      the host wait. That has never run on a GPU.

    **The error** and the residual, which is the norm of what error feedback holds back, are the
    worst rank's. The error is estimated. In a sampled exchange, each rank folds its tensors into
    16,381 numbers with random signs, before and after, and only those are all-reduced. Three
    samples in a run also time an all-reduce of at most 4 MiB. That traffic and the wait for it are
    not in the figures. Samples go by the count of exchanges, and nothing else communicates after
    the start, so ranks may skip steps. For weights the error is small, and includes an outer
    optimizer's step. A compressed reduce-scatter has no sampled error.

    **Warnings** come once each from rank 0, and again in the summary, `compare` and `report`.

    - *Saves no time:* the waiting is not shorter, by 2% of a step, than an estimate for plain
      all-reduce with DDP's overlap. The estimate needs `error_every`, has no wait for slower ranks,
      and knows of accumulation under DDP only. `compare` goes by a baseline's recording, if given.
    - *The residual keeps growing:* over eight samples or more, its norm rose by 10% from each
      quarter of the run to the next, and for gradients is above that of their mean. A sparse
      strategy's residual levels off after about 1/`ratio` steps, and may be reported before that.
    - *Training has diverged:* the last loss is not finite.

    **The file** is always whole. Rank 0 replaces it every two seconds from a thread, so a job that
    is killed loses those seconds. Its history has at most 130 points, which cover more steps each
    as the run goes on, so the file and the memory do not grow.

    Args:
        path: a `.json` file. If it exists, `run.json` becomes `run-2.json`, and so on.
        model: the model that the loop calls: under DDP, the wrapped one.
        optimizer: its `step` ends a step.
        log: a function such as `wandb.log`, which rank 0 calls with `Recorder.metrics()`.
        log_every: the number of steps between two calls of `log`.
        error_every: the mean number of steps between two samples of the error, or `None` for none.
            It must be the same on all ranks. A sample reads the model twice.

    Returns:
        The `Recorder`, which has started.

    Examples:
        >>> import torch
        >>> from aggbench.training import record
        >>> model, logs = torch.nn.Linear(2, 1), []
        >>> sgd = torch.optim.SGD(model.parameters())
        >>> with record("run.json", model, sgd, log=logs.append, log_every=5) as recorder:
        ...     for _ in range(10):
        ...         model(torch.ones(2)).backward()
        ...         sgd.step()
        >>> recorder.path.name, len(logs), logs[-1]["aggbench/step_s"] > 0
        ('run.json', 2, True)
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
    if not description.trained_parameters(unwrap(model)):
        raise InputError("this model has no parameter to train: pass the one that is trained")
    close_current()
    options = _Options(log, log_every, error_every)
    _current.add(recorder := Recorder(Path(path).expanduser(), model, optimizer, options))
    return recorder
