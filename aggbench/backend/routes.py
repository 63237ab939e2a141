"""Calls that take the best way through whichever backend a group has."""

import pickle
from collections.abc import Collection
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import torch_private
from aggbench.backend import emulation
from aggbench.backend.default_group import backend_of, exists, resolve
from aggbench.backend.gloo import GlooTransport
from aggbench.backend.group import Group

T = TypeVar("T")

_HOST = torch.device("cpu")
_controls = WeakKeyDictionary[dist.ProcessGroup, Group]()


def control(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """The group for a group's control messages. All its ranks make their first call together.

    Another thread may be using the group itself for host tensors, as `async_save` does. A group
    with no gloo, such as one of NCCL alone, carries its own.

    Pass it to `torch.distributed` by position. torch looks up a keyword `group` when it logs an
    error, does not know this one, and would raise that instead.
    """
    resolved = resolve(group)
    if isinstance(resolved, Group):
        return resolved.control
    if resolved not in _controls:
        if "cpu:gloo" not in dist.get_backend_config(resolved):
            return resolved
        if resolved.size() == 1 or not torch_private.can_host_backend():
            return resolved
        store, rank = torch_private.store_of(resolved), resolved.rank()
        # Under torchrun the store outlives a group, and its keys must not be read again.
        store = dist.PrefixStore(f"control/{store.add(f'controls/{rank}', 1)}", store)
        timeout = torch_private.timeout_of(resolved) or dist.default_pg_timeout
        _controls[resolved] = Group(GlooTransport(store, rank, resolved.size(), timeout))
        _controls[resolved].setGroupName(resolved.group_name)
    return _controls[resolved]


def has_two_transports(group: dist.ProcessGroup | None) -> bool:
    """Whether host tensors and device tensors would never meet."""
    if isinstance(resolve(group), Group):
        return False
    entries = dist.get_backend_config(group).split(",")
    return len({entry.partition(":")[2] for entry in entries}) > 1


def for_values(
    device: torch.device, kinds: Collection[str], group: dist.ProcessGroup | None
) -> tuple[dist.ProcessGroup, torch.device]:
    """The group and the device that carry a tensor, given the types of all ranks' devices."""
    if (kind := max({*kinds} - {"cpu"}, default=None)) and has_two_transports(group):
        return resolve(group), device if device.type == kind else torch.device(kind)
    carrier = control(group)
    return carrier, _HOST if isinstance(carrier, Group) else device_for(device, carrier)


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
    group, device = for_values(_HOST, (), group)

    def gather(data: bytes, width: int, copies: int = 1) -> np.ndarray:
        padded = torch.frombuffer(bytearray(data).ljust(width, b"\0") * copies, dtype=torch.uint8)
        if copies == 1:
            return gather_rows(padded.to(device), group).cpu().numpy()
        # An all-to-all of copies sends what a gather does, in one hop rather than round a ring.
        # NCCL would have to connect every pair for it.
        dist.all_to_all_single(rows := torch.empty_like(padded), padded, None, None, group)
        return rows.numpy().reshape(size, width)

    message, length = pickle.dumps(mine), max(1024, min(2**15, 2**20 // size) * large)
    message = len(message).to_bytes(8) + message
    rows = gather(message[:length], length, size if device.type == "cpu" else 1)
    if (longest := 8 + max(int.from_bytes(row[:8].tobytes()) for row in rows)) > length:
        rows = np.hstack([rows, gather(message[length:], longest - length)])
    return [pickle.loads(row[8:].data) for row in rows]


def broadcast_object(mine: T, src: int, group: dist.ProcessGroup | None) -> T:
    """The object of the group's rank `src`."""
    group, device = for_values(_HOST, (), group)
    data = torch.frombuffer(bytearray(pickle.dumps(mine)), dtype=torch.uint8).to(device)
    broadcast(length := torch.tensor([len(data)], device=device), src, group)
    data = data if group.rank() == src else data.new_empty(int(length))
    broadcast(data, src, group)
    theirs: T = pickle.loads(data.cpu().numpy().data)
    return theirs


def broadcast(tensor: Tensor, src: int, group: dist.ProcessGroup | None) -> None:
    """From the group's rank `src`, on a group for control messages too."""
    dist.broadcast(tensor, None, group, group_src=src)


def gather_rows(mine: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Each rank's flat tensor as a row."""
    rows = mine.new_empty(resolve(group).size(), len(mine))
    dist.all_gather(list(rows), mine, group)
    return rows


def connect(group: dist.ProcessGroup | None) -> None:
    """Have NCCL make its communicator now, since all ranks must join its first call."""
    if backend_of(group) == "nccl":
        dist.all_reduce(torch.zeros(1, device="cuda"), group=group)


def shared_memory(group: dist.ProcessGroup | None) -> Group | None:
    """The group, if it is this package's and its ranks share memory."""
    resolved = group or resolve(group)
    return resolved if isinstance(resolved, Group) and resolved.shares_memory else None


def has_link(group: dist.ProcessGroup | None) -> bool:
    """Whether a call leaves the thread free. Over bare shared memory it does the sending itself."""
    return emulation.active is not None or shared_memory(group) is None


def sum_in_place(tensor: Tensor, group: dist.ProcessGroup, async_op: bool) -> Any:
    """`dist.all_reduce`, by the short way if there is one."""
    if shared := shared_memory(group):
        return shared.reduce_in_place([tensor], dist.ReduceOp.SUM, async_op)
    return dist.all_reduce(tensor, group=group, async_op=async_op)
