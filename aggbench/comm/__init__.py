"""Exact collectives on numbers, strings and tensors, which also work with no process group.

Importing this registers the `aggbench` backend with torch.distributed.
"""

from aggbench.comm import group as _group
from aggbench.comm.place import backend, device, local_rank, rank, world_size
from aggbench.comm.reducing import all_reduce
from aggbench.comm.sharing import all_gather, barrier, broadcast

_group.register_backend()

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
