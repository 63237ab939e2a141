"""The cores and the memory that a process may use, in a container or a batch job too."""

import os
import platform
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def read_system_file(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, whose limits bind it too."""
    for line in read_system_file(_MEMBERSHIPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, path = _CGROUPS / (controller if controllers else ""), PurePosixPath(name[1:])
            yield from (root / each for each in (path, *path.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """No limit is written as `max` or -1."""
    words = " ".join(read_system_file(folder / name) for name in names).split()
    return [int(word) for word in words if word.isdigit()]


def memory_limit_bytes() -> int:
    """The machine's memory, or less if a cgroup limits it."""
    names = "memory.max", "memory.limit_in_bytes"
    limits = [limit for folder in _cgroups("memory") for limit in _numbers(folder, *names)]
    return min([psutil.virtual_memory().total, *limits])


@dataclass(frozen=True)
class Cpus:
    """What a process may run on.

    Attributes:
        machine: the same for all processes and containers under one kernel.
        quotas: for each cgroup that has a CPU quota, the cores' worth that its members share.
    """

    machine: str
    cores: list[int]
    quotas: dict[str, float]

    @classmethod
    def here(cls) -> "Cpus":
        quotas = {}
        for folder in _cgroups("cpu"):
            found = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            if len(found) == 2:  # Every container calls its own cgroup `/`, but inodes differ.
                quotas[str(folder.stat().st_ino)] = found[0] / found[1]
        cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
        boot = read_system_file(Path("/proc/sys/kernel/random/boot_id")).strip()
        return cls(boot or platform.node(), sorted(cores), quotas)


def cores_per_rank(ranks: Sequence[Cpus]) -> float:
    """The share of the rank that has least. Ranks on one machine pool their cores."""
    pooled: dict[str, set[int]] = {}
    for rank in ranks:
        pooled.setdefault(rank.machine, set()).update(rank.cores)
    on_machine = Counter(rank.machine for rank in ranks)
    in_cgroup = Counter((rank.machine, name) for rank in ranks for name in rank.quotas)
    return min(
        min(
            len(rank.cores),
            len(pooled[rank.machine]) / on_machine[rank.machine],
            *(quota / in_cgroup[rank.machine, name] for name, quota in rank.quotas.items()),
        )
        for rank in ranks
    )


def local_cores_per_rank(ranks: int) -> float:
    """For so many ranks that this process starts."""
    return cores_per_rank([Cpus.here()] * ranks)


def default_threads(cores: float) -> int:
    """For a rank with such a share of the cores."""
    return max(1, int(cores))
