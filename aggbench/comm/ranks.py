"""Where this process is. With no process group, it is the one rank of a group of one."""

import os

import torch
import torch.distributed as dist

from aggbench.backend import default_group

# The innermost launcher first: torchrun and mpirun may run inside a Slurm job.
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def rank(*, group: dist.ProcessGroup | None = None) -> int:
    """This process's rank in the group."""
    return default_group.resolve(group).rank() if default_group.exists() else 0


def world_size(*, group: dist.ProcessGroup | None = None) -> int:
    """The number of ranks in the group."""
    return default_group.resolve(group).size() if default_group.exists() else 1


def local_rank() -> int:
    """This process's rank on its host, as its launcher gave it; failing that, its global rank."""
    return next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), rank())


def backend(*, group: dist.ProcessGroup | None = None) -> str | None:
    """`shm`, `shm+gloo`, `gloo` or `nccl`: what carries the group's tensors, if there is one."""
    return default_group.backend_of(group) if default_group.exists() else None


def device(*, group: dist.ProcessGroup | None = None) -> torch.device:
    """This rank's GPU under NCCL, and otherwise the CPU."""
    if backend(group=group) == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
