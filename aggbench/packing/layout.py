"""Which tensors travel together: by layer, packed, or in buckets of a size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class Entry(NamedTuple):
    """A parameter or a buffer, as far as the ranks must agree on it.

    Those whose `partition` differs never share a pack. Of a sharded one, `shape` is that of this
    rank's shard, and `shard` says which that is.
    """

    name: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    is_buffer: bool = False
    partition: tuple[object, ...] = ()
    shard: str = ""

    @property
    def wire_shape(self) -> torch.Size:
        """A complex number travels as a pair of real ones."""
        return torch.Size([*self.shape, 2]) if self.dtype.is_complex else self.shape

    @property
    def wire_dtype(self) -> torch.dtype:
        """Integers travel as float64, which holds a counter and its mean."""
        inexact = self.dtype.is_floating_point or self.dtype.is_complex
        return self.dtype.to_real() if inexact else torch.float64


@dataclass(frozen=True)
class Layout:
    by_layer: bool = False
    bucket_mb: float | None = None

    def __str__(self) -> str:
        if self.bucket_mb is not None:
            return f"bucketed ({self.bucket_mb:g} MiB)"
        return "by layer" if self.by_layer else "packed"

    def packs(
        self, entries: dict[int, Entry], route: Callable[[torch.device], torch.device]
    ) -> list["Pack"]:
        """Group entries, given by their index in the model, in an order that follows the model's.

        `route` gives the device on which a device's tensors are communicated.
        """
        if self.by_layer and self.bucket_mb is None:
            return [Pack({i: e}, route(e.device), flat=False) for i, e in entries.items()]
        limit = float("inf") if self.bucket_mb is None else self.bucket_mb * 2**20
        groups: list[dict[int, Entry]] = []
        filling: dict[object, tuple[dict[int, Entry], int]] = {}
        for index, entry in entries.items():
            kind = entry.wire_dtype, entry.device, entry.partition
            size = entry.wire_shape.numel() * entry.wire_dtype.itemsize
            group, used = filling.get(kind, ({}, 0))
            if not group or used + size > limit:
                group, used = {}, 0
                groups.append(group)
            group[index] = entry
            filling[kind] = group, used + size
        return [Pack(group, route(next(iter(group.values())).device)) for group in groups]


class Pack:
    """Tensors of one dtype that go through a strategy as one, and the buffer that holds them."""

    def __init__(self, entries: dict[int, Entry], device: torch.device, flat: bool = True) -> None:
        members = list(entries.values())
        self.entries, self.indices = entries, list(entries)
        self.names = tuple(entry.name for entry in members)
        self.shapes = tuple(entry.wire_shape for entry in members)
        self.sizes = [shape.numel() for shape in self.shapes]
        self.shape = torch.Size([sum(self.sizes)]) if flat else self.shapes[0]
        self.dtype, self.device = members[0].wire_dtype, device
        self.has_complex = any(entry.dtype.is_complex for entry in members)
        self.only_buffers = all(entry.is_buffer for entry in members)
        self.converts = any(
            entry.device != device or entry.dtype.to_real() != self.dtype for entry in members
        )
        self.allocated: dict[object, Tensor] = {}

    def scratch(self, key: object, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory that is kept for the next call, since fresh pages cost more than a pass does."""
        known = self.allocated.get(key)
        if known is None or known.shape != tuple(shape) or known.dtype != dtype:
            with torch.inference_mode(False):
                self.allocated[key] = torch.zeros(shape, dtype=dtype, device=self.device)
        return self.allocated[key]

    @property
    def buffer(self) -> Tensor:
        return self.scratch("buffer", self.shape, self.dtype)

    @cached_property
    def views(self) -> list[Tensor]:
        """The buffer's part for each tensor. They are plain aliases, so each can be a gradient."""
        return [view.data for view in self.split(self.buffer)]

    def split(self, joined: Tensor) -> list[Tensor]:
        parts = joined.reshape(-1).split(self.sizes)
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]
