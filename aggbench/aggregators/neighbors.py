"""What the decentralized strategies share: a rank's place in a topology, and mixing."""

import hashlib
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import topology as topologies
from aggbench.aggregators.direct import DirectAggregation
from aggbench.backend import routes
from aggbench.backend.p2p import SendRecv
from aggbench.errors import InputError, whole_number
from aggbench.kernels import dense
from aggbench.packing.layout import Pack
from aggbench.topology.creation import name_or_file
from aggbench.topology.mixing import Topology

# Pieces this large are still in the cache when they are mixed.
_PIECE_BYTES = 2**21
_GPU_PIECE_BYTES = 2**27
_SMALLEST_PIECE_BYTES = 2**18
_PIECES_IN_FLIGHT = 2


@dataclass(frozen=True)
class Round:
    """One rank's part in a step: its own weight, its sources' weights, and whom it sends to."""

    matrix: np.ndarray
    own: float
    sources: dict[int, float]
    targets: list[int]
    degree: int

    @classmethod
    def of(cls, matrix: np.ndarray, rank: int) -> "Round":
        linked = (matrix > 0) & ~np.eye(len(matrix), dtype=bool)
        sources = {int(j): float(matrix[rank, j]) for j in np.flatnonzero(linked[rank])}
        targets = np.flatnonzero(linked[:, rank]).tolist()
        return cls(matrix, float(matrix[rank, rank]), sources, targets, int(linked.sum(1).max()))


def _pieces(tensors: list[Tensor], length: int) -> Iterator[list[Tensor]]:
    """Runs of at most `length` elements. Small tensors are joined, and others need no copy."""
    small: list[Tensor] = []
    room = length
    for tensor in tensors:
        if (size := tensor.numel()) >= length // 4:
            yield from ([part] for part in tensor.view(-1).chunk(-(-size // length)))
            continue
        if size > room:
            yield small
            small, room = [], length
        small.append(tensor.view(-1))
        room -= size
    if small:
        yield small


def mix(
    tensors: list[Tensor], step: Round, op: str, group: dist.ProcessGroup | None, pack: Pack
) -> None:
    """Replace contiguous tensors by the weighted mean, or the extreme, of the neighbourhood.

    They go piece by piece, so that the buffers hold less than one copy whatever the degree.
    """
    if not step.sources and not step.targets:
        return
    share = sum(tensor.nbytes for tensor in tensors) // (_PIECES_IN_FLIGHT * (step.degree + 1))
    most = _PIECE_BYTES if tensors[0].is_cpu else _GPU_PIECE_BYTES
    length = min(most, max(_SMALLEST_PIECE_BYTES, share)) // tensors[0].itemsize
    shape = _PIECES_IN_FLIGHT, step.degree + 1, min(length, sum(t.numel() for t in tensors))
    # By layer, each would keep a copy of itself for every neighbour.
    room = pack.room if len(pack.names) > 1 else lambda *_: tensors[0].new_empty(shape)
    buffers = room("pieces", shape, tensors[0].dtype)
    flying: deque[tuple[list[Tensor], Tensor, SendRecv]] = deque()

    def land() -> None:
        piece, mine, swap = flying.popleft()
        theirs = list(swap.wait().values())
        if op == "avg":
            dense.weighted_sum(piece, [mine, *theirs], [step.own, *step.sources.values()])
        else:
            for other in theirs:
                (torch.minimum if op == "min" else torch.maximum)(mine, other, out=mine)
            torch._foreach_copy_(piece, dense.parts(mine, piece))

    for index, piece in enumerate(_pieces(tensors, length)):
        if len(flying) == _PIECES_IN_FLIGHT:
            land()
        size = sum([part.numel() for part in piece])
        spare, *rooms = buffers[index % _PIECES_IN_FLIGHT, :, :size].unbind()
        mine = piece[0] if len(piece) == 1 else torch.cat(piece, out=spare)
        receives = dict(zip(step.sources, rooms, strict=False))
        flying.append((piece, mine, SendRecv(dict.fromkeys(step.targets, mine), receives, group)))
    while flying:
        land()


class NeighborAggregation(DirectAggregation):
    """A strategy on a topology. Only its first call involves all ranks."""

    neighbors_only = True
    claims = frozenset({"consensus"})
    _directed = False

    def _use_topology(self, topology: Any, seed: int, neighbors: list[int] | None = None) -> None:
        is_text = isinstance(topology, str | os.PathLike)
        self._source = name_or_file(topology) if is_text else topology
        self._seed, self._neighbors = whole_number("seed", seed, 0), neighbors
        self._topology: Topology | None = None
        self._rounds: dict[int, Round] = {}

    def _topology_at(self, world_size: int, source: Any = None) -> Topology:
        source = self._source if source is None else source
        return topologies.create(source, world_size, seed=self._seed, directed=self._directed)

    def _check_world_size(self, world_size: int) -> None:
        if self._neighbors is None:
            self._topology_at(world_size)

    def _round(self, index: int = 0, per_call: int = 1) -> Round:
        """The `index`-th of this call's rounds."""
        size = dist.get_world_size(self.group)
        if self._topology is None or self._topology.world_size != size:
            self._topology, self._rounds = self._agree_on_topology(size), {}
        step = self.bucket.step * per_call + index if self._topology.period > 1 else 0
        if step not in self._rounds:
            if len(self._rounds) >= per_call:
                self._rounds.clear()
            self._rounds[step] = Round.of(self._topology.matrix(step), dist.get_rank(self.group))
        return self._rounds[step]

    def _agree_on_topology(self, size: int) -> Topology:
        """Every rank raises if any has a bad topology, or another one than the rest."""
        topology = None
        mine: tuple[str, Any] = ("neighbors", self._neighbors)
        if self._neighbors is None:
            try:
                topology = self._topology_at(size)
                matrices = np.stack([topology.matrix(0), topology.matrix(1)]).round(9)
                mine = ("matrix", hashlib.sha256(matrices.tobytes()).hexdigest())
            except InputError as error:
                mine = ("error", str(error))
        routes.connect(self.group)
        everyone = routes.gather_objects(mine, self.group)
        for kind, content in everyone:
            if kind == "error":
                raise InputError(content)
        if all(kind == "neighbors" for kind, _ in everyone):
            return self._topology_at(size, [neighbors for _, neighbors in everyone])
        if topology is None or everyone.count(mine) < size:
            other = next(rank for rank, theirs in enumerate(everyone) if theirs != everyone[0])
            raise InputError(
                f"ranks 0 and {other} have different topologies: pass the same one on all ranks, "
                "or each rank's own neighbors on all"
            )
        return topology
