"""A strategy under Lightning's `Trainer`."""

import inspect
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from aggbench import training
from aggbench.aggregators.base import Aggregation
from aggbench.errors import InputError
from aggbench.integrations import checkpoint as rank_files
from aggbench.integrations import extras
from aggbench.integrations.replica import Replica, require_unsharded

extras.require("lightning", "lightning")

from lightning.pytorch import Callback, Trainer  # noqa: E402
from lightning.pytorch.strategies import DDPStrategy  # noqa: E402

__all__ = ["AggregationStrategy"]

_REPLACED = (
    *("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper"),
    *("model_averaging_period", "process_group"),
)


class _MeanFirst(Callback):
    """Lightning calls a strategy's hooks after the user's, which must find the mean there.

    A hook that swaps the weights for validation then swaps them back before the strategy does.
    """

    def on_validation_start(self, trainer: Trainer, module: nn.Module) -> None:
        if isinstance(trainer.strategy, AggregationStrategy):
            trainer.strategy.on_validation_start()

    on_train_end = on_validation_start


class AggregationStrategy(DDPStrategy):
    """Lightning's `DDPStrategy`, with an aggbench strategy in place of its all-reduce.

    It is for the package `lightning`, whose classes `pytorch_lightning` does not accept. With
    several optimizers, a `period` counts the steps of all, as `global_step` does.

    Under a strategy for weights, the ranks' mean is what gets validated and saved, and what the
    module holds when training ends. Hooks find it from `on_validation_start` to
    `on_validation_end`, and in `on_train_end`. A checkpoint that is saved after an exception has
    rank 0's weights, since the other ranks may not answer.

    Beside `NAME.ckpt`, rank 1 saves `NAME.ckpt.aggregation_rank_1.pt`. Lightning deletes them
    together; copy them together. In that name `ckpt_` becomes `ckpt-`, or the file would be taken
    for a later checkpoint of a job that SLURM has requeued.

    Args:
        spec: a strategy, or its spec.
        target: `"grads"` or `"weights"`. By default, gossip and periodic strategies take weights.
        bucket_mb: the strategy's buckets. By default 25 MiB of gradients, or all the weights.
        record: a file for `training.record`, whose figures also go to the trainer's loggers.
            Validation is left out.
        **options: those of `DDPStrategy`, such as `find_unused_parameters`.

    Examples:
        >>> import lightning
        >>> from aggbench.integrations.lightning import AggregationStrategy
        >>> strategy = AggregationStrategy("powersgd:rank=4")
        >>> trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy)
        >>> type(trainer.strategy.agg).__name__
        'PowerAggregation'
    """

    def __init__(
        self,
        spec: Aggregation | str,
        *,
        target: str | None = None,
        bucket_mb: float | None = None,
        record: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if given := [name for name in _REPLACED if options.get(name) is not None]:
            raise InputError(f"the strategy takes the place of {given[0]}: leave that out")
        super().__init__(**options)
        of_ddp = inspect.signature(DistributedDataParallel).parameters
        self._ddp_options = {name: options[name] for name in options.keys() & of_ddp.keys()}
        self._make_replica = partial(Replica, spec, target, bucket_mb)
        self._replica = self._make_replica()  # A bad spec is refused before any process starts.
        self._loaded_from, self._record, self._pause = "", record, ExitStack()
        self._recorder: training.Recorder | None = None
        self._signatures: dict[str, int] = {}

    @property
    def agg(self) -> Aggregation:
        """The aggbench strategy that this process trains with. From a spec, `fit` makes it."""
        return self._replica.agg

    def setup(self, trainer: Trainer) -> None:
        others = [each for each in trainer.callbacks if not isinstance(each, _MeanFirst)]
        trainer.callbacks = [_MeanFirst(), *others]
        super().setup(trainer)

    def configure_ddp(self) -> None:
        require_unsharded(self.lightning_module)
        if not self._replica.is_started:
            self._replica = self._make_replica()  # A user's class may need the number of ranks.
        if self._replica.target == "grads":
            super().configure_ddp()
        elif (host := self._replica.host_group()) is not None:
            devices = self.determine_ddp_device_ids()
            self.model: nn.Module = DistributedDataParallel(
                self.model, devices, process_group=host, **self._ddp_options
            )
        self._replica.start(self.model, getattr(self.precision_plugin, "scaler", None))

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, *args, **kwargs)
        self._replica.after_step(optimizer)
        return result

    def on_train_start(self) -> None:
        if self._record is None or not self.optimizers:
            return
        trainer = self.lightning_module.trainer

        def log(metrics: dict[str, float]) -> None:
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step)

        every = max(1, trainer.log_every_n_steps)
        self._recorder = training.record(
            self._record, self.model, self.optimizers[0], log=log, log_every=every
        )

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self._recorder is not None and isinstance(loss, Tensor) and loss.numel() == 1:
            self._recorder.add_loss(loss)
        return output

    def on_validation_start(self) -> None:
        if self._recorder is not None:
            self._pause.enter_context(self._recorder.paused())
        self._replica.average()

    def on_validation_end(self) -> None:
        self._replica.restore()
        self._pause.close()

    def on_train_end(self) -> None:
        self._pause.close()
        if self._recorder is not None:
            self._recorder.close()
            self._recorder = None
        self._replica.keep_average()

    def _unrecorded(self) -> AbstractContextManager[None]:
        return nullcontext() if self._recorder is None else self._recorder.paused()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        averager = self._replica.averager
        # After an error this rank may be saving alone, while the others wait in an exchange.
        is_interrupted = self.lightning_module.trainer.interrupted
        with self._unrecorded(), nullcontext() if is_interrupted else self._replica.averaged():
            state: dict[str, Any] = super().lightning_module_state_dict()
            self._signatures = self._replica.signatures() if self._replica.is_started else {}
            if averager is not None and averager.own and self.is_global_zero:
                # They are views of the weights, which are about to be this rank's own again.
                views = {key: value for key, value in state.items() if isinstance(value, Tensor)}
                state.update({key: view.to("cpu", copy=True) for key, view in views.items()})
        return state

    def _rank_file(self, filepath: Any) -> str:
        # After SLURM requeues a job, Lightning takes any digits behind "ckpt_" for a version.
        folder, name = os.path.split(filepath)
        name = f"{name.replace('ckpt_', 'ckpt-')}.{rank_files.file_name(self.global_rank)}"
        return os.path.join(folder, name)  # noqa: PTH118 - It may be a URL.

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        super().save_checkpoint(checkpoint, filepath, storage_options)
        if self._replica.is_started and "optimizer_states" in checkpoint:
            contents = rank_files.contents(self._replica, self.optimizers)
            # Unlike the other two frameworks, Lightning saves no random number generator.
            generators = [torch.get_rng_state()]
            if self.root_device.type == "cuda":
                generators.append(torch.cuda.get_rng_state(self.root_device))
            contents |= {"signatures": self._signatures, "generators": generators}
            self.checkpoint_io.save_checkpoint(contents, self._rank_file(filepath), storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(filepath)
        self.checkpoint_io.remove_checkpoint(self._rank_file(filepath))

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        is_link = os.path.islink(checkpoint_path)  # noqa: PTH114 - It may be a URL.
        self._loaded_from = os.path.realpath(checkpoint_path) if is_link else checkpoint_path
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        if not self._replica.is_started:
            return
        path, read = self._rank_file(self._loaded_from), self.checkpoint_io.load_checkpoint
        if saved := rank_files.resume(self._replica, self.optimizers, path, read):
            on_host, *on_gpu = saved["generators"]
            torch.set_rng_state(on_host)
            if on_gpu and self.root_device.type == "cuda":
                torch.cuda.set_rng_state(on_gpu[0], self.root_device)
