"""Runs a group's collectives one at a time, in the order in which they were called."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from aggbench.backend.work import Job

T = TypeVar("T")


class Sequencer:
    """Whoever waits for a collective runs it; a helper thread runs those that nobody waits for.

    A collective called from a future's callback runs at once, ahead of those in the queue. That
    is the place it has on a rank where the future was complete before the callback was added.
    """

    def __init__(self) -> None:
        self._queue: deque[tuple[Callable[[], object], Job]] = deque()
        self._turn = threading.RLock()
        self._finishing: int | None = None
        self._wake = threading.Event()
        self._helper: threading.Thread | None = None
        self._closed = False

    def run(self, collective: Callable[..., T], *arguments: object) -> T:
        """Run a collective in its turn."""
        with self._turn:
            while self._queue and self._finishing is None:
                self._run_next()
            return collective(*arguments)

    def start(self, collective: Callable[[], object], blocking: bool) -> Job | None:
        """Run a collective and return nothing, or queue it and return its job."""
        if blocking or self._finishing == threading.get_ident():
            self.run(collective)
            return None
        job = Job(self._drive)
        self._queue.append((collective, job))
        if self._helper is None:
            self._helper = threading.Thread(target=self._help, name="aggbench-shm", daemon=True)
            self._helper.start()
        self._wake.set()
        return job

    def drain(self) -> None:
        """Run what is in the queue, and wait for what is running."""
        if self._helper is not None:
            self.run(lambda: None)

    def close(self) -> None:
        """End the helper once the queue is empty."""
        self._closed = True
        self._wake.set()
        if self._helper is not None and self._helper is not threading.current_thread():
            self._helper.join()

    def _run_next(self) -> None:
        collective, job = self._queue.popleft()
        failure = None
        try:
            collective()
        except BaseException as error:
            failure = error
        outer, self._finishing = self._finishing, threading.get_ident()
        try:
            job.finish(failure)
        finally:
            self._finishing = outer
        if failure is not None and not isinstance(failure, Exception):
            raise failure

    def _drive(self, job: Job, seconds: float | None) -> None:
        if seconds is not None:
            deadline = time.monotonic() + seconds
            while not job.done and time.monotonic() < deadline:
                time.sleep(1e-4)
        while seconds is None and not job.done:
            if self._turn.acquire(timeout=1e-3):
                try:
                    while not job.done:
                        self._run_next()
                finally:
                    self._turn.release()

    def _help(self) -> None:
        while self._queue or not self._closed:
            with self._turn:
                if self._queue:
                    self._run_next()
                    continue
            self._wake.wait()
            self._wake.clear()
