"""A strategy in a training loop that is written with Hugging Face's Accelerate."""

import itertools
import os
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from aggbench import comm, training
from aggbench.aggregators.base import Aggregation
from aggbench.errors import InputError
from aggbench.integrations import checkpoint, extras
from aggbench.integrations.replica import FOR_FSDP, Replica, require_unsharded
from aggbench.launcher import job
from aggbench.packing.model import unwrap

extras.require("accelerate", "accelerate")

from accelerate import Accelerator, DDPCommunicationHookType, DistributedType  # noqa: E402
from accelerate.utils import DistributedDataParallelKwargs  # noqa: E402

__all__ = ["averaged_weights", "prepare"]

_LOG_EVERY = 50
_models_so_far = WeakKeyDictionary[Accelerator, int]()
_replicas = WeakValueDictionary[int, Replica]()  # By the id of the model, which each keeps alive.


def require_ddp(accelerator: Accelerator, on_cpus: str) -> None:
    """Refuse a set-up in which the accelerator would not use plain DDP.

    `on_cpus` is the argument that makes it join the other processes where there is no GPU.
    """
    kind, layout = accelerator.distributed_type, accelerator.parallelism_config
    if kind == DistributedType.NO:
        if comm.world_size() > 1 or ((found := job.find()) and found.world_size > 1):
            raise InputError(f"each process would train alone: on CPUs, pass {on_cpus}")
    elif not kind.value.startswith("MULTI_") or (layout and layout.non_data_parallel_size > 1):
        name = "parallelism_config" if kind.value.startswith("MULTI_") else kind.value
        raise InputError(
            f"the integrations replace DDP, and this run uses {name}: turn that off, or " + FOR_FSDP
        )
    options = accelerator.ddp_handler
    if options is not None and options.comm_hook != DDPCommunicationHookType.NO:
        raise InputError("the strategy takes the place of DDP's comm_hook: leave that out")


def on_group(options: DistributedDataParallelKwargs | None, group: dist.ProcessGroup | None) -> Any:
    """Accelerate's options for DDP with a process group added, for which they have no field."""

    class OnGroup(DistributedDataParallelKwargs):
        def to_kwargs(self) -> dict[str, Any]:
            return {**super().to_kwargs(), "process_group": group}

    return options if group is None else OnGroup(**vars(options) if options else {})


class _StateHooks:
    """Adds each rank's file to `save_state` and `load_state`."""

    def __init__(self, accelerator: Accelerator, replica: Replica, optimizer: Optimizer) -> None:
        self._replica, self._optimizer = replica, optimizer
        index = _models_so_far[accelerator] = _models_so_far.get(accelerator, -1) + 1
        self._name = checkpoint.file_name(comm.rank(), index)
        self._loading: Path | None = None
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._note_folder)
        # Accelerate's hook runs before it loads rank 0's weights and optimizer, and this one after.
        optimizer.register_load_state_dict_post_hook(self._load)

    def _save(self, models: object, weights: object, folder: str) -> None:
        torch.save(checkpoint.contents(self._replica, [self._optimizer]), Path(folder, self._name))

    def _note_folder(self, models: object, folder: str) -> None:
        self._loading = Path(folder, self._name)

    def _load(self, optimizer: Optimizer) -> None:
        path, self._loading = self._loading, None
        if path is not None:
            checkpoint.resume(self._replica, [optimizer], str(path))


def _record(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, path: str | os.PathLike[str]
) -> None:
    """The loss is whatever `accelerator.backward` is given."""
    steps, backward = itertools.count(_LOG_EVERY, _LOG_EVERY), accelerator.backward

    def log(metrics: dict[str, float]) -> None:
        accelerator.log(metrics, step=next(steps))

    recorder = training.record(path, model, optimizer, log=log, log_every=_LOG_EVERY)

    @wraps(backward)
    def wrapper(loss: torch.Tensor, **options: Any) -> Any:
        if loss.numel() == 1:
            recorder.add_loss(loss)
        return backward(loss, **options)

    accelerator.backward = wrapper


def prepare(
    accelerator: Accelerator,
    model: nn.Module,
    optimizer: Optimizer,
    spec: Aggregation | str,
    *,
    target: str | None = None,
    bucket_mb: float | None = None,
    record: str | os.PathLike[str] | None = None,
) -> tuple[nn.Module, Any]:
    """Use this in place of `accelerator.prepare(model, optimizer)`, on all ranks.

    Data loaders and schedulers still go through `accelerator.prepare`.

    Args:
        spec: a strategy, or its spec.
        target: `"grads"` or `"weights"`; by default, what the strategy is made for.
        bucket_mb: the strategy's buckets. By default 25 MiB of gradients, or all the weights.
        record: a file for `training.record`, whose figures also go to `accelerator.log`.

    Returns:
        The prepared model and optimizer.
    """
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
        raise TypeError(
            "expected the accelerator, a model, its optimizer and a spec, but got "
            f"{type(model).__name__} and {type(optimizer).__name__} after the accelerator"
        )
    if id(unwrap(model)) in _replicas:
        raise InputError("this model has a strategy already: call prepare once for each model")
    require_ddp(accelerator, "Accelerator(cpu=True)")
    require_unsharded(model)
    replica = Replica(spec, target, bucket_mb)
    if replica.needs_ddp():
        options = accelerator.ddp_handler
        accelerator.ddp_handler = on_group(options, replica.host_group())
        model, prepared = accelerator.prepare(model, optimizer)
        accelerator.ddp_handler = options
    else:
        # In spite of its name, this leaves out DDP and nothing else.
        model = accelerator.prepare_model(model, evaluation_mode=True)
        prepared = accelerator.prepare(optimizer)
    replica.start(model, accelerator.scaler)
    # The optimizer within steps only once a whole batch has been accumulated.
    prepared.optimizer.register_step_post_hook(lambda stepped, *_: replica.after_step(stepped))
    if replica.is_started:
        _StateHooks(accelerator, replica, prepared.optimizer)
        _replicas[id(unwrap(model))] = replica
    if record is not None:
        _record(accelerator, model, prepared, record)
    return model, prepared


def averaged_weights(model: nn.Module) -> AbstractContextManager[None]:
    """A block in which the model has the ranks' mean weights, to evaluate or to save it.

    All ranks enter it, and each gets its own weights back at the end. Under a strategy for
    gradients the ranks agree anyway, and it does nothing.

    Example:
        with averaged_weights(model):
            accelerator.save_model(model, "final")
    """
    if comm.world_size() == 1:
        return nullcontext()
    if (replica := _replicas.get(id(unwrap(model)))) is None:
        raise InputError("this model has no strategy: pass the one that prepare returned")
    return replica.averaged()
