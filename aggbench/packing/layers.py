"""One call's tensors of a pack, in whichever form a strategy wants them."""

from functools import lru_cache

import torch
from torch import Tensor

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
        torch._foreach_copy_(targets, values)


class Layers:
    """`sources` are the model's own memory. A copy is made only when a form needs one."""

    def __init__(self, pack: Pack, sources: list[Tensor]) -> None:
        self.pack, self.sources = pack, sources
        self._tensors: list[Tensor] | None = None
        self._output: Tensor | None = None

    @classmethod
    def of(cls, data: Tensor) -> "Layers":
        """A lone tensor of real numbers."""
        entry = Entry(f"tensor{list(data.shape)}", data.shape, data.dtype, data.device)
        return cls(Pack({0: entry}, data.device, flat=False), [data])

    def tensors(self) -> list[Tensor]:
        """Each layer, contiguous, to read or to change in place."""
        if self._tensors is None:
            if self.pack.converts:
                self._tensors = self.pack.split(self._fill())
            elif len(self.sources) == 1:
                self._tensors = [_in_order(self.sources[0])]
            else:
                self._tensors = [*map(Tensor.contiguous, self.sources)]
        return self._tensors

    def packed(self, factor: float = 1) -> Tensor:
        """All the layers in one tensor, times a factor."""
        pack = self.pack
        in_one_pass = factor != 1 and pack.device.type == "cpu" and not pack.converts
        if in_one_pass and len(self.sources) > 1 and all(s.is_contiguous() for s in self.sources):
            for view, source in zip(pack.views, self.sources, strict=True):
                torch.mul(source, factor, out=view)
            return pack.buffer
        whole = self.output() if len(self.sources) == 1 else self._fill()
        return whole if factor == 1 else whole.mul_(factor)

    def output(self) -> Tensor:
        """Room for the result, shaped like `packed()`. It may be the layers' own memory."""
        if self._output is None:
            alone = len(self.sources) == 1
            self._output = self.tensors()[0].view(self.pack.shape) if alone else self.pack.buffer
        return self._output

    def _fill(self) -> Tensor:
        _store_all(self.pack.views, self.sources)
        return self.pack.buffer

    def results(self, result: Tensor | None) -> list[Tensor]:
        """Each layer's part of a result. None stands for a change to `tensors()` in place."""
        if result is None:
            return self.tensors()
        if self.is_buffer(result):
            return self.pack.views
        return self.pack.split(result)

    def is_buffer(self, result: Tensor | None) -> bool:
        buffer = self.pack.rooms.get("buffer")
        if result is None or buffer is None or result.dtype != buffer.dtype:
            return False
        return result.data_ptr() == buffer.data_ptr() and result.is_contiguous()

    def store(self, result: Tensor | None) -> None:
        """Copy a result to the sources."""
        _store_all(self.sources, self.results(result))

    def scale(self, factor: float) -> None:
        """Multiply the sources, before any form of them is taken or after a result is stored."""
        torch._foreach_mul_(self.sources, factor)
