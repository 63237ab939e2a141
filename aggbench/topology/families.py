"""The named topologies: each gives the doubly stochastic matrix of a step, at any size."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from aggbench.topology.mixing import equal_shares, metropolis

#: Random matchings never repeat, so they are judged over this many steps.
RANDOM_WINDOW = 64


def _hops(size: int) -> int:
    return max(1, (size - 1).bit_length())


def _grid(rows: int, columns: int) -> np.ndarray:
    size = rows * columns
    across = [(i, i - i % columns + (i + 1) % columns) for i in range(size)]
    down = [(i, (i + columns) % size) for i in range(size)]
    return metropolis(across + down, size)


def _ring(size: int, seed: int, step: int) -> np.ndarray:
    return _grid(1, size)


def _torus(size: int, seed: int, step: int) -> np.ndarray:
    rows = max(d for d in range(1, math.isqrt(size) + 1) if size % d == 0)
    return _grid(rows, size // rows)


def _star(size: int, seed: int, step: int) -> np.ndarray:
    return metropolis([(0, leaf) for leaf in range(size)], size)


def _complete(size: int, seed: int, step: int) -> np.ndarray:
    return np.full((size, size), 1 / size)


def _exponential(size: int, seed: int, step: int) -> np.ndarray:
    edges = [(i, (i + 2**hop) % size) for i in range(size) for hop in range(_hops(size))]
    return equal_shares(edges, size)


def _one_peer(size: int, seed: int, step: int) -> np.ndarray:
    return equal_shares([(i, (i + 2 ** (step % _hops(size))) % size) for i in range(size)], size)


def _random(size: int, seed: int, step: int) -> np.ndarray:
    # A bit generator's raw stream, unlike `permutation`, is the same in every version of numpy.
    order = np.argsort(np.random.PCG64([seed, step]).random_raw(size)).tolist()
    return metropolis(zip(order[::2], order[1::2], strict=False), size)


@dataclass(frozen=True)
class Family:
    """`matrix(size, seed, step)`, and the period at a size."""

    summary: str
    matrix: Callable[[int, int, int], np.ndarray]
    period: Callable[[int], int] = lambda size: 1


FAMILIES = {
    "ring": Family("the ranks on either side", _ring),
    "torus": Family("the squarest grid that wraps round; a ring at a prime size", _torus),
    "star": Family("rank 0 with each of the others", _star),
    "complete": Family("every rank with every other", _complete),
    "exponential": Family("directed, to the ranks 1, 2, 4, … ahead", _exponential),
    "one-peer": Family("directed, to one of those ranks in turn", _one_peer, _hops),
    "random": Family(
        "a new seeded matching in each step", _random, lambda size: RANDOM_WINDOW if size > 2 else 1
    ),
}
