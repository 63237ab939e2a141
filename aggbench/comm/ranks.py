"""Where this process is. With no process group, it is the one rank of a group of one."""

import os

import torch
import torch.distributed as dist

from aggbench.backend import default_group

# The innermost launcher first: torchrun and mpirun may run inside a Slurm job.
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def rank(*, group: dist.ProcessGroup | None = None) -> int:
    """Find this process's rank.

    Args:
        group: the process group, or `None` for the default one.

    Returns:
        The rank in the group, or 0 if there is no process group.

    Examples:
        >>> from aggbench import comm
        >>> comm.rank()
        0
    """
    return default_group.resolve(group).rank() if default_group.exists() else 0


def world_size(*, group: dist.ProcessGroup | None = None) -> int:
    """Count the ranks.

    Args:
        group: the process group, or `None` for the default one.

    Returns:
        The size of the group, or 1 if there is no process group.

    Examples:
        >>> from aggbench import comm
        >>> comm.world_size()
        1
    """
    return default_group.resolve(group).size() if default_group.exists() else 1


def local_rank() -> int:
    """Find this process's rank on its host.

    Returns:
        What `torchrun`, Open MPI, MPICH or Slurm has set, in that order, or else the global rank.

    Examples:
        >>> from aggbench import comm
        >>> f"cuda:{comm.local_rank()}"
        'cuda:0'
    """
    return next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), rank())


def backend(*, group: dist.ProcessGroup | None = None) -> str | None:
    """Name the transport that carries a group's tensors.

    Args:
        group: the process group, or `None` for the default one.

    Returns:
        `shm`, `shm+gloo`, `gloo` or `nccl`, or `None` if there is no process group.

    Examples:
        >>> from aggbench import comm
        >>> print(comm.backend())
        None
    """
    return default_group.backend_of(group) if default_group.exists() else None


def device(*, group: dist.ProcessGroup | None = None) -> torch.device:
    """Find the device on which this rank should train.

    Args:
        group: the process group, or `None` for the default one.

    Returns:
        This rank's GPU under NCCL, and otherwise the CPU.

    Examples:
        >>> from aggbench import comm
        >>> comm.device()
        device(type='cpu')
    """
    if backend(group=group) == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
