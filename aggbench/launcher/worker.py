"""The process of a local rank: it joins the group, and runs the tasks that its parent sends."""

import os
import pickle
import signal
import sys
import sysconfig
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from aggbench.errors import summarize
from aggbench.launcher import rendezvous
from aggbench.network import Cluster

_START_TIMEOUT = timedelta(minutes=5)
_REPORT_PERIOD_S = 0.5
_LIBRARIES = ("stdlib", "purelib", "platlib")
_parent: Connection | None = None
_last_report = 0.0
_unsent: Any = None


@dataclass(frozen=True)
class StoreAddress:
    """The store at which the ranks meet. Unless `is_local`, a launcher has placed them."""

    host: str
    port: int
    prefix: str = ""
    is_local: bool = True


@dataclass(frozen=True)
class Setup:
    """What a rank needs to know. It may be forked from a server with an older environment."""

    world_size: int
    address: StoreAddress
    threads: int
    environment: dict[str, str]
    outputs: list[Connection]


def _users_line(error: BaseException) -> str:
    """The last place in the traceback that is not in this package, Python or a library."""
    theirs = (str(Path(__file__).parents[1]) + os.sep, "<", *map(sysconfig.get_path, _LIBRARIES))
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(theirs)
    ]
    return f" (at {Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""


@dataclass(frozen=True)
class Failure:
    """An exception in a form that always reaches the parent."""

    summary: str
    traceback: str
    pickled_type: bytes

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        try:
            kind = cloudpickle.dumps(type(error))
        except Exception:
            kind = pickle.dumps(RuntimeError)
        return cls(
            summarize(error) + _users_line(error), "".join(traceback.format_exception(error)), kind
        )


def report(progress: Any = None) -> None:
    """Tell the parent how a task is going, which also shows that it has not hung.

    Reports in quick succession are dropped, since the parent takes a core from a rank to read one.
    The words of a dropped one go with the next.
    """
    global _last_report, _unsent
    _unsent = _unsent if progress is None else progress
    if _parent is not None and time.monotonic() - _last_report > _REPORT_PERIOD_S:
        _parent.send_bytes(pickle.dumps(("progress", _unsent)))
        _last_report, _unsent = time.monotonic(), None


def serve(rank: int, setup: Setup, parent: Connection, lifeline: Connection) -> None:
    """Run tasks until told to stop. After a failure, stay in the group until killed.

    If the rank left, its peers would fail too, and the parent could not tell which was first.
    """
    global _parent, _unsent
    _parent = parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for all.
    _end_with_parent(lifeline)
    _prepare_process(rank, setup)
    while True:
        try:
            task = parent.recv_bytes()
        except (EOFError, OSError):
            os._exit(1)
        if not task:
            rendezvous.leave()
            return
        _unsent = None
        try:
            function, arguments = pickle.loads(task)
            reply = cloudpickle.dumps(("done", function(rank, *arguments)))
        except BaseException as error:
            reply = pickle.dumps(("failed", Failure.of(error)))
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        with suppress(OSError):
            parent.send_bytes(reply)


def join(
    rank: int,
    world_size: int,
    backend: str,
    cluster: Cluster | None,
    timeout_s: float,
    address: StoreAddress,
) -> None:
    """A rank's first task."""
    store = dist.PrefixStore(
        address.prefix, dist.TCPStore(address.host, address.port, timeout=_START_TIMEOUT)
    )
    # Meet first, so that a short timeout for collectives is not spent on a peer's start-up.
    store.set(f"started/{rank}", "")
    store.wait([f"started/{peer}" for peer in range(world_size)])
    rendezvous.join(backend, cluster, timeout_s, store=store, rank=rank, world_size=world_size)


def _prepare_process(rank: int, setup: Setup) -> None:
    for descriptor, output in enumerate(setup.outputs, start=1):
        os.dup2(output.fileno(), descriptor)
        output.close()
    os.environ.clear()
    os.environ.update(setup.environment)
    if setup.address.is_local:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(setup.world_size), LOCAL_WORLD_SIZE=str(setup.world_size))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(setup.threads)
    # Forked ranks would all draw the same numbers; fresh processes do not.
    torch.default_generator.seed()
    np.random.seed()


def _end_with_parent(lifeline: Connection) -> None:
    """Nothing is sent on the lifeline. It closes when the parent ends, however that is."""
    if sys.platform == "linux":
        import fcntl

        # A thread cannot end a rank that is stopped or holds the GIL, but the kernel can.
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        lifeline.poll(None)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
