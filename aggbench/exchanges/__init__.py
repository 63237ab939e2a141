"""How the ranks' data meets.

An `Exchange` is a part of a `CompressedAggregation`. `exact` and the methods of `Neighbors` are
generators, for `yield from` in any `_agg_bucket`.
"""

from aggbench.exchanges.base import Exchange
from aggbench.exchanges.messages import AllGather, AllReduce
from aggbench.exchanges.neighbors import Neighbors
from aggbench.exchanges.sharded import MajorityVote, Sharded
from aggbench.exchanges.uncompressed import exact

__all__ = ["AllGather", "AllReduce", "Exchange", "MajorityVote", "Neighbors", "Sharded", "exact"]
