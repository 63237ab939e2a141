"""The clusters that the cases of `run` and `train` are emulated on."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aggbench.network import LOCAL, Cluster


def listed(described: Cluster, links: Sequence[str]) -> list[Cluster | None]:
    """One for each of `links`, or with none the one described. None is the real machine."""
    # Only the link between hosts goes, so that a strategy groups its ranks alike in all cases.
    unlinked = replace(described, link=None, curves=())
    found = [unlinked if each == Cluster() else each for each in described.with_links(links)]
    return [
        None if each.is_free and each.ranks_per_host == 1 else each for each in found or [described]
    ]


def check_sizes(
    clusters: Sequence[Cluster | None], world_sizes: Sequence[int], warns: bool
) -> None:
    """Refuse hosts that nothing joins, and warn of a link that joins none."""
    for cluster in filter(None, clusters):
        cluster.require_joins(max(world_sizes))
    size = min((size for size in world_sizes if size > 1), default=0)
    is_unused = any(each and each.between and each.ranks_per_host >= size for each in clusters)
    if warns and size and is_unused:
        warnings.warn(
            f"all {size} ranks are on one host, so nothing crosses the link between hosts: raise "
            "--world-size, or lower --ranks-per-host",
            stacklevel=1,
        )


def keys_of(cluster: Cluster | None) -> dict[str, Any]:
    """The keys of the result file that say what was emulated."""
    if cluster is None:
        return {"link": LOCAL, "cluster": None, "transport": None}
    return {"link": cluster.name, "cluster": cluster.to_json(), "transport": cluster.transport}


def suffix(cluster: Cluster | None) -> str:
    """The end of a case's description."""
    return f", {cluster.in_words()} emulated" if cluster else ""
