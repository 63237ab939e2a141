"""Putting a strategy into a training loop."""

from aggbench.training.hook import attach
from aggbench.training.optimizer import AggregatingOptimizer

__all__ = ["AggregatingOptimizer", "attach"]
