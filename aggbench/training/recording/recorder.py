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
    """What `record` returns. It is closed when the process ends, or by a `with` block.

    Attributes:
        path: the file, which has a number added if the one that was asked for existed.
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
        """Note a loss of this rank, once or several times in a step. No GPU is waited for."""
        if not (loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, Real)):
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"add_loss takes one number, and got {got}: pass the mean loss")
        self._observer.add_loss(loss)

    def paused(self) -> AbstractContextManager[None]:
        """A block between steps, such as an evaluation, whose time and bytes are left out."""
        return self._observer.paused()

    def metrics(self) -> dict[str, float]:
        """This rank's means over the steps since it was last asked, named for a logger."""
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
    if not description.trained_parameters(unwrap(model)):
        raise InputError("this model has no parameter to train: pass the one that is trained")
    close_current()
    options = _Options(log, log_every, error_every)
    _current.add(recorder := Recorder(Path(path).expanduser(), model, optimizer, options))
    return recorder
