"""Exact collectives on numbers, strings and tensors, which also work with no process group.

Every rank of a group makes the call, and ranks are relative to that group. No gradient flows
through these calls. They work on stock backends, but have never run on NCCL. Importing this module
registers the `aggbench` backend with `torch.distributed`.
"""

from aggbench.comm.collectives import all_gather, barrier, broadcast
from aggbench.comm.ranks import backend, device, local_rank, rank, world_size
from aggbench.comm.reductions import all_reduce

__all__ = [
    "all_gather",
    "all_reduce",
    "backend",
    "barrier",
    "broadcast",
    "device",
    "local_rank",
    "rank",
    "world_size",
]
