"""`attach` for FSDP2: a strategy between the replicas of a model, or in its reduce-scatter."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aggbench import torch_private
from aggbench.aggregators import observer, overrides
from aggbench.aggregators.allreduce import AllReduceAggregation
from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.compression.compressed import CompressedAggregation
from aggbench.backend.default_group import resolve
from aggbench.codecs import CodecState
from aggbench.errors import InputError
from aggbench.exchanges import AllGather, AllReduce, Sharded, scatter
from aggbench.feedback import Feedback
from aggbench.packing import dtensors
from aggbench.training.replica_hook import ReplicaHook

_WAY = "aggbench.training.attach(model, strategy)"
_SUMMING = AllGather, AllReduce, Sharded
# By model, where it has a strategy.
_attached = WeakKeyDictionary[nn.Module, set[str]]()


def attach(model: nn.Module, agg: Aggregation, bucket_mb: float, scaler: Any) -> None:
    """Choose the strategy's place by its ranks: those of other replicas, or the mesh's own."""
    modules = dtensors.fsdp_modules(model)
    if modules[0] is not model:
        raise InputError(
            "only parts of this model are sharded: call fully_shard on the whole model last, and "
            "pass that to attach"
        )
    parameters = dtensors.named_parameters(model).values()
    members = sorted(dist.get_process_group_ranks(resolve(agg.group)))
    is_the_mesh = len(members) > 1 and all(
        mesh.ndim == 1 and dtensors.ranks_of(mesh) == members
        for mesh in dtensors.meshes(parameters)
    )
    place = "in its reduce-scatter" if is_the_mesh else "between its replicas"
    if place in _attached.setdefault(model, set()):
        raise InputError(f"this model already has a strategy {place}: call attach once")
    if not is_the_mesh:
        dtensors.require_replicas(parameters, agg.group, _WAY)
        ReplicaHook(model, agg, bucket_mb, scaler)
    elif compressed := reduce_scatter_of(model, agg):
        for module in modules:
            module.set_custom_reduce_scatter(compressed)
    _attached[model].add(place)


def reduce_scatter_of(model: nn.Module, agg: Aggregation) -> "_ReduceScatter | None":
    """What replaces FSDP2's own, or None for `allreduce`, which that is. Others are refused."""
    if overrides.nearest(agg, "_agg", "_agg_bucket")[0] is AllReduceAggregation:
        return None
    if problem := why_no_reduce_scatter(agg):
        raise InputError(
            f"this model is sharded across all the strategy's ranks, and {problem}. Use bf16, "
            "fp16, fp8, qsgd or eden with no error feedback, which compress the reduce-scatter. Or "
            "shard within a replica, and aggregate between replicas:"
            f"{dtensors.REPLICA_LINES.format(_WAY)}"
        )
    return _ReduceScatter(model, agg)


def why_no_reduce_scatter(agg: Any) -> str | None:
    """Why a strategy cannot serve a model that is sharded across all its ranks, if it cannot."""
    owner = overrides.nearest(agg, "_agg", "_agg_bucket")[0]
    if owner is AllReduceAggregation:
        return None
    is_usual = owner is CompressedAggregation and type(agg._agg_exchange) in _SUMMING
    is_usual = is_usual and getattr(agg._agg_exchange, "average", "all") == "all"
    if not (is_usual and scatter.suits(agg.codec)):
        return f"{type(agg).__name__} cannot encode a shard at a time"
    if type(agg._agg_feedback) is not Feedback:
        return "error feedback would keep a residual as large as the whole model on each"
    return None


class _ReduceScatter:
    """What `set_custom_reduce_scatter` takes. Each use is one call of the strategy."""

    def __init__(self, model: nn.Module, agg: Any) -> None:
        self._model, self._agg = model, agg

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        agg = self._agg
        reduce_scatter_of(self._model, agg)  # Which raises if its parts have been changed since.
        state = agg._agg_driver.state_for(agg, self._model, "grads")
        if input_tensor.numel():
            seeds = CodecState(step=state.steps)
            seeds._rank = dist.get_rank()  # Not the group's, or all replicas would round alike.
            with observer.aggregating(agg, self._model):
                total = scatter.reduce_scatter(output_tensor, input_tensor, agg.codec, seeds, group)
            scale = 1 / group.size() if op == dist.ReduceOp.AVG else torch_private.factor_of(op)
            torch.mul(total, scale, out=output_tensor)
        state.calls, state.steps, state.step_matters = state.calls + 1, state.steps + 1, True
