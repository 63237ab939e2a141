"""Calls that take the best way through whichever backend a group has."""

import pickle
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.backend.default_group import backend_of, exists, resolve
from aggbench.backend.group import Group

T = TypeVar("T")


def device_for(device: torch.device, group: dist.ProcessGroup | None) -> torch.device:
    """Where a device's tensors are communicated: where they are, unless only NCCL is at hand."""
    if device.type == "cpu" and not isinstance(resolve(group), Group):
        config = dist.get_backend_config(group)
        if "nccl" in config and "cpu" not in config:
            return torch.device("cuda", torch.cuda.current_device())
    return device


def gather_objects(mine: T, group: dist.ProcessGroup | None, large: bool = False) -> list[T]:
    """Each rank's object. It takes one collective if all are short, and two otherwise.

    Short is a kilobyte; with `large` it is 32 KiB, or a rank's share of 1 MiB if that is less.
    """
    if not exists() or (size := resolve(group).size()) == 1:
        return [mine]
    device = device_for(torch.device("cpu"), group)

    def gather(data: bytes, width: int, copies: int = 1) -> np.ndarray:
        padded = torch.frombuffer(bytearray(data).ljust(width, b"\0") * copies, dtype=torch.uint8)
        if copies == 1:
            return gather_rows(padded.to(device), group).cpu().numpy()
        # An all-to-all of copies sends what a gather does, in one hop rather than round a ring.
        # NCCL would have to connect every pair for it.
        dist.all_to_all_single(rows := torch.empty_like(padded), padded, group=group)
        return rows.numpy().reshape(size, width)

    message, length = pickle.dumps(mine), max(1024, min(2**15, 2**20 // size) * large)
    message = len(message).to_bytes(8) + message
    rows = gather(message[:length], length, size if device.type == "cpu" else 1)
    if (longest := 8 + max(int.from_bytes(row[:8].tobytes()) for row in rows)) > length:
        rows = np.hstack([rows, gather(message[length:], longest - length)])
    return [pickle.loads(row[8:].data) for row in rows]


def gather_rows(mine: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Each rank's flat tensor as a row."""
    rows = mine.new_empty(resolve(group).size(), len(mine))
    dist.all_gather(list(rows), mine, group=group)
    return rows


def connect(group: dist.ProcessGroup | None) -> None:
    """Have NCCL make its communicator now, since all ranks must join its first call."""
    if backend_of(group) == "nccl":
        dist.all_reduce(torch.zeros(1, device="cuda"), group=group)


def shared_memory(group: dist.ProcessGroup | None) -> Group | None:
    """The group, if it is this package's and its ranks share memory."""
    resolved = group or resolve(group)
    return resolved if isinstance(resolved, Group) and resolved.shares_memory else None
