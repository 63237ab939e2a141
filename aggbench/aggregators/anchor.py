"""The weights from which a strategy's local steps set out, and the outer step that moves them."""

import math
import warnings
from collections.abc import Generator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import exchanges
from aggbench.aggregators.bucket import Bucket
from aggbench.errors import InputError
from aggbench.kernels import is_finite, outer


class Anchor:
    """The weights from which local steps set out, and the outer step that moves them.

    It is the part that DiLoCo and NoLoCo share. Make one in each call of `_agg_bucket`: the anchor
    and the outer velocity are kept in the bucket's state. For a variant of DiLoCo, subclass
    `DiLoCoAggregation` instead.

    Weights that are replaced in mid-run are not taken for training. Their change is NaN, which
    tells the other ranks through any exchange, until `restart` has made them the anchor, with a
    warning. That covers `load_state_dict` on any part of the model, unless the weights are put back
    before the next step. The optimizer wrapper also samples eight elements of each tensor, and
    looks for a change between steps of over 4 × `period` times the last step. Loading both the
    model and the strategy resumes instead, in either order.

    In the built-ins, a change that is not finite makes its bucket's weights NaN on the ranks that
    it reaches, and leaves the anchor as it was. Training goes on once finite weights are back.

    Args:
        bucket: the bucket of this call.
        offload: keep the anchor and the velocity in the host's memory between calls.

    Examples:
        >>> import aggbench, torch
        >>> class HalfWay(aggbench.Aggregation):
        ...     def _agg_bucket(self, bucket, op):
        ...         anchor = aggbench.Anchor(bucket)
        ...         if not anchor.is_set:
        ...             return (yield from anchor.set_to_mean())
        ...         change = anchor.change()
        ...         yield from aggbench.exchanges.exact(bucket, "avg", change)
        ...         anchor.step(change, lr=0.5, momentum=0)
        >>> model, aggregate = torch.nn.Linear(1, 1, bias=False), HalfWay().agg_model()
        >>> for weight in (0.0, 4.0):  # As local steps would move it.
        ...     _ = model.weight.data.fill_(weight)
        ...     aggregate(model)
        >>> model.weight.item()
        2.0
    """

    def __init__(self, bucket: Bucket, offload: bool = False) -> None:
        self._bucket, self._offload = bucket, offload
        self._states = bucket.layer_states
        self._is_late = False  # Whether weights were replaced after their change had been sent.
        for state, is_replaced in zip(self._states, bucket.replaced, strict=True):
            if is_replaced:
                state["replaced"] = True
        self._replaced = [bool(state.get("replaced")) for state in self._states]

    def _kept(self, key: str) -> Tensor:
        return self._bucket.state_tensor(key, offload=self._offload)

    def _fetched(self, key: str) -> Tensor:
        """The state itself, or if that is offloaded a copy beside the layers."""
        return self._kept(key).to(self._bucket._layers.pack.device, non_blocking=True)

    @property
    def _owner(self) -> str:
        return type(self._bucket._strategy).__name__

    @property
    def is_set(self) -> bool:
        """Whether all the bucket's layers have an anchor."""
        return all(state.get("begun") for state in self._states)

    def set_to_mean(self) -> Generator[Any, None, None]:
        """Average the layers exactly, and make that the anchor if it is finite.

        Returns:
            A generator, for `yield from`.
        """
        yield from exchanges.exact(self._bucket, "avg")
        finite = bool(self._bucket.add_to(anchor := self._fetched("anchor"), keep=0))
        self._kept("anchor").copy_(anchor)
        for state in self._states if finite else ():
            state["begun"] = True
            state.pop("replaced", None)
        self.sent_change()  # It was measured from another anchor.

    def change(self, keep_layers: bool = False, *, widen: bool = True) -> Tensor:
        """How far the local steps have moved the layers, with the sign of a gradient.

        Args:
            keep_layers: without it, the result may take the layers' memory.
            widen: give float32 for 16-bit layers. Its values have only their precision.

        Returns:
            The anchor minus the layers, or NaN if this rank's weights were replaced.
        """
        bucket, pack = self._bucket, self._bucket._layers.pack
        wide = torch.promote_types(pack.dtype, torch.float32)
        dtype = wide if widen else pack.dtype
        if self._offload or any(self._replaced):
            return self._subtract(torch.empty(pack.shape, dtype=dtype, device=pack.device))
        if keep_layers or dtype != wide:
            return self._subtract(bucket.scratch("change", pack.shape, dtype))
        return self._subtract(bucket.output())

    def change_to_send(self) -> Tensor:
        """As `change`, for an exchange that is given to `bucket.defer`.

        Returns:
            The change, in a tensor of the bucket's state.
        """
        for state in self._states:
            state["sent"] = True
        return self._subtract(self._bucket.state_tensor("change"))

    def sent_change(self) -> Tensor | None:
        """Take the tensor of `change_to_send` out of the state again.

        Returns:
            That tensor, or None unless all the layers have one there.
        """
        are_sent = [state.pop("sent", False) for state in self._states]
        change = self._bucket.state_tensor("change") if all(are_sent) else None
        self._bucket.state.pop("change", None)
        self._is_late = change is not None and any(self._bucket.replaced)
        return change

    def _subtract(self, out: Tensor) -> Tensor:
        if any(self._replaced):
            return out.fill_(math.nan)
        outer.subtract(self._bucket.layers, self._fetched("anchor"), out)
        return out

    def step(
        self, change: Tensor, lr: float, momentum: float, nesterov: bool = True, alpha: float = 0
    ) -> None:
        """Take a step of SGD on the anchor, and move the layers to it, in one pass.

            layers = alpha · layers + (1 − alpha) · anchor

        Args:
            change: the gradient of that step, such as the ranks' mean change.
            lr: its rate.
            momentum: its momentum. At 0, no velocity is kept.
            nesterov: whether the momentum is Nesterov's.
            alpha: the share of their own values that the layers keep.
        """
        if any(self._replaced) and not self._is_late:
            raise InputError(
                f"the weights were replaced, and the exchange of {self._owner} does not pass that "
                "on as NaN: make a new strategy after loading weights"
            )
        anchor = self._fetched("anchor").view(-1)
        velocity = self._fetched("velocity").view(-1) if momentum else None
        of_change, of_velocity = (lr, lr * momentum) if nesterov or not momentum else (0, lr)
        change = self._bucket._checked(change).view(-1)
        factors = momentum, of_change, of_velocity, 1 if self._is_late else alpha
        outer.step(self._bucket.layers, anchor, velocity, change, factors)
        for key, moved in (("anchor", anchor), ("velocity", velocity)) if self._offload else ():
            if moved is not None:
                self._kept(key).view(-1).copy_(moved)

    def restart(self, together: bool) -> bool:
        """Make weights that were replaced from outside the anchor, with no velocity.

        Args:
            together: all ranks call this, and take the mean of those whose weights were replaced.

        Returns:
            Whether there were any such weights.
        """
        if not (together or any(self._replaced)):
            return False
        bucket, total = self._bucket, torch.zeros_like(self._fetched("anchor"))
        counts = total.new_tensor([any(self._replaced), *self._replaced])
        if any(self._replaced):
            bucket.add_to(total)
        if together:
            dist.all_reduce(counts, group=bucket.group)
        ranks, *by_layer = counts.tolist()
        if ranks and together:
            dist.all_reduce(total, group=bucket.group)
        if not ranks or not is_finite(total):
            return False
        self._kept("anchor").copy_(total.div_(ranks))
        bucket.add_from(total, keep=0)
        sizes = [shape.numel() for shape in bucket.shapes]
        velocities = (
            self._kept("velocity").view(-1).split(sizes) if "velocity" in bucket.state else ()
        )
        for velocity, count in zip(velocities, by_layer, strict=False):
            if count:
                velocity.zero_()
        for state in self._states:
            state.pop("replaced", None)
        self._replaced = [False] * len(self._states)
        warnings.warn(
            f"the weights were replaced from outside, so {self._owner} starts anew from them. To "
            "resume a run instead, load the strategy's state too",
            stacklevel=2,
        )
        return True
