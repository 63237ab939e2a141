"""Every use of a name that torch does not document, so that a new torch has one file to break."""

from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode: Any = TorchDispatchMode

_NEWEST_TESTED = (2, 14)


def is_known() -> bool:
    """Whether the tests have run on this version of torch, or on older and newer ones."""
    return tuple(map(int, torch.__version__.split(".")[:2])) <= _NEWEST_TESTED


def can_host_backend() -> bool:
    """Whether torch still has what a process group that is written in Python needs."""
    needs = [(dist.ProcessGroup, n) for n in ("_register_backend", "_set_default_backend")]
    return all(hasattr(*need) for need in [*needs, (dist.AllreduceOptions, "asyncOp")])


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


def twin_of(group: Any) -> dist.ProcessGroup:
    """A new group with the same ranks, backend and timeout. Only its members call this."""
    device = torch.device("cpu")
    has_gloo = device in group._device_types
    timeout = group._get_backend(device).options._timeout if has_gloo else None
    ranks, backend = dist.get_process_group_ranks(group), dist.get_backend(group)
    partial = len(ranks) < dist.get_world_size()
    twin: dist.ProcessGroup = dist.new_group(
        ranks, timeout, backend, use_local_synchronization=partial
    )
    return twin


def named_arguments(op: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    """The positional arguments of an op of the dispatcher."""
    return {each.name: value for each, value in zip(op._schema.arguments, args, strict=False)}


def unboxed_group(boxed: Any) -> dist.ProcessGroup:
    """A group as the dispatcher passes it."""
    return dist.ProcessGroup.unbox(boxed)


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    return bool(scaler._per_optimizer_states[id(optimizer)]["stage"].name == "UNSCALED")


def find_overflows(scaler: Any, optimizer: Any) -> list[torch.Tensor]:
    """Unscale the gradients if need be, and give the flags that `scaler.update` will read."""
    if not has_unscaled(scaler, optimizer):
        scaler.unscale_(optimizer)
    else:
        scaler._check_inf_per_device(optimizer)
    return list(scaler._found_inf_per_device(optimizer).values())
