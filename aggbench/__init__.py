"""Aggregate PyTorch gradients and weights across processes, and measure which strategy wins.

What is public is what this module and those in `_MODULES` list in `__all__`. All else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from aggbench import codecs as codecs
    from aggbench import comm as comm
    from aggbench import errors as errors
    from aggbench import exchanges as exchanges
    from aggbench import feedback as feedback
    from aggbench import integrations as integrations
    from aggbench import kernels as kernels
    from aggbench import stats as stats
    from aggbench import topology as topology
    from aggbench import training as training
    from aggbench.aggregators.allreduce import AllReduceAggregation as AllReduceAggregation
    from aggbench.aggregators.anchor import Anchor as Anchor
    from aggbench.aggregators.base import Aggregation as Aggregation
    from aggbench.aggregators.bucket import Bucket as Bucket
    from aggbench.aggregators.compression.compressed import (
        CompressedAggregation as CompressedAggregation,
    )
    from aggbench.aggregators.compression.powersgd import PowerAggregation as PowerAggregation
    from aggbench.aggregators.compression.topk import SparsifiedAggregation as SparsifiedAggregation
    from aggbench.aggregators.decentralized.gossip import (
        DecentralizedAggregation as DecentralizedAggregation,
    )
    from aggbench.aggregators.hierarchical import (
        HierarchicalAggregation as HierarchicalAggregation,
    )
    from aggbench.aggregators.hosts import Hosts as Hosts
    from aggbench.aggregators.ops import ALLREDUCE_AGGREGATION_OPS as ALLREDUCE_AGGREGATION_OPS
    from aggbench.aggregators.ops import AVG_CUSTOM as AVG_CUSTOM
    from aggbench.aggregators.ops import AVG_WORLD as AVG_WORLD
    from aggbench.aggregators.partition import PartitionAggregation as PartitionAggregation
    from aggbench.aggregators.periodic.diloco import DiLoCoAggregation as DiLoCoAggregation
    from aggbench.aggregators.registry import create as create
    from aggbench.aggregators.registry import create_child as create_child
    from aggbench.aggregators.registry import create_codec as create_codec
    from aggbench.aggregators.registry import register as register
    from aggbench.bench.train.task import Task as Task
    from aggbench.codecs.base import Codec as Codec
    from aggbench.launcher.local import launch as launch
    from aggbench.launcher.rendezvous import init as init
    from aggbench.packing.flat import pack_tensors as pack_tensors
    from aggbench.packing.flat import unpack_tensors as unpack_tensors

# Each name is imported on first use, so that `aggbench --help` does not wait for torch.
_HOMES = {
    "ALLREDUCE_AGGREGATION_OPS": "aggregators.ops",
    "AVG_CUSTOM": "aggregators.ops",
    "AVG_WORLD": "aggregators.ops",
    "Aggregation": "aggregators.base",
    "AllReduceAggregation": "aggregators.allreduce",
    "Anchor": "aggregators.anchor",
    "Bucket": "aggregators.bucket",
    "Codec": "codecs.base",
    "CompressedAggregation": "aggregators.compression.compressed",
    "DecentralizedAggregation": "aggregators.decentralized.gossip",
    "DiLoCoAggregation": "aggregators.periodic.diloco",
    "HierarchicalAggregation": "aggregators.hierarchical",
    "Hosts": "aggregators.hosts",
    "PartitionAggregation": "aggregators.partition",
    "PowerAggregation": "aggregators.compression.powersgd",
    "SparsifiedAggregation": "aggregators.compression.topk",
    "Task": "bench.train.task",
    "create": "aggregators.registry",
    "create_child": "aggregators.registry",
    "create_codec": "aggregators.registry",
    "init": "launcher.rendezvous",
    "launch": "launcher.local",
    "pack_tensors": "packing.flat",
    "register": "aggregators.registry",
    "unpack_tensors": "packing.flat",
}
_MODULES = (
    *("comm", "integrations", "stats", "testing", "topology", "training"),
    *("codecs", "errors", "exchanges", "feedback", "kernels"),  # The parts of strategies.
)

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"aggbench.{name}")
    if name in _HOMES:
        return getattr(import_module(f"aggbench.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'aggbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_MODULES, "__version__"]
