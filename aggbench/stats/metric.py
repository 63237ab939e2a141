"""What the meters share: declared state, and computing from all ranks' without changing it."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import comm, trees
from aggbench.errors import InputError, require_state
from aggbench.stats.sync import synchronized

_STATE_VERSION = 1


class NotComputableError(RuntimeError):
    """No rank has the data that a meter needs. Every rank raises it.

    Examples:
        >>> from aggbench.stats import Average, NotComputableError
        >>> try:
        ...     Average().compute()
        ... except NotComputableError as error:
        ...     print(error)
        Average has no data on any rank: call update before compute
    """


class Metric:
    """A subclass declares `_reductions`, and writes `update` and `_result`.

    Args:
        device: where the state is kept; by default, where the first data is.
        group: the process group, or None for the default one.
    """

    #: Each piece of state beside `count`, and its op. One with the op `local` is a list that the
    #: meter gathers itself.
    _reductions: Mapping[str, str] = {}

    def __init__(
        self, *, device: torch.device | str | None = None, group: dist.ProcessGroup | None = None
    ) -> None:
        self.device, self.group = None if device is None else torch.device(device), group
        self.reset()

    def reset(self) -> None:
        """Forget this rank's data."""
        empty: dict[str, Any] = {
            name: [] if op == "local" else None for name, op in self._reductions.items()
        }
        self._state: dict[str, Any] = {"count": 0} | empty

    def compute(self) -> Any:
        """Compute the metric of all ranks' data, and leave this rank's state as it is.

        Every rank of the group calls it. One collective gathers the state, since a rank with no
        data cannot know its shape. State beyond 32 KiB (less from 32 ranks on) takes a second, and
        tensors of over 2,048 elements take an all-reduce for each kind of reduction.

        Returns:
            A float or a float64 tensor, which is the same on all ranks.

        Raises:
            NotComputableError: if no rank has any data.
        """
        ops = {"count": "sum"} | {n: op for n, op in self._reductions.items() if op != "local"}
        totals = synchronized(str(self._kind()), self._state, ops, self.device, self.group)
        if not totals["count"]:
            raise NotComputableError(
                f"{type(self).__name__} has no data on any rank: call update before compute"
            )
        result = self._result(**totals)
        return float(result) if isinstance(result, Tensor) and not result.dim() else result

    def _result(self, *args: Any, **totals: Any) -> Any:
        raise NotImplementedError

    def _tensor(self, value: Any) -> Tensor:
        """A user's number, array or tensor on the state's device, with no rounding."""
        try:
            tensor = (
                value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
            )
        except (TypeError, ValueError):
            raise TypeError(
                f"{type(self).__name__} takes numbers and tensors, not a {type(value).__name__}"
            ) from None
        self.device = self.device or tensor.device
        return tensor.to(self.device)

    def _add(self, count: int | Tensor, **terms: Tensor) -> None:
        """Add to state that is summed, or change nothing."""
        for name, term in terms.items():
            if (held := self._state[name]) is not None and held.shape != term.shape:
                raise InputError(
                    f"{type(self).__name__} has had samples of width {list(held.shape)}, and now "
                    f"gets {list(term.shape)}: keep to one width, and pass a batch of numbers as a "
                    "column"
                )
        for name, term in terms.items():
            held = self._state[name]
            self._state[name] = term.clone() if held is None else held.to(term.device) + term
        self._state["count"] += int(count)

    def _options(self) -> dict[str, Any]:
        """What must be the same in a meter that loads this one's state."""
        return {}

    def _kind(self) -> dict[str, Any]:
        names = (c.__name__ for c in type(self).__mro__ if c.__module__.startswith("aggbench."))
        return {"meter": next(names)} | self._options()

    def _copied(self, state: Mapping[str, Any]) -> dict[str, Any]:
        def copy(_: trees.Path, leaf: Any) -> Any:
            return leaf.to(self.device, copy=True) if isinstance(leaf, Tensor) else leaf

        return dict(trees.rebuilt(state, copy))

    def state_dict(self) -> dict[str, Any]:
        """Save this rank's state. Each rank saves and loads its own.

        Returns:
            A copy of the state.
        """
        saved = {"version": _STATE_VERSION, "kind": self._kind(), "saver": self._place()}
        return saved | {"state": self._copied(self._state)}

    def _place(self) -> str:
        return f"rank {comm.rank(group=self.group)} of {comm.world_size(group=self.group)}"

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a saved state, with a warning if it is another rank's.

        Args:
            state_dict: what `state_dict` returned.
        """
        require_state(state_dict, _STATE_VERSION, self._kind())
        self._state = self._copied(state_dict["state"])
        if self._state["count"] and state_dict.get("saver", self._place()) != self._place():
            warnings.warn(
                f"{self._place()} is loading the {type(self).__name__} of {state_dict['saver']}, "
                "so samples may count twice or not at all: let each rank load its own, or reset it",
                stacklevel=2,
            )
