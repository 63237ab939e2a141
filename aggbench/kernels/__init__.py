"""Each operation in plain torch, with its fused versions for the CPU and the GPU.

The two that are public let a strategy deal with infinity and NaN without making a GPU wait.

Nothing that follows has run on a GPU:

- Triton kernels cover top-k, top-k by block, scatter-add, sign, QSGD, fp8, the codebook, EDEN, the
  Hadamard rotation and the DCT. Their messages have the same format as the CPU's.
- The quantizers read and write bfloat16. So do the sums between layers and a residual, in one
  launch for all layers. The sparse codecs and the transforms work on that float32 residual.
- Packing uses torch's multi-tensor operations.
- PowerSGD, the outer step, other dtypes and a DCT of small blocks run in plain torch. So does
  everything if Triton cannot launch a trial kernel. The plain DCT and rotation work in float64,
  which autocast and TF32 leave alone.
"""

from aggbench.kernels.flags import fill_unless, is_finite

__all__ = ["fill_unless", "is_finite"]
