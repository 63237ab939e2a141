"""Slowing a rank down, as the stragglers of an emulated cluster."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from torch.futures import Future

from aggbench.backend.work import Job, sleep_until
from aggbench.network import Cluster


class Straggler:
    """Stretches the time that this rank spends outside the backend, by a factor for each step."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._step = cluster, 0
        self._computed_s, self._since = 0.0, time.time()

    def resume(self) -> None:
        """The time up to now was not spent computing."""
        self._since = time.time()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._computed_s += time.time() - self._since
        try:
            yield
        finally:
            self.resume()

    def lag(self) -> None:
        """Lose the time by which the computing so far would have taken longer."""
        if self._cluster.stragglers:
            with self.waiting():
                computed_s, self._computed_s = self._computed_s, 0.0
                slowdown = self._cluster.slowdown(dist.get_rank(), self._step)
                sleep_until(time.time() + computed_s * (slowdown - 1))

    def end_step(self) -> None:
        self.lag()
        self._step += 1


class WatchedJob:
    """A collective's job, which tells a straggler's waiting from its computing."""

    def __init__(self, job: Job, straggler: Straggler) -> None:
        self._job, self._straggler, self.is_completed = job, straggler, job.is_completed

    def wait(self, timeout: timedelta | None = None) -> bool:
        with self._straggler.waiting():
            return self._job.wait(timeout)

    def get_future(self) -> Future[bool]:
        """DDP waits for it out of sight, so all the time until it ends is taken for waiting."""
        future = self._job.get_future()
        future.add_done_callback(lambda _: self._straggler.resume())
        return future
