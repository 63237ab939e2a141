"""Local ranks that stay in their group between tasks."""

import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, Self

import cloudpickle
import torch.distributed as dist

from aggbench.errors import InputError, number_in, whole_number
from aggbench.launcher import clock, job, rendezvous, resources, server, worker
from aggbench.network import Cluster

# How long to look for a rank that died, before blaming one that only noticed it.
_GRACE_S = 0.1
_EXIT_S = 10.0
_MOST_LOCAL_RANKS = 1024


class RankError(RuntimeError):
    """A rank failed. The error is also of the type that the rank raised."""

    def __init__(self, summary: str, traceback: str = "") -> None:
        Exception.__init__(self, summary, traceback)
        self.summary = summary

    def __str__(self) -> str:
        return "\n\n".join(part.rstrip() for part in self.args if part)

    def __reduce__(self) -> tuple[Any, ...]:
        return RankError, self.args

    @staticmethod
    def of(index: int, failure: worker.Failure) -> "RankError":
        summary = f"rank {index} failed: {failure.summary}"
        with suppress(Exception):
            kind = pickle.loads(failure.pickled_type)
            if issubclass(kind, Exception):
                error: RankError = type("RankError", (RankError, kind), {})(
                    summary, failure.traceback
                )
                return error
        return RankError(summary, failure.traceback)


class Hosting(NamedTuple):
    """Where a pool's ranks meet, those to start here, and the GPUs and cores that they have."""

    address: worker.StoreAddress
    ranks: list[int]
    gpus: int
    cores_per_rank: float


@contextmanager
def _main_without_a_file() -> Iterator[None]:
    """Keep multiprocessing from trying to import a script that was piped to Python."""
    main = vars(sys.modules["__main__"])
    path = main.get("__file__")
    if path is not None and not Path(path).is_file():
        del main["__file__"]
    try:
        yield
    finally:
        if path is not None:
            main["__file__"] = path


class Pool:
    """`world_size` processes in a group. Any failure ends all of them.

    With `quiet_stdout`, what the ranks print goes to stderr. Without `use_gpus`, the backend
    `auto` is never NCCL.
    """

    #: Called several times a second while a task runs. What it raises ends the task.
    watchdog: Callable[[], None] | None = None

    def __init__(
        self,
        world_size: int,
        backend: str = "auto",
        timeout_s: float = rendezvous.DEFAULT_TIMEOUT_S,
        threads: int | None = None,
        quiet_stdout: bool = False,
        use_gpus: bool = True,
        cluster: Cluster | None = None,
    ) -> None:
        self.world_size = whole_number("world_size", world_size, 1)
        timeout_s = number_in("timeout", timeout_s, rendezvous.TIMEOUTS)
        self._processes: dict[int, Any] = {}
        self._pipes: dict[Connection, int] = {}
        self._store: dist.Store | None = None
        self._lifelines: list[Connection] = []
        address, ranks, gpus, cores = self._host()
        usable = gpus if use_gpus and dist.is_nccl_available() else 0
        backend = rendezvous.choose_backend(backend, world_size, usable, cluster)
        outputs = [Connection(os.dup(number)) for number in (2 if quiet_stdout else 1, 2)]
        threads = threads or resources.default_threads(cores)
        setup = worker.Setup(world_size, address, threads, dict(os.environ), outputs)
        try:
            with _main_without_a_file():
                for index in ranks:
                    self._spawn(index, setup)
            self._joined = False
            self.run(worker.join, world_size, backend, cluster, timeout_s, address)
            self._joined = True
        except BaseException:
            self.kill()
            raise
        finally:
            for output in outputs:
                output.close()

    def _host(self) -> Hosting:
        if self.world_size > _MOST_LOCAL_RANKS:
            raise InputError(
                f"one host can start at most {_MOST_LOCAL_RANKS:,} ranks, not {self.world_size:,}: "
                "lower world_size"
            )
        job.warn_if_in_a_job()
        # Left to itself the store would listen on every interface.
        listener = socket.create_server(("127.0.0.1", 0))
        address = worker.StoreAddress(*listener.getsockname())
        self._store = dist.TCPStore(
            address.host, address.port, is_master=True, master_listen_fd=listener.detach()
        )
        cores = resources.local_cores_per_rank(self.world_size)
        return Hosting(address, list(range(self.world_size)), rendezvous.usable_gpus(), cores)

    def _look_around(self) -> None:
        """Called while a task runs, to end it by raising."""
        if self.watchdog is not None:
            self.watchdog()

    def _spawn(self, index: int, setup: worker.Setup) -> None:
        context = server.start()
        ours, theirs = context.Pipe()
        lifeline, held = context.Pipe(duplex=False)
        self._lifelines.append(held)
        process = context.Process(target=worker.serve, args=(index, setup, theirs, lifeline))
        process.start()
        theirs.close()
        lifeline.close()
        self._processes[index], self._pipes[ours] = process, index

    @property
    def alive(self) -> bool:
        return bool(self._processes)

    def run(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        patience_s: float | None = None,
        on_progress: Callable[[Any], None] | None = None,
    ) -> list[Any]:
        """`function(rank, *arguments)` on every rank.

        It fails if no rank reports progress or ends for `patience_s` seconds, suspensions apart.
        """
        try:
            task = cloudpickle.dumps((function, arguments))
        except Exception as error:
            raise InputError(
                f"cannot send the function and its arguments to the ranks ({error}): pass values "
                "that can be pickled, and make the others inside the function"
            ) from error
        try:
            for pipe in self._pipes:
                with suppress(OSError):
                    pipe.send_bytes(task)
            return self._collect(patience_s, on_progress)
        except BaseException:
            self.kill()
            raise

    def _collect(
        self, patience_s: float | None, on_progress: Callable[[Any], None] | None
    ) -> list[Any]:
        results: dict[int, Any] = {}
        failure: RankError | None = None
        waiting = dict(self._pipes)
        heard = clock.now()
        while waiting:
            ready = wait(list(waiting), _GRACE_S if failure else 0.25)
            self._look_around()
            for index in waiting.values():
                # A rank's own children can hold its pipe open after its death.
                if not self._processes[index].is_alive():
                    raise self._death(index)
            if failure and clock.now() - heard > _GRACE_S:
                break
            if not ready and patience_s and clock.now() - heard > patience_s:
                stuck = ", ".join(map(str, waiting.values()))
                raise RankError(f"timed out: no progress for {patience_s:g} s on rank {stuck}")
            for pipe in [pipe for pipe in waiting if pipe in ready]:
                index = waiting[pipe]
                try:
                    status, value = pickle.loads(pipe.recv_bytes())
                except (EOFError, OSError):
                    raise self._death(index) from None
                heard = heard if failure else clock.now()
                if status == "progress":
                    if on_progress is not None and value is not None:
                        on_progress(value)
                    continue
                del waiting[pipe]
                results[index] = value
                if status == "failed":
                    failure = failure or RankError.of(index, value)
        if failure:
            raise failure
        return [results[index] for index in self._processes]

    def _death(self, index: int) -> RankError:
        self._processes[index].join(1)
        code = self._processes[index].exitcode
        if code is not None and code < 0:
            memory = ": the system may have run out of memory" if -code == signal.SIGKILL else ""
            name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
            return RankError(f"rank {index} was killed by {name}{memory}")
        guard = ' while starting: call launch under `if __name__ == "__main__":`'
        return RankError(f"rank {index} exited with status {code}{'' if self._joined else guard}")

    def close(self) -> None:
        """Let the ranks end by themselves, so that they flush their files."""
        try:
            for pipe in self._pipes:
                with suppress(OSError):
                    pipe.send_bytes(b"")
            deadline = time.monotonic() + _EXIT_S
            for process in self._processes.values():
                process.join(max(0, deadline - time.monotonic()))
        finally:
            self.kill()

    def kill(self) -> None:
        for process in self._processes.values():
            process.kill()
        for process, pipe in zip(self._processes.values(), self._pipes, strict=True):
            process.join()
            process.close()
            pipe.close()
        for lifeline in self._lifelines:
            lifeline.close()
        self._processes, self._pipes, self._lifelines, self._store = {}, {}, [], None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close() if kind is None else self.kill()
