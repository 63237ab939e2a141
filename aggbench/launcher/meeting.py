"""The ranks of a job meet at a store, and rank 0 tells each its placement.

Every wait is a loop in Python, so that Ctrl-C ends it and it can say whom it is for.
"""

import json
import socket
import time
import uuid
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from aggbench.backend import hosts
from aggbench.errors import InputError, summarize
from aggbench.launcher import clock
from aggbench.launcher.job import LOOPBACK, Job
from aggbench.launcher.placement import Member, Placement, place
from aggbench.launcher.resources import Cpus

_WARN_AFTER_S = 30.0
_CONNECT_S = 5.0
_LATEST = "aggbench/meeting"


@dataclass(frozen=True)
class Meeting:
    """`prefix` is for keys in `store` that no earlier meeting there has used."""

    store: dist.Store
    prefix: str
    placement: Placement


def visible_gpus() -> list[str]:
    return [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]


def meet(job: Job, timeout_s: float, gpus: list[str]) -> Meeting:
    """Wait for all of the job's ranks. `gpus` are those that this one could use."""
    client = _RendezvousClient(job, timeout_s)
    try:
        store, address = client.connect()
        member = Member(hosts.real_name(), job.local_rank, gpus, Cpus.here(), address)
        return client.register(store, member)
    except RuntimeError as error:
        raise InputError(
            f"cannot join the job at {job.address}:{job.port} "
            f"({summarize(error).splitlines()[0]}): look for an earlier error on rank 0"
        ) from None


@cache  # It stays up, so that a rank that joins again cannot find it closing.
def _serve(port: int, is_private: bool) -> dist.Store:
    try:
        # Left to itself the store listens on every interface.
        listener = socket.create_server((LOOPBACK, port)).detach() if is_private else None
        return dist.TCPStore(
            LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener
        )
    except (OSError, dist.DistNetworkError):
        raise InputError(
            f"rank 0 cannot listen on port {port}, which another job or another rank 0 may be "
            "using: set MASTER_PORT to a free port"
        ) from None


class _RendezvousClient:
    """One rank's side of the meeting."""

    def __init__(self, job: Job, timeout_s: float) -> None:
        self._job, self._timeout_s, self._began = job, timeout_s, clock.now()
        self._has_warned = False

    def _wait(self, awaited: Callable[[], str | None]) -> None:
        """Until `awaited` no longer says what is missing."""
        job, pause_s = self._job, 1e-3
        while missing := awaited():
            waited_s = clock.now() - self._began
            who = f"rank {job.rank} of the {job.world_size} that {job.launcher} has started"
            remedy = "start the same command for every rank, with rank 0's host as MASTER_ADDR"
            if waited_s > self._timeout_s:
                raise InputError(f"{who} waited {self._timeout_s:g} s for {missing}: {remedy}")
            if waited_s > _WARN_AFTER_S and not self._has_warned:
                self._has_warned = True
                warnings.warn(f"{who} is still waiting for {missing}: {remedy}", stacklevel=1)
            time.sleep(pause_s := min(0.1, 2 * pause_s))

    def connect(self) -> tuple[dist.Store, str]:
        """The store, and the address from which this rank reaches it."""
        job, found = self._job, []
        serves = job.rank == 0 and not job.has_store
        server = _serve(job.port, job.address == LOOPBACK) if serves else None

        def master() -> str | None:
            try:
                with socket.create_connection((job.address, job.port), _CONNECT_S) as connection:
                    found.append(connection.getsockname()[0])
            except (OSError, UnicodeError) as error:
                cause = getattr(error, "strerror", None) or error
                return f"the master at {job.address}:{job.port} ({cause})"
            return None

        self._wait(master)
        timeout = timedelta(seconds=self._timeout_s)
        store = server or dist.TCPStore(job.address, job.port, timeout=timeout)
        store.set_timeout(timeout)
        return store, found[0]

    def register(self, store: dist.Store, member: Member) -> Meeting:
        """Under torchrun the store outlives the ranks, so its latest meeting may be an old one.

        A rank signs up for each that it sees, until one answers to a name that only it has.
        """
        job, mine, joined = self._job, f"aggbench/answers/{uuid.uuid4().hex}", [""]
        entry = json.dumps([mine, asdict(member)])
        if job.rank == 0:
            prefix = f"aggbench/{store.add('aggbench/meetings', 1)}"
            store.set(f"{prefix}/members/0", entry)
            store.set(_LATEST, json.dumps([job.id, prefix]))
            self._answer(store, prefix)

        def others() -> str | None:
            if store.check([mine]):
                return None
            if not store.check([_LATEST]):
                return "rank 0"
            job_id, prefix = json.loads(store.get(_LATEST))
            if job_id and job.id and job_id != job.id:
                raise InputError(
                    f"another job is at {job.address}:{job.port}: set MASTER_PORT to a free port"
                )
            if prefix != joined[-1]:
                store.set(f"{prefix}/members/{job.rank}", entry)
                joined.append(prefix)
            return "the others, which rank 0 names"

        self._wait(others)
        prefix, placement = json.loads(store.get(mine))
        return Meeting(store, prefix, Placement(**placement))

    def _answer(self, store: dist.Store, prefix: str) -> None:
        keys = [f"{prefix}/members/{rank}" for rank in range(self._job.world_size)]
        arrived = 0

        def first_absent() -> str | None:
            nonlocal arrived
            while arrived < len(keys) and store.check([keys[arrived]]):
                arrived += 1
            return f"rank {arrived}" if arrived < len(keys) else None

        self._wait(first_absent)
        names, found = zip(*map(json.loads, store.multi_get(keys)), strict=True)
        members = [Member(**each | {"cpus": Cpus(**each["cpus"])}) for each in found]
        for name, placement in zip(names, place(members), strict=True):
            store.set(name, json.dumps([prefix, asdict(placement)]))
