"""The keys of a result that say what is being trained, where, and with which strategy."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from aggbench import comm, specs
from aggbench.aggregators import registry
from aggbench.aggregators.base import Aggregation
from aggbench.analysis.results import cluster_keys
from aggbench.backend import default_group, emulation
from aggbench.packing import dtensors
from aggbench.packing.model import unwrap


def trained_parameters(model: nn.Module) -> list[Tensor]:
    return [p for p in dtensors.named_parameters(model).values() if p.requires_grad]


def of_setting(model: nn.Module, hosts: list[int]) -> dict[str, Any]:
    """Only parameters that are trained count, as under LoRA."""
    bare = unwrap(model)
    trained = trained_parameters(bare)
    elements = Counter[torch.dtype]()
    for parameter in trained:
        elements[parameter.dtype.to_real()] += parameter.numel() * (1 + parameter.is_complex())
    cluster = emulation.active.cluster if emulation.active else None
    shards = max((mesh.size() for mesh in dtensors.meshes(trained)), default=1)
    return {
        "model": type(bare).__name__.removeprefix("FSDP" * (shards > 1)),
        "layout": "packed",
        "op": "avg",
        "world_size": comm.world_size(),
        "hosts": 1 if cluster else len({*hosts}),
        "ranks_per_host": hosts.count(0),
        "shards": shards if shards > 1 else None,
        "device": trained[0].device.type,
        "backend": default_group.backend_of() if default_group.exists() else "none",
        "dtype": str(elements.most_common(1)[0][0]).removeprefix("torch."),
        **cluster_keys(cluster),
        "emulated": cluster is not None,
        "threads": torch.get_num_threads(),
        "tensors": len(trained),
        "elements": elements.total(),
    }


def _named(name: str, spec: str, options: dict[str, Any]) -> dict[str, Any]:
    return {"strategy": name, "options": options, "spec": spec, "target": "grads"}


def of_no_strategy(hook: str | None, is_sharded: bool) -> dict[str, Any]:
    """DDP and FSDP2 average exactly, unless DDP has a hook. `hook` is None without DDP."""
    if hook:
        return _named(hook, f"DDP with {hook}", {})
    if hook is not None or is_sharded:
        spec = "stock FSDP2" if hook is None else "stock DDP"
        return _named("allreduce", spec, {}) | {"stock": True}
    return _named("none", "no strategy", {})


def of_strategy(strategy: Aggregation) -> dict[str, Any]:
    """One that no spec has made is known by its class, and the options that it keeps by name."""
    driver = strategy._agg_driver
    if (recipe := driver.recipe) is not None:
        found = _named(recipe.name, str(recipe), recipe.recorded_as_json())
    else:
        name = type(strategy).__name__
        name = next((k for k, v in registry.BUILT_IN.items() if v.endswith(f":{name}")), name)
        keys = registry.Recipe(name, type(strategy), {}).defaults()
        kept = {key: getattr(strategy, key) for key in keys if hasattr(strategy, key)}
        options = {key: registry.as_json(value) for key, value in kept.items()}
        found = _named(name, specs.compose(name, options), options)
    target = "weights" if "weights" in driver.owners or strategy.target == "weights" else "grads"
    claims = sorted(registry.claims_of(strategy))
    return found | {"target": target, "delay": driver.states[target].delay, "claims": claims}
