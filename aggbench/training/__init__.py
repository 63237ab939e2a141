"""Putting a strategy into a training loop, and the rest that such a loop shares between ranks."""

from aggbench.training.batch_norm import precise_bn
from aggbench.training.distributed_state import DistributedState
from aggbench.training.hook import attach
from aggbench.training.mixed_precision import autocast_forward
from aggbench.training.optimizer import AggregatingOptimizer
from aggbench.training.range_test import find_lr
from aggbench.training.recording.recorder import Recorder, record
from aggbench.training.sampler import DistributedSamplerWrapper
from aggbench.training.schedules import NoamLR, StepwiseGradualLR
from aggbench.training.stopping import EarlyStopping

__all__ = [
    "AggregatingOptimizer",
    "DistributedSamplerWrapper",
    "DistributedState",
    "EarlyStopping",
    "NoamLR",
    "Recorder",
    "StepwiseGradualLR",
    "attach",
    "autocast_forward",
    "find_lr",
    "precise_bn",
    "record",
]
