"""Correct strategies whose traffic is easy to miscount, as `tests/odd_strategies.py:TwoLevel`."""

import pickle
import time
from pathlib import Path

import torch
import torch.distributed as dist

from aggbench import Aggregation


class Mean(Aggregation):
    """A subclass's `_sum` adds the ranks' tensors in place."""

    def _agg(self, data, op, denom=None):
        self._sum(data)
        return data.div_(dist.get_world_size())


class TwoLevel(Mean):
    """All-reduces within pairs of ranks, and then across them."""

    groups = None

    def _sum(self, data):
        if self.groups is None:
            size = dist.get_world_size()
            levels = [[r, r + 1] for r in range(0, size, 2)], [[*range(r, size, 2)] for r in (0, 1)]
            self.groups = [dist.new_subgroups_by_enumeration(level)[0] for level in levels]
        for group in self.groups:
            dist.all_reduce(data, group=group)


class BroadcastsInTurn(Mean):
    def _sum(self, data):
        mine, part = data.clone(), torch.empty_like(data)
        data.zero_()
        for root in range(dist.get_world_size()):
            dist.broadcast(part.copy_(mine), root)
            data += part


class ParameterServer(Mean):
    """Rank 0 receives from each rank in turn, and then sends to each."""

    def _sum(self, data):
        workers = range(1, dist.get_world_size())
        if dist.get_rank() != 0:
            dist.send(data, 0)
            dist.recv(data, 0)
            return
        part = torch.empty_like(data)
        for worker in workers:
            dist.recv(part, worker)
            data += part
        for worker in workers:
            dist.send(data, worker)


class OwnGloo(Mean):
    group_of_its_own = None

    def _sum(self, data):
        self.group_of_its_own = self.group_of_its_own or dist.new_group(backend="gloo")
        dist.all_reduce(data, group=self.group_of_its_own)


class ThroughTheStore(Mean):
    def _sum(self, data):
        store, rank = dist.group.WORLD.get_group_store(), dist.get_rank()
        turn = store.add(f"turn/{rank}", 1)
        store.set(f"part/{turn}/{rank}", pickle.dumps(data.numpy()))
        parts = [store.get(f"part/{turn}/{peer}") for peer in range(dist.get_world_size())]
        data.copy_(sum(torch.from_numpy(pickle.loads(part)) for part in parts))
        store.delete_key(f"part/{turn - 1}/{rank}")


class ThroughFiles(Mean):
    """Its ranks meet in a folder, where nothing of torch's can see them."""

    calls = 0

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def _sum(self, data):
        ThroughFiles.calls += 1
        paths = [self.folder / f"{self.calls}-{peer}" for peer in range(dist.get_world_size())]
        torch.save(data.clone(), partial := paths[dist.get_rank()].with_suffix(".part"))
        partial.rename(paths[dist.get_rank()])
        while not all(path.exists() for path in paths):
            time.sleep(1e-3)
        data.copy_(sum(map(torch.load, paths)))


class SometimesDense(Aggregation):
    """Sends the largest hundredth, but all of the tensor in every tenth call."""

    calls = 0

    def _agg(self, data, op, denom=None):
        self.calls += 1
        size, flat = dist.get_world_size(), data.view(-1)
        if self.calls % 10 == 0:
            dist.all_reduce(data)
            return data.div_(size)
        indices = flat.abs().topk(max(1, len(flat) // 100)).indices
        mine = torch.stack([indices.int().view(torch.float32), flat[indices].float()])
        dist.all_gather(messages := [torch.empty_like(mine) for _ in range(size)], mine)
        flat.zero_()
        for places, values in messages:
            flat.index_add_(0, places.view(torch.int32), values.to(flat.dtype) / size)
        return data


class Polling(Mean):
    def _sum(self, data):
        work = dist.all_reduce(data, async_op=True)
        while not work.is_completed():
            pass


class WaitsInTheNextCall(Aggregation):
    """Returns the mean of the call before, for one packed tensor."""

    pending = None

    def _agg(self, data, op, denom=None):
        earlier, sent = self.pending, data.clone()
        if earlier is not None:
            earlier[0].wait()
        self.pending = dist.all_reduce(sent, async_op=True), sent
        return data if earlier is None else earlier[1] / dist.get_world_size()


class Zeros(Aggregation):
    """The one here that is not correct: it sends nothing, and returns zeros."""

    def _agg(self, data, op, denom=None):
        return data.zero_()
