"""Compressors: they encode and decode, and never communicate."""

from aggbench.codecs.base import CodecState
from aggbench.codecs.chain import Chain
from aggbench.codecs.lowrank import LowRank
from aggbench.codecs.quantized import QSGD, Half, Sign
from aggbench.codecs.sparse import RandomK, Threshold, TopK

__all__ = ["QSGD", "Chain", "CodecState", "Half", "LowRank", "RandomK", "Sign", "Threshold", "TopK"]
