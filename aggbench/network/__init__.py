"""Clusters, and what communication costs on them. Nothing here imports torch."""

from aggbench.network.algorithms import wire_bytes
from aggbench.network.cluster import MEASURED, TRANSPORTS, Cluster
from aggbench.network.costs import CallCost, call_cost
from aggbench.network.layout import Layout
from aggbench.network.link import LOCAL, Link

__all__ = [
    "LOCAL",
    "MEASURED",
    "TRANSPORTS",
    "CallCost",
    "Cluster",
    "Layout",
    "Link",
    "call_cost",
    "wire_bytes",
]
