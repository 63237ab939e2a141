"""The block of memory that a group shares: making it, finding it, and who is still there.

The file never has a name, so nothing is left in /dev/shm however the ranks end. Peers open it
through the owner's /proc entry, which only the same user can do.
"""

import ctypes
import json
import mmap
import os
import secrets
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

_DIRECTORY = "/dev/shm"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_TOKEN_BYTES = 16
_PAGE = 4096


class UnavailableError(RuntimeError):
    """The ranks cannot share memory; every rank raises this with the same reason."""


class Segment:
    """`size` zeroed bytes at `address`, the same memory on every rank."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, size: int) -> None:
        self._descriptor = -1
        try:
            if rank == 0:
                self._create(size + _PAGE, store)
            else:
                self._open(json.loads(store.get("shm/offer")))
            self._lock(rank)
            verdict = ""
        except OSError as error:
            verdict = error.strerror or str(error)
        store.set(f"shm/verdict/{rank}", verdict)
        verdicts = [store.get(f"shm/verdict/{peer}").decode() for peer in range(world_size)]
        for peer, reason in enumerate(verdicts):
            if reason:
                self.leave()
                raise UnavailableError(f"rank {peer} cannot use {_DIRECTORY}: {reason}")
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory)) + _PAGE

    def words(self, offset: int, size: int) -> np.ndarray:
        """`size` bytes as 64-bit integers."""
        return np.frombuffer(self._memory, np.int64, size // 8, _PAGE + offset)

    def _create(self, size: int, store: dist.Store) -> None:
        offer: dict[str, Any] = {}
        try:
            if sys.platform != "linux":
                raise OSError("the shared-memory path needs Linux")
            self._descriptor = os.open(_DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600)
            # Claim the pages now: touching one later on a full file system is a SIGBUS.
            os.posix_fallocate(self._descriptor, 0, size)
            self._memory = mmap.mmap(self._descriptor, size)
            self._memory[:_TOKEN_BYTES] = token = secrets.token_bytes(_TOKEN_BYTES)
            path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
            offer = {"path": path, "file": _identity(path), "token": token.hex()}
        finally:
            store.set("shm/offer", json.dumps(offer))

    def _open(self, offer: dict[str, Any]) -> None:
        # On another host the same path may be some other process's file, which must stay shut.
        if offer and Path(offer["path"]).exists() and _identity(offer["path"]) == offer["file"]:
            self._descriptor = os.open(offer["path"], os.O_RDWR)
            self._memory = mmap.mmap(self._descriptor, 0)
            if self._memory[:_TOKEN_BYTES].hex() == offer["token"]:
                return
        raise OSError("it does not share memory with rank 0 (another host or container)")

    def _lock(self, rank: int) -> None:
        # The kernel drops a process's locks when it dies, and forked children do not inherit them.
        os.lseek(self._descriptor, rank, os.SEEK_SET)
        os.lockf(self._descriptor, os.F_TLOCK, 1)

    def has_left(self, rank: int) -> bool:
        """Whether another rank has died or closed its group."""
        import fcntl

        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def leave(self) -> None:
        """Tell the peers not to wait for this rank. The memory stays mapped while it is in use."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


def ranks_by_host(store: dist.Store, rank: int, world_size: int) -> list[list[int]]:
    """The sets of ranks that may be able to share memory. All ranks call this together."""
    store.set(f"shm/host/{rank}", _host())
    hosts: dict[bytes, list[int]] = {}
    for peer, host in enumerate(store.multi_get([f"shm/host/{r}" for r in range(world_size)])):
        hosts.setdefault(host, []).append(peer)
    return [*hosts.values()]


def _host() -> str:
    """Processes see each other in /proc if they have one kernel and one namespace of ids."""
    try:
        return f"{_BOOT_ID.read_text()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:  # `Segment` will say why there is no shared memory.
        return ""


def _identity(path: str) -> list[Any]:
    status = Path(path).stat()
    return [_BOOT_ID.read_text(), status.st_dev, status.st_ino, status.st_size]
