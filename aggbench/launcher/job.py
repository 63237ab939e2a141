"""The job that this process is part of, from the variables of `torchrun`, `mpirun` or `srun`."""

import ipaddress
import os
import re
import warnings
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from aggbench.errors import InputError

LOOPBACK = "127.0.0.1"
_MOST_RANKS = 2**20
# Clear of the ports that the system hands out, and of torch's 29500.
_PORTS = range(19_000, 29_000)
# Slurm numbers a batch script and salloc's shell from here up.
_NOT_A_STEP = 0xFFFFFFF0
_OTHER_LAUNCHERS = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "MV2_COMM_WORLD_RANK", "FLUX_TASK_RANK")


@dataclass(frozen=True)
class Job:
    """What a launcher has told this process. None is what it did not say.

    Attributes:
        id: tells the job from others on the same hosts.
        address, port: where the ranks meet, on the host of rank 0.
        has_store: whether the launcher serves a store there. Otherwise rank 0 does.
    """

    launcher: str
    rank: int
    world_size: int
    local_rank: int | None = None
    is_on_one_host: bool | None = None
    id: str = ""
    address: str = ""
    port: int = 0
    has_store: bool = False


def _number(name: str, least: int = 0, most: int = _MOST_RANKS) -> int | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    if not re.fullmatch(r"\d{1,20}", text) or not least <= int(text) <= most:
        raise InputError(f"{name} is {text[:40]!r}: set it to a number from {least} to {most}")
    return int(text)


def _read(launcher: str, rank: str, size: str, local_rank: str, local_size: str = "") -> Job | None:
    """The job that the variables of these names describe, if they are set."""
    place, count = _number(rank), _number(size, 1)
    if place is None or count is None:
        return None
    if place >= count:
        raise InputError(f"{rank} is {place} and {size} is {count}: number the ranks from 0")
    here = _number(local_size) if local_size else None
    return Job(launcher, place, count, _number(local_rank), None if here is None else here == count)


def _open_mpi() -> Job | None:
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    job = _read("mpirun", *names)
    return job and replace(job, id=os.environ.get("PMIX_NAMESPACE", ""))


def _hydra() -> Job | None:
    """The `mpirun` of MPICH and of Intel MPI."""
    job = _read("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    if job is None or job.local_rank is None:
        return None
    # No variable names the job, but on one host its ranks descend from one process.
    with suppress(psutil.Error):
        for parent in psutil.Process().parents() if job.is_on_one_host else ():
            if "pmi_proxy" in parent.name():
                return replace(job, id=f"hydra-{parent.pid}")
    return job


def _first_host(node_list: str) -> str:
    """`gpu07` of Slurm's `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _srun() -> Job | None:
    """A batch script has a `SLURM_PROCID` too, though it runs once."""
    step = _number("SLURM_STEP_ID", most=2**32)
    if step is None or step >= _NOT_A_STEP:
        return None
    # What is typed into the shell of `srun --pty` gets a process group of its own, and no peers.
    if "SLURM_PTY_PORT" in os.environ and os.getpgrp() != os.getsid(0):
        return None
    job = _read("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    hosts = _number("SLURM_STEP_NUM_NODES")
    return job and replace(
        job,
        is_on_one_host=None if hosts is None else hosts == 1,
        id=f"{os.environ.get('SLURM_JOB_ID', '')}.{step}",
        address=_first_host(os.environ.get("SLURM_STEP_NODELIST", "")),
    )


def _of_mpirun_or_srun() -> Job | None:
    """In an allocation `mpirun` starts its daemons with `srun`, whose variables are theirs."""
    found = _open_mpi() or _hydra() or _srun()
    if found or "SLURM_STEP_ID" in os.environ:  # `srun` can set the variables of PMI too.
        return found
    return _read("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")


def _innermost() -> Job | None:
    """`RANK` and `WORLD_SIZE` come first, since they are set inside the other launchers."""
    outer, is_torchrun = _of_mpirun_or_srun(), "TORCHELASTIC_RUN_ID" in os.environ
    rank, size = _number("RANK"), _number("WORLD_SIZE", 1)
    launcher = "torchrun" if is_torchrun else "the launcher"
    job = _read(launcher, "RANK", "WORLD_SIZE", "LOCAL_RANK")
    if outer and not is_torchrun and size in (None, outer.world_size):
        if rank is None or rank == outer.rank:
            return outer
        if job:
            _warn(
                f"RANK is {rank} where {outer.launcher} has started rank {outer.rank}. If it was "
                "exported once for all ranks, unset it"
            )
            return replace(outer, rank=rank)
    if job is None and (outer or rank or (size or 1) > 1):
        given, missing = ("WORLD_SIZE", "RANK") if rank is None else ("RANK", "WORLD_SIZE")
        raise InputError(
            f"{given} is {os.environ[given]}, but {missing} is not set: start the ranks with "
            f"torchrun, mpirun or srun, and unset {given} unless it agrees with them"
        )
    agents = _number("GROUP_WORLD_SIZE") if is_torchrun else job and job.world_size
    if job and outer and agents and agents < outer.world_size:
        _warn(
            f"{outer.launcher} has started {outer.world_size} processes, but WORLD_SIZE is "
            f"{job.world_size}, so they form separate groups. For one group, "
            + (f"give torchrun --nnodes {outer.world_size}" if is_torchrun else "unset it and RANK")
        )
    return job and replace(job, has_store=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _warn_of_idle_launcher() -> None:
    tasks, hosts = _number("SLURM_NTASKS") or 1, _number("SLURM_NNODES") or 1
    if max(tasks, hosts) > 1:
        _warn(
            f"Slurm has allocated {f'{tasks} tasks' if tasks > 1 else f'{hosts} nodes'}, but this "
            "process is on its own: to use them all, start it with srun"
        )
    elif _of_mpirun_or_srun() is None and (seen := [*filter(os.environ.get, _OTHER_LAUNCHERS)]):
        _warn(
            f"{seen[0]} is set by a launcher that aggbench does not know, so this process is on "
            "its own: to join the others, set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
        )


def is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address == "localhost"


def _with_address(job: Job) -> Job:
    address, port = os.environ.get("MASTER_ADDR", "").strip(), _number("MASTER_PORT", 1, 65_535)
    if job.launcher in ("mpirun", "srun"):
        address = address or (LOOPBACK if job.is_on_one_host else job.address)
        port = port or _PORTS[zlib.crc32(job.id.encode()) % len(_PORTS)]
    if not address or (job.is_on_one_host is False and is_loopback(address)):
        passing = " (Open MPI passes it on with -x MASTER_ADDR)" * (job.launcher == "mpirun")
        raise InputError(
            f"{job.launcher} has started {job.world_size} ranks, and MASTER_ADDR is "
            f"{f'{address}, which other hosts cannot reach' if address else 'not set'}: set it to "
            f"the host of rank 0{passing}"
        )
    if port is None:
        raise InputError("MASTER_PORT is not set: set it to one free port, such as 29500")
    return replace(job, address=address, port=port)


def find() -> Job | None:
    """The job, if there is one. It warns if there are signs of other processes that it leaves out.

    One task of `srun` or `mpirun` is no job: that is how a single program gets onto a node.
    """
    job = _innermost()
    if job is None or job.world_size == 1:
        _warn_of_idle_launcher()
        has_address = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
        if job is None or job.launcher in ("mpirun", "srun") or not has_address:
            return None
    return _with_address(replace(job, local_rank=_first(_number("LOCAL_RANK"), job.local_rank)))


def _first(*numbers: int | None) -> int | None:
    return next((number for number in numbers if number is not None), None)


def warn_if_in_a_job(problem: str = "now starts a group of its own on its host") -> None:
    """For a process that does not join the others, whichever launcher has started it."""
    with suppress(InputError):
        if (job := _innermost()) and job.world_size > 1:
            _warn(
                f"{job.launcher} has started {job.world_size} processes, and each {problem}. "
                "For one group, call aggbench.init()"
            )
