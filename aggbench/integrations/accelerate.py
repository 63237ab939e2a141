"""A strategy in a training loop that is written with Hugging Face's Accelerate."""

import itertools
import os
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from aggbench import comm, training
from aggbench.aggregators.base import Aggregation
from aggbench.errors import InputError
from aggbench.integrations import checkpoint, extras
from aggbench.integrations.replica import Replica, require_unsharded
from aggbench.packing.model import unwrap
from aggbench.training.ownership import parameters_of

extras.require("accelerate", "accelerate")

from accelerate import Accelerator  # noqa: E402

from aggbench.integrations.accelerator_ddp import on_group, require_ddp  # noqa: E402

__all__ = ["averaged_weights", "prepare"]

_LOG_EVERY = 50
_strategies = WeakKeyDictionary[Accelerator, list[Aggregation]]()
_replicas = WeakValueDictionary[int, Replica]()  # By the id of the model, which each keeps alive.


class _StateHooks:
    """Adds each rank's file to `save_state` and `load_state`."""

    def __init__(
        self, accelerator: Accelerator, replica: Replica, optimizers: Sequence[Optimizer]
    ) -> None:
        self._replica, self._optimizers = replica, optimizers
        earlier = _strategies.setdefault(accelerator, [])
        self._name = checkpoint.file_name(comm.rank(), len(earlier))
        earlier.append(replica.agg)
        self._loading: Path | None = None
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._note_folder)
        # Accelerate's hook runs before it loads rank 0's weights and optimizer, and this one after.
        optimizers[-1].register_load_state_dict_post_hook(self._load)

    def _save(self, models: object, weights: object, folder: str) -> None:
        torch.save(checkpoint.contents(self._replica, self._optimizers), Path(folder, self._name))

    def _note_folder(self, models: object, folder: str) -> None:
        self._loading = Path(folder, self._name)

    def _load(self, optimizer: Optimizer) -> None:
        path, self._loading = self._loading, None
        if path is not None:
            checkpoint.resume(self._replica, self._optimizers, str(path))


def _warn_of_other_optimizers(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Their state differs between ranks, and `load_state` would give rank 0's to all."""
    given = {id(parameter) for each in optimizers for parameter in parameters_of(each)}
    others = (n for n, p in model.named_parameters() if p.requires_grad and id(p) not in given)
    if name := next(others, None):
        warnings.warn(
            f"no optimizer given to prepare has {name!r}: freeze it, or pass a list of all the "
            "model's optimizers so that each rank's state of them is saved",
            stacklevel=3,
        )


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
    optimizer: Optimizer | Sequence[Optimizer],
    spec: Aggregation | str,
    *,
    target: str | None = None,
    bucket_mb: float | None = None,
    record: str | os.PathLike[str] | None = None,
) -> tuple[nn.Module, Any]:
    """Prepare a model and its optimizer with a strategy, in place of `accelerator.prepare`.

    Call it on all ranks, once for each model. Data loaders and schedulers still go through
    `accelerator.prepare`. Under a strategy for weights the model may not be in DDP, so use
    `accelerator.unwrap_model(model)` rather than `model.module`.

    All ranks must call `save_state` and `load_state`. In the checkpoint's folder, rank 1 adds
    `aggregation_rank_1.pt`, and for a second model `aggregation_1_rank_1.pt`.

    Args:
        accelerator: the `Accelerator`. On CPUs, make it with `cpu=True`.
        model: a model that has not been prepared.
        optimizer: the model's optimizer, or a list of them, such as Muon and AdamW. Weights are
            aggregated after each step of the last.
        spec: a strategy, or its spec. To reach the strategy later, pass the object.
        target: `"grads"` or `"weights"`. By default, gossip and periodic strategies take weights.
        bucket_mb: the strategy's buckets. By default 25 MiB of gradients, or all the weights.
        record: a file for `training.record`, whose figures also go to `accelerator.log` every 50
            steps. Evaluations and checkpoints count as part of a step, and step numbers start anew
            after a resume. For `paused` and your own `log`, call `training.record` yourself.

    Returns:
        The prepared model, and the prepared optimizer or a list of them.

    Examples:
        In a single process, as here, it warns and trains without the strategy.

        >>> import torch
        >>> from accelerate import Accelerator
        >>> from aggbench.integrations.accelerate import prepare
        >>> accelerator, model = Accelerator(cpu=True), torch.nn.Linear(2, 1)
        >>> adam = torch.optim.AdamW(model.parameters())
        >>> model, optimizer = prepare(accelerator, model, adam, "diloco:period=32")
        >>> accelerator.backward(model(torch.ones(2)).sum())
        >>> optimizer.step()
        >>> accelerator.unwrap_model(model).weight.grad
        tensor([[1., 1.]])
    """
    given = [*optimizer] if isinstance(optimizer, list | tuple) and optimizer else [optimizer]
    if not isinstance(model, nn.Module) or not all(isinstance(each, Optimizer) for each in given):
        raise TypeError(
            "expected the accelerator, a model, its optimizer and a spec, but got "
            f"{type(model).__name__} and {type(optimizer).__name__} after the accelerator"
        )
    if id(unwrap(model)) in _replicas:
        raise InputError("this model has a strategy already: call prepare once for each model")
    require_ddp(accelerator, "Accelerator(cpu=True)")
    require_unsharded(model)
    replica = Replica(spec, target, bucket_mb)
    if any(replica.agg is other for other in _strategies.get(accelerator, ())):
        raise InputError("another model has this strategy: give each its own, or the spec")
    if replica.needs_ddp():
        options = accelerator.ddp_handler
        accelerator.ddp_handler = on_group(options, replica.host_group())
        try:
            model, *prepared = accelerator.prepare(model, *given)
        finally:
            accelerator.ddp_handler = options
    else:
        # In spite of its name, this leaves out DDP and nothing else.
        model = accelerator.prepare_model(model, evaluation_mode=True)
        prepared = [*map(accelerator.prepare, given)]
    replica.start(model, accelerator.scaler)
    # The optimizer within steps only once a whole batch has been accumulated.
    within = [each.optimizer for each in prepared]
    within[-1].register_step_post_hook(lambda *_: replica.after_step(*within))
    if replica.is_started and replica.target == "weights":
        _warn_of_other_optimizers(model, within)
    if replica.is_started:
        _StateHooks(accelerator, replica, within)
        _replicas[id(unwrap(model))] = replica
    if record is not None:
        _record(accelerator, model, prepared[-1], record)
    return model, prepared[0] if isinstance(optimizer, Optimizer) else prepared


def averaged_weights(model: nn.Module) -> AbstractContextManager[None]:
    """Give a model the ranks' mean weights for a `with` block, to evaluate or to save it.

    All ranks enter the block, and each gets its own weights back at the end. Outside it, each rank
    evaluates its own weights and rank 0's are saved. Under a strategy for gradients the ranks agree
    anyway, and it does nothing.

    Args:
        model: a model that `prepare` returned.

    Returns:
        The context manager.

    Examples:
        >>> import os, torch
        >>> from accelerate import Accelerator
        >>> from aggbench.integrations.accelerate import averaged_weights, prepare
        >>> accelerator, model = Accelerator(cpu=True), torch.nn.Linear(2, 1)
        >>> model, _ = prepare(accelerator, model, torch.optim.AdamW(model.parameters()), "diloco")
        >>> with averaged_weights(model):
        ...     accelerator.save_model(model, "final")
        >>> os.listdir("final")
        ['model.safetensors']
    """
    if comm.world_size() == 1:
        return nullcontext()
    if (replica := _replicas.get(id(unwrap(model)))) is None:
        raise InputError("this model has no strategy: pass the one that prepare returned")
    return replica.averaged()
