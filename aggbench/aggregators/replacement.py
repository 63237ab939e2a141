"""Noticing weights that were replaced between calls, so that they are not taken for training."""

import logging
import math
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from aggbench import torch_private
from aggbench.aggregators.state import State
from aggbench.packing.model import span_of

_SAMPLES = 8
# Clamping, normalizing and averaging move weights about as far as the training before them did.
_TIMES_TRAINING = 4


def _middle_of(weight: Tensor) -> Tensor:
    """A view of a few elements. Adjacent ones are joined several times as fast."""
    data = torch.view_as_real(weight.data) if weight.is_complex() else weight.data
    count = min(_SAMPLES, span := span_of(data))
    return data.as_strided([count], [1], int(data.storage_offset()) + (span - count) // 2)


def _joined(views: list[Tensor]) -> Tensor:
    try:
        return torch.cat(views)
    except RuntimeError:  # They lie on several devices.
        return torch.cat([view.cpu() for view in views])


def sample(weights: list[Tensor]) -> Tensor:
    """A few elements of each weight."""
    return _joined([_middle_of(weight) for weight in weights if weight.numel()])


class _AfterLoad:
    def __init__(self, watch: "Watch") -> None:
        self._watch = weakref.ref(watch)

    def __call__(self, *_: object) -> None:
        if (watch := self._watch()) is not None:
            watch.after_load()

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved model must open without this package, so it gets a hook that does nothing."""
        return partial, (logging.NullHandler.handle,)


class Watch:
    """Keeps a few elements of each weight as a call left them, and fills `state.replaced`."""

    def __init__(self, model: nn.Module, state: State, period: int) -> None:
        self._model, self._state, self._period = weakref.ref(model), state, period
        self._before_step: Tensor | None = None
        self._last_move: Tensor | float = math.inf
        self._addresses: list[int] = []
        with suppress(RuntimeError):  # A scripted model takes no hook.
            handle = model.register_load_state_dict_post_hook(_AfterLoad(self))
            weakref.finalize(self, handle.remove)
        self.record(dict(model.named_parameters()))

    def _sample(self) -> Tensor:
        addresses = [*map(Tensor.data_ptr, self._weights)]
        if addresses != self._addresses:
            self._addresses, self._views = addresses, [*map(_middle_of, self._weights)]
        return _joined(self._views) if addresses else torch.zeros(1, device="cpu")

    def _versions(self) -> list[int] | None:
        """They spare a GPU the comparison, for which the host would have to wait."""
        return None if self._left.is_cpu else [*map(torch_private.version_of, self._weights)]

    def record(self, parameters: Mapping[str, Tensor] | None = None) -> None:
        """At the end of a call, with the model's parameters if the call has listed them."""
        if parameters is not None:
            named = {name: p for name, p in parameters.items() if p.numel()}
            self._names, self._weights = [*named], [*named.values()]
        self._left, self._earlier = self._sample(), {**self._state.replaced}
        self._left_versions = self._versions()
        if self._before_step is not None and len(self._before_step) == len(self._left):
            self._last_move = (self._left - self._before_step.to(self._left)).abs().amax()

    def after_load(self) -> None:
        """Weights that are swapped out for an evaluation, and back, have not been replaced."""
        self._state.replaced = {**self._earlier}
        if (model := self._model()) is not None:  # With assign=True the parameters are new ones.
            named = dict(model.named_parameters())
            self._weights = [*map(named.get, self._names, self._weights)]
        self._report(self._sample(), 0.0)

    def before_step(self) -> None:
        """Whatever has changed since the last call was not the optimizer's doing."""
        self._before_step = now = self._sample()
        if now.is_cpu or self._versions() != self._left_versions:
            self._report(now, _TIMES_TRAINING * self._period * self._last_move)

    def _report(self, now: Tensor, allowed: Tensor | float) -> None:
        if len(now) == len(left := self._left.to(now)) and not torch.equal(now, left):
            rounding = 4 * torch.finfo(now.dtype).eps * left.abs() if now.is_floating_point() else 0
            stayed = ((now - left).abs() <= rounding + allowed).cpu()
            if stayed.all():
                return
            parts = zip(self._names, stayed.split([*map(len, self._views)]), strict=True)
            moved = [name for name, same in parts if not same.all()]
            self._state.replaced.update(dict.fromkeys(moved, self._state.calls))
