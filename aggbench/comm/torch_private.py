"""Every use of a name that torch does not document, so that a new torch has one file to break."""

from typing import Any

import torch
import torch.distributed as dist


def initialize_group(group: Any, rank: int, size: int) -> None:
    """Run the constructor of a `ProcessGroup` whose methods are written in Python."""
    dist.ProcessGroup.__init__(group, rank, size)  # type: ignore[call-arg]


def all_groups() -> set[dist.ProcessGroup]:
    return set(dist.distributed_c10d._world.pg_map)


def adopt_gloo(group: Any, gloo: Any) -> None:
    """Give `gloo` whatever the group has no method for, and the queries about its backend."""
    kind = dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), kind, gloo)
    group._set_default_backend(kind)
