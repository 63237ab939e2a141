"""A strategy under the `Trainer` of Hugging Face's Transformers, or a subclass of it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from aggbench import comm, training
from aggbench.aggregators.base import Aggregation
from aggbench.errors import InputError
from aggbench.integrations import checkpoint, extras
from aggbench.integrations.replica import Replica, find_ddp, require_unsharded

extras.require("transformers", "transformers", "accelerate")

from transformers import Trainer, TrainerCallback  # noqa: E402
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint  # noqa: E402

from aggbench.integrations.accelerator_ddp import on_group, require_ddp  # noqa: E402

__all__ = ["attach"]


class AggregationCallback(TrainerCallback):
    """Starts the strategy, and has the ranks' mean in the model whenever `Trainer` saves it."""

    def __init__(self, trainer: Trainer, replica: Replica) -> None:
        self._trainer, self._replica = trainer, replica
        self._resumed_from: str | Path | None = None
        self._is_between_steps = False

    def around_train(self, train: Callable[..., Any]) -> Callable[..., Any]:
        """No callback is told which checkpoint a run is resumed from."""

        @wraps(train)
        def wrapper(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
            trainer, folder = self._trainer, resume_from_checkpoint
            is_last = folder is True and Path(trainer.args.output_dir).is_dir()
            self._resumed_from = get_last_checkpoint(trainer.args.output_dir) if is_last else folder
            # Last in the list, it sees whether any other callback asks to save or to stop.
            trainer.remove_callback(self)
            trainer.add_callback(self)
            self._wrap_evaluated_model()
            return train(resume_from_checkpoint, *args, **kwargs)

        return wrapper

    def _wrap_evaluated_model(self) -> None:
        """After an evaluation, `Trainer` takes the model for prepared, and would leave out DDP."""
        trainer, device = self._trainer, self._trainer.args.device
        is_evaluated = hasattr(trainer, "model_preparation_time") and trainer.model_init is None
        if is_evaluated and self._replica.needs_ddp() and not find_ddp(trainer.model_wrapped):
            trainer.model_wrapped = DistributedDataParallel(
                trainer.model_wrapped,
                None if device.type == "cpu" else [device],
                **trainer.accelerator.ddp_handler.to_kwargs(),
            )

    def around_evaluation(self, evaluate: Callable[..., Any]) -> Callable[..., Any]:
        """No callback runs before an evaluation, and any callback may start one."""

        @wraps(evaluate)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._put_optimizer_in_eval_mode()
            with self._replica.averaged():
                result = evaluate(*args, **kwargs)
            if self._is_between_steps and self._trainer.control.should_save:
                self._replica.average()  # A callback has seen the metrics, and asks to save.
            return result

        return wrapper

    def _put_optimizer_in_eval_mode(self) -> None:
        """A schedule-free optimizer moves the weights for that, and must move this rank's own."""
        if callable(to_eval_mode := getattr(self._trainer.optimizer, "eval", None)):
            to_eval_mode()

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        self._replica.start(self._trainer.model_wrapped, self._trainer.accelerator.scaler)
        if self._resumed_from and self._replica.is_started:
            path = Path(self._resumed_from, checkpoint.file_name(comm.rank()))
            checkpoint.resume(self._replica, [optimizer], str(path))

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._is_between_steps = False
        self._replica.restore()

    def on_optimizer_step(self, *_: Any, optimizer: Any, **__: Any) -> None:
        self._replica.after_step(optimizer)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        may_save = control.should_save or (control.should_evaluate and args.save_strategy == "best")
        self._is_between_steps = True
        if may_save or control.should_training_stop:
            if control.should_evaluate:
                self._replica.restore()
                self._put_optimizer_in_eval_mode()
            self._replica.average()

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        # A trial of a hyperparameter search saves to a folder that no callback is told of.
        if self._replica.is_started and not (args.save_only_model or state.is_hyper_param_search):
            folder = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
            contents = checkpoint.contents(self._replica, [optimizer])
            torch.save(contents, folder / checkpoint.file_name(comm.rank()))
        if not control.should_training_stop:
            self._replica.restore()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._is_between_steps = False
        self._replica.keep_average()


class RecordingCallback(TrainerCallback):
    """Records each call of `train`, less its evaluations and checkpoints."""

    def __init__(self, trainer: Trainer, path: str | os.PathLike[str]) -> None:
        self._trainer, self._path, self._pause = trainer, path, ExitStack()
        self._recorder: training.Recorder | None = None

    def around_log(self, log: Callable[..., Any]) -> Callable[..., Any]:
        """A callback sees the logs only after the loggers have."""

        @wraps(log)
        def wrapper(logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
            if self._recorder is not None and "loss" in logs:
                self._recorder.add_loss(logs["loss"])
                logs = logs | self._recorder.metrics()
                logs.pop("aggbench/loss", None)
            return log(logs, *args, **kwargs)

        return wrapper

    def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        self._recorder = training.record(self._path, self._trainer.model_wrapped, optimizer)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._pause.close()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._recorder is not None and (control.should_evaluate or control.should_save):
            self._pause.enter_context(self._recorder.paused())

    on_epoch_end = on_step_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._pause.close()
        if self._recorder is not None:
            self._recorder.close()


def attach(
    trainer: Trainer,
    spec: Aggregation | str,
    *,
    target: str | None = None,
    bucket_mb: float | None = None,
    record: str | os.PathLike[str] | None = None,
) -> Aggregation:
    """Make a `Trainer` aggregate with a strategy. Call it on all ranks, before `trainer.train()`.

    It adds a `TrainerCallback`, and wraps the trainer's `train`, `evaluate` and `predict`, since no
    callback runs before an evaluation or is told which checkpoint is resumed.

    - Under a strategy for weights, the ranks' mean is what gets evaluated and saved. The model ends
      with it, or with the best checkpoint if that is asked for. `ddp_static_graph` and
      `enable_jit_checkpoint` are then refused.
    - A callback gets the mean saved by setting `control.should_save` in `on_step_end`,
      `on_epoch_end` or `on_evaluate`. If it calls `trainer.save_model` itself, it saves rank 0's.
    - In a checkpoint's folder, rank 1 adds `aggregation_rank_1.pt`. The trials of
      `hyperparameter_search` and the checkpoints of `enable_jit_checkpoint` get no such files.
    - `Trainer` gathers the number of tokens in every step, which makes the ranks wait for each
      other. Under a strategy for weights, `average_tokens_across_devices=False` lets them run free
      between exchanges.
    - A stock `Trainer` of version 5.27 leaves out DDP if it has evaluated before it trains, and its
      ranks then train apart. With `attach` they do not. For a stock baseline, use
      `eval_on_start=True`.

    Args:
        trainer: a `Trainer`, or a subclass's instance. On CPUs, its arguments need `use_cpu=True`.
        spec: a strategy, or its spec.
        target: `"grads"` or `"weights"`. By default, gossip and periodic strategies take weights.
        bucket_mb: the strategy's buckets. By default 25 MiB of gradients, or all the weights.
        record: a file for `training.record`, whose figures also go to the trainer's logs.
            Evaluations and checkpoints are left out. The loss is the one that `Trainer` logs, which
            is the ranks' mean every `logging_steps`.

    Returns:
        The strategy. Its state is saved and resumed with the trainer's checkpoints.

    Examples:
        >>> import torch
        >>> from transformers import Trainer, TrainingArguments
        >>> from aggbench.integrations.transformers import attach
        >>> trainer = Trainer(torch.nn.Linear(2, 1), TrainingArguments("out", use_cpu=True))
        >>> type(attach(trainer, "powersgd:rank=4")).__name__
        'PowerAggregation'
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"expected a transformers.Trainer, but got {type(trainer).__name__}")
    if any(isinstance(each, AggregationCallback) for each in trainer.callback_handler.callbacks):
        raise InputError("this trainer has a strategy already: call attach once")
    require_ddp(accelerator := trainer.accelerator, "TrainingArguments(use_cpu=True)")
    require_unsharded(trainer.model)
    replica = Replica(spec, target, bucket_mb)
    if replica.target == "weights" and trainer.args.enable_jit_checkpoint:
        raise InputError(
            "enable_jit_checkpoint saves when one rank gets a signal, and the mean of the weights "
            "needs all ranks: leave it out, and set save_steps"
        )
    accelerator.ddp_handler = on_group(accelerator.ddp_handler, replica.host_group())
    if record is not None:
        trainer.add_callback(recording := RecordingCallback(trainer, record))
        trainer.log = recording.around_log(trainer.log)
    callback = AggregationCallback(trainer, replica)
    trainer.add_callback(callback)
    trainer.train = callback.around_train(trainer.train)
    trainer.evaluate = callback.around_evaluation(trainer.evaluate)
    trainer.predict = callback.around_evaluation(trainer.predict)
    return replica.agg
