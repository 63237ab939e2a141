"""How `training.record` is told of aggregation. With no observer, that costs next to nothing."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Protocol

from torch import Tensor, nn

if TYPE_CHECKING:
    from aggbench.aggregators.base import Aggregation
    from aggbench.aggregators.driver import Call


class Sample(Protocol):
    """Sees the tensors of one exchange, and changes none."""

    def before(self, tensors: list[Tensor]) -> int:
        """A bucket is about to start. This gives the position to pass to `after`."""

    def after(self, tensors: list[Tensor], position: int) -> None:
        """A bucket now holds its result."""

    def finish(self) -> None:
        """The exchange has ended. All its ranks get here, so this may communicate."""


class Observer(Protocol):
    def aggregating(
        self, strategy: "Aggregation", model: nn.Module, blocks_training: bool
    ) -> AbstractContextManager[None]: ...

    def sample(self, call: "Call", op: str) -> Sample | None: ...


active: Observer | None = None

_UNOBSERVED = nullcontext()


def aggregating(
    strategy: "Aggregation", model: nn.Module, blocks_training: bool = True
) -> AbstractContextManager[None]:
    """A block in which a strategy works, on the training thread or beside it."""
    return _UNOBSERVED if active is None else active.aggregating(strategy, model, blocks_training)
