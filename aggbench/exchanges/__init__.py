"""How the ranks' data meets. Each exchange is a generator, for `yield from` in `_agg_bucket`."""

from aggbench.exchanges.base import Exchange
from aggbench.exchanges.messages import AllGather, AllReduce
from aggbench.exchanges.neighbors import Neighbors
from aggbench.exchanges.sharded import MajorityVote, Sharded
from aggbench.exchanges.uncompressed import exact

__all__ = ["AllGather", "AllReduce", "Exchange", "MajorityVote", "Neighbors", "Sharded", "exact"]
