"""Metrics and assignments whose result on n ranks is that of one process on all the data.

That holds however unevenly the data is split, and with no process group. Every rank of the group
makes each call that communicates. Nothing here has run on NCCL.
"""

from aggbench.stats.accumulation import Average, GeometricAverage, VariableAccumulation
from aggbench.stats.assignment import sinkhorn
from aggbench.stats.average_precision import AveragePrecision
from aggbench.stats.clustering import kmeans
from aggbench.stats.metric import NotComputableError
from aggbench.stats.precision import Precision, Recall
from aggbench.stats.ranking import PrecisionAtK, RecallAtK, TopKAccuracy
from aggbench.stats.sync import sync_all_reduce

__all__ = [
    "Average",
    "AveragePrecision",
    "GeometricAverage",
    "NotComputableError",
    "Precision",
    "PrecisionAtK",
    "Recall",
    "RecallAtK",
    "TopKAccuracy",
    "VariableAccumulation",
    "kmeans",
    "sinkhorn",
    "sync_all_reduce",
]
