"""Dividing a bucket's layers among the ranks of a host."""

import re
from collections.abc import Mapping, Sequence
from itertools import cycle, groupby

import torch
from torch import Tensor

from aggbench import torch_private
from aggbench.packing.layers import Layers
from aggbench.packing.layout import Entry, Pack

# No parameter's name has two dots in a row.
_SEPARATOR = ".."


def parameter_of(key: str) -> tuple[str, str | None]:
    """The name behind a key of a strategy's state, and the whole shape if it is a shard's key."""
    name, *others = key.split(_SEPARATOR)
    return name, others[0] if others else None


def stretch_of(key: str, size: int) -> range:
    """Which of a layer's elements the state under a key is for."""
    stretch = range(size)
    for rank, ranks in re.findall(rf"{re.escape(_SEPARATOR)}piece on rank (\d+) of (\d+)", key):
        each, extra = divmod(len(stretch), int(ranks))
        start, stop = (each * r + min(r, extra) for r in (int(rank), int(rank) + 1))
        stretch = stretch[start:stop]
    return stretch


def owners(shapes: Mapping[str, torch.Size], ranks: int) -> dict[str, int]:
    """The rank that gets each of a model's layers whole, whichever bucket the layer is in.

    Layers of one shape are dealt out in turn, from the largest down and the least loaded rank on.
    So the part of a model that is in one bucket, or that is not frozen, is spread too.
    """
    loads, found = [0] * ranks, {}
    by_size = sorted(shapes, key=lambda name: (-shapes[name].numel(), shapes[name]))
    for shape, names in groupby(by_size, shapes.__getitem__):
        turns = cycle(sorted(range(ranks), key=loads.__getitem__))
        for name, rank in zip(names, turns, strict=False):
            found[name] = rank
            loads[rank] += shape.numel()
    return found


class Shards:
    """A buffer that holds some layers as one shard for each rank, and this rank's as a pack.

    Args:
        entries: the layers, under the keys of their state.
        owner_of: each layer's rank. Without it, every rank gets an equal piece of every layer.
        flat: as for `Pack`.

    Attributes:
        rows: each rank's shard. Those of pieces are padded to one length.
        positions: the layers that this rank has a part of.
        pack: those parts, under keys of their own; None if there are none.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        rank: int,
        ranks: int,
        owner_of: Sequence[int] | None,
        flat: bool,
    ) -> None:
        sizes, turns = [entry.shape.numel() for entry in entries], range(ranks)
        if owner_of is None:
            cuts = [[size // ranks + (r < size % ranks) for r in turns] for size in sizes]
        else:
            pairs = zip(sizes, owner_of, strict=True)
            cuts = [[size * (r == owner) for r in turns] for size, owner in pairs]
        by_rank = [*zip(*cuts, strict=True)]
        filled = [*map(sum, by_rank)]
        lengths = filled if owner_of is not None else [max(filled)] * ranks
        dtype, device = entries[0].dtype, entries[0].device
        with torch.inference_mode(False):
            self.buffer = torch.zeros(sum(lengths), dtype=dtype, device=device)
            self.rows = [*self.buffer.split(lengths)]
            pieces = [self.rows[r][: filled[r]].split(by_rank[r]) for r in turns]
            own = self.rows[rank][: filled[rank]]
        self._cuts = [[size for size in cut if size] for cut in cuts]
        self._pieces = [pieces[r][i] for i, cut in enumerate(cuts) for r in turns if cut[r]]
        self.positions = [i for i, cut in enumerate(cuts) if cut[rank]]
        self.pack: Pack | None = None
        if self.positions:
            label = f"{'piece' if owner_of is None else 'layer'} on rank {rank} of {ranks}"
            parts = {}
            for i in self.positions:
                name, shape = entries[i].name, entries[i].shape
                whole = [] if parameter_of(name)[1] else [str([*shape])]
                parts[i] = entries[i]._replace(
                    name=_SEPARATOR.join([name, *whole, label]),
                    shape=torch.Size([cuts[i][rank]]) if owner_of is None else shape,
                )
            self.pack = Pack(parts, device, flat)
            self.pack.allocated["buffer"] = own.view(self.pack.shape)

    def _pieces_of(self, layers: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(layers, self._cuts, strict=True)
        return [piece for layer, cut in pairs for piece in layer.view(-1).split_with_sizes(cut)]

    def copy_from(self, layers: Sequence[Tensor]) -> None:
        torch_private.foreach_copy_(self._pieces, self._pieces_of(layers))

    def copy_to(self, layers: Sequence[Tensor]) -> None:
        torch_private.foreach_copy_(self._pieces_of(layers), self._pieces)

    def own_layers(self) -> Layers:
        """This rank's shard, where it lies in the buffer."""
        assert self.pack is not None
        layers = Layers(self.pack, self.pack.views)
        layers.replace(self.pack.buffer)
        return layers
