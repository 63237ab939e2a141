"""Choosing a backend, and joining a process group with it."""

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from aggbench.backend import default_group, emulation, group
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


def join(backend: str, link: Link | None, timeout_s: float, **rendezvous: object) -> None:
    """Make the default group. Under NCCL, tensors on the host go through gloo."""
    if backend == "nccl":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    else:
        group.preference = backend
    name = (
        "cpu:gloo,cuda:nccl"
        if backend == "nccl"
        else default_group.backend_name(os.environ.get("RANK", "0") == "0")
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
