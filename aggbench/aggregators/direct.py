"""The base of the built-in strategies, which work on the layers where they lie."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.aggregators import ops
from aggbench.aggregators.base import Aggregation
from aggbench.errors import InputError, whole_number
from aggbench.packing.layers import Layers


class DirectAggregation(Aggregation):
    """A subclass writes `_reduce`, which spares the packing copy.

    `_agg` does the same on one tensor. If a user's subclass overrides it, it is called instead.
    """

    _elementwise = False
    _promised_world_size: int | None = None
    _promised_rank: int | None = None

    def _reduce(self, layers: Layers, op: str, denom: Any) -> Tensor | None:
        """As `_agg_layers`, for a canonical op."""
        raise NotImplementedError

    def _agg(self, data: Tensor, op: str, denom: float | None = None) -> Tensor:
        ops.require(type(self).__name__, self.ops, op, denom)
        if data.numel():
            self._check_place()
            layers = Layers.of(torch.view_as_real(data.data) if data.is_complex() else data.data)
            with self._using_any_bucket(layers):
                layers.store(self._reduce(layers, ops.canonical(op), denom))
        return data

    def _is_direct(self) -> bool:
        return getattr(self._agg, "__func__", None) is DirectAggregation._agg

    def _agg_layers(self, layers: Layers, op: str, denom: Any) -> Tensor | None:
        if not self._is_direct():
            return super()._agg_layers(layers, op, denom)
        self._check_place()
        return self._reduce(layers, ops.canonical(op), denom)

    def _is_elementwise(self) -> bool:
        return self._elementwise and self._is_direct()

    def _expect(self, *, world_size: int | None = None, rank: int | None = None) -> None:
        """Hold the group to what the constructor was told, as soon as there is a group."""
        if world_size is not None:
            self._promised_world_size = whole_number("world_size", world_size, 1)
        if rank is not None:
            self._promised_rank = whole_number("rank", rank, 0)
        if dist.is_initialized() and dist.get_rank(self.group) >= 0:
            self._check_place()

    def _check_place(self) -> None:
        size, rank = self._promised_world_size, self._promised_rank
        if size is not None and size != (actual := dist.get_world_size(self.group)):
            raise InputError(f"world_size is {size}, but the group's is {actual}: leave it out")
        if rank is not None and rank != (actual := dist.get_rank(self.group)):
            raise InputError(
                f"rank is {rank}, but this is rank {actual} of the group: leave it out"
            )

    def _kept(self, key: str, layers: Layers) -> Tensor:
        """A flat tensor of the bucket's state, in float32 or wider, that starts as zeros."""
        pack, state = layers.pack, self.bucket.state
        if pack.shape.numel() != self.bucket._pack.shape.numel():
            raise InputError(
                f"{type(self).__name__} keeps state for the whole bucket: give its _agg all of "
                "data, not a part"
            )
        dtype = torch.promote_types(pack.dtype, torch.float32)
        if key not in state:
            with torch.inference_mode(False):
                state[key] = torch.zeros(pack.shape, dtype=dtype, device=pack.device)
        state[key] = kept = state[key].to(pack.device, dtype)
        return kept.view(-1)

    def _begun(self) -> Any:
        """The note that `_begin` left on all the bucket's layers, or None if one is new."""
        bucket = self.bucket
        first, *others = (bucket._notes(name).get("begun") for name in bucket.names)
        return first if all(note == first for note in others) else None

    def _begin(self, note: Any = True) -> None:
        bucket = self.bucket
        for name in bucket.names:
            bucket._notes(name)["begun"] = note
