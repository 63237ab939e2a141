"""Making a topology from a name, a file, neighbour lists or a matrix."""

import os
from collections.abc import Mapping
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from aggbench.errors import InputError, choose, fold, whole_number
from aggbench.topology import edge_list
from aggbench.topology.families import FAMILIES
from aggbench.topology.mixing import (
    Topology,
    equal_shares,
    from_matrix,
    metropolis,
    require_stochastic,
)

NAMES = tuple(FAMILIES)


def name_or_file(text: str | os.PathLike[str]) -> str | Path:
    """The topology that some text names, or else the file."""
    path = Path(text).expanduser()
    if isinstance(text, str):
        looks_like_file = path.suffix or path.parent != Path() or os.path.isfile(path)  # noqa: PTH113
        if fold(text) in map(fold, NAMES) or not looks_like_file:
            return choose("topology", text, NAMES)
    return path


def create(name: Any, world_size: int, *, seed: int = 0, directed: bool = False) -> Topology:
    """A topology for `world_size` ranks.

    Args:
        name: `ring`, `torus`, `star`, `complete`, `exponential`, `one-peer` or `random`; the path
            of an edge list; a list of each rank's neighbours; or a mixing matrix. Edges and
            neighbours get Metropolis weights.
        seed: for `random`.
        directed: for push-sum. An edge goes one way, a list names those that a rank sends to,
            and a matrix need only be column-stochastic.

    Raises:
        ValueError: if mixing would not bring all ranks to the mean.
    """
    size, seed = whole_number("world_size", world_size, 1), whole_number("seed", seed, 0)
    weigh = equal_shares if directed else metropolis
    if isinstance(name, Topology):
        steps = [require_stochastic(name.matrix(i), size, directed) for i in range(name.period)]
        from_matrix(np.mean(steps, axis=0), size, directed)
        return name
    if isinstance(name, str | os.PathLike):
        place = name_or_file(name)
        if isinstance(place, Path):
            return from_matrix(weigh(edge_list.read(place, size), size), size, directed)
        family = FAMILIES[place]
        return Topology(size, partial(family.matrix, size, seed), family.period(size))
    try:
        rows = [name[rank] for rank in range(len(name))] if isinstance(name, Mapping) else name
        rows = [list(row) for row in (rows.tolist() if hasattr(rows, "tolist") else rows)]
        square = [len(row) for row in rows] == [size] * size
        # On two ranks, [[1, 1], [0, 0]] is a ring's lists.
        binary = size > 2 and all(item in (0, 1) for row in rows for item in row)
        zeros_and_ones = binary or rows == np.eye(size).tolist()
        square_array = square and (hasattr(name, "shape") or zeros_and_ones)
        if square_array or not all(isinstance(item, Integral) for row in rows for item in row):
            return from_matrix(np.array(rows, dtype=np.float64), size, directed)
    except InputError:
        raise
    except (TypeError, ValueError, KeyError):
        raise InputError(
            f"cannot make a topology of {name!r}: give a name, the path of an edge list, a list "
            "of each rank's neighbours, or a mixing matrix"
        ) from None
    return from_matrix(weigh(_edges(rows, size, directed), size), size, directed)


def _edges(neighbors: list[list[int]], size: int, directed: bool) -> list[tuple[int, int]]:
    if len(neighbors) != size:
        raise InputError(
            f"there are {len(neighbors)} neighbour lists: give one for each of {size} ranks"
        )
    edges = [(rank, int(peer)) for rank, peers in enumerate(neighbors) for peer in peers]
    for rank, peer in edges:
        if not 0 <= peer < size:
            raise InputError(
                f"rank {rank} lists the neighbour {peer}: ranks go from 0 to {size - 1}"
            )
        if not directed and rank not in neighbors[peer]:
            raise InputError(
                f"the neighbour lists are not symmetric: rank {rank} lists {peer}, but rank {peer} "
                f"does not list {rank}. Add it there, or use pushsum for a directed graph"
            )
    return edges
