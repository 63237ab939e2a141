"""A strategy in one line under Transformers' `Trainer`, Accelerate or Lightning.

Each of the modules `transformers`, `accelerate` and `lightning` imports its own library, which is
an optional extra. The frameworks make their own process group unless there is one, so call
`aggbench.init` first for shared memory or an emulated link.

**Steps**

- With `allreduce`, the weights are those of the stock framework: bit for bit on four ranks over
  shared memory, and to rounding on three.
- Under a strategy for gradients, DDP broadcasts module buffers as usual. Under one for weights they
  stay each rank's own, and between exchanges a rank sends only the framework's 16 bytes a step or
  fewer.
- Under `hierarchical` for weights, DDP runs within each host, so a host's ranks share their
  gradients and buffers, and clip and step alike.
- A further `train` or `fit` starts a strategy for weights afresh, unless it resumes a checkpoint.
  A strategy for gradients keeps its state if the model is the same.
- An error on one rank ends that process with its traceback, and the launcher ends the others.

**The mean of the ranks' weights**, buffers included, stands for the model under a strategy for
weights. It costs an exact all-reduce of the tensors that differ, and a copy of them in host memory.
Weights that a callback keeps, such as a moving average, are each rank's own.

**Each rank's file** in a checkpoint opens with `torch.load(weights_only=True)`. Under a strategy
for weights and AdamW, it is at least three times the size of the trained weights. Format version 1
has these keys:

| key | holds |
| --- | --- |
| `version`, `kind`, `world_size` | the format, gradients or weights, and the number of ranks |
| `aggregation` | the strategy's state, such as residuals |
| `signatures` | checksums of the trained weights that the framework saved |
| `weights` | under a strategy for weights: the rank's trained weights and buffers |
| `optimizers` | under a strategy for weights: the states of the rank's optimizers |
| `generators` | under Lightning: the state of torch's random number generators |

The strategy starts afresh, with a warning, from a checkpoint that has no such files, is from
another number of ranks, or was overwritten by a stock run. All ranks refuse one in which some files
are missing, damaged, from another step or from another kind of strategy. To switch strategies,
delete the ranks' files.
"""

from importlib import import_module
from typing import Any

__all__: list[str] = []  # Or `import *` would need all three libraries.


def __getattr__(name: str) -> Any:
    if name in ("accelerate", "lightning", "transformers"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
