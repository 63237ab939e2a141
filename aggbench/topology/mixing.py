"""A sequence of mixing matrices, and what follows from it."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from aggbench.errors import InputError, whole_number

_TOLERANCE = 1e-6


def metropolis(edges: Iterable[tuple[int, int]], size: int) -> np.ndarray:
    """Weigh each undirected edge by 1 / (1 + the larger degree), which keeps the mean."""
    linked = np.zeros((size, size), dtype=bool)
    for a, b in edges:
        linked[a, b] = linked[b, a] = a != b
    degrees = linked.sum(1)
    weights = linked / (1 + np.maximum.outer(degrees, degrees))
    return np.asarray(weights + np.diag(1 - weights.sum(1)))


def equal_shares(edges: Iterable[tuple[int, int]], size: int) -> np.ndarray:
    """Each rank splits what it has equally among itself and those that it sends to."""
    linked = np.eye(size)
    for source, target in edges:
        linked[target, source] = 1
    return np.asarray(linked / linked.sum(0))


def _unreached(linked: np.ndarray) -> list[int]:
    reached = np.arange(len(linked)) == 0
    frontier = reached.copy()
    while frontier.any():
        frontier = linked[:, frontier].any(1) & ~reached
        reached |= frontier
    return [int(rank) for rank in np.flatnonzero(~reached)]


def _constant(matrix: np.ndarray, step: int) -> np.ndarray:
    return matrix


class Topology:
    """Mixing matrices W: in a step, rank i takes `W[i, j]` of rank j's value.

    `aggbench.topology.create` makes one.

    Attributes:
        world_size: the number of ranks.
        period: the steps over which connectivity and the gap are taken; 1 if W never changes.

    Examples:
        >>> import aggbench
        >>> aggbench.topology.create([[1], [0, 2], [1]], 3).matrix().round(2).tolist()
        [[0.67, 0.33, 0.0], [0.33, 0.33, 0.33], [0.0, 0.33, 0.67]]
    """

    def __init__(self, world_size: int, matrix_at: Callable[[int], np.ndarray], period: int = 1):
        self.world_size, self.period, self._matrix_at = world_size, period, matrix_at

    def matrix(self, step: int = 0) -> np.ndarray:
        """The mixing matrix of a step.

        Args:
            step: counted from 0. It matters only if the topology changes.

        Returns:
            A float64 array, with a row and a column for each rank.
        """
        return np.array(self._matrix_at(whole_number("step", step, 0)), dtype=np.float64)

    def degree(self) -> int:
        """How many neighbours the busiest rank has.

        Returns:
            The most other ranks that one rank sends to or receives from in a step.
        """
        others = ~np.eye(self.world_size, dtype=bool)
        steps = ((self.matrix(step) > 0) & others for step in range(self.period))
        return max(int(linked.sum(axis).max()) for linked in steps for axis in (0, 1))

    def spectral_gap(self) -> float:
        """The share of the ranks' disagreement that a round removes, in the long run.

        If W changes, it is the gap per round over a period; `random` uses its first 64 steps. It is
        1 if those reach the exact mean, as a few lucky matchings do at 4 or 8 ranks.

        Returns:
            1 minus the second-largest eigenvalue magnitude.
        """
        # Differences from the mean, renormalized at each step so that none underflows.
        product, log_scale = np.eye(self.world_size) - 1 / self.world_size, 0.0
        for step in range(self.period):
            product = self.matrix(step) @ product
            product -= product.mean(0)
            scale = float(np.abs(product).max())
            if scale < 1e-12:
                return 1.0
            product, log_scale = product / scale, log_scale + math.log(scale)
        symmetric = np.allclose(product, product.T, rtol=0, atol=1e-12)
        eigenvalues = np.linalg.eigvalsh(product) if symmetric else np.linalg.eigvals(product)
        largest = float(np.abs(eigenvalues).max())
        return 1 - largest ** (1 / self.period) * math.exp(log_scale / self.period)


def require_stochastic(matrix: np.ndarray, size: int, directed: bool) -> np.ndarray:
    """`matrix`, if mixing with it keeps the mean."""
    if matrix.shape != (size, size):
        raise InputError(
            f"the mixing matrix has the shape {list(matrix.shape)}, and {size} ranks need "
            f"{size} × {size}"
        )
    if not (np.isfinite(matrix) & (matrix >= 0)).all():
        raise InputError("the mixing matrix has a negative or non-finite weight: use shares of 1")
    for axis, line in ((0, "column"), (1, "row"))[: 1 if directed else 2]:
        sums = matrix.sum(axis)
        if abs(sums[worst := int(np.abs(sums - 1).argmax())] - 1) > _TOLERANCE:
            kind = "column-stochastic" if directed else "doubly stochastic"
            remedy = "use pushsum, which needs only the columns" if axis else "normalize it"
            raise InputError(
                f"the mixing matrix is not {kind}, so it would not keep the mean: {line} {worst} "
                f"sums to {sums[worst]:.7g}, not 1; {remedy}"
            )
    return matrix


def from_matrix(matrix: np.ndarray, size: int, directed: bool) -> Topology:
    """A fixed topology, if mixing with `matrix` leads to the mean."""
    require_stochastic(matrix, size, directed)
    for linked, way in ((matrix > 0, "from rank 0 to"), (matrix.T > 0, "to rank 0 from")):
        if unreached := _unreached(linked):
            raise InputError(
                f"the graph is disconnected: no path leads {way} rank "
                f"{', '.join(map(str, unreached[:8]))}. Add an edge between the parts"
            )
    # A matrix typed with few digits, or kept in float32, would otherwise drift from the mean.
    matrix = matrix / matrix.sum(0)
    topology = Topology(size, partial(_constant, matrix))
    if not matrix.diagonal().any() and topology.spectral_gap() < 1e-9:
        raise InputError(
            "the mixing matrix passes values round without ever averaging them: give the ranks "
            "some weight of their own, on the diagonal"
        )
    return topology
