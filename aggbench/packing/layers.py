"""One call's tensors of a pack, one by one or flat."""

from functools import lru_cache
from operator import is_

import torch
from torch import Tensor

from aggbench import torch_private
from aggbench.kernels import dense
from aggbench.packing.layout import Entry, Pack


def _in_order(tensor: Tensor) -> Tensor:
    """Contiguous, with the usual strides even along dimensions of 1, where torch allows any.

    A lone layer is its own output, and torch refuses two views of it whose strides differ.
    """
    tensor = tensor.contiguous()
    if 1 not in (shape := tensor.shape) or tensor.stride() == usual_strides(shape):
        return tensor
    return tensor.as_strided(shape, usual_strides(shape))


@lru_cache(1024)
def usual_strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _store(target: Tensor, value: Tensor) -> None:
    if target.data_ptr() == value.data_ptr():
        # Strides may differ along a dimension of 1, as in a channels-last 1 × 1 convolution.
        if target.stride() == value.stride() or (target.is_contiguous() and value.is_contiguous()):
            return
        value = value.clone()
    if 0 in target.stride():  # An expanded tensor has one element for many places.
        once = tuple(slice(None if stride else 1) for stride in target.stride())
        target, value = target[once], value[once]
    if not target.is_floating_point():
        # A large integer that all ranks share must not pick up float64's rounding.
        unchanged = torch.isclose(value.to(target.device), target.to(value.dtype), 1e-15, 0)
        value = torch.where(unchanged, target, value.round().to(target))
    target.copy_(value)


def _store_all(targets: list[Tensor], values: list[Tensor]) -> None:
    """On a GPU, the ordinary copies go as one multi-tensor operation."""
    ordinary: list[tuple[Tensor, Tensor]] = []
    for target, value in zip(targets, values, strict=True):
        if target is value:
            continue
        alike = target.dtype == value.dtype and target.stride() == value.stride()
        if alike and target.data_ptr() != value.data_ptr() and target.is_contiguous():
            ordinary.append((target, value))
        else:
            _store(target, value)
    if ordinary:
        targets, values = map(list, zip(*ordinary, strict=True))
        torch_private.foreach_copy_(targets, values)


class Layers:
    """`sources` are the model's own memory. A copy is made only when a form needs one."""

    def __init__(self, pack: Pack, sources: list[Tensor]) -> None:
        self.pack, self.sources = pack, sources
        self._tensors: list[Tensor] | None = None
        self._flat: Tensor | None = None

    @classmethod
    def of(cls, data: Tensor) -> "Layers":
        """A lone tensor."""
        data = torch.view_as_real(data.data) if data.is_complex() else data.data
        entry = Entry(f"tensor{list(data.shape)}", data.shape, data.dtype, data.device)
        return cls(Pack({0: entry}, data.device, flat=False), [data])

    def tensors(self) -> list[Tensor]:
        """Each layer, contiguous, to read or to change in place."""
        if self._tensors is None:
            if self.pack.converts:
                _store_all(self.pack.views, self.sources)
                self._use_buffer()
            elif len(self.sources) == 1:
                self._tensors = [_in_order(self.sources[0])]
            else:
                self._tensors = [*map(Tensor.contiguous, self.sources)]
        return self._tensors  # type: ignore[return-value]

    def flat(self, scale: float = 1) -> Tensor:
        """All the layers in one tensor, times `scale`. From now on `tensors` are views of it."""
        pack, now = self.pack, self._tensors or self.sources
        if self._flat is None and len(now) == 1:
            self._flat = self.tensors()[0].view(pack.shape)
        elif self._flat is None:
            in_one_pass = scale != 1 and pack.device.type == "cpu" and not pack.converts
            if in_one_pass and all(map(Tensor.is_contiguous, now)):
                for view, tensor in zip(pack.views, now, strict=True):
                    torch.mul(tensor, scale, out=view)
                return self._use_buffer()
            _store_all(pack.views, now)
            self._flat = self._use_buffer()
        return self._flat if scale == 1 else self._flat.mul_(scale)

    def _use_buffer(self) -> Tensor:
        self._tensors, self._flat = self.pack.views, self.pack.buffer
        return self._flat

    def output(self) -> Tensor:
        """Memory for a result, shaped like `flat()`. It may be the layers' own."""
        return self.flat() if len(self.sources) == 1 else self.pack.buffer

    def is_in_buffer(self, result: Tensor | None) -> bool:
        """Here and below, a result of None stands for a change in place."""
        buffer, result = self.pack.allocated.get("buffer"), self._flat if result is None else result
        if result is None or buffer is None or result.dtype != buffer.dtype:
            return False
        return result.data_ptr() == buffer.data_ptr() and result.is_contiguous()

    def replace(self, result: Tensor | None) -> None:
        """Make a result the data, for the strategy that goes on with these layers."""
        if self.is_in_buffer(result):
            self._use_buffer()
        elif result is not None:
            _store_all(self.tensors(), self.pack.split(result))

    def move_to(self, tensors: list[Tensor]) -> None:
        """Make what `tensors()` gave earlier the data again."""
        if tensors is not self._tensors:
            _store_all(tensors, self.tensors())
            self._tensors, self._flat = tensors, None

    def store(self, result: Tensor | None) -> None:
        """Copy a result to the sources."""
        if result is None and self._tensors and all(map(is_, self._tensors, self.sources)):
            return
        if self.is_in_buffer(result):
            _store_all(self.sources, self.pack.views)
        elif result is not None and self._narrows_in_one_pass(result):
            dense.weighted_sum(self.sources, [result.view(-1)], [1.0])
        else:
            _store_all(self.sources, self.tensors() if result is None else self.pack.split(result))

    def _narrows_in_one_pass(self, result: Tensor) -> bool:
        """Whether a float32 result goes to bfloat16 layers that the fused kernel takes."""
        if (result.dtype, self.pack.dtype) != (torch.float32, torch.bfloat16) or self.pack.converts:
            return False
        return all(t.is_cpu and t.is_contiguous() for t in (result, *self.sources))

    def scale(self, factor: float) -> None:
        """Multiply the sources, before any form of them is taken or after a result is stored."""
        torch_private.foreach_mul_(self.sources, factor)
