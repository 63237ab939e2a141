"""Choosing a backend, and joining a process group with it."""

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from aggbench.backend import default_group, emulation, group
from aggbench.errors import InputError, choose, number_in
from aggbench.launcher import job, meeting, placement, resources
from aggbench.network import Cluster
from aggbench.network.cluster import Paths

BACKENDS = ("auto", "shm", "gloo", "nccl")
DEFAULT_TIMEOUT_S = 600.0
#: Longer timeouts overflow the clocks of torch and gloo.
TIMEOUTS = "(0, 1e9]"


def choose_backend(backend: str, ranks: int, gpus: int, cluster: Cluster | None = None) -> str:
    """`backend`, checked for so many ranks with so many GPUs among them.

    `auto` becomes NCCL where each rank has a GPU, unless a link is to be emulated.
    """
    backend = choose("backend", backend, BACKENDS)
    emulation.require_emulable(cluster, backend)
    if backend == "nccl" and gpus < ranks:
        raise InputError(
            f"nccl needs a GPU for each of the {ranks} ranks, and they have {gpus}: use fewer "
            "ranks, or the backend auto"
        )
    is_delayed = cluster is not None and not cluster.is_free
    return "nccl" if backend == "auto" and gpus >= ranks and not is_delayed else backend


def usable_gpus() -> int:
    return torch.cuda.device_count() if dist.is_nccl_available() else 0


def join(backend: str, cluster: Cluster | None, timeout_s: float, **rendezvous: object) -> None:
    """Make the default group. Under NCCL, tensors on the host go through gloo."""
    if backend == "nccl":
        local_rank = int(os.environ.get("LOCAL_RANK") or 0)
        torch.cuda.set_device(placement.gpu_index(local_rank, torch.cuda.device_count()))
    else:
        group.preference = backend
    name = (
        "cpu:gloo,cuda:nccl"
        if backend == "nccl"
        else default_group.backend_name(os.environ.get("RANK", "0") == "0")
    )
    cluster = cluster or Cluster()
    if not cluster.is_free and name != group.NAME:
        raise InputError("a link cannot be emulated under this torch: upgrade aggbench")
    timeout = timedelta(seconds=timeout_s)
    dist.init_process_group(name, timeout=timeout, **rendezvous)  # type: ignore[arg-type]
    emulation.install(emulation.on_backend(cluster, backend))


def init(
    backend: str = "auto",
    link: str | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT_S,
    ranks_per_host: int | None = None,
    host_link: str | None = None,
    network: Paths | None = None,
    stragglers: str | float = 0.0,
    straggler_seed: int = 0,
    transport: str | None = None,
) -> None:
    """Join the other processes of `torchrun`, `mpirun` or `srun`; with none, a group of one.

    Args:
        backend: `shm`, `gloo`, `nccl` or `auto`.
        link: a link between hosts to emulate, such as `1gbit` or `100mbit,5ms`.
        timeout: seconds that this call, and then a collective, may wait for another rank.
        ranks_per_host: the ranks on an emulated host, which share its link. By default one.
        host_link: what joins the ranks of a host. By default it is free.
        network: files of measured times to emulate, from `nccl-tests` or `aggbench probe`.
        stragglers: the spread of the ranks' compute times, such as `10%`. A rank draws a new speed
            at each step of an optimizer.
        straggler_seed: makes those speeds repeatable.
        transport: whose algorithms are costed: `shm`, `gloo`, `nccl`, or `ring` for ideal rings. By
            default the backend's, or that of the `network` files.
    """
    if dist.is_initialized():
        raise InputError("this process is in a process group already: call aggbench.init() once")
    timeout = number_in("timeout", timeout, TIMEOUTS)
    emulated = Cluster.parse(
        link, ranks_per_host, host_link, network, stragglers, straggler_seed, transport
    )
    # With a GPU to spare, so that bad arguments are refused without waiting for the others.
    wants_gpu = choose_backend(backend, 1, 1, emulated) == "nccl" and dist.is_nccl_available()
    found = job.find()
    if found is None or found.world_size == 1:
        backend = choose_backend(backend, 1, usable_gpus(), emulated)
        join(backend, emulated, timeout, store=dist.HashStore(), rank=0, world_size=1)
    else:
        emulated.require_joins(found.world_size)
        met = meeting.meet(found, timeout, meeting.visible_gpus() if wants_gpu else [])
        backend = choose_backend(backend, found.world_size, met.placement.gpus, emulated)
        placement.export(met.placement, found.rank, found.world_size)
        if "OMP_NUM_THREADS" not in os.environ:  # Of the launchers, only torchrun sets it.
            share = resources.default_threads(met.placement.cores_per_rank)
            torch.set_num_threads(min(share, torch.get_num_threads()))
        store = dist.PrefixStore(f"{met.prefix}/group", met.store)
        join(backend, emulated, timeout, store=store, rank=found.rank, world_size=found.world_size)
    atexit.register(leave)


def leave() -> None:
    """Destroy all groups, so that no helper thread outlives the interpreter."""
    if dist.is_initialized():
        dist.destroy_process_group()
