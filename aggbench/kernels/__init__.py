"""Each operation in plain torch, with its fused versions for the CPU and the GPU.

The two that are public let a strategy deal with infinity and NaN without making a GPU wait.
"""

from aggbench.kernels.flags import fill_unless, is_finite

__all__ = ["fill_unless", "is_finite"]
