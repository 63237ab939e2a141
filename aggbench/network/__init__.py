"""Clusters, and what communication costs on them. Nothing here imports torch."""

from aggbench.network.collectives import load, wire_bytes
from aggbench.network.link import LOCAL, Link, Load

__all__ = ["LOCAL", "Link", "Load", "load", "wire_bytes"]
