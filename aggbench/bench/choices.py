"""What `run` and `train` both decide about strategies, backends and devices."""

import inspect
import json
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from aggbench import comm, specs
from aggbench.aggregators import ops
from aggbench.aggregators.base import Aggregation, usual_target
from aggbench.aggregators.registry import Recipe
from aggbench.analysis.rows import ITEM_BYTES
from aggbench.comm import emulation, joining, torch_private
from aggbench.comm.group import Group
from aggbench.errors import InputError
from aggbench.network import Link

BASELINE = "allreduce"
LAYOUTS = ("layer", "packed", "bucketed")
DTYPES = tuple(ITEM_BYTES)


def _plain(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return getattr(value, "__name__", None) or str(value)


def options_of(recipe: Recipe) -> dict[str, Any]:
    """With the defaults filled in, as JSON can hold them."""
    defaults = {k: v for k, v in recipe.defaults().items() if v is not inspect.Parameter.empty}
    return {key: _plain(value) for key, value in (defaults | recipe.given).items()}


def _obstacle(strategy: Any, target: str, op: str) -> str | None:
    if strategy.target not in (None, target):
        return f"it aggregates only {strategy.target}; leave out --target"
    try:
        ops.require("it", strategy.ops, op, 1)
    except InputError as error:
        return str(error)
    return None


def aim(
    texts: Iterable[str | type], world_sizes: list[int], target: str | None, op: str
) -> list[tuple[Recipe, str, str | None]]:
    """Each strategy in some specs, its target, and why it cannot do what is asked if it cannot."""
    aimed = []
    swept: list[Any] = [specs.expand(text) if isinstance(text, str) else [text] for text in texts]
    for recipe in (Recipe.of(spec) for sweep in swept for spec in sweep):
        strategy = recipe.preview()
        for world_size in world_sizes if isinstance(strategy, Aggregation) else ():
            strategy._check_world_size(world_size)
        chosen = target or usual_target(strategy)
        aimed.append((recipe, chosen, _obstacle(strategy, chosen, op)))
    return aimed


def backend(asked: str, device: str, ranks_on_host: int, link: str) -> str:
    emulated = Link.parse(link)
    emulation.require_emulable(emulated, asked)
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda needs a GPU, and torch finds none: use --device cpu")
    if device == "cpu" and asked == "nccl":
        raise InputError("--backend nccl carries CUDA tensors only: add --device cuda")
    gpus = joining.usable_gpus() * (device == "cuda")
    return joining.choose_backend(asked, ranks_on_host, gpus, emulated)


def device_of(kind: str) -> torch.device:
    """A rank's device, made the current one. With too few GPUs, ranks share them."""
    if kind == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(comm.local_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


@cache
def reference_group() -> dist.ProcessGroup:
    """Stock gloo, for exact results that owe nothing to the backend. All ranks call it together."""
    group: dist.ProcessGroup = dist.new_group(backend="gloo")
    return group


def all_counted(rank: int = 0) -> bool:
    """Whether the meter sees every group that a strategy could have used."""
    ours = {reference_group()} if reference_group.cache_info().currsize else set()
    return all(isinstance(group, Group) for group in torch_private.all_groups() - ours)
