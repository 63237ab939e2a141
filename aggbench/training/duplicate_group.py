"""The hook's copy of DDP's group, which DDP goes on using during the backward pass."""

from contextlib import suppress
from weakref import WeakKeyDictionary, WeakValueDictionary, finalize

import torch.distributed as dist

from aggbench import comm, torch_private
from aggbench.backend import routes

# By the group of DDP's that each is a copy of.
_duplicates = WeakValueDictionary[dist.ProcessGroup, "Duplicate"]()
# To destroy a communicator of NCCL's can wait for the other ranks, which a finalizer must not.
_on_nccl = WeakKeyDictionary[dist.ProcessGroup, "Duplicate"]()


class Duplicate:
    """A copy of one of DDP's groups, which is destroyed when no strategy refers to this object."""

    def __init__(self, original: dist.ProcessGroup) -> None:
        self.group = torch_private.duplicate_group(original)
        routes.connect(self.group)
        if comm.backend(group=original) == "nccl":
            _on_nccl[original] = self
        else:
            finalize(self, _destroy, self.group).atexit = False

    @classmethod
    def of(cls, original: dist.ProcessGroup) -> "Duplicate":
        """All its ranks call this. They collect garbage at different times, so they must agree."""
        known = _duplicates.get(original)
        is_usable = known is not None and known.group in torch_private.all_groups()
        if not comm.all_reduce(int(is_usable), "min", group=original) or known is None:
            known = _duplicates[original] = cls(original)
        return known


def _destroy(group: dist.ProcessGroup) -> None:
    with suppress(ValueError, KeyError):  # The program may have done it.
        if group in torch_private.all_groups():
            dist.destroy_process_group(group)
