"""Noticing weights that were replaced between calls, so that they are not taken for training."""

import logging
import math
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from aggbench import torch_private
from aggbench.aggregators.agreement import signature
from aggbench.aggregators.state import State
from aggbench.packing import dtensors
from aggbench.packing.model import span_of
from aggbench.torch_private import local_tensor

_SAMPLES = 8
# Clamping, normalizing and averaging move weights about as far as the training before them did.
_TIMES_TRAINING = 4


def _middle_of(weight: Tensor) -> Tensor:
    """A view of a few elements. Adjacent ones are joined several times as fast."""
    data = local_tensor(weight).data
    data = torch.view_as_real(data) if data.is_complex() else data
    count = min(_SAMPLES, span := span_of(data))
    return data.as_strided([count], [1], int(data.storage_offset()) + (span - count) // 2)


def _joined(views: list[Tensor]) -> Tensor:
    try:
        return torch.cat(views)
    except RuntimeError:  # They lie on several devices.
        return torch.cat([view.cpu() for view in views])


class _Hook:
    """Calls a method while its object lives. A saved model gets `inert`, from Python's library."""

    def __init__(self, method: Callable[..., None], inert: Callable[..., Any], *args: Any) -> None:
        self._method, self._inert, self._args = weakref.WeakMethod(method), inert, args

    def __call__(self, module: object, *_: object) -> None:
        if (method := self._method()) is not None:
            method(module, *self._args)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._inert,)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


class LoadTracker:
    """Puts the parameters that `load_state_dict` has changed in `state.replaced`.

    Weights that are swapped out for an evaluation, and back before the next step, do not count.

    Attributes:
        is_paused: whether the model holds other weights for a while, so that loads do not count.
    """

    def __init__(self, model: nn.Module, state: State) -> None:
        self._state, self._model = state, weakref.ref(model)
        self.is_paused: Callable[[], bool] = lambda: False
        # By name: the signature before the first load since the last step, and the mark it had.
        self._before: dict[str, tuple[int, int | None]] = {}
        self._until_step: list[RemovableHandle] = []
        handles = []
        for path, module in model.named_modules(remove_duplicate=False):
            if next(module.parameters(recurse=False), None) is not None:
                with suppress(RuntimeError):  # A scripted module takes no hook.
                    before = _Hook(self._before_load, "".format, path)
                    after = _Hook(self._after_load, logging.NullHandler.handle, path)
                    handles.append(module.register_load_state_dict_pre_hook(before))
                    handles.append(module.register_load_state_dict_post_hook(after))
        weakref.finalize(self, _remove, handles)
        weakref.finalize(self, _remove, self._until_step)

    def _before_load(self, module: nn.Module, path: str) -> None:
        if self.is_paused():
            return
        for name, weight in module.named_parameters(path, recurse=False):
            if name not in self._before:
                self._before[name] = signature(weight), self._state.replaced.get(name)
        if not self._until_step:
            hook = _Hook(self._before_step, "".format)
            self._until_step.append(register_optimizer_step_pre_hook(hook))

    def _after_load(self, module: nn.Module, path: str) -> None:
        if not self.is_paused():
            self._mark(dict(module.named_parameters(path, recurse=False)))

    def _before_step(self, optimizer: object) -> None:
        """They may have been put back by other means, such as `copy_`."""
        if self._before and (model := self._model()) is not None:
            self._mark(dtensors.named_parameters(model))
        self._before.clear()

    def _mark(self, weights: Mapping[str, Tensor]) -> None:
        for name in weights.keys() & self._before.keys():
            former, mark = self._before[name]
            if signature(weights[name]) != former:
                self._state.replaced[name] = self._state.calls
            elif mark is None:
                self._state.replaced.pop(name, None)
            else:
                self._state.replaced[name] = mark

    def end_call(self) -> None:
        self._before.clear()
        _remove(self._until_step)


class JumpTracker:
    """Puts parameters that jump between the wrapper's steps in `state.replaced`.

    It keeps a few elements of each, as the last step left them.
    """

    def __init__(self, state: State, period: int, parameters: Mapping[str, Tensor]) -> None:
        self.state, self._period = state, period
        self._before_step: Tensor | None = None
        self._last_move: Tensor | float = math.inf
        self._addresses: list[int] = []
        self.after_step(parameters)

    def _sample(self) -> Tensor:
        addresses = [*map(Tensor.data_ptr, map(local_tensor, self._weights))]
        if addresses != self._addresses:
            self._addresses, self._views = addresses, [*map(_middle_of, self._weights)]
        return _joined(self._views) if addresses else torch.zeros(1, device="cpu")

    def _versions(self) -> list[int] | None:
        """They spare a GPU the comparison, for which the host would have to wait."""
        return None if self._left.is_cpu else [*map(torch_private.version_of, self._weights)]

    def after_step(self, parameters: Mapping[str, Tensor] | None) -> None:
        """It takes the model's parameters if the call has listed them, which is slow."""
        if parameters is not None:
            named = {name: p for name, p in parameters.items() if local_tensor(p).numel()}
            self._names, self._weights = [*named], [*named.values()]
        self._left = self._sample()
        self._left_versions = self._versions()
        if self._before_step is not None and len(self._before_step) == len(self._left):
            self._last_move = (self._left - self._before_step.to(self._left)).abs().amax()

    def before_step(self) -> None:
        """Whatever has changed since the last call was not the optimizer's doing."""
        self._before_step = now = self._sample()
        if not now.is_cpu and self._versions() == self._left_versions:
            return
        if len(now) == len(left := self._left.to(now)) and not torch.equal(now, left):
            rounding = 4 * torch.finfo(now.dtype).eps * left.abs() if now.is_floating_point() else 0
            allowed = rounding + _TIMES_TRAINING * self._period * self._last_move
            if not (stayed := ((now - left).abs() <= allowed).cpu()).all():
                parts = zip(self._names, stayed.split([*map(len, self._views)]), strict=True)
                moved = [name for name, same in parts if not same.all()]
                self.state.replaced.update(dict.fromkeys(moved, self.state.calls))
