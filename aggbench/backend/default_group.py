"""The group that a call is on, and a group of one for a process that has joined none."""

import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch
import torch.distributed as dist

from aggbench import torch_private
from aggbench.backend import group
from aggbench.errors import InputError

# The default group is one for the whole process, so threads share a group of one. These are the
# threads that are using it, each as often as it has entered.
_users: list[int] = []
_lock = threading.RLock()


@cache
def backend_name(warns: bool) -> str:
    """This package's backend, or stock gloo under a torch that cannot host it."""
    fits, version = torch_private.can_host_backend(), f"torch {torch.__version__}"
    if warns and not fits:
        problem = f"is using stock gloo, since {version} lacks what its backend needs"
        warnings.warn(f"aggbench {problem}: upgrade aggbench", stacklevel=3)
    elif warns and not torch_private.is_known():
        problem = f"is untested on {version}, and would not count a call that is new in it"
        warnings.warn(f"aggbench {problem}: upgrade aggbench", stacklevel=3)
    return group.NAME if fits else "gloo"


def exists() -> bool:
    """Whether there is a default group. Another thread's group of one does not count."""
    with _lock:
        return threading.get_ident() in _users if _users else dist.is_initialized()


def is_group_of_one() -> bool:
    """Whether the default group is one that `group_of_one` has made."""
    return bool(_users)


def group_of_one() -> AbstractContextManager[None]:
    """Make a default group for a block if there is none, so that code for many ranks runs."""
    with _lock:
        return nullcontext() if not _users and dist.is_initialized() else _sharing_group_of_one()


@contextmanager
def _sharing_group_of_one() -> Iterator[None]:
    with _lock:
        if not _users:
            excepthook = sys.excepthook  # torch replaces it, and does not put it back.
            store = dist.HashStore()
            dist.init_process_group(backend_name(False), store=store, rank=0, world_size=1)
            sys.excepthook = excepthook
        _users.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _users.remove(threading.get_ident())
            if not _users:
                dist.destroy_process_group()


def resolve(process_group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """The group that `None` stands for."""
    resolved = dist.group.WORLD if process_group is None else process_group
    if not isinstance(resolved, (group.Group, dist.ProcessGroup)):  # The first is the quicker.
        raise InputError("this rank is not a member of the group: call it on the members only")
    return resolved


def backend_of(process_group: dist.ProcessGroup | None = None) -> str:
    """`shm`, `shm+gloo`, `gloo` or `nccl`: what carries the group's tensors."""
    resolved = resolve(process_group)
    if isinstance(resolved, group.Group):
        if resolved._transport is not None:
            return resolved._transport.name
        return "gloo" if group.preference == "gloo" else "shm"
    config = dist.get_backend_config(resolved)
    return "nccl" if "nccl" in config else config.rpartition(":")[2]
