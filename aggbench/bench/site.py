"""Where a command's ranks run: on this machine, or on the hosts of a launcher's job."""

import socket
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from aggbench.bench import choices
from aggbench.errors import InputError
from aggbench.launcher import job, machine, placement, resources, supervisor
from aggbench.launcher.pool import Pool
from aggbench.network import Cluster

T = TypeVar("T")

_DEFAULT_WORLD_SIZE = 2
_VERSIONS = ("aggbench", "torch", "numba")


class Site:
    """This machine, on which the command starts its own ranks."""

    #: Whether this process prints and saves.
    is_leader = True
    hosts = 1

    def world_sizes(self, asked: list[int]) -> list[int]:
        return asked or [_DEFAULT_WORLD_SIZE]

    def ranks_here(self, world_size: int) -> int:
        return world_size

    def cores_per_rank(self, world_size: int) -> float:
        """On the machine that has fewest."""
        return resources.local_cores_per_rank(world_size)

    def threads(self, asked: int | None, world_size: int) -> int:
        return asked or resources.default_threads(self.cores_per_rank(world_size))

    def gpus(self) -> int:
        """Those that the ranks can share out."""
        return torch.cuda.device_count()

    def backend(self, asked: str, device: str, world_size: int, cluster: Cluster | None) -> str:
        hardware = self.gpus(), dist.is_nccl_available()
        return choices.choose_carrier(asked, device, world_size, world_size, cluster, *hardware)

    def pool(self, *args: Any, **options: Any) -> Pool:
        return Pool(*args, **options)

    def machine_info(self) -> dict[str, Any]:
        return machine.machine_info()

    def together(self, work: Callable[[], T]) -> T:
        return work()

    def anywhere(self, condition: bool) -> bool:
        """Whether it holds for any process of the command."""
        return condition

    def from_leader(self, value: T) -> T:
        return value

    def require_same(self, facts: dict[str, Any]) -> None:
        """Refuse to go on unless every process of the command has these facts."""

    def close(self, is_early: bool) -> None:
        """Wait for the command's other processes, or tell them that this one ends early."""


class ClusterSite(Site):
    """The hosts on which a launcher has started this command, once for each rank."""

    def __init__(self, found: job.Job) -> None:
        self._launcher, self._here = found.launcher, machine.machine_info()
        self._cluster = supervisor.Cluster(found)
        self._placement, self.is_leader = self._cluster.placement, found.rank == 0
        placement.export(self._placement, found.rank, found.world_size)
        mine = {"name": socket.gethostname()} | self._here
        self._ranks = self._cluster.gather((self._placement.host, mine))
        self.hosts = len({host for host, _ in self._ranks})

    def world_sizes(self, asked: list[int]) -> list[int]:
        if set(asked) - {size := self._cluster.world_size}:
            raise InputError(f"{self._launcher} has started {size} ranks: leave out --world-size")
        return [size]

    def ranks_here(self, world_size: int) -> int:
        return self._placement.ranks_on_host

    def cores_per_rank(self, world_size: int) -> float:
        return self._placement.cores_per_rank

    def gpus(self) -> int:
        return self._placement.gpus

    def pool(self, *args: Any, **options: Any) -> Pool:
        return supervisor.ClusterPool(self._cluster, *args, **options)

    def machine_info(self) -> dict[str, Any]:
        hosts: dict[str, dict[str, Any]] = {}
        for rank, (host, info) in enumerate(self._ranks):
            hosts.setdefault(host, info | {"ranks": []})["ranks"].append(rank)
        return self._here | {"hosts": list(hosts.values())}

    def together(self, work: Callable[[], T]) -> T:
        return self._cluster.together(work)

    def anywhere(self, condition: bool) -> bool:
        return any(self._cluster.gather(condition))

    def from_leader(self, value: T) -> T:
        return self._cluster.gather(value)[0]

    def require_same(self, facts: dict[str, Any]) -> None:
        versions = {f"the version of {n}": self._here[n].partition("+")[0] for n in _VERSIONS}
        python = {"the version of Python": self._here["python"].rpartition(".")[0]}
        self._cluster.require_same(versions | python | facts)

    def close(self, is_early: bool) -> None:
        self._cluster.leave(is_early)


def find() -> Site:
    found = job.find()
    return Site() if found is None else ClusterSite(found)
