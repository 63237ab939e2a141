"""What the three integrations share: one rank's copy of a model, under a strategy."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from aggbench import comm
from aggbench.aggregators import children, driver, ops, registry, schedule, workers
from aggbench.aggregators.agreement import signature
from aggbench.aggregators.base import Aggregation
from aggbench.errors import InputError, choose, number_in
from aggbench.integrations.averaging import WeightAverager, saved_tensors
from aggbench.packing.model import unwrap
from aggbench.training import hook
from aggbench.training.ownership import parameters_of, require_in_model
from aggbench.training.start import CommonStart

FOR_FSDP = "for FSDP2, use aggbench.training.attach or AggregatingOptimizer in a loop of your own"


def require_unsharded(model: nn.Module) -> None:
    """Ask before the framework wraps the model in DDP, which fails obscurely on a sharded one."""
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise InputError(f"the integrations replace DDP, and this model is sharded: {FOR_FSDP}")


def find_ddp(wrapped: nn.Module) -> DistributedDataParallel | None:
    """It may be inside the module that `torch.compile` returns."""
    return next((m for m in wrapped.modules() if isinstance(m, DistributedDataParallel)), None)


class Replica:
    """Aggregates gradients in DDP's hook, or weights after each step of an optimizer.

    For weights, DDP is on the `host_group` if there is one. Otherwise a framework leaves it out if
    it can, which saves a copy of the gradients, and if not it stays in `no_sync`.

    Attributes:
        averager: there is one once `start` has been called, if the ranks' weights may differ.
    """

    def __init__(
        self, spec: Aggregation | str, target: str | None, bucket_mb: float | None
    ) -> None:
        self.agg = agg = registry.create(spec)
        name, usual = type(agg).__name__, schedule.usual_target(agg)
        self.target = usual if target is None else choose("target", target, driver.TARGETS)
        self._layout: dict[str, Any] = {}
        if bucket_mb is not None:
            self._layout["bucket_mb"] = number_in("bucket_mb", bucket_mb, "(0, inf)")
        ops.require(name, agg.ops, "avg", None)
        if agg.target not in (None, self.target):
            raise InputError(f"{name} aggregates only {agg.target}: leave out target")
        if self.target == "grads" and not schedule.agrees_in_every_call(agg):
            raise InputError(
                f"{name} does not give all ranks the same gradients in every step: pass "
                'target="weights"'
            )
        self.averager: WeightAverager | None = None
        self._model: nn.Module | None = None
        self._ddp: DistributedDataParallel | None = None
        self._initial: dict[str, Any] | None = None
        # A parameter that was frozen later on still differs between the ranks.
        self._trained: set[int] = set()
        self._no_sync = ExitStack()

    def host_group(self) -> dist.ProcessGroup | None:
        """The group that DDP must be on, if a host's ranks act as one worker. All ranks ask."""
        is_needed = comm.world_size() > 1 and workers.are_hosts(self.agg)
        return workers.GradientMean(self.agg).group() if is_needed else None

    def needs_ddp(self) -> bool:
        """Whether any ranks average gradients. All ranks ask."""
        return (self.target == "grads" and comm.world_size() > 1) or self.host_group() is not None

    @property
    def is_started(self) -> bool:
        """It never is in a single process, which trains as it would without a strategy."""
        return self._model is not None

    def start(self, wrapped: nn.Module, scaler: Any) -> None:
        """Take charge of a model as the framework has wrapped it. All ranks call this."""
        if comm.world_size() == 1:
            warnings.warn(
                "there is one process, so the strategy is not used: start several with torchrun",
                stacklevel=3,
            )
            return
        model = unwrap(wrapped)
        ddp = find_ddp(wrapped)
        if self.averager is not None:
            # The weights may have been set anew since the last run, which DiLoCo's anchor and
            # momentum would then pull on.
            self.reset()
        if model is self._model and ddp is self._ddp:
            return
        self._require_support(ddp, scaler)
        if self._initial is None:
            self._initial = self.agg.state_dict()
        elif model is not self._model:
            self.reset()
        self._model, self._ddp = model, ddp
        self._trained = {id(p) for p in model.parameters() if p.requires_grad}
        if self.target == "grads" and ddp is not None:
            hook.attach(ddp, self.agg, scaler=scaler, **self._layout)
            return
        self.averager = WeightAverager(model)
        self._aggregate = self.agg.agg_model(**self._layout)
        if ddp is None or self.host_group() is not None:
            CommonStart(model, None, ())
        else:
            self._no_sync.close()
            self._no_sync.enter_context(ddp.no_sync())
            ddp.require_forward_param_sync = False  # Or rank 0's buffers replace resumed ones.

    def _require_support(self, ddp: DistributedDataParallel | None, scaler: Any) -> None:
        group = self.agg.group
        if group is not None and dist.get_world_size(group) != comm.world_size():
            raise InputError("the framework trains on all ranks: leave out the strategy's group")
        if self.target == "weights" and scaler is not None and scaler.is_enabled():
            raise InputError(
                "under a strategy for weights, float16's GradScaler would skip steps on some ranks "
                "only: train in bfloat16 or float32, or use a strategy for gradients"
            )
        host = self.host_group()
        if self.needs_ddp() and (ddp is None or host not in (None, ddp.process_group)):
            raise InputError(
                "the framework has prepared this model before, and does not wrap it in the DDP "
                "that the strategy needs: add the strategy to a newly made model"
            )
        if self.target == "weights" and host is None and ddp is not None and ddp.static_graph:
            raise InputError(
                "DDP's static_graph all-reduces gradients, which a strategy for weights must not: "
                "leave it out"
            )

    def after_step(self, *optimizers: Optimizer) -> None:
        """Aggregate the weights, if the strategy is for them."""
        if self._model is None or self.averager is None:
            return
        if self.averager.holds_mean():
            raise InputError("the optimizer has stepped on averaged weights: end that block first")
        if new := [p for each in optimizers for p in parameters_of(each) if self._is_new(p)]:
            require_in_model(new, self._model)
            self._trained.update(map(id, new))
        # A frozen base model, as under LoRA, is never sent and gets no state.
        token = driver.selection.set((self._model, self._trained))
        try:
            self._aggregate(self._model)
        finally:
            driver.selection.reset(token)
        # What is loaded over the mean gives way to this rank's own weights again.
        for each in children.family(self.agg):
            if (trackers := each._agg_driver.trackers) is not None:
                trackers[0].is_paused = self.averager.holds_mean

    def _is_new(self, parameter: Tensor) -> bool:
        return parameter.requires_grad and id(parameter) not in self._trained

    def averaged(self) -> AbstractContextManager[None]:
        """A block in which all ranks have the same weights. All ranks enter it."""
        return nullcontext() if self.averager is None else self.averager.averaged()

    def average(self) -> None:
        """Put the ranks' mean weights in the model until `restore`. All ranks call this."""
        if self.averager is not None:
            self.averager.average()

    def restore(self) -> None:
        """Put this rank's own weights back, if the mean is in the model."""
        if self.averager is not None:
            self.averager.restore()

    def keep_average(self) -> None:
        """End with the ranks' mean weights. All ranks call this."""
        if self.averager is not None:
            self.averager.keep_average()

    def reset(self) -> None:
        """Give the strategy the state that it had before it was first started."""
        assert self._initial is not None
        self.agg.load_state_dict(self._initial)
        if self.averager is not None:
            self.averager.own = None  # They must not replace the weights that are there now.

    def signatures(self, names: Sequence[str] | None = None) -> dict[str, int]:
        """Checksums of the named parameters, by default the trained ones, as they are now."""
        assert self._model is not None
        named = dict(self._model.named_parameters())
        if names is None:
            names = [name for name, parameter in named.items() if id(parameter) in self._trained]
        return {name: signature(named[name]) for name in names if name in named}

    def state_dict(self, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
        """What this rank has and the framework's checkpoint lacks, since that is rank 0's."""
        assert self._model is not None
        state: dict[str, Any] = {"aggregation": self.agg.state_dict()}
        if self.averager is not None:
            own = self.averager.own or {}
            state["optimizers"] = [optimizer.state_dict() for optimizer in optimizers]
            state["weights"] = {
                name: own.get(name, tensor.detach())
                for name, tensor in saved_tensors(self._model).items()
                if id(tensor) in self._trained or not isinstance(tensor, nn.Parameter)
            }
        return state

    def load_state_dict(self, state: dict[str, Any], optimizers: Sequence[Optimizer]) -> None:
        """Take on this rank's state, after the framework has loaded its own checkpoint."""
        assert self._model is not None
        self.agg.load_state_dict(state["aggregation"])
        if self.averager is not None:
            self.averager.own, tensors = None, saved_tensors(self._model)
            for name, value in state["weights"].items():
                tensors[name].data.copy_(value)
                if isinstance(tensors[name], nn.Parameter):
                    self._trained.add(id(tensors[name]))
            for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
                optimizer.load_state_dict(saved)
