"""Process groups that are made for strategies, shared among them, and destroyed with the last."""

from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary, WeakValueDictionary, finalize

import torch.distributed as dist

from aggbench import torch_private
from aggbench.backend import routes
from aggbench.backend.default_group import backend_of

_subgroups = WeakValueDictionary[tuple[dist.ProcessGroup, tuple[int, ...]], "Subgroup"]()
# To destroy a communicator of NCCL's can wait for the other ranks, which a finalizer must not.
_on_nccl = WeakKeyDictionary[dist.ProcessGroup, list["Subgroup"]]()


class Subgroup:
    """Some or all of a group's ranks, in a group that ends when nothing refers to this object."""

    def __init__(self, parent: dist.ProcessGroup, ranks: Sequence[int]) -> None:
        self.group = torch_private.new_subgroup(parent, [*ranks])
        routes.connect(self.group)
        if backend_of(parent) == "nccl":
            _on_nccl.setdefault(parent, []).append(self)
        else:
            finalize(self, _destroy, self.group).atexit = False

    @classmethod
    def of(cls, parent: dist.ProcessGroup, ranks: Sequence[int]) -> "Subgroup":
        """All the parent's ranks call this, each with the global ranks of its own subgroup.

        They collect garbage at different times, so they must agree on whether they still have it.
        """
        known = _subgroups.get(key := (parent, (*ranks,)))
        is_usable = known is not None and known.group in torch_private.all_groups()
        if not all(routes.gather_objects(is_usable, parent)) or known is None:
            known = _subgroups[key] = cls(parent, ranks)
        return known


def _destroy(group: dist.ProcessGroup) -> None:
    with suppress(ValueError, KeyError):  # The program may have done it.
        if group in torch_private.all_groups():
            dist.destroy_process_group(group)
