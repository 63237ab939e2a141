"""The processes that trials run on, and where each of them appears to be."""

import os
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch.distributed as dist

from aggbench import torch_private
from aggbench.aggregators.registry import Recipe
from aggbench.bench.choices import device_of
from aggbench.bench.compiling import compile_kernels
from aggbench.launcher.pool import Pool, RankError

# A collective's own timeout says more than the parent's, so it should come first.
_MARGIN_S = 2
_IMPORT_TIMEOUT_S = 300
# Each trial builds a new strategy, whose process groups hold threads, sockets and shared memory.
_MOST_LEFTOVER_GROUPS = 100


class HangError(Exception):
    """The ranks made no progress until the timeout."""


@dataclass(frozen=True)
class Placement:
    """The strategy runs on the default group, or on a new group of `members` if they are given."""

    world_size: int
    hosts: int = 1
    members: tuple[int, ...] | None = None

    def __str__(self) -> str:
        ranks = f"{self.world_size} ranks"
        if self.is_subgroup:
            ranks = f"the subgroup {list(self.ranks)} of {ranks}"
        return ranks + f" as {self.hosts} hosts" * (self.hosts > 1)

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.members or tuple(range(self.world_size))

    @property
    def is_subgroup(self) -> bool:
        return len(self.ranks) < self.world_size

    def environment(self, group_rank: int) -> dict[str, str]:
        """What torchrun would set. The ranks outside a subgroup are on some other host."""
        on_host = len(self.ranks) // self.hosts
        host, local_rank = divmod(group_rank, on_host)
        values = {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": on_host}
        values |= {"GROUP_RANK": host, "GROUP_WORLD_SIZE": self.hosts}
        return {name: str(value) for name, value in values.items()}


def _run_placed(
    rank: int, placement: Placement, device: str, task: Callable[..., Any], arguments: Any
) -> tuple[Any, int]:
    """The task's result, and the number of process groups that it left behind."""
    device_of(device)  # By the true local rank.
    before = len(torch_private.all_groups())
    group = None if placement.members is None else dist.new_group(list(placement.members))
    if rank not in placement.ranks:
        return None, 0
    group_rank = placement.ranks.index(rank)
    with mock.patch.dict(os.environ, placement.environment(group_rank)), warnings.catch_warnings():
        # A partition's pattern cannot be in every one of the small models.
        warnings.filterwarnings("ignore", "match=.* is in no parameter")
        result = task(group_rank, *arguments, *([] if group is None else [group]))
    if group is not None:
        dist.barrier(group)
        dist.destroy_process_group(group)
    return result, len(torch_private.all_groups()) - before


def _receive(rank: int, recipe: Recipe) -> None:
    """To unpickle a recipe imports the user's file."""


class Ranks:
    """A pool for each world size, started when it is needed. `pool_of` lends them, if given.

    Attributes:
        example: the placement and the trial that ran last, for the report of a failure.
    """

    def __init__(
        self, recipe: Recipe, timeout_s: float, device: str, pool_of: Callable[[int], Pool] | None
    ) -> None:
        self.timeout_s, self.example = timeout_s, ""
        self._recipe, self._device, self._pool_of = recipe, device, pool_of
        self._pools: dict[int, Pool] = {}
        self._leftover_groups = Counter[int]()

    def _start(self, size: int) -> Pool:
        on_gpus = self._device == "cuda"
        pool = Pool(size, timeout_s=self.timeout_s, threads=1, quiet_stdout=True, use_gpus=on_gpus)
        compile_kernels(pool, ["float32", "float64", "float16", "bfloat16"])
        return pool

    def _pool(self, size: int) -> Pool:
        if size not in self._pools or not self._pools[size].alive:
            self._pools[size] = (self._pool_of or self._start)(size)
            self._leftover_groups[size] = 0
            self.prepare(size, _receive, self._recipe)
        return self._pools[size]

    def prepare(self, size: int, task: Callable[..., None], *arguments: Any) -> None:
        """Run imports, which may take longer than a step is allowed to."""
        self._pool(size).run(task, *arguments, patience_s=_IMPORT_TIMEOUT_S)

    def run(
        self,
        placement: Placement,
        task: Callable[..., Any],
        *arguments: Any,
        timeout_s: float | None = None,
    ) -> list[Any]:
        """`task(group_rank, *arguments)` on the placement's ranks. A new group is passed last."""
        size, patience_s = placement.world_size, timeout_s or self.timeout_s + _MARGIN_S
        # torch names a group by a count of the earlier ones. If a subgroup's ranks make groups of
        # their own, the counts must be equal beforehand, and are unequal afterwards.
        most_groups = 0 if placement.is_subgroup else _MOST_LEFTOVER_GROUPS
        self._end_if_cluttered(size, most_groups)
        pool, heard = self._pool(size), [time.monotonic()]
        try:
            outcomes = pool.run(
                _run_placed,
                *(placement, self._device, task, arguments),
                patience_s=patience_s,
                on_progress=lambda _: heard.append(time.monotonic()),
            )
        except RankError as error:
            # Backends word a timeout differently, and give it no type of its own. One rank may
            # have begun to wait a little before another's last report.
            if time.monotonic() - heard[-1] > 0.75 * min(patience_s, self.timeout_s):
                raise HangError(error.summary) from None
            raise
        self._leftover_groups[size] += max(groups for _, groups in outcomes)
        self._end_if_cluttered(size, most_groups)
        return [outcomes[rank][0] for rank in placement.ranks]

    def _end_if_cluttered(self, size: int, most_groups: int) -> None:
        """To destroy only the groups would break a strategy that caches them in its class."""
        if self._leftover_groups[size] > most_groups:
            self._pools[size].kill()

    def close(self) -> None:
        for size, pool in self._pools.items():
            if self._pool_of is None or self._leftover_groups[size] > 0:
                pool.kill()
