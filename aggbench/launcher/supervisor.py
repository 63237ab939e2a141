"""The processes that a launcher started, as supervisors of one rank each.

A supervisor runs no strategy itself, so it can end and restart a rank that fails or hangs, as the
parent of local ranks does. All supervisors run the same program, in step through the store.
"""

import atexit
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import cloudpickle
import torch.distributed as dist

from aggbench.errors import InputError, LostError
from aggbench.launcher import clock, meeting
from aggbench.launcher.job import Job
from aggbench.launcher.pool import Hosting, Pool, RankError
from aggbench.launcher.worker import StoreAddress

T = TypeVar("T")

#: A supervisor that has been silent for so long is lost.
SILENCE_S = 10.0
_BEAT_S = 0.5
_STORE_THREAD = "aggbench-store"
_MEETING_S = 300.0


def _at_the_store(work: Callable[[], object]) -> threading.Thread:
    """Run `work` in a thread that can be abandoned, since a lost store raises or never answers."""

    def attempt() -> None:
        with suppress(RuntimeError):
            work()

    thread = threading.Thread(target=attempt, name=_STORE_THREAD, daemon=True)
    thread.start()
    return thread


def exit_past_stuck_threads(status: int) -> None:
    """End the process now if any is left: to return from torch while Python shuts down aborts."""
    if any(thread.name == _STORE_THREAD for thread in threading.enumerate()):
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(status)


class Cluster:
    """This process's place among the supervisors. Any method may raise `LostError`."""

    def __init__(self, job: Job) -> None:
        met = meeting.meet(job, _MEETING_S, meeting.visible_gpus())
        self.rank, self.world_size, self.placement = job.rank, job.world_size, met.placement
        self._address, self._prefix = (job.address, job.port), met.prefix
        self._store = dist.PrefixStore(self._prefix, met.store)
        self._round = 0
        self._loss: str | None = None
        self._answered_at = clock.now()
        self._has_failed, self._leaving = -1, threading.Event()
        self._heart = self._waiter = _at_the_store(self._beat)

    def _beat(self) -> None:
        """Each supervisor listens for the next one's heart, and tells all if it stops."""
        watched, beats, heard_at = (self.rank + 1) % self.world_size, -1, clock.now()
        store = dist.PrefixStore(self._prefix, dist.TCPStore(*self._address))
        while not self._leaving.wait(_BEAT_S):
            store.add(f"beats/{self.rank}", 1)
            if (latest := store.add(f"beats/{watched}", 0)) != beats:
                beats, heard_at = latest, clock.now()
            if clock.now() - heard_at > SILENCE_S:
                store.compare_set("lost", "", f"rank {watched} has stopped answering")
            if store.check(["lost"]):
                self._loss = store.get("lost").decode()
            self._has_failed = store.add("failed", 0)
            self._answered_at = clock.now()

    def require_whole(self) -> None:
        if self._loss is None and clock.now() - self._answered_at > SILENCE_S:
            self._loss = self._master
        if self._loss is not None:
            raise LostError(
                f"{self._loss}, so the run ends here: look at that host's log and network"
            )

    @property
    def _master(self) -> str:
        return f"the master, {self._address[0]}, has stopped answering"

    def gather(self, mine: T) -> list[T]:
        """Each supervisor's value."""
        self._round += 1
        return self._exchange(str(self._round), mine)

    def _exchange(self, name: str, mine: T) -> list[T]:
        keys, found = [f"{name}/{rank}" for rank in range(self.world_size)], list[bytes]()
        message = cloudpickle.dumps(mine)

        def exchange() -> None:
            try:
                self._store.set(keys[self.rank], message)
                pause_s = 1e-3
                while not self._store.check(keys):
                    if self._leaving.wait(pause_s := min(0.05, 2 * pause_s)):
                        return
                found.extend(self._store.multi_get(keys))
            except RuntimeError:
                self._loss = self._loss or self._master

        self._waiter = _at_the_store(exchange)
        while self._waiter.is_alive() or not found:
            self._waiter.join(0.1)
            if not found:
                self.require_whole()
        return [pickle.loads(each) for each in found]

    def together(self, work: Callable[[], T]) -> T:
        """What `work` gives here. Input that is bad on one host is refused on all."""
        try:
            result, complaint = work(), None
        except InputError as error:
            complaint = str(error)
        complaints = self.gather(complaint)
        for rank, each in enumerate(complaints):
            if each is not None:
                raise InputError(each if len(set(complaints)) == 1 else f"on rank {rank}, {each}")
        return result

    def require_same(self, facts: dict[str, Any]) -> None:
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise InputError(
                        f"the ranks differ in {name}: rank 0 has {first.get(name)}, and rank "
                        f"{rank} has {theirs.get(name)}. Use the same command, files and versions "
                        "on every host"
                    )

    def leave(self, is_early: bool) -> None:
        """Wait for the others, since a launcher ends its processes when one of them fails."""
        if is_early and self._loss is None:
            self._loss = f"rank {self.rank} was interrupted or has failed"
            _at_the_store(partial(self._store.compare_set, "lost", "", self._loss)).join(_BEAT_S)
        with suppress(LostError):
            self._exchange("farewell", None)
        self._leaving.set()
        for thread in (self._heart, self._waiter):
            thread.join(_BEAT_S)
        # The store may end with rank 0, and rank 0 may still be printing what it has.
        time.sleep(1 + 2 * (self.rank > 0) if self._loss else 0.2 * (self.rank == 0))

    def address(self) -> StoreAddress:
        """Where the next generation of ranks meets."""
        return StoreAddress(*self._address, f"{self._prefix}/ranks/{self._round}", is_local=False)

    def announce_failure(self) -> None:
        _at_the_store(partial(self._store.set, "failed", str(self._round + 1))).join(_BEAT_S)

    @property
    def hears_of_failure(self) -> bool:
        return self._has_failed == self._round + 1


class _AbandonedError(Exception):
    """Another rank has failed."""


class ClusterPool(Pool):
    """The one rank that this process supervises. `run` gives the results of all ranks."""

    def __init__(self, cluster: Cluster, *args: Any, **options: Any) -> None:
        self._cluster = cluster
        super().__init__(*args, **options)

    def _host(self) -> Hosting:
        cluster, placement = self._cluster, self._cluster.placement
        return Hosting(cluster.address(), [cluster.rank], placement.gpus, placement.cores_per_rank)

    def _look_around(self) -> None:
        self._cluster.require_whole()
        if self._cluster.hears_of_failure:
            raise _AbandonedError

    def run(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
        result, failure = None, None
        try:
            (result,) = super().run(function, *arguments, **options)
        except RankError as error:
            self._cluster.announce_failure()
            failure = error.args
        except _AbandonedError:
            pass
        try:
            results, failures = zip(*self._cluster.gather((result, failure)), strict=True)
            if any(failures):
                raise RankError(*min(filter(None, failures), key=_is_an_echo))
        except BaseException:
            self.kill()
            raise
        return list(results)


def _is_an_echo(failure: tuple[str, str]) -> bool:
    """Whether a rank only noticed that a failed one had gone."""
    signs = ("exited or left the group", "by peer", "Broken pipe", "onnection closed")
    return any(sign in failure[0] for sign in signs)
