"""Reading a model's gradients or weights for one call, and putting the results back."""

from collections.abc import Collection
from functools import cached_property
from itertools import filterfalse

import torch
from torch import Tensor, nn

from aggbench.errors import InputError
from aggbench.packing import dtensors
from aggbench.packing.flat import densified
from aggbench.packing.layers import Layers
from aggbench.packing.layout import Entry, Pack
from aggbench.torch_private import local_tensor

#: What a rank has for a parameter. The ranks use the largest of their answers.
MISSING, FROZEN, SPARSE, DENSE = range(4)


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP and `torch.compile`, whose parameter names are the user's."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model, a torch.nn.Module, but got {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    if type(model).__name__ == "OptimizedModule":
        return unwrap(next(model.children()))
    return model


def span_of(tensor: Tensor) -> int:
    """The number of elements in memory from its first to its last."""
    return 1 + sum((size - 1) * tensor.stride(dim) for dim, size in enumerate(tensor.shape))


def _is_dense(tensor: Tensor) -> bool:
    """Whether each element has a place of its own, with no gaps between them."""
    if tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
        return True
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1]).is_contiguous()


def _writable(grad: Tensor, parameter: Tensor) -> Tensor:
    """The gradient if a result can be stored in it, or else a copy."""
    if grad.is_sparse or grad.requires_grad:
        grad = densified(grad.detach())
    grad = grad.resolve_conj().resolve_neg()
    # autograd.grad of a sum has one element for all places.
    return grad if _is_dense(grad) else torch.empty_like(parameter, dtype=grad.dtype).copy_(grad)


def zero_gradient(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros_like(parameter, dtype=dtype)


def _overlapping(tensors: dict[int, Tensor], have_gaps: bool = False) -> list[int]:
    """Those that share memory with another, leaving out one of each cluster."""
    found, end, starts = [], 0, {index: tensor.data_ptr() for index, tensor in tensors.items()}
    for index in sorted(starts, key=starts.__getitem__):
        if (start := starts[index]) < end:
            found.append(index)
        tensor = tensors[index]
        size = span_of(tensor) * tensor.itemsize if have_gaps else tensor.nbytes
        if (stop := start + size) > end:
            end = stop
    return found


class Weights:
    """A model's parameters, and its buffers if asked for. A shared one is listed once.

    Of one that is sharded, a strategy gets this rank's shard.

    Attributes:
        read_only: the indices of those that a strategy gets a copy of, which is then dropped.
        outline: all that `entries` follows from, in a form that is quick to make and to compare.
            It is flat, since a tuple for each of many tensors sets off full garbage collections.
    """

    def __init__(self, model: nn.Module, buffers: bool = False) -> None:
        named = self.parameters = dtensors.named_parameters(model)
        self.names, self.members = list(named), list[Tensor](named.values())
        self._first_buffer = len(self.members)
        for name, buffer in model.named_buffers() if buffers else ():
            # A sparse buffer, such as a graph's adjacency, is data rather than a statistic.
            if buffer.layout == torch.strided:
                self.names.append(name)
                self.members.append(buffer)
        self._sources: dict[int, Tensor] = {}
        self._copied: list[int] = []
        self.read_only: Collection[int] = ()
        self._model = model
        outline: list[object] = [self.names, self._first_buffer]
        try:
            for member in map(local_tensor, self.members):
                outline += member.shape
                outline += member.dtype, member.device, not member.data_ptr()
        except (RuntimeError, ValueError):
            outline += self.entries  # This says what is wrong.
        self.outline = outline

    @cached_property
    def entries(self) -> list[Entry]:
        entries = []
        for i, (name, member) in enumerate(zip(self.names, self.members, strict=True)):
            if nn.parameter.is_lazy(member):
                raise InputError(f"{name!r} is not initialized yet: run a forward pass first")
            local = local_tensor(member)
            if local.layout != torch.strided or (local.numel() and not local.data_ptr()):
                raise InputError(
                    f"{name!r} is sparse or on the meta device: aggregate a model whose tensors "
                    "are dense and have memory"
                )
            shard = "" if local is member else str(dtensors.Region.of(member))
            dtype, is_buffer = self._dtype(name, member), i >= self._first_buffer
            entries.append(Entry(name, local.shape, dtype, local.device, is_buffer, shard=shard))
        return entries

    def _dtype(self, name: str, member: Tensor) -> torch.dtype:
        return member.dtype

    def select(self, ids: Collection[int], presence: list[int]) -> None:
        """Count all other parameters as missing."""
        for index in range(self._first_buffer):
            if id(self.members[index]) not in ids:
                presence[index] = MISSING

    def frozen(self) -> list[int]:
        parameters = self.members[: self._first_buffer]
        return [index for index, each in enumerate(parameters) if not each.requires_grad]

    def presence(self, fill_in: bool) -> list[int]:
        """What this rank has. `fill_in` counts any gradient that could exist as there."""
        return [DENSE if member.numel() else MISSING for member in self.members]

    def prepare(self, presence: list[int]) -> None:
        """Give each tensor that is present memory of its own, which a strategy may change."""
        dtensors.reshard(self._model)
        present = ((i, local_tensor(self.members[i])) for i, code in enumerate(presence) if code)
        self._sources = {index: local.data for index, local in present if local.numel()}
        strided = filterfalse(Tensor.is_contiguous, self._sources.values())
        self._copied = _overlapping(self._sources, not all(map(_is_dense, strided)))
        for index in {*self._copied, *self.read_only} & self._sources.keys():
            self._sources[index] = self._sources[index].clone()

    def layers(self, pack: Pack) -> Layers:
        sources = [*map(self._sources.__getitem__, pack.indices)]
        if pack.has_complex:
            sources = [torch.view_as_real(s) if s.is_complex() else s for s in sources]
        return Layers(pack, sources)

    def put(self, layers: Layers, result: Tensor | None) -> None:
        layers.store(result)

    def finish(self) -> None:
        for index in self._copied:
            if index not in self.read_only:
                local_tensor(self.members[index]).data.copy_(self._sources[index])


class Gradients(Weights):
    """The gradients of a model's parameters."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._grads = [member.grad for member in self.members]
        self._shards: dict[int, Tensor] = {}
        outline = self.outline
        for member, grad in zip(self.members, self._grads, strict=True):
            if grad is None:
                outline += None, getattr(member, "grad_dtype", None)
            else:
                outline += grad.shape
                outline.append(grad.dtype)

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
        for member, grad in zip(self.members, self._grads, strict=True):
            if not member.numel() or (not member.requires_grad if fill_in else grad is None):
                codes.append(MISSING)
            else:
                sparse = id(member) in self._sparse_tables if grad is None else grad.is_sparse
                codes.append(SPARSE if sparse else DENSE)
        return codes

    def prepare(self, presence: list[int]) -> None:
        for index, code in enumerate(presence):
            if code:
                member, grad = self.members[index], self._grads[index]
                if grad is None:
                    grad = member.grad = zero_gradient(member, self.entries[index].dtype)
                if (local := local_tensor(grad)) is not grad:
                    self._shards[index] = local.data
                    continue
                if (
                    not grad.is_contiguous()
                    or grad.requires_grad
                    or grad.is_conj()
                    or grad.is_neg()
                ):
                    grad = member.grad = _writable(grad, member)
                self._sources[index] = grad
        for index in _overlapping(self._sources):
            self.members[index].grad = self._sources[index] = self._sources[index].clone()
        self._sources |= self._shards
        self._sparse = [index for index, code in enumerate(presence) if code == SPARSE]

    def put(self, layers: Layers, result: Tensor | None) -> None:
        """Where the result is in the pack's buffer, its views become plain gradients."""
        if self._shards or not layers.is_in_buffer(result) or layers.pack.converts:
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
