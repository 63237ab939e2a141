"""A model that FSDP2 has sharded: each rank's part of it, and which ranks may aggregate those."""

import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from aggbench import torch_private
from aggbench.errors import InputError
from aggbench.torch_private import local_tensor

#: The lines that a refusal offers. `{}` is the way to put the strategy in.
REPLICA_LINES = """

    mesh = init_device_mesh(device, (replicas, shards), mesh_dim_names=("replicate", "shard"))
    fully_shard(model, mesh=mesh["shard"])
    strategy = aggbench.create(spec, group=mesh["replicate"].get_group())
    {}"""


class Region(NamedTuple):
    """The block of a tensor that one rank holds. A complex one has a last dimension of 2."""

    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Region":
        pair, local = (2,) * tensor.is_complex(), local_tensor(tensor)
        offsets = (0,) * tensor.dim() if local is tensor else torch_private.shard_offsets(tensor)
        return cls((*tensor.shape, *pair), (*offsets, *[0] * len(pair)), (*local.shape, *pair))

    def numel(self) -> int:
        return math.prod(self.sizes)

    def overlap(self, other: "Region") -> tuple[slice, ...]:
        """The index, into this block, of what the other one has too."""
        rows = zip(self.offsets, other.offsets, other.sizes, strict=True)
        return tuple(slice(max(at - own, 0), max(at + size - own, 0)) for own, at, size in rows)

    def __str__(self) -> str:
        ends = (f"{at}:{at + size}" for at, size in zip(self.offsets, self.sizes, strict=True))
        return f"[{', '.join(ends)}] of {[*self.whole]}"


def fsdp_modules(model: nn.Module) -> list[Any]:
    """The modules that `fully_shard` was applied to, each before those inside it."""
    # Its import is slow, and no model can have been sharded without it.
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that an optimizer has, even while FSDP2 has gathered ones in their place."""
    named = dict(model.named_parameters())
    if sharded := torch_private.sharded_behind(fsdp_modules(model)):
        return {name: sharded.get(id(parameter), parameter) for name, parameter in named.items()}
    return named


def reshard(model: nn.Module) -> None:
    """Drop the gathered weights that an evaluation leaves, which would outlive a change."""
    for module in fsdp_modules(model):
        module.reshard()


def meshes(tensors: Iterable[Tensor]) -> list[Any]:
    """The device meshes of those that are sharded, from the largest down."""
    found = dict.fromkeys(t.device_mesh for t in tensors if local_tensor(t) is not t)  # type: ignore[attr-defined]
    return sorted(found, key=lambda mesh: -mesh.size())


def ranks_of(mesh: Any) -> list[int]:
    return sorted(mesh.mesh.flatten().tolist())


def require_replicas(tensors: Iterable[Tensor], group: Any, way: str = "") -> None:
    """Raise unless the group's other ranks are in other replicas of a sharded model."""
    for mesh in meshes(tensors):
        members = dist.get_process_group_ranks(group or dist.group.WORLD)
        if len(shared := sorted({*members} & {*ranks_of(mesh)})) == 1:
            continue
        problem = (
            f"the model's {mesh.ndim}-D mesh already joins the strategy's ranks {shared}, and "
            "FSDP2's own all-reduce on such a mesh cannot be replaced"
            if mesh.ndim > 1
            else f"the strategy's ranks {shared} hold different shards of one model"
        )
        way = (
            way or "optimizer = aggbench.training.AggregatingOptimizer(optimizer, model, strategy)"
        )
        raise InputError(
            f"{problem}. Shard within a replica, and aggregate between replicas:"
            f"{REPLICA_LINES.format(way)}\n\nOr shard on a 1-D mesh of all ranks, and compress the "
            'reduce-scatter: aggbench.training.attach(model, "qsgd")'
        )
