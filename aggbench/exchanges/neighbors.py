"""Exchanges with a rank's neighbours in a topology."""

import hashlib
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import topology as topologies
from aggbench import torch_private
from aggbench.backend import routes
from aggbench.backend.p2p import PIECES_IN_FLIGHT, SendRecv, mix_in_place
from aggbench.codecs import wire
from aggbench.codecs.base import Codec, CodecState, Message, encode
from aggbench.errors import InputError, whole_number
from aggbench.kernels import dense
from aggbench.topology.creation import name_or_file
from aggbench.topology.mixing import Topology

if TYPE_CHECKING:
    from aggbench.aggregators.bucket import Bucket

# Pieces this large are still in the cache when they are mixed.
_PIECE_BYTES = 2**21
_GPU_PIECE_BYTES = 2**27
_SMALLEST_PIECE_BYTES = 2**18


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
    left = length
    for tensor in tensors:
        if (size := tensor.numel()) >= length // 4:
            yield from ([part] for part in tensor.view(-1).chunk(-(-size // length)))
            continue
        if size > left:
            yield small
            small, left = [], length
        small.append(tensor.view(-1))
        left -= size
    if small:
        yield small


@lru_cache(1024)
def _piece_bytes(sizes: tuple[int, ...], dtype: torch.dtype, length: int) -> list[int]:
    tensors = [torch.empty(size, dtype=dtype, device="meta") for size in sizes]
    return [sum(part.nbytes for part in piece) for piece in _pieces(tensors, length)]


def _mix(bucket: "Bucket", tensors: list[Tensor], step: Round, op: str) -> Iterator[Any]:
    """One round. It goes piece by piece, so the buffers hold under one copy whatever the degree."""
    share = sum(tensor.nbytes for tensor in tensors) // (PIECES_IN_FLIGHT * (step.degree + 1))
    most = _PIECE_BYTES if tensors[0].is_cpu else _GPU_PIECE_BYTES
    length = min(most, max(_SMALLEST_PIECE_BYTES, share)) // tensors[0].itemsize

    def piece_bytes() -> list[int]:
        return _piece_bytes(tuple(map(Tensor.numel, tensors)), tensors[0].dtype, length)

    if (
        op == "avg"
        and not bucket.async_op
        and mix_in_place(tensors, step.own, step.sources, step.targets, bucket.group, piece_bytes)
    ):
        return
    shape = PIECES_IN_FLIGHT, step.degree + 1, min(length, sum(t.numel() for t in tensors))
    # By layer, each would keep a copy of itself for every neighbour.
    is_kept, like = len(bucket.names) > 1, tensors[0]
    buffers = bucket.scratch("pieces", shape, like.dtype) if is_kept else like.new_empty(shape)
    in_flight: deque[tuple[list[Tensor], Tensor, SendRecv]] = deque()

    def mix_oldest() -> None:
        piece, mine, transfer = in_flight.popleft()
        theirs = list(transfer.wait().values())
        if op == "avg":
            dense.weighted_sum(piece, [mine, *theirs], [step.own, *step.sources.values()])
        else:
            for other in theirs:
                (torch.minimum if op == "min" else torch.maximum)(mine, other, out=mine)
            torch_private.foreach_copy_(piece, dense.parts(mine, piece))

    for index, piece in enumerate(_pieces(tensors, length)):
        if len(in_flight) == PIECES_IN_FLIGHT:
            mix_oldest()
        size = sum([part.numel() for part in piece])
        spare, *incoming = buffers[index % PIECES_IN_FLIGHT, :, :size].unbind()
        mine = piece[0] if len(piece) == 1 else torch.cat(piece, out=spare)
        receives = dict(zip(step.sources, incoming, strict=False))
        sends = dict.fromkeys(step.targets, mine)
        in_flight.append((piece, mine, SendRecv(sends, receives, bucket.group)))
    if bucket.async_op:
        yield [transfer for _, _, transfer in in_flight]
    while in_flight:
        mix_oldest()


class Neighbors:
    """Exchanges with a rank's neighbours in a topology, from which gossip strategies are built.

    Make it once, in the strategy's constructor. Only its first exchange involves all ranks.

    Args:
        topology: anything that `aggbench.topology.create` accepts.
        seed: for the topology `random`.
        directed: edges go one way, as for `aggbench.topology.create`.
        neighbors: this rank's own neighbours, in place of a topology.
        fixed: refuse a topology that changes from step to step.

    Examples:
        >>> import aggbench, torch
        >>> class Gossip(aggbench.Aggregation):
        ...     ops, neighbors_only = ("avg",), True
        ...
        ...     def __init__(self):
        ...         self.neighbors = aggbench.exchanges.Neighbors("ring")
        ...
        ...     def _agg_bucket(self, bucket, op):
        ...         print(self.neighbors.matrices(bucket))
        ...         yield from self.neighbors.mix(bucket, op)
        >>> Gossip().agg_model()(torch.nn.Linear(1, 1))  # A rank that is alone keeps all it has.
        [array([[1.]])]
    """

    def __init__(
        self,
        topology: Any = "ring",
        *,
        seed: int = 0,
        directed: bool = False,
        neighbors: Iterable[int] | None = None,
        fixed: bool = False,
    ) -> None:
        if neighbors is not None:
            if not (isinstance(topology, str) and topology == "ring"):
                raise InputError("neighbors and topology both describe the graph: pass only one")
            if not isinstance(neighbors, Iterable):
                raise InputError(f"neighbors must be a list of ranks, not {neighbors!r}")
            # Whether they are in range is checked later, so that all ranks raise together.
            neighbors = [whole_number("a neighbour", peer, -(2**31)) for peer in neighbors]
        self._seed = whole_number("seed", seed, 0)
        is_text = isinstance(topology, str | os.PathLike)
        self._source = name_or_file(topology) if is_text else topology
        self._directed, self._neighbors, self._fixed = directed, neighbors, fixed
        self._topology: Topology | None = None
        self._known: tuple[object, list[Round]] = None, []

    def check(self, world_size: int) -> None:
        """Raise `ValueError` unless the topology suits so many ranks. Call it in `_agg_check`.

        Args:
            world_size: the number of ranks.
        """
        if self._neighbors is None:
            self._create(world_size, self._source)

    def matrices(self, bucket: "Bucket", rounds: int = 1) -> list[np.ndarray]:
        """The weights with which this call mixes.

        Args:
            bucket: the bucket of this call.
            rounds: the rounds in each call.

        Returns:
            The mixing matrix W of each round.
        """
        return [step.matrix for step in self._rounds(bucket, rounds)]

    def mix(
        self, bucket: "Bucket", op: str, data: Tensor | None = None, *, rounds: int = 1
    ) -> Iterator[Any]:
        """Replace a bucket's layers by a weighted mean of the neighbourhood's.

            x[i] = Σ W[i, j] · x[j]

        Args:
            bucket: the bucket of this call.
            op: `avg`; or `min` or `max`, for the neighbourhood's extreme.
            data: a contiguous tensor of the bucket's size, to mix in place of the layers.
            rounds: how often to mix.

        Returns:
            A generator, for `yield from`.
        """
        tensors = bucket._layers.tensors() if data is None else [bucket._checked(data)]
        for step in self._rounds(bucket, rounds):
            if step.sources or step.targets:
                yield from _mix(bucket, tensors, step, op)
            elif bucket.async_op:
                yield []  # The other ranks start their next bucket here.

    def send(
        self, bucket: "Bucket", codec: Codec, data: Tensor
    ) -> Generator[Any, None, dict[int, Message]]:
        """Encode a tensor contractively, and trade messages with the neighbours, by `yield from`.

        Args:
            bucket: the bucket of this call.
            codec: the compressor.
            data: what to encode, finite and float32 or float64.

        Returns:
            The messages by the rank of their sender, with this rank's own last.
        """
        step, group, device = self._rounds(bucket, 1)[0], bucket.group, data.device
        mine = encode(codec, data, CodecState.of(bucket, contractive=True))
        del data
        sizes = dict.fromkeys(step.sources, size := wire.size_of(mine, codec.fixed_size_messages))
        if not codec.fixed_size_messages:
            announced = dict.fromkeys(step.targets, torch.full([1], size, device=device))
            heard = {source: torch.empty(1, dtype=torch.int64, device=device) for source in sizes}
            sizes = {s: int(n) for s, n in SendRecv(announced, heard, group).wait().items()}
        sent = wire.write(mine, codec.fixed_size_messages, True, size, device)
        receives = {source: sent.new_empty(length) for source, length in sizes.items()}
        transfer = SendRecv(dict.fromkeys(step.targets, sent), receives, group)
        if bucket.async_op:
            yield transfer
        like = mine if codec.fixed_size_messages else None
        theirs = {source: wire.read(packed, like) for source, packed in transfer.wait().items()}
        return theirs | {group.rank(): mine}

    def _create(self, world_size: int, source: Any) -> Topology:
        topology = topologies.create(source, world_size, seed=self._seed, directed=self._directed)
        if self._fixed and topology.period > 1:
            raise InputError(
                "this strategy needs neighbours that stay, since they keep estimates of each "
                "other: use a fixed topology, such as ring or exponential"
            )
        return topology

    def _rounds(self, bucket: "Bucket", count: int) -> list[Round]:
        rank, size = bucket.group.rank(), bucket.group.size()
        if self._topology is None or self._topology.world_size != size:
            self._topology, self._known = self._agree_on_topology(bucket.group), (None, [])
        first = bucket.step * count if self._topology.period > 1 else 0
        if self._known[0] != (first, count, rank):
            steps = range(first, first + count)
            self._known = (
                (first, count, rank),
                [Round.of(self._topology.matrix(s), rank) for s in steps],
            )
        return self._known[1]

    def _agree_on_topology(self, group: dist.ProcessGroup) -> Topology:
        """Every rank raises if any has a bad topology, or another one than the rest."""
        topology, size = None, group.size()
        mine: tuple[str, Any] = ("neighbors", self._neighbors)
        if self._neighbors is None:
            try:
                topology = self._create(size, self._source)
                matrices = np.stack([topology.matrix(0), topology.matrix(1)]).round(9)
                mine = ("matrix", hashlib.sha256(matrices.tobytes()).hexdigest())
            except InputError as error:
                mine = ("error", str(error))
        routes.connect(group)
        everyone = routes.gather_objects(mine, group)
        for kind, content in everyone:
            if kind == "error":
                raise InputError(content)
        if all(kind == "neighbors" for kind, _ in everyone):
            return self._create(size, [neighbors for _, neighbors in everyone])
        if topology is None or everyone.count(mine) < size:
            other = next(rank for rank, theirs in enumerate(everyone) if theirs != everyone[0])
            raise InputError(
                f"ranks 0 and {other} have different topologies: pass the same one on all ranks, "
                "or each rank's own neighbors on all"
            )
        return topology
