"""Compressors: they encode and decode, and never communicate."""

from aggbench.codecs.base import CodecState
from aggbench.codecs.chain import Chain
from aggbench.codecs.lowrank import LowRank
from aggbench.codecs.quantized import EDEN, FP8, QSGD, Codebook, Half, Sign
from aggbench.codecs.sparse import BlockTopK, DCTTopK, RandomK, Threshold, TopK
from aggbench.codecs.transforms import DCT, Hadamard

__all__ = [
    "DCT",
    "EDEN",
    "FP8",
    "QSGD",
    "BlockTopK",
    "Chain",
    "Codebook",
    "CodecState",
    "DCTTopK",
    "Hadamard",
    "Half",
    "LowRank",
    "RandomK",
    "Sign",
    "Threshold",
    "TopK",
]
