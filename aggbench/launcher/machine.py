"""What a result file records about where it was made."""

import platform
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from aggbench import __version__
from aggbench.launcher import resources


def _cuda_versions() -> dict[str, str | None]:
    driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    nccl = torch.cuda.nccl.version() if torch.distributed.is_nccl_available() else ()
    return {
        "driver": driver.splitlines()[0] if driver else None,
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, nccl)) or None,
        "triton": import_module("triton").__version__ if find_spec("triton") else None,
    }


def machine_info() -> dict[str, Any]:
    lines = resources.read_system_file(Path("/proc/cpuinfo")).splitlines()
    names = [line for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0].partition(":")[2].strip() if names else platform.processor() or None,
        "vector_instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": resources.default_threads(resources.local_cores_per_rank(1)),
        "memory_bytes": resources.memory_limit_bytes(),
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        "system": f"{platform.system()} {platform.machine()}",
        "python": ".".join(map(str, sys.version_info[:3])),
        "aggbench": __version__,
        "torch": str(torch.__version__),
        "numba": version("numba"),
        **(_cuda_versions() if torch.cuda.device_count() else {}),
    }


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


def commit_info() -> dict[str, Any]:
    """Of the working directory, which is where a user's strategy or model lives."""
    changes = _output("git", "status", "--porcelain", "--untracked-files=no")
    return {
        "id": _output("git", "rev-parse", "HEAD"),
        "branch": _output("git", "branch", "--show-current"),
        "dirty": None if changes is None else bool(changes),
    }
