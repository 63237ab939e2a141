"""Who talks to whom, and with which weights."""

from aggbench.topology.creation import create

__all__ = ["create"]
