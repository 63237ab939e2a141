"""The methods of a process group that do not communicate: its name, size, store and backend."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aggbench import torch_private
from aggbench.backend.gloo import GlooTransport

NAME = "aggbench"


@torch_private.never_compiled
class GroupBase(dist.ProcessGroup):
    """The transport's gloo is registered as its backend, and answers torch's other queries."""

    def __init__(
        self, transport: GlooTransport | None, store: dist.Store | None, timeout: timedelta
    ) -> None:
        self._rank, self._size = (transport.rank, transport.size) if transport else (0, 1)
        torch_private.initialize_group(self, self._rank, self._size)
        self._transport, self._store, self._timeout_for_gloo = transport, store, timeout
        self._gloo = transport.gloo if transport else None
        torch_private.adopt_gloo(self, self._gloo)
        self._name = self._description = ""

    def _get_backend(self, device: torch.device) -> Any:
        """A group of one starts gloo only if it is asked for, since that takes a port."""
        if self._gloo is None:
            self._gloo = GlooTransport(dist.HashStore(), 0, 1, self._timeout_for_gloo).gloo
            torch_private.adopt_gloo(self, self._gloo)
        return super()._get_backend(device)

    def set_timeout(self, timeout: timedelta) -> None:
        """gloo holds the timeout, also for shared memory, since torch may set it there."""
        self._timeout_for_gloo = timeout
        super().set_timeout(timeout)

    def get_group_store(self) -> dist.Store:
        if self._store is None:
            raise RuntimeError("a group for control messages has no store: ask its parent")
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def size(self) -> int:
        """torch's would look for an override first, which takes microseconds."""
        return self._size

    def rank(self) -> int:
        return self._rank

    # torch would keep these in a registered backend, and a group of one may have none.
    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    def split_group(self, *args: Any, **kwargs: Any) -> Any:
        """torch's would make a stock group, which is not counted."""
        raise NotImplementedError(f"{NAME} cannot split or merge groups: use dist.new_group")

    merge_remote_group = split_group
