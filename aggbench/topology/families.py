"""The named topologies: each gives the doubly stochastic matrix of a step, at any size."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from aggbench.topology.mixing import equal_shares, metropolis

#: Random matchings never repeat, so they are judged over this many steps.
RANDOM_WINDOW = 64


def _never_changes(size: int) -> int:
    return 1


def _hops(size: int) -> int:
    return max(1, (size - 1).bit_length())


def _grid_peers(rows: int, size: int, rank: int) -> set[int]:
    columns = size // rows
    across = {rank - rank % columns + (rank + way) % columns for way in (-1, 1)}
    return (across | {(rank + way * columns) % size for way in (-1, 1)}) - {rank}


def _ring(size: int, rank: int, step: int) -> Iterable[int]:
    return _grid_peers(1, size, rank)


def _torus(size: int, rank: int, step: int) -> Iterable[int]:
    return _grid_peers(max(d for d in range(1, math.isqrt(size) + 1) if size % d == 0), size, rank)


def _star(size: int, rank: int, step: int) -> Iterable[int]:
    return [0] if rank else range(1, size)


def _exponential(size: int, rank: int, step: int) -> Iterable[int]:
    return {(rank + 2**hop) % size for hop in range(_hops(size))}


def _one_peer(size: int, rank: int, step: int) -> Iterable[int]:
    return [(rank + 2 ** (step % _hops(size))) % size]


def _complete(size: int, seed: int, step: int) -> np.ndarray:
    return np.full((size, size), 1 / size)


def _random(size: int, seed: int, step: int) -> np.ndarray:
    # A bit generator's raw stream, unlike `permutation`, is the same in every version of numpy.
    order = np.argsort(np.random.PCG64([seed, step]).random_raw(size)).tolist()
    return metropolis(zip(order[::2], order[1::2], strict=False), size)


@dataclass(frozen=True)
class Family:
    """A named topology.

    Attributes:
        matrix: of `(size, seed, step)`.
        sends_leaving: of `(size, count)`: the messages that the first `count` ranks send to the
            rest in a mean step. It needs no matrix, so it serves at thousands of ranks.
    """

    summary: str
    matrix: Callable[[int, int, int], np.ndarray]
    sends_leaving: Callable[[int, int], float]
    period: Callable[[int], int] = _never_changes


def _of_peers(
    summary: str,
    peers: Callable[[int, int, int], Iterable[int]],
    weigh: Callable[[Iterable[tuple[int, int]], int], np.ndarray],
    period: Callable[[int], int] = _never_changes,
) -> Family:
    """`peers(size, rank, step)` are those that a rank sends to."""

    def sends_leaving(size: int, count: int) -> float:
        senders = product(range(min(count, size)), range(period(size)))
        return sum(peer >= count for each in senders for peer in peers(size, *each)) / period(size)

    return Family(summary, partial(_matrix, peers, weigh), sends_leaving, period)


def _matrix(peers: Any, weigh: Any, size: int, seed: int, step: int) -> np.ndarray:
    edges = [(rank, peer) for rank in range(size) for peer in peers(size, rank, step)]
    return np.asarray(weigh(edges, size))


FAMILIES = {
    "ring": _of_peers("the ranks on either side", _ring, metropolis),
    "torus": _of_peers(
        "the squarest grid that wraps round; a ring at a prime size", _torus, metropolis
    ),
    "star": _of_peers("rank 0 with each of the others", _star, metropolis),
    "complete": Family(
        "every rank with every other", _complete, lambda n, count: count * (n - count)
    ),
    "exponential": _of_peers("directed, to the ranks 1, 2, 4, … ahead", _exponential, equal_shares),
    "one-peer": _of_peers(
        "directed, to one of those ranks in turn", _one_peer, equal_shares, _hops
    ),
    "random": Family(
        "a new seeded matching in each step",
        _random,
        lambda n, count: count * (n - count) / max(1, n - 1),
        lambda size: RANDOM_WINDOW if size > 2 else 1,
    ),
}
