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
    """Make a topology: which ranks gossip with which, and with what weights.

    | `name` | neighbours |
    | --- | --- |
    | `ring` | the ranks on either side |
    | `torus` | the squarest grid that wraps round; a ring if the size is prime |
    | `star` | rank 0 with each of the others |
    | `complete` | all |
    | `exponential` | directed, to the ranks 1, 2, 4, … ahead |
    | `one-peer` | one of those in turn; exact after log₂ n rounds if n is a power of two |
    | `random` | a new seeded matching in each step |
    | `[[1], [0, 2], [1]]` | each rank's neighbours |
    | a square array, or square lists of floats or of only 0 and 1 | the mixing matrix itself |
    | the path of a file | an edge list |

    An edge list has two ranks on each line, numbered from 0 and separated by a comma or spaces. It
    may have `#` comments, notes after the ranks, and a header line. A header that names the ends
    gives their columns in any order: `source` and `target`, `from` and `to`, `src` and `dst`, or
    `sender` and `receiver`. Other columns are ignored, but weights other than 1 are refused.

    Neighbours and edges get Metropolis weights, which keep the mean on irregular graphs:

        W[i, j] = 1 / (1 + the larger of the two degrees)

    Args:
        name: one of the above. A strategy's `topology=` takes the same.
        world_size: the number of ranks.
        seed: for `random`.
        directed: for push-sum. An edge goes from its first rank to its second, a list names those
            that a rank sends to, each rank sends equal shares, and a matrix need only be
            column-stochastic.

    Returns:
        An object with `matrix(step=0)`, `spectral_gap()`, `degree()`, `period` and `world_size`.

    Raises:
        ValueError: unless lists are symmetric, a matrix is doubly stochastic, and the graph is
            connected. Mixing would not bring all ranks to the mean otherwise.

    Examples:
        >>> import aggbench
        >>> ring = aggbench.topology.create("ring", 8)
        >>> ring.degree(), round(ring.spectral_gap(), 4)
        (2, 0.1953)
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
