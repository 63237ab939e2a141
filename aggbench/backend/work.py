"""The options of an operation, and its handle while it is in flight."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from aggbench import torch_private
from aggbench.backend import meter

_NO_TIME = timedelta(0)
_SPIN_S = 1e-4  # About what a sleep overshoots by.


def sleep_until(deadline: float) -> None:
    """Return as soon as the wall clock has reached a time."""
    while (left := deadline - time.time()) > 0:
        if left > _SPIN_S:
            time.sleep(left - _SPIN_S)


def timeout_in(opts: Any) -> timedelta | None:
    """The timeout of one call, if its options have one. torch's have a negative one for none."""
    timeout = None if opts is None else opts.timeout
    return timeout if timeout is not None and timeout > _NO_TIME else None


class CallOptions:
    """Whether the caller will wait at once, and torch's options if the call has any."""

    __slots__ = ("_opts", "blocking")

    def __init__(self, blocking: bool, opts: Any = None) -> None:
        self.blocking, self._opts = blocking, opts

    @property
    def timeout(self) -> timedelta | None:
        """One that replaces the group's. It is read late, since most calls never need it."""
        return timeout_in(self._opts)


class Job:
    """An operation on shared memory, with the methods of gloo's handles.

    `drive(job, seconds)` lets the waiting thread do the work itself, which spares a hand-over
    between threads. It returns when the job has ended or the time is up.
    """

    def __init__(self, drive: Callable[["Job", float | None], None]) -> None:
        self.done = False
        self.source = -1
        self._drive = drive
        self._error: BaseException | None = None
        self._future: Future[None] | None = None
        self._lock = threading.Lock()

    def finish(self, error: BaseException | None = None) -> None:
        with self._lock:
            self._error, self.done, future = error, True, self._future
        if future is not None:
            future.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.done:
            self._drive(self, timeout.total_seconds() if timeout else None)
        if not self.done:
            raise dist.DistBackendError(f"timed out after {timeout}: the operation goes on")
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if not self.done:
            time.sleep(0)  # A loop that polls would keep the GIL from the thread that does the job.
        return self.done

    def get_future(self) -> Future[bool]:
        with self._lock:
            if self._future is None:
                self._future = Future()
                if self.done:
                    self._future.set_result(None)
        # An error raised in a callback reaches C++ callers such as DDP; `set_exception` does not.
        return self._future.then(lambda _: self.wait())

    def _source_rank(self) -> int:
        return self.source


@torch_private.never_compiled
class Work(dist.Work):
    """What the backend returns: a job or a gloo handle, and what is left to do when it ends."""

    #: Tells a meter, once, that the caller has seen the operation end.
    report_end: "Callable[[Work], None] | None" = None

    def __init__(
        self, job: Any, result: list[torch.Tensor], after: Callable[[], None] | None = None
    ) -> None:
        super().__init__()
        self._job, self._result, self._after = job, result, after
        self._lock = threading.Lock()
        self._settled = job is None

    def _settle(self, timeout: timedelta | None = None) -> list[torch.Tensor]:
        # gloo's point-to-point handles hang when they are waited for twice.
        if not self._settled:
            wait = self._job._settle if isinstance(self._job, Work) else self._job.wait
            wait(timeout) if timeout else wait()
            self._settled = True
        if self._after is not None:
            with self._lock:
                if self._after is not None:
                    with torch.inference_mode():
                        self._after()
                    self._after = None
        return self._result

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._settled and self._after is None and self.report_end is None:
            return True
        counter = meter.active
        start = counter.block() if counter else 0
        self._settle(timeout)
        self._seen_to_end()
        if counter is not None:
            counter.unblock(start)
        return True

    def _seen_to_end(self) -> None:
        if self.report_end is not None and (report := vars(self).pop("report_end", None)):
            report(self)

    def is_completed(self) -> bool:
        counter = meter.active
        start = counter.block() if counter else 0
        if is_done := self._settled or self._job.is_completed():
            self._settle()
            self._seen_to_end()
        if counter is not None:
            counter.unblock(start)
            if not is_done:
                counter.expect_waiting(start)
        return bool(is_done)

    def exception(self) -> Exception | None:
        """What the operation failed with, if it has."""
        try:
            self.is_completed()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self._settle()
        self._seen_to_end()
        return self._result

    def get_future(self) -> Future[list[torch.Tensor]]:
        if self._job is None:
            ended: Future[Any] = Future()
            ended.set_result(None)
        else:
            ended = self._job.get_future()
        return _TimedFuture.wrap(ended.then(self._follow))

    def _follow(self, ended: Future[Any]) -> list[torch.Tensor]:
        # gloo's `wait` would not return until this callback has.
        ended.value()
        self._settled = True
        return self.result()

    def _source_rank(self) -> int:
        return int(self._job._source_rank())

    source_rank = _source_rank


def joined(works: list[Work], result: list[torch.Tensor]) -> Work:
    """One handle for operations that were started in this order."""

    def settle() -> None:
        for work in works:
            work.result()

    return Work(works[-1] if works else None, result, settle)


class _TimedFuture(Future[Any]):
    """A future whose `wait` and `done` count as time blocked in communication."""

    @classmethod
    def wrap(cls, future: Future[Any]) -> Future[Any]:
        if meter.active is None:
            return future
        timed = cls()
        future.add_done_callback(timed._follow)
        meter.active.expect_waiting()  # `torch.futures.wait_all` goes round the methods below.
        return timed

    def _follow(self, future: Future[Any]) -> None:
        try:
            self.set_result(future.value())
        except RuntimeError as error:
            self.set_exception(error)

    def then(self, callback: Callable[[Future[Any]], Any]) -> Future[Any]:
        return self.wrap(super().then(callback))

    def done(self) -> bool:
        if not (is_done := super().done()) and meter.active is not None:
            meter.active.expect_waiting()
        return is_done

    def wait(self) -> Any:
        counter = meter.active
        start = counter.block() if counter else 0
        value = super().wait()
        if counter is not None:
            counter.unblock(start)
        return value
