"""Whether a model's gradients are still those that were aggregated."""

import weakref
from functools import partial

import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from aggbench import torch_private
from aggbench.aggregators.agreement import checksum
from aggbench.backend import routes
from aggbench.packing.flat import densified


def _note(events: set[str], event: str, _: Tensor) -> None:
    events.add(event)


@torch_private.never_compiled
class Aggregated:
    """Clipping keeps it true, in place or not. New gradients end it, however they are made."""

    def __init__(self) -> None:
        self._gradients: list[tuple[Tensor, weakref.ref[Tensor] | None]] | None = None
        self._used: tuple[weakref.ref[Tensor], int] | None = None
        self._events: set[str] = set()
        self._handles: list[RemovableHandle] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Aggregated, ()

    def set(self, parameters: list[Tensor]) -> None:
        self.clear()
        self._gradients = [(p, None if p.grad is None else weakref.ref(p.grad)) for p in parameters]
        accumulated, computed = (partial(_note, self._events, e) for e in ("backward", "grad"))
        for parameter in parameters:
            if parameter.requires_grad:
                self._handles.append(parameter.register_post_accumulate_grad_hook(accumulated))
                self._handles.append(parameter.register_hook(torch_private.unsaved_hook(computed)))

    def note_step(self, parameters: list[Tensor]) -> None:
        """The optimizer has used the gradients."""
        first = next((p.grad for p in parameters if p.grad is not None), None)
        self._used = (
            None if first is None else (weakref.ref(first), torch_private.version_of(first))
        )

    def has_unused(self, parameters: list[Tensor]) -> bool:
        """Whether there are gradients that no step has used."""
        gradients = [densified(p.grad) for p in parameters if p.grad is not None]
        if not any(gradient.any() for gradient in gradients):
            return False
        first = next(p.grad for p in parameters if p.grad is not None)
        known, version = self._used or (lambda: None, 0)
        return known() is not first or version != torch_private.version_of(first)

    def clear(self) -> None:
        self._gradients = None
        self._events.clear()
        while self._handles:
            self._handles.pop().remove()

    def holds(self, group: dist.ProcessGroup | None) -> bool:
        if self._gradients is None or "backward" in self._events:
            return False
        kept = all(p.grad is None or p.grad is (known and known()) for p, known in self._gradients)
        if kept != ("grad" in self._events):  # Neither sign of new gradients, or both.
            return kept
        # Clipped out of place or made by hand; logged by autograd.grad or copied from it.
        gradients = [densified(p.grad) for p, _ in self._gradients if p.grad is not None]
        return len({*routes.gather_objects(checksum(gradients), group)}) == 1
