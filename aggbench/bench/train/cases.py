"""From the options of `train` to the list of runs, with all that is wrong refused beforehand."""

import hashlib
import json
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from aggbench import files, trees
from aggbench.aggregators.registry import Recipe
from aggbench.analysis.results import cluster_keys
from aggbench.backend import emulation
from aggbench.bench import capacity, choices, clusters
from aggbench.bench.site import Site
from aggbench.bench.train import batches, images, optimizers, precision, pretrained, text
from aggbench.bench.train.task import Task
from aggbench.errors import InputError, choose, number_in, summarize, whole_number
from aggbench.network import Cluster
from aggbench.packing.model import unwrap

DEFAULT_STRATEGIES = ("fp16", "topk", "qsgd:bits=4", "powersgd:rank=2")
_BUILT_IN = {"text": text.make, "images": images.make}
# Of the model on a rank, at the least: weights, gradients, and those that are evaluated.
_COPIES = 3
_MOST_STEPS, _MOST_BATCH_SIZE = 10**9, 2**20
_HASHED_SAMPLES, _TRIAL_BATCH = 256, 8


@dataclass(frozen=True)
class Settings:
    """What all the runs share. None leaves the choice to the task."""

    task: str = "text"
    data: Path | None = None
    steps: int | None = None
    max_steps: int | None = None
    batch_size: int | None = None
    accumulation_steps: int = 1
    dtype: str | None = None
    lora_rank: int | None = None
    skew: bool = False
    layout: str = "packed"
    device: str = "cpu"
    threads: int | None = None
    timeout_s: float = 120


@dataclass(frozen=True)
class Case:
    """One training run. `about` has the keys of the result file that describe the task.

    `cutoff` says from the curve so far whether to end the run there.
    """

    recipe: Recipe
    target: str
    world_size: int
    backend: str
    lr: float
    seed: int
    settings: Settings
    about: dict[str, Any]
    cluster: Cluster | None = None
    threads: int = 1
    oversubscribed: bool = False
    cutoff: Callable[[list[dict[str, Any]]], bool] | None = None

    def __str__(self) -> str:
        what = f"{self.recipe}, lr {self.lr:g}, seed {self.seed}, {self.world_size} ranks"
        what += f", {self.about['steps']:,} steps" * ("base_steps" in self.about)
        return what + clusters.suffix(self.cluster)

    def fingerprint(self) -> str:
        """What must be the same on every host."""
        return f"{self} (data {self.about['data_sha256'][:12]}, backend {self.backend})"

    def identity(self) -> dict[str, Any]:
        return {
            "strategy": self.recipe.name,
            "options": self.recipe.recorded_as_json(),
            "layout": self.settings.layout,
            "target": self.target,
            "op": "avg",
            "world_size": self.world_size,
            "device": self.settings.device,
            "backend": self.backend,
            **cluster_keys(self.cluster),
            "skew": self.settings.skew,
            "seed": self.seed,
            **self.about,
            "lr": self.lr,
        }


def _try_out(task: Task, name: str) -> str:
    """The loss on the first samples of each set must be finite. Returns a hash of those samples."""
    digest, was_training = hashlib.sha256(), task.model.training
    for kind, data in (("training", task.train_data), ("validation", task.validation_data)):
        if isinstance(data, torch.utils.data.DataLoader):
            raise InputError(f"the {kind} data of {name} is a DataLoader: pass its dataset")
        if not len(data):
            raise InputError(f"the {kind} data of {name} is empty: give it samples")
        digest.update(str(len(data)).encode())
        for indices in batches.in_batches(range(min(_HASHED_SAMPLES, len(data))), _TRIAL_BATCH):
            inputs, targets = batches.fetch(data, indices, torch.device("cpu"))
            for _, leaf in trees.leaves([inputs, targets]):
                if isinstance(leaf, torch.Tensor):
                    digest.update(leaf.detach().double().numpy().tobytes())
        with torch.no_grad():
            if not task.loss(
                batches.forward(task.model.eval(), inputs, targets), targets
            ).isfinite():
                raise InputError(
                    f"the untrained loss of {name} is not finite: check its {kind} data"
                )
    task.model.train(was_training)
    return digest.hexdigest()


def build_task(settings: Settings, seed: int) -> tuple[Task, str]:
    """The task, and a hash of its data: for a user's task, of its sizes and first samples."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    task, digest = _made(settings)
    if settings.dtype is not None:
        precision.convert(task.model, getattr(torch, settings.dtype))
    return task, digest


def _made(settings: Settings) -> tuple[Task, str]:
    if settings.task.startswith("hf:"):
        return pretrained.make(settings.task.removeprefix("hf:"), settings.data, settings.lora_rank)
    if settings.lora_rank:
        raise InputError("--lora-rank is for --task hf:NAME: a factory can apply peft itself")
    if ":" not in settings.task:
        if settings.task.endswith(".py"):
            raise InputError(f"say which function makes the task: {settings.task}:factory")
        return _BUILT_IN[choose("task", settings.task, _BUILT_IN)](settings.data)
    if settings.data is not None:
        raise InputError("--data is for the built-in tasks: let your factory read its own data")
    factory = files.load(settings.task)
    try:
        task = factory()
        if not isinstance(task, Task) or not isinstance(task.model, torch.nn.Module):
            raise InputError(
                f"{settings.task} gave a {type(task).__name__}: return an aggbench.Task of a "
                "torch.nn.Module"
            )
        return task, _try_out(task, settings.task)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot make the task {settings.task} and score its (input, target) pairs or dicts: "
            f"{summarize(error)}"
        ) from error


def describe(task: Task, digest: str, settings: Settings, most_ranks: int) -> dict[str, Any]:
    """The keys of the result file that describe the task."""
    if len(task.train_data) < most_ranks:
        raise InputError(
            f"the task has {len(task.train_data)} training samples: use at most as many ranks"
        )
    parameters = list(unwrap(task.model).parameters())
    try:
        lr = number_in("lr", float(task.optimizer(parameters).param_groups[0]["lr"]), "(0, inf)")
    except Exception as error:
        raise InputError(
            f"the task's optimizer(parameters) must make a torch optimizer: {summarize(error)}"
        ) from error
    steps = settings.steps or whole_number("the task's steps", task.steps, 1)
    batch_size = settings.batch_size or whole_number("its batch_size", task.batch_size, 1)
    number_in("the task's steps", steps, f"[1, {_MOST_STEPS}]")
    number_in("its batch_size", batch_size, f"[1, {_MOST_BATCH_SIZE}]")
    if (settings.max_steps or steps) < steps:
        raise InputError(f"--max-steps must be at least the {steps:,} of --steps: raise it")
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not trained:
        raise InputError(f"no parameter of {settings.task} requires a gradient: unfreeze some")
    return {
        "model": settings.task
        if ":" in settings.task
        else choose("task", settings.task, _BUILT_IN),
        "dtype": str(trained[0].dtype).removeprefix("torch."),
        "data_sha256": digest,
        "tensors": len(trained),
        "elements": sum(parameter.numel() for parameter in trained),
        "steps": steps,
        "batch_size": batch_size,
        "accumulation_steps": passes if (passes := settings.accumulation_steps) > 1 else None,
        "lora_rank": settings.lora_rank,
        "lr": lr,
    }


def plan(
    site: Site,
    strategies: list[str],
    world_sizes: list[int],
    backends: list[str],
    links: list[str],
    rates: list[float],
    seeds: range,
    settings: Settings,
    baseline: bool = True,
    cluster: Cluster | None = None,
    built: tuple[Task, str] | None = None,
) -> list[Case]:
    """The product of the lists, with the baseline first. `built` is from `build_task`."""
    networks = clusters.listed(cluster or Cluster(), links)
    world_sizes = site.world_sizes(world_sizes)
    clusters.check_sizes(networks, world_sizes, warns=site.is_leader)
    texts = [choices.BASELINE] * baseline + (strategies or list(DEFAULT_STRATEGIES))
    aimed = choices.aim(texts, world_sizes, None, "avg")
    for recipe, _, skip in aimed:
        if skip is not None:
            raise InputError(f"{recipe} cannot train: {skip}")
    choices.require_few(world_sizes, backends, networks, aimed, rates or [None], seeds)
    recipes = [each[0] for each in aimed]
    task, digest = built or build_task(settings, seeds[0])
    named = dict(unwrap(task.model).named_parameters())
    about = describe(task, digest, settings, max(world_sizes))
    choices.require_names(recipes, max(world_sizes), settings.task, list(named))
    lrs = [optimizers.default_lr(task, recipe.preview(), about["lr"]) for recipe in recipes]
    model_bytes = sum(parameter.nbytes for parameter in named.values())
    cases = {}
    for recipe, _, _ in aimed if site.is_leader else ():
        if (needed := choices.steps_to_settle(recipe.preview())) > about["steps"]:
            warnings.warn(
                f"{recipe} takes {needed:,} steps to end its warm-up and one period, and a run "
                f"has only {about['steps']:,}: raise --steps, or lower warmup or period",
                stacklevel=1,
            )
    here = site.ranks_here(max(world_sizes))
    copies = _COPIES if settings.device == "cpu" else 1
    needed = here * copies * model_bytes
    capacity.require(about["model"], here, needed, "use fewer ranks or a smaller model")
    for world_size, asked, network, ((recipe, target, _), default_lr) in product(
        world_sizes, backends, networks, zip(aimed, lrs, strict=True)
    ):
        backend = site.backend(asked, settings.device, world_size, network)
        threads = site.threads(settings.threads, world_size)
        cores = threads, threads > site.cores_per_rank(world_size)
        for lr, seed in product(rates or [default_lr], seeds):
            on = network and emulation.on_backend(replace(network, seed=seed), backend)
            case = Case(recipe, target, world_size, backend, lr, seed, settings, about, on, *cores)
            cases[json.dumps(case.identity(), sort_keys=True)] = case
    return list(cases.values())
