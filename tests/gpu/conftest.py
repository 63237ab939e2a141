"""The GPU code. With no GPU, most of it runs on host tensors under Triton's interpreter."""

import os

import pytest
import torch

from aggbench.kernels import dispatch

HAS_GPU = torch.cuda.is_available()
DEVICE, KERNELS = ("cuda", "fused") if HAS_GPU else ("cpu", dispatch.AS_IF_GPU)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU: run make gpu on one")

#: Where `make gpu` wants the result files.
RESULTS = os.environ.get("AGGBENCH_GPU_RESULTS")
