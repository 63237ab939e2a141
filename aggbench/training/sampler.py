"""Sharing out the draws of any sampler."""

import random
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data

from aggbench import comm, trees
from aggbench.backend import routes
from aggbench.errors import InputError, require_state, whole_number

_STATE_VERSION = 1

# These draw from nothing but torch's global generator or their `generator`.
_SEEDABLE = (
    *(list, tuple, range, data.SequentialSampler),
    *(data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
)


def _innermost(sampler: Any) -> Any:
    return _innermost(sampler.sampler) if type(sampler) is data.BatchSampler else sampler


@contextmanager
def _seeded(sampler: Any, seed: int) -> Iterator[None]:
    """Seed the global generators and the sampler's own, and put them back afterwards."""
    with ExitStack() as undo:
        for generator in (getattr(sampler, "generator", None), torch.default_generator):
            if isinstance(generator, torch.Generator):
                undo.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        yield


def _plain(_: trees.Path, item: Any) -> Any:
    return item.tolist() if isinstance(item, torch.Tensor | np.generic | np.ndarray) else item


class DistributedSamplerWrapper(data.Sampler[Any]):
    """Splits any sampler between the ranks, as `DistributedSampler` splits a data set.

    Each epoch has one draw. It follows from `seed` and the epoch, however each rank seeded its
    generators, so call `set_epoch` or every pass is the same. A sampler that is not one of torch's
    may have randomness of its own, so the ranks then take rank 0's draw, and must all begin each
    pass.

    Args:
        sampler: any sampler, batch sampler or list of indices.
        num_replicas: the number of shares; by default, the group's size.
        rank: the share to give; by default, this process's rank in the group.
        shuffle: shuffle the draw before it is split.
        seed: of the draw and the shuffle; pass the same on all ranks.
        pad: repeat a few items so that all ranks get the same number. Turn it off for
            evaluation, where each sample must count once.
        group: the process group, or `None` for the default one.

    Examples:
        >>> from aggbench.training import DistributedSamplerWrapper
        >>> [list(DistributedSamplerWrapper(range(5), 2, rank, shuffle=False)) for rank in (0, 1)]
        [[0, 2, 4], [1, 3, 0]]
    """

    def __init__(
        self,
        sampler: Iterable[Any],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        *,
        pad: bool = True,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        size, place = comm.world_size(group=group), comm.rank(group=group)
        self.num_replicas = whole_number(
            "num_replicas", size if num_replicas is None else num_replicas, 1
        )
        self.rank = whole_number("rank", place if rank is None else rank, 0)
        if self.rank >= self.num_replicas:
            raise InputError(f"rank must be below num_replicas, {self.num_replicas}, not {rank}")
        if isinstance(sampler, Iterator) or not isinstance(sampler, Iterable):
            raise InputError(
                "the sampler must be iterable in every epoch: pass a sampler or a list"
            )
        self.sampler: Any = sampler
        self.shuffle, self.seed, self.pad = shuffle, whole_number("seed", seed, 0), pad
        self.group, self.epoch = group, 0
        self._is_foreign = type(_innermost(sampler)) not in _SEEDABLE
        self._shares_draw = self._is_foreign and (self.num_replicas, self.rank) == (size, place)
        self._given, self._resuming = 0, False
        self._share: list[Any] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's draw, and tell the sampler if it has `set_epoch` too.

        Args:
            epoch: its number, which must be the same on all ranks.
        """
        if whole_number("epoch", epoch, 0) != self.epoch:
            self.epoch, self._given, self._resuming, self._share = int(epoch), 0, False, None
        for sampler in {id(s): s for s in (self.sampler, _innermost(self.sampler))}.values():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def _draw(self) -> list[Any]:
        seed = zlib.crc32(f"{self.seed} {self.epoch}".encode())
        with _seeded(_innermost(self.sampler), seed):
            drawn = list(self.sampler)
        if self._is_foreign:
            drawn = trees.rebuilt(drawn, _plain)
        if self._shares_draw and self.num_replicas > 1:
            drawn = routes.broadcast_object(drawn, 0, self.group)
        if self.shuffle:
            random.Random(seed).shuffle(drawn)
        total = len(drawn) + (-len(drawn) % self.num_replicas if self.pad else 0)
        return list(islice(cycle(drawn), self.rank, total, self.num_replicas))

    def __iter__(self) -> Iterator[Any]:
        if not self._resuming or self._share is None:
            self._share = self._draw()
        start = self._given = self._given if self._resuming else 0
        self._resuming = False
        for position, item in enumerate(self._share[start:], start + 1):
            self._given = position
            yield item

    def __len__(self) -> int:
        """The items that this rank gets in a whole epoch."""
        return len(range(0 if self.pad else self.rank, len(self.sampler), self.num_replicas))

    def _kind(self) -> dict[str, Any]:
        return {"num_replicas": self.num_replicas, "seed": self.seed, "shuffle": self.shuffle}

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Save this rank's place, to resume in the middle of an epoch.

        Args:
            consumed: the items of this epoch that the loop has used. By default it is those
                handed out, which is too many under a `DataLoader` whose workers fetch ahead.

        Returns:
            The state, which only this rank should load.
        """
        return {
            "version": _STATE_VERSION,
            "kind": self._kind(),
            "epoch": self.epoch,
            "position": self._given if consumed is None else whole_number("consumed", consumed, 0),
            "share": {self.rank: self._share} if self._is_foreign else None,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved place, unless `set_epoch` chooses another epoch.

        Args:
            state_dict: what `state_dict` returned on this rank.
        """
        require_state(state_dict, _STATE_VERSION, self._kind())
        shares = state_dict["share"] or {self.rank: None}
        if self.rank not in shares:
            raise InputError("this is another rank's sampler state: let each rank load its own")
        self.set_epoch(state_dict["epoch"])
        self._given, self._share, self._resuming = state_dict["position"], shares[self.rank], True
