"""What `run` and `train` both decide about strategies, backends and devices."""

import math
from collections.abc import Iterable, Sequence, Sized
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from aggbench import comm, specs, torch_private
from aggbench.aggregators import children, ops, schedule
from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.registry import Recipe
from aggbench.analysis.rows import ITEM_BYTES
from aggbench.backend import emulation
from aggbench.backend.group import Group
from aggbench.errors import InputError
from aggbench.launcher import placement, rendezvous
from aggbench.network import Cluster

BASELINE = "allreduce"
LAYOUTS = ("layer", "packed", "bucketed")
DTYPES = tuple(ITEM_BYTES)
_MOST_CASES = 10_000
_MOST_IDLE_STEPS = 100_000


def _obstacle(strategy: Any, target: str, op: str) -> str | None:
    if strategy.target not in (None, target):
        return f"it aggregates only {strategy.target}; leave out --target"
    try:
        ops.require("it", strategy.ops, op, 1)
    except InputError as error:
        return str(error)
    return None


def require_fit(strategy: Any, world_size: int, names: Sequence[str] | None = None) -> None:
    """Raise if a strategy or a child of it cannot run on so many ranks, or on those parameters."""
    if isinstance(strategy, Aggregation):
        try:
            children.require_fit(strategy, world_size, names)
        except ValueError as error:
            raise InputError(str(error)) from None


def require_names(
    recipes: Iterable[Recipe], world_size: int, model: str, names: Sequence[str]
) -> None:
    for recipe in recipes:
        strategy = recipe.preview()
        try:
            require_fit(strategy, world_size, names)
        except InputError as error:
            raise InputError(f"{recipe} on {model}: {error}") from None


def require_few(*factors: Sized) -> None:
    """Refuse a product of options whose cases could not even be listed soon."""
    if (count := math.prod(map(len, factors))) > _MOST_CASES:
        raise InputError(
            f"the options multiply to {count:,} cases, and the limit is {_MOST_CASES:,}: shorten "
            "the lists, or split the command"
        )


def steps_to_settle(strategy: Any) -> int:
    """The steps up to the end of its first period after any warm-up."""
    return schedule.cycle(strategy) * (schedule.warm_up_cycles(strategy) + 1)


def require_measurable(recipe: Recipe, strategy: Any) -> None:
    """A strategy is measured over whole periods after its warm-up, which must therefore end."""
    if (steps := steps_to_settle(strategy)) > _MOST_IDLE_STEPS:
        raise InputError(
            f"{recipe} takes {steps:,} steps to end its warm-up and one period, and the limit is "
            f"{_MOST_IDLE_STEPS:,}: lower warmup or period. The warm-up is not measured"
        )


def aim(
    texts: Iterable[str | type], world_sizes: list[int], target: str | None, op: str
) -> list[tuple[Recipe, str, str | None]]:
    """Each strategy in some specs, its target, and why it cannot do what is asked if it cannot."""
    aimed = []
    swept: list[Any] = [specs.expand(text) if isinstance(text, str) else [text] for text in texts]
    for recipe in (Recipe.of(spec) for sweep in swept for spec in sweep):
        strategy = recipe.preview()
        for world_size in world_sizes:
            require_fit(strategy, world_size)
        chosen = target or schedule.usual_target(strategy)
        aimed.append((recipe, chosen, _obstacle(strategy, chosen, op)))
    return aimed


def choose_carrier(
    asked: str,
    device: str,
    world_size: int,
    ranks_on_host: int,
    cluster: Cluster | None,
    gpus: int,
    has_nccl: bool,
) -> str:
    """The backend for ranks with so many GPUs. Any but `nccl` takes CUDA tensors through the host.

    One rank communicates nothing, so it needs no NCCL and gets its decoding timed without it.
    """
    emulation.require_emulable(cluster, asked)
    if device == "cuda" and not gpus:
        raise InputError("--device cuda needs a GPU, and torch finds none: use --device cpu")
    if device == "cpu" and asked == "nccl":
        raise InputError("--backend nccl carries CUDA tensors only: add --device cuda")
    if asked == "nccl" and not has_nccl:
        raise InputError("this build of torch has no NCCL: use the backend auto")
    usable = device == "cuda" and has_nccl and (world_size > 1 or asked == "nccl")
    return rendezvous.choose_backend(asked, ranks_on_host, gpus * usable, cluster)


def backend(asked: str, device: str, world_size: int, ranks_on_host: int) -> str:
    """On this host."""
    machine = torch.cuda.device_count(), dist.is_nccl_available()
    return choose_carrier(asked, device, world_size, ranks_on_host, None, *machine)


def device_of(kind: str) -> torch.device:
    """A rank's device, made the current one. With too few GPUs, ranks share them."""
    if kind == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(placement.gpu_index(comm.local_rank(), torch.cuda.device_count()))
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
