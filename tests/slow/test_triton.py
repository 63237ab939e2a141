"""The Triton kernels compile for GPUs that are not there."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles(tmp_path, architecture):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", architecture]
    subprocess.run(command, env=environment, check=True)
