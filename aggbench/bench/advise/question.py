"""What `advise` was asked, with the defaults filled in and all that is wrong refused at once."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch

from aggbench.analysis.rows import ITEM_BYTES
from aggbench.bench import choices
from aggbench.bench.advise.step_time import StepTimer
from aggbench.bench.site import Site
from aggbench.bench.train import cases, evaluation
from aggbench.bench.train.task import Task
from aggbench.bench.workloads import Workload
from aggbench.errors import InputError
from aggbench.launcher import job, resources
from aggbench.network import Cluster, Link
from aggbench.packing.model import unwrap

_NO_DELAY = Link(1e12)
# The elements on which the steps of all the candidates can be timed, for each second of budget.
_ELEMENTS_PER_S, _FEWEST_ELEMENTS, _MOST_ELEMENTS = 40_000, 2_000_000, 50_000_000


def _workload(
    task: Task, name: str, model: str | None, sample: float | None, budget_s: float
) -> Workload:
    """What steps are timed on: the `--model`, or else layers with the shapes of the task's."""
    named = unwrap(task.model).named_parameters()
    shapes = {key: tuple(p.shape) for key, p in named if p.requires_grad and p.numel()}
    whole = Workload.of_model(model) if model else Workload.of_shapes(name, shapes)
    affordable = min(_MOST_ELEMENTS, max(_FEWEST_ELEMENTS, _ELEMENTS_PER_S * budget_s))
    share = sample or float(f"{affordable / whole.elements:.2g}")
    if share >= 1:
        return whole
    return Workload.of_model(model, share) if model else Workload.of_shapes(name, shapes, share)


def _world_size(cluster: Cluster) -> int:
    hosts = max([2 if cluster.between else 1, *(curve.layout.hosts for curve in cluster.curves)])
    return min(2**16, max(2, hosts * cluster.ranks_per_host))


@dataclass(frozen=True)
class Question:
    """The user's cluster and model, and how to train here.

    Attributes:
        hosts_here, ranks_per_host_here: how the ranks that train here are grouped.
        built: the task, and a hash of its data.
        about: the keys of the result file that describe the task.
    """

    world_size: int
    cluster: Cluster
    workload: Workload
    step_time_s: float | None
    gpu_bytes_per_s: float | None
    framework: str
    strategies: list[str]
    target_loss: float | None
    budget_s: float
    seed: int
    task_settings: cases.Settings
    built: tuple[Task, str]
    about: dict[str, Any]
    hosts_here: int
    ranks_per_host_here: int
    timeout_s: float | None

    @classmethod
    def of(
        cls,
        cluster: Cluster,
        gpu_bytes_per_s: float | None,
        *,
        world_size: int | None,
        train_world_size: int | None,
        model: str | None,
        sample: float | None,
        step_time_s: float | None,
        device: str | None,
        framework: str | None,
        **rest: Any,
    ) -> "Question":
        """From the command's options."""
        if (found := job.find()) and found.world_size > 1:
            raise InputError(
                f"advise starts its own ranks on one machine: run it without {found.launcher}, "
                "and give it as --network what aggbench probe --output saves on the cluster"
            )
        world_size = world_size or _world_size(cluster)
        cluster.require_joins(world_size)
        has_gpu = device == "cuda" and torch.cuda.is_available()
        if step_time_s is None and (model or (gpu_bytes_per_s and not has_gpu)):
            why = f"{model} is not trained here" if model else "there is no GPU here"
            raise InputError(f"{why}: give its forward and backward pass as --step-time")
        if model and rest["lora_rank"]:
            raise InputError(
                f"--lora-rank is for the task, so all of {model} would count: make --model a "
                "factory that applies peft"
            )
        per_host = min(world_size, cluster.ranks_per_host)
        if framework == "fsdp" and (not 1 < per_host < world_size or world_size % per_host):
            raise InputError(
                "for fsdp, each host shards a replica: give --ranks-per-host, and a multiple of "
                "it as --world-size. For one replica in all, see aggbench run --shards all"
            )
        if gpu_bytes_per_s and not cluster.is_transport_given:
            cluster = replace(cluster, transport="nccl")

        most = train_world_size or max(
            2, torch.cuda.device_count() if has_gpu else int(resources.local_cores_per_rank(1))
        )
        hosts = min(most, -(-world_size // per_host))
        per_host = max(1, min(per_host, min(most, world_size) // hosts))
        known = {field.name for field in fields(cases.Settings)} - {"timeout_s"}
        settings = cases.Settings(**{key: rest.pop(key) for key in known & rest.keys()})
        settings = replace(settings, device="cuda" if has_gpu else "cpu")
        strategies = list(rest.pop("strategies"))
        aimed = choices.aim(strategies, [hosts * per_host], None, "avg")
        recipes = [recipe for recipe, _, _ in aimed]
        for recipe, _, skip in aimed:
            if skip is not None:
                raise InputError(f"{recipe} cannot train: {skip}")

        task, digest = cases.build_task(settings, rest["seed"])
        about = cases.describe(task, digest, settings, hosts * per_host)
        workload = _workload(task, about["model"], model, sample, rest["budget_s"])
        names = list(dict(unwrap(task.model).named_parameters()))
        choices.require_names(recipes, hosts * per_host, settings.task, names)
        sampled = ", whose sample has no names (see --sample 1)" * bool(workload.sample)
        choices.require_names(recipes, hosts * per_host, workload.name + sampled, workload.names)
        return cls(
            world_size=world_size,
            cluster=cluster,
            workload=workload,
            step_time_s=step_time_s,
            gpu_bytes_per_s=gpu_bytes_per_s,
            framework=framework or ("trainer" if settings.task.startswith("hf:") else "ddp"),
            strategies=strategies,
            task_settings=settings,
            built=(task, digest),
            about=about,
            hosts_here=hosts,
            ranks_per_host_here=per_host,
            **rest,
        )

    @property
    def ranks_here(self) -> int:
        return self.hosts_here * self.ranks_per_host_here

    @property
    def _timer(self) -> StepTimer:
        threads, batch_size = Site().threads(None, self.ranks_here), self.about["batch_size"]
        return StepTimer(self.built[0], self.task_settings, batch_size, threads, self.budget_s / 5)

    @cached_property
    def passes_here_s(self) -> float:
        """A step of the task on one of the ranks here, with no aggregation."""
        return self._timer.passes_s()

    @cached_property
    def step_here_s(self) -> float:
        """That, with a step's share of the evaluations, which can be most of a short run."""
        steps = self.about["steps"]
        everything = evaluation.validation_batches(self.built[0], self.about["batch_size"])
        count = len(evaluation.evaluation_steps(steps)) * math.ceil(
            len(everything) / self.ranks_here
        )
        return self.passes_here_s + count * self._timer.validation_s(everything[0]) / steps

    @cached_property
    def settings(self) -> cases.Settings:
        """With a timeout that a hang cannot spend the budget on, and a slow step does not reach."""
        usual_s = min(120, max(5, self.budget_s / 20))
        timeout_s = self.timeout_s or max(usual_s, 10 * self.ranks_here * self.passes_here_s)
        return replace(self.task_settings, timeout_s=timeout_s)

    @property
    def cluster_here(self) -> Cluster:
        """Ranks count as hosts of one only if a link joins them, so they get a very fast one."""
        is_needed = self.cluster.ranks_per_host > 1 or any(
            "hierarchical" in s.lower() for s in self.strategies
        )
        link = _NO_DELAY if is_needed and self.ranks_per_host_here == 1 else None
        return Cluster(link, self.ranks_per_host_here)

    @property
    def has_two_levels(self) -> bool:
        return 1 < self.cluster.ranks_per_host < self.world_size

    def to_json(self) -> dict[str, Any]:
        """The start of the result file's `advice`."""
        return {
            "world_size": self.world_size,
            "cluster": self.cluster.to_json(),
            "framework": self.framework,
            "model": self.workload.name,
            "model_bytes": self.workload.elements * ITEM_BYTES[self.about["dtype"]],
            "step_time_s": self.step_time_s,
            "passes_s": self.step_time_s or self.passes_here_s,
            "gpu_bytes_per_s": self.gpu_bytes_per_s,
            "accumulation_steps": self.task_settings.accumulation_steps,
            "budget_s": self.budget_s,
        }
