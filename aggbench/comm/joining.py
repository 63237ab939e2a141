"""Choosing a backend, and joining a process group with it."""

import atexit
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from aggbench.comm import emulation, group, torch_private
from aggbench.errors import InputError, choose, number_in
from aggbench.network import Link

BACKENDS = ("auto", "shm", "gloo", "nccl")
DEFAULT_TIMEOUT_S = 600.0


def choose_backend(backend: str, ranks_on_host: int, gpus: int, link: Link | None = None) -> str:
    """`backend`, checked against the machine.

    `auto` becomes NCCL where each rank has a GPU, unless a link is to be emulated.
    """
    backend = choose("backend", backend, BACKENDS)
    emulation.require_emulable(link, backend)
    if backend == "nccl" and gpus < ranks_on_host:
        raise InputError(
            f"nccl needs a GPU for each of the {ranks_on_host} ranks on this host, which has "
            f"{gpus}: use fewer ranks, or the backend auto"
        )
    return "nccl" if backend == "auto" and gpus >= ranks_on_host and not link else backend


def usable_gpus() -> int:
    return torch.cuda.device_count() if dist.is_nccl_available() else 0


@cache
def _counting_backend(warns: bool) -> str:
    """This package's backend, or stock gloo under a torch that cannot host it."""
    fits, version = torch_private.can_host_backend(), f"torch {torch.__version__}"
    if warns and not fits:
        problem = f"is using stock gloo, since {version} lacks what its backend needs"
        warnings.warn(f"aggbench {problem}: upgrade aggbench", stacklevel=3)
    elif warns and not torch_private.is_known():
        problem = f"is untested on {version}, and would not count a call that is new in it"
        warnings.warn(f"aggbench {problem}: upgrade aggbench", stacklevel=3)
    return group.NAME if fits else "gloo"


def join(backend: str, link: Link | None, timeout_s: float, **rendezvous: object) -> None:
    """Make the default group. Under NCCL, tensors on the host go through gloo."""
    if backend == "nccl":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    else:
        group.preference = backend
    name = (
        "cpu:gloo,cuda:nccl"
        if backend == "nccl"
        else _counting_backend(os.environ.get("RANK", "0") == "0")
    )
    if link and name != group.NAME:
        raise InputError("a link cannot be emulated under this torch: upgrade aggbench")
    timeout = timedelta(seconds=timeout_s)
    dist.init_process_group(name, timeout=timeout, **rendezvous)  # type: ignore[arg-type]
    emulation.active = emulation.Port(link) if link else None


def init(
    backend: str = "auto", link: str | None = None, *, timeout: float = DEFAULT_TIMEOUT_S
) -> None:
    """Join the process group that `torchrun` describes; without `torchrun`, a group of one.

    Args:
        backend: `shm`, `gloo`, `nccl` or `auto`.
        link: a network to emulate for each rank, such as `1gbit` or `100mbit,5ms`.
        timeout: seconds that a collective may wait for another rank.
    """
    if dist.is_initialized():
        raise InputError("this process is in a process group already: call aggbench.init() once")
    timeout = number_in("timeout", timeout, "(0, inf)")
    world_size = os.environ.get("WORLD_SIZE", "1")
    ranks_on_host = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    emulated = Link.parse(link)
    backend = choose_backend(backend, ranks_on_host, usable_gpus(), emulated)
    if "RANK" in os.environ or "WORLD_SIZE" in os.environ:
        join(backend, emulated, timeout)
    else:
        join(backend, emulated, timeout, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(leave)


def leave() -> None:
    """Destroy all groups, so that no helper thread outlives the interpreter."""
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def group_of_one() -> Iterator[None]:
    """A default group for the length of a block, so that code written for many ranks runs."""
    excepthook = sys.excepthook  # torch replaces it, and does not put it back.
    dist.init_process_group(_counting_backend(False), store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook


def resolve(process_group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """The group that `None` stands for."""
    resolved = dist.group.WORLD if process_group is None else process_group
    if not isinstance(resolved, (group.Group, dist.ProcessGroup)):  # The first is the quicker.
        raise InputError("this rank is not a member of the group: call it on the members only")
    return resolved


def backend_of(process_group: dist.ProcessGroup | None = None) -> str:
    """`shm`, `gloo` or `nccl`: what carries the group's tensors."""
    resolved = resolve(process_group)
    if isinstance(resolved, group.Group):
        alone = resolved.size() == 1 and group.preference != "gloo"
        return "shm" if resolved.shares_memory or alone else "gloo"
    config = dist.get_backend_config(resolved)
    return "nccl" if "nccl" in config else config.rpartition(":")[2]
