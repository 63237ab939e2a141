"""Whether an optimizer's gradients are still those that `aggregate()` left.

Each rank answers from what it has seen, with no communication. So what one rank alone may do,
such as to log with `autograd.grad` or to edit a gradient, never counts as new gradients.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from aggbench import torch_private
from aggbench.aggregators.agreement import signature
from aggbench.packing.flat import densified


class _ZeroGrad:
    """Stands in for the `zero_grad` of a model or an optimizer, which has no hook for it."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.shadowed = owner, vars(owner).get("zero_grad")
        self.callbacks: list[Callable[[], None]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for callback in [*self.callbacks]:
            callback()
        return self.owner.zero_grad(*args, **kwargs)  # Which the callbacks have put back.

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.owner, "zero_grad")

    @classmethod
    def register(cls, owner: Any, callback: Callable[[], None]) -> Callable[[], None]:
        """Returns the function that removes the callback, which the callback must call."""
        if not isinstance(hook := vars(owner).get("zero_grad"), cls):
            hook = vars(owner)["zero_grad"] = cls(owner)
        hook.callbacks.append(callback)
        return partial(hook.remove, callback)

    def remove(self, callback: Callable[[], None]) -> None:
        self.callbacks.remove(callback)
        if not self.callbacks:
            del vars(self.owner)["zero_grad"]
            vars(self.owner).update({"zero_grad": self.shadowed} if self.shadowed else {})


def _signature(gradient: Tensor | None) -> int | None:
    return None if gradient is None else signature(densified(gradient))


@torch_private.never_compiled
class AggregatedGradients:
    """They stay aggregated through any edit, such as clipping, until there are new ones.

    New ones follow `zero_grad` or `backward`, or are put in place after `autograd.grad`.
    """

    def __init__(self) -> None:
        self._gradients: list[tuple[Tensor, weakref.ref[Tensor] | None]] | None = None
        # By parameter, the signature of what autograd has computed, if the gradient was not that.
        self._computed: dict[Tensor, int | None] = {}
        self._removers: list[Callable[[], None]] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return AggregatedGradients, ()

    def set(self, parameters: list[Tensor], owners: Sequence[Any]) -> None:
        """`owners` are the model and the optimizer."""
        self.clear()
        self._gradients = [(p, None if p.grad is None else weakref.ref(p.grad)) for p in parameters]
        self._removers += [_ZeroGrad.register(owner, self.clear) for owner in owners]
        for p in parameters:
            if p.requires_grad:
                computed = torch_private.unsaved_hook(partial(self._note_computed, p))
                self._removers.append(p.register_hook(computed).remove)
                self._removers.append(p.register_post_accumulate_grad_hook(self._end).remove)

    def _note_computed(self, parameter: Tensor, gradient: Tensor | None) -> None:
        new = _signature(gradient)
        self._computed[parameter] = new if new != _signature(parameter.grad) else None

    def _end(self, _: Tensor) -> None:
        self._gradients = None  # A hook cannot be removed while it runs.

    def clear(self) -> None:
        self._gradients = None
        self._computed.clear()
        while self._removers:
            self._removers.pop()()

    def __bool__(self) -> bool:
        if self._gradients is None or not self._computed:
            return self._gradients is not None
        kept = all(p.grad is None or p.grad is (known and known()) for p, known in self._gradients)
        return kept and not any(
            new and new == _signature(p.grad) for p, new in self._computed.items()
        )
