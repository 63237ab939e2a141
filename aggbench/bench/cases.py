"""From the options of `run` to the list of cases, with all that is wrong refused beforehand."""

import json
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from aggbench import units
from aggbench.aggregators import children
from aggbench.aggregators.registry import Recipe
from aggbench.analysis.results import cluster_keys
from aggbench.analysis.rows import ALL_RANKS
from aggbench.backend import emulation
from aggbench.bench import capacity, choices, clusters
from aggbench.bench.site import Site
from aggbench.bench.workloads import Workload
from aggbench.errors import InputError
from aggbench.network import Cluster
from aggbench.training import fsdp

DEFAULT_STRATEGIES = ("fp16", "topk", "qsgd", "powersgd")
DEFAULT_MODEL = "resnet18"

# In copies of the model: its weights, live gradients and three batches of them, and a strategy's
# state and buffers. On top comes a float64 sum of results.
_COPIES = 8


@dataclass(frozen=True)
class Settings:
    """What all the cases of a run share. None leaves the choice to the measurement."""

    op: str = "avg"
    target: str | None = None
    kernels: str = "fused"
    bucket_mb: float = 25
    threads: int | None = None
    iters: int | None = None
    warmup: int = 3
    seed: int = 0
    timeout_s: float = 120
    sample: float | None = None
    shards: int | str | None = None


@dataclass(frozen=True)
class Case:
    """One row of a result. `skip` is the reason, if the strategy cannot do what is asked."""

    recipe: Recipe
    workload: Workload
    layout: str
    target: str
    world_size: int
    dtype: str
    device: str
    backend: str
    settings: Settings
    skip: str | None = None
    cluster: Cluster | None = None
    threads: int = 1

    def __str__(self) -> str:
        what = f"{self.workload.name} {self.target}, {self.layout}, {self.world_size} ranks"
        return f"{self.recipe} on {what}" + clusters.suffix(self.cluster)

    @property
    def shards(self) -> int | str | None:
        """The ranks that share a replica, `ALL_RANKS`, or None if each has the whole model."""
        asked = self.settings.shards
        if asked == 1 or self.world_size == 1:
            return None
        return ALL_RANKS if asked == self.world_size else asked

    def fingerprint(self) -> str:
        """What must be the same on every host."""
        return f"{self} ({self.workload.elements:,} elements, backend {self.backend})"

    def identity(self) -> dict[str, Any]:
        """The keys of the result file that say what was run."""
        return {
            "strategy": self.recipe.name,
            "options": self.recipe.recorded_as_json(),
            "model": self.workload.name,
            "layout": self.layout,
            "target": self.target,
            "op": self.settings.op,
            "world_size": self.world_size,
            "device": self.device,
            "backend": self.backend,
            "dtype": self.dtype,
            **cluster_keys(self.cluster),
            "sample": self.workload.sample,
            "kernels": self.settings.kernels,
            "shards": self.shards,
            "bucket_mb": self.settings.bucket_mb if self.layout == "bucketed" else None,
        }


def _require_memory(workload: Workload, dtype: str, ranks: int) -> None:
    itemsize = max(4, getattr(torch, dtype).itemsize)
    per_element = ranks * (_COPIES * itemsize + 8)
    needed = workload.built_elements * per_element + ranks * 2 * workload.frozen * itemsize
    fits = capacity.available_bytes(ranks) / (workload.elements * per_element)
    remedy = "use fewer ranks or a smaller workload"
    if fits > 0 and workload.size_bytes is None:
        share = min(0.05, float(f"{fits / 2:.1g}"))
        remedy = f"measure a share of its layers with --sample {share:g}, or use fewer ranks"
    capacity.require(workload.name, ranks, needed, remedy)


def _require_shardable(settings: Settings, world_sizes: list[int]) -> None:
    if settings.shards in (None, 1):
        return
    if settings.op != "avg" or settings.sample is not None:
        raise InputError(
            "--shards averages a whole model, as FSDP2 does: leave out --op and --sample"
        )
    for size in world_sizes if isinstance(settings.shards, int) else ():
        if size % int(settings.shards or 1):
            raise InputError(
                f"{size} ranks do not make replicas of {settings.shards}: choose a --world-size "
                "that --shards divides"
            )


def _why_not_sharded(case: Case) -> str | None:
    if case.shards is None or isinstance(strategy := case.recipe.preview(), type):
        return None
    if case.shards != ALL_RANKS:
        has_hosts = any(each._agg_hosts for each in children.family(strategy))
        return "--shards makes the two levels: name its between alone" if has_hosts else None
    why = fsdp.why_no_reduce_scatter(strategy)
    why = "there is one set of weights" if case.target == "weights" else why
    return why and f"the model is sharded across all ranks, and {why}: choose fewer --shards"


def plan(
    site: Site,
    strategies: list[str | type],
    models: list[str],
    sizes: list[str],
    layouts: list[str],
    world_sizes: list[int],
    dtypes: list[str],
    devices: list[str],
    backends: list[str],
    links: list[str],
    settings: Settings,
    baseline: bool = True,
    cluster: Cluster | None = None,
) -> list[Case]:
    """The product of the lists, ordered so that processes and gradients are reused."""
    networks = clusters.listed(cluster or Cluster(), links)
    if settings.sample is not None and (sizes or not all(n.is_free for n in networks if n)):
        raise InputError(
            "--sample scales up the local times of a model: leave out --size and --link, and give "
            "the network to aggbench predict"
        )
    world_sizes = site.world_sizes(world_sizes)
    _require_shardable(settings, world_sizes)
    clusters.check_sizes(networks, world_sizes, warns=site.is_leader)
    size_list = [size for text in sizes for size in units.parse_sizes(text)]
    aimed = choices.aim(strategies or DEFAULT_STRATEGIES, world_sizes, settings.target, settings.op)
    targets = list(dict.fromkeys(target for _, target, skip in aimed if skip is None))
    if not targets:
        raise InputError(f"{aimed[0][0]} cannot run: {aimed[0][2]}")
    for recipe, _, skip in aimed:
        if skip is None:
            choices.require_measurable(recipe, recipe.preview())
    if baseline:
        aimed = [(Recipe.of(choices.BASELINE), target, None) for target in targets] + aimed
    aimed.sort(key=lambda item: item[1])
    described = [
        Workload.of_model(text, settings.sample) for text in models or [DEFAULT_MODEL] * (not sizes)
    ]
    workloads = [*described, *size_list]
    choices.require_few(world_sizes, devices, backends, dtypes, workloads, networks, aimed, layouts)

    cases: dict[str, Case] = {}
    for world_size, device, asked, dtype in product(world_sizes, devices, backends, dtypes):
        here, itemsize = site.ranks_here(world_size), getattr(torch, dtype).itemsize
        threads = site.threads(settings.threads, world_size)
        for workload in [*described, *(Workload.of_size(size, itemsize) for size in size_list)]:
            _require_memory(workload, dtype, here)
            choices.require_names(
                (each[0] for each in aimed), world_size, workload.name, workload.names
            )
            for network, (recipe, target, skip), layout in product(networks, aimed, layouts):
                backend = site.backend(asked, device, world_size, network)
                on = network and emulation.on_backend(network, backend)
                place = world_size, dtype, device, backend
                case = Case(recipe, workload, layout, target, *place, settings, skip, on, threads)
                case = replace(case, skip=skip or _why_not_sharded(case))
                cases.setdefault(json.dumps(case.identity(), sort_keys=True), case)
    return list(cases.values())
