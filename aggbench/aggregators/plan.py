"""What can be kept from one call to the next while a model and its layout stay the same."""

from functools import partial
from typing import TYPE_CHECKING

import torch

from aggbench.aggregators import agreement, children, schedule
from aggbench.aggregators.state import State
from aggbench.backend import routes
from aggbench.packing import dtensors
from aggbench.packing.flat import cuda_device
from aggbench.packing.layout import Entry, Layout, Pack
from aggbench.packing.model import Weights

if TYPE_CHECKING:
    from aggbench.aggregators.base import Aggregation


def _partitioned(
    strategy: "Aggregation", entries: list[Entry], fragments: dict[int, dict[str, int]]
) -> list[Entry]:
    """The entries with what the strategy and its children want kept apart."""
    family, names = children.family(strategy), [entry.name for entry in entries]
    keys = [found for each in family if (found := each._agg_partition(names)) is not None]
    if any(each._agg_buffers_apart for each in family):
        keys.append([entry.is_buffer for entry in entries])
    keys += [[by_name[name] for name in names] for by_name in fragments.values()]
    rows = zip(entries, *keys, strict=True)
    return [entry._replace(partition=tuple(key)) for entry, *key in rows] if keys else entries


def _fragments(strategy: "Aggregation", tensors: Weights) -> dict[int, dict[str, int]]:
    """For each number of fragments in the family, each tensor's. Buffers are in the last."""
    schedule.require_turns(strategy)
    counts = sorted({each._agg_fragments for each in children.family(strategy)} - {1})
    # A sharded parameter counts whole, so that all ranks of a replica deal alike.
    sizes = {name: p.numel() for name, p in tensors.parameters.items()} if counts else {}
    return {n: dict.fromkeys(tensors.names, n - 1) | schedule.fragments(sizes, n) for n in counts}


def _wire_device(strategy: "Aggregation", device: torch.device) -> torch.device:
    if strategy.use_cuda and device.type != "cuda":
        return cuda_device()
    return routes.device_for(device, strategy.group)


class Plan:
    """A model's description for the other ranks, and its packs with their buffers."""

    def __init__(self, strategy: "Aggregation", tensors: Weights, layout: Layout) -> None:
        self.entries, self.layout, self._outline = tensors.entries, layout, tensors.outline
        self.shapes = {entry.name: entry.wire_shape for entry in self.entries}
        self._regions = {entry.name: entry.shard for entry in self.entries if entry.shard}
        for each in children.family(strategy) if self._regions else ():
            if each is strategy or each.group is not None:
                dtensors.require_replicas(tensors.members, each.group)
        self.compared = False
        drifts = any(map(schedule.lets_ranks_drift, children.family(strategy)))
        self.protects_frozen = drifts and type(tensors) is Weights
        self._fragments = _fragments(strategy, tensors)
        self._partitioned = _partitioned(strategy, self.entries, self._fragments)
        self._descriptions: dict[str, tuple[list[str], bytes]] = {}
        self._present: list[int] | None = None
        self._packs: list[Pack] = []

    def suits(self, tensors: Weights, layout: Layout) -> bool:
        """Entries are slow to make and check, so that is done only when the outline changes."""
        is_same = tensors.outline == self._outline or tensors.entries == self.entries
        if layout != self.layout or not is_same:
            return False
        self._outline = tensors.outline
        return True

    def begin(self, state: State, world_size: int) -> None:
        state.begin(str(self.layout), self.shapes, world_size, self._regions)
        state.fragments = self._fragments

    def description(self, strategy: "Aggregation", call: str) -> tuple[list[str], bytes]:
        if call not in self._descriptions:
            how = [call, str(self.layout)]
            if routes.has_two_transports(strategy.group):
                how += sorted({f"on {_wire_device(strategy, e.device).type}" for e in self.entries})
            lines = agreement.describe(self._partitioned, ", ".join(how))
            self._descriptions[call] = lines, agreement.digest(lines)
        return self._descriptions[call]

    def packs(self, strategy: "Aggregation", presence: list[int]) -> list[Pack]:
        """The packs of the tensors that are present. One that has not changed keeps its buffer."""
        if presence != self._present:
            rows = enumerate(zip(self._partitioned, presence, strict=True))
            # A rank's shard may be empty, and is then so in all replicas.
            present = {i: entry for i, (entry, code) in rows if code and entry.shape.numel()}
            known = {pack.names: pack for pack in self._packs}
            packs = self.layout.packs(present, partial(_wire_device, strategy))
            self._packs, self._present = [known.get(p.names, p) for p in packs], presence
        return self._packs
