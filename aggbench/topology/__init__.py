"""Who talks to whom, and with which weights."""

from aggbench.topology.creation import NAMES, create
from aggbench.topology.mixing import Topology

__all__ = ["NAMES", "Topology", "create"]
