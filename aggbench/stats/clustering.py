"""Spherical k-means over the memory banks of all ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench import comm
from aggbench.backend import routes
from aggbench.errors import InputError, whole_number

#: The assignment of a sample that no rank holds, which `cross_entropy` ignores.
ABSENT = -100

# Similarities in a chunk. On a CPU they should still be in the cache when the best is sought.
_CPU_CHUNK, _GPU_CHUNK = 2**20, 2**26


@dataclass(frozen=True)
class _Bank:
    """This rank's `rows` of `features` are the samples that it answers for, under `indices`.

    `everyone` has the indices of all ranks in ascending order, each once.
    """

    features: Tensor
    rows: Tensor
    indices: Tensor
    everyone: Tensor
    group: dist.ProcessGroup | None

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.features.dtype, torch.float32)

    def chunks(self, k: int) -> Iterator[Tensor]:
        most_elements = _CPU_CHUNK if self.features.is_cpu else _GPU_CHUNK
        length = max(64, most_elements // max(k, self.features.shape[1]))
        for rows in self.rows.split(length) if len(self.rows) else ():
            yield self.features.index_select(0, rows).to(self.dtype)


def _complaint(features: Any, indices: Tensor | None) -> str | None:
    if not isinstance(features, Tensor) or features.dim() != 2 or not features.shape[1]:
        return "features must be a tensor of shape (samples, dimensions)"
    if len(features) and not torch.stack(features.aminmax()).isfinite().all():
        return "a feature is infinite or NaN: check the model's output"
    if indices is not None and (
        indices.shape != (len(features),) or (indices < 0).any() or (indices % 1).any()
    ):
        return f"indices must be a whole number of at least 0 for each of {len(features)} samples"
    return None


def _open(features: Tensor, given: Any, group: dist.ProcessGroup | None) -> _Bank:
    """Every rank raises if any has bad input. A sample that is held twice counts once."""
    indices = None if given is None else torch.as_tensor(given, device="cpu")
    complaint = _complaint(features, indices)
    outline = None if complaint else (*features.shape, features.dtype, indices is None)
    ranks = routes.gather_objects((complaint, outline), group)
    for rank, (complaint, _) in enumerate(ranks):
        if complaint:
            raise InputError(f"on rank {rank}, {complaint}")
    outlines: list[Any] = [outline for _, outline in ranks]
    widths, dtypes = {o[1] for o in outlines}, {o[2] for o in outlines if o[0]}
    if len(widths) > 1 or len(dtypes) > 1 or len({o[3] for o in outlines if o[0]}) > 1:
        raise InputError(
            "the ranks' features differ in width or dtype, or only some passed indices: make the "
            "same call on every rank"
        )
    start = sum(outline[0] for outline in outlines[: comm.rank(group=group)])
    places = torch.arange(start, start + len(features), device="cpu")
    indices = places if indices is None else indices.long()
    ordered, holders = comm.all_gather(indices, group=group).sort(stable=True)
    first = ordered.diff(prepend=ordered.new_tensor([-1])) != 0
    rows = torch.isin(places, holders[first]).nonzero().view(-1)
    features = features.detach().to(next(iter(dtypes), features.dtype))
    return _Bank(features, rows.to(features.device), indices[rows], ordered[first], group)


def _unit(vectors: Tensor, otherwise: Tensor | float) -> Tensor:
    lengths = vectors.norm(dim=1, keepdim=True)
    return torch.where(lengths > 0, vectors / lengths, otherwise)


def _first_centroids(bank: _Bank, k: int, seed: int) -> Tensor:
    """Samples drawn by their dataset index, so that the draw does not depend on who holds them."""
    generator, features = torch.Generator().manual_seed(seed), bank.features
    drawn = torch.randperm(len(bank.everyone), generator=generator, device="cpu")[:k]
    chosen = bank.everyone[drawn].sort().values
    spare = torch.randn(
        k, features.shape[1], generator=generator, dtype=torch.float64, device="cpu"
    )
    held = torch.isin(bank.indices, chosen)
    seeds = torch.zeros_like(spare, device=features.device)
    seeds[torch.searchsorted(chosen, bank.indices[held])] = features[bank.rows[held]].double()
    return _unit(comm.all_reduce(seeds, group=bank.group), _unit(spare, 0).to(seeds))


def _nearest(chunk: Tensor, centroids: Tensor) -> Tensor:
    similarities = chunk @ centroids.T
    if similarities.is_cpu:  # numpy's argmax uses vector instructions, and torch's does not.
        return torch.from_numpy(similarities.numpy().argmax(1))
    return similarities.argmax(1)


def _cluster(bank: _Bank, k: int, iterations: int, seed: int, size: int) -> tuple[Tensor, Tensor]:
    centroids = _first_centroids(bank, k, seed)
    for _ in range(iterations):
        # In float64, so that the order of the sum, and with it the split, leaves no trace.
        sums, narrow = torch.zeros_like(centroids), centroids.to(bank.dtype)
        for chunk in bank.chunks(k):
            wide = chunk.double()
            directions = wide / wide.norm(dim=1, keepdim=True).clamp(min=1e-300)
            sums.index_add_(0, _nearest(chunk, narrow), directions)
        centroids = _unit(comm.all_reduce(sums, group=bank.group), centroids)
    centroids = centroids.to(bank.dtype)
    assignments = torch.full((size,), ABSENT, device=centroids.device)
    if len(bank.rows):
        assignments[bank.indices] = torch.cat([_nearest(c, centroids) for c in bank.chunks(k)])
    return centroids, comm.all_reduce(assignments, "max", group=bank.group)


def kmeans(
    features: Tensor,
    k: int | Sequence[int],
    iterations: int = 10,
    indices: Tensor | Sequence[int] | None = None,
    seed: int = 0,
    *,
    size: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> tuple[Any, Tensor]:
    """Cluster all ranks' features by cosine similarity, with spherical k-means.

    It is the clustering of DeepCluster-v2 ([Caron et al., 2020](https://arxiv.org/abs/2006.09882)):

        repeat: give each sample to its nearest centroid,
                then point each centroid along the sum of its samples' directions

    A centroid that has no samples stays where it is. Similarities are computed in chunks.

    Args:
        features: this rank's memory bank, as (samples, dimensions). It may have no samples.
        k: the number of clusters, or a list for several clusterings.
        iterations: how often the centroids are moved.
        indices: each sample's index in the data set; by default they are numbered in rank order.
            A sample that is held twice counts once.
        seed: chooses the first centroids; pass the same on all ranks.
        size: of the data set; by default, one more than the largest index.
        group: the process group, or `None` for the default one.

    Returns:
        Unit centroids (k, dimensions), and every sample's cluster by data set index, with −100
            where no rank holds it. Both are the same on all ranks. For a list of k, there is a
            list of centroids and a row of clusters for each.

    Examples:
        >>> import torch
        >>> from aggbench.stats import kmeans
        >>> features = torch.tensor([[1.0, 0.1], [2.0, 0.0], [0.0, 1.0], [0.1, 3.0]])
        >>> centroids, clusters = kmeans(features, k=2, size=5)
        >>> clusters.tolist()
        [1, 1, 0, 0, -100]
    """
    k = k.tolist() if hasattr(k, "tolist") else k
    given: Any = k if isinstance(k, Sequence) and k else [k]
    counts = [whole_number("k", each, 1) for each in given]
    iterations, seed = whole_number("iterations", iterations, 0), whole_number("seed", seed, 0)
    bank = _open(features, indices, group)
    if max(counts) > len(bank.everyone):
        raise InputError(
            f"cannot make {max(counts)} clusters of the {len(bank.everyone)} samples that the "
            "ranks hold: lower k"
        )
    least = int(bank.everyone[-1]) + 1
    size = least if size is None else whole_number("size", size, least)
    with torch.autocast(features.device.type, enabled=False):
        found = [_cluster(bank, count, iterations, seed, size) for count in counts]
    if not isinstance(k, Sequence):
        return found[0]
    return [centroids for centroids, _ in found], torch.stack([each for _, each in found])
