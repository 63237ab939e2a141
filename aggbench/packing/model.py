"""Reading a model's gradients or weights for one call, and putting the results back."""

from functools import cached_property

import torch
from torch import Tensor, nn

from aggbench.errors import InputError
from aggbench.packing.flat import densified
from aggbench.packing.layers import Layers
from aggbench.packing.layout import Entry, Pack

#: What a rank has for a parameter. The ranks use the largest of their answers.
MISSING, SPARSE, DENSE = range(3)


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP and `torch.compile`, whose parameter names are the user's."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model, a torch.nn.Module, but got {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    if type(model).__name__ == "OptimizedModule":
        return unwrap(next(model.children()))
    return model


def _overlapping(tensors: dict[int, Tensor]) -> list[int]:
    """Those that share memory with another, leaving out one of each cluster."""
    found, end = [], 0
    for start, index in sorted([(tensor.data_ptr(), index) for index, tensor in tensors.items()]):
        if start < end:
            found.append(index)
        end = max(end, start + tensors[index].nbytes)
    return found


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Weights:
    """A model's parameters, and its buffers if asked for. A shared one is listed once."""

    def __init__(self, model: nn.Module, buffers: bool = False) -> None:
        named: list[tuple[str, Tensor]] = list(model.named_parameters())
        first_buffer = len(named)
        self.members: list[Tensor] = []
        self.entries: list[Entry] = []
        # A sparse buffer, such as a graph's adjacency, is data rather than a statistic.
        named += [
            (n, b)
            for n, b in (model.named_buffers() if buffers else ())
            if b.layout == torch.strided
        ]
        for i, (name, member) in enumerate(named):
            if nn.parameter.is_lazy(member):
                raise InputError(f"{name!r} is not initialized yet: run a forward pass first")
            if member.layout != torch.strided or (member.numel() and not member.data_ptr()):
                raise InputError(
                    f"{name!r} is sparse, sharded or on the meta device: aggregate a model whose "
                    "tensors are plain ones"
                )
            self.members.append(member)
            dtype = self._dtype(name, member)
            self.entries.append(Entry(name, member.shape, dtype, member.device, i >= first_buffer))
        self._sources: dict[int, Tensor] = {}
        self._copied: list[int] = []
        self._model = model

    def _dtype(self, name: str, member: Tensor) -> torch.dtype:
        return member.dtype

    def presence(self, fill_in: bool) -> list[int]:
        """What this rank has. `fill_in` counts any gradient that could exist as there."""
        return [DENSE if member.numel() else MISSING for member in self.members]

    def prepare(self, presence: list[int]) -> None:
        """Give each tensor that is present memory of its own, which a strategy may change."""
        self._sources = {i: self.members[i].data for i, code in enumerate(presence) if code}
        self._copied = _overlapping(self._sources)
        for index in self._copied:
            self._sources[index] = self._sources[index].clone()

    def layers(self, pack: Pack) -> Layers:
        return Layers(pack, [_real(self._sources[index]) for index in pack.indices])

    def put(self, layers: Layers, result: Tensor | None) -> None:
        layers.store(result)

    def finish(self) -> None:
        for index in self._copied:
            self.members[index].data.copy_(self._sources[index])


class Gradients(Weights):
    """The gradients of a model's parameters."""

    def _dtype(self, name: str, member: Tensor) -> torch.dtype:
        grad = member.grad
        dtype = (
            getattr(member, "grad_dtype", member.dtype) or (member if grad is None else grad).dtype
        )
        if grad is not None and (grad.dtype != dtype or grad.shape != member.shape):
            raise InputError(
                f"the gradient of {name!r} is {grad.dtype}{list(grad.shape)}, not "
                f"{dtype}{list(member.shape)}: call zero_grad() after changing a parameter"
            )
        return dtype

    @cached_property
    def _sparse_tables(self) -> set[int]:
        tables = (m for m in self._model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        return {id(table.weight) for table in tables if table.sparse}

    def presence(self, fill_in: bool) -> list[int]:
        codes = []
        for member in self.members:
            grad = member.grad
            if not member.numel() or (not member.requires_grad if fill_in else grad is None):
                codes.append(MISSING)
            else:
                sparse = id(member) in self._sparse_tables if grad is None else grad.is_sparse
                codes.append(SPARSE if sparse else DENSE)
        return codes

    def prepare(self, presence: list[int]) -> None:
        for index, code in enumerate(presence):
            if code:
                member, grad = self.members[index], self.members[index].grad
                if grad is None:
                    with torch.inference_mode(False):
                        grad = member.grad = torch.zeros_like(
                            member, dtype=self.entries[index].dtype
                        )
                elif grad.is_sparse or grad.requires_grad or grad.is_conj():
                    grad = member.grad = densified(grad.detach()).resolve_conj()
                self._sources[index] = grad
        for index in _overlapping(self._sources):
            self.members[index].grad = self._sources[index] = self._sources[index].clone()
        self._sparse = [index for index, code in enumerate(presence) if code == SPARSE]

    def put(self, layers: Layers, result: Tensor | None) -> None:
        """Where the result is in the pack's buffer, its views become the gradients."""
        if not layers.is_buffer(result) or layers.pack.converts:
            return layers.store(result)
        for position, (index, view) in enumerate(
            zip(layers.pack.indices, layers.pack.views, strict=True)
        ):
            source = layers.sources[position]
            if source is self._sources[index] and source.stride() == view.stride():
                self.members[index].grad = self._sources[index] = layers.sources[position] = view
            elif source.data_ptr() != view.data_ptr():
                source.copy_(view)

    def finish(self) -> None:
        for index in self._sparse:
            self.members[index].grad = self._sources[index].to_sparse(1)
