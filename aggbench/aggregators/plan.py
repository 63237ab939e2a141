"""What can be kept from one call to the next while a model and its layout stay the same."""

from collections.abc import Callable

import torch

from aggbench.aggregators import agreement
from aggbench.packing.layout import Layout, Pack
from aggbench.packing.model import Weights


class Plan:
    """A model's description for the other ranks, and its packs with their buffers."""

    def __init__(self, tensors: Weights, layout: Layout, target: str) -> None:
        self.entries, self.layout, self._outline = tensors.entries, layout, tensors.outline
        self.shapes = {entry.name: entry.travelling_shape for entry in self.entries}
        self.compared = False
        self._target = target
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

    def description(self, op: str) -> tuple[list[str], bytes]:
        if op not in self._descriptions:
            lines = agreement.describe(self.entries, f"{op} of {self._target}, {self.layout}")
            self._descriptions[op] = lines, agreement.digest(lines)
        return self._descriptions[op]

    def packs(
        self, presence: list[int], route: Callable[[torch.device], torch.device]
    ) -> list[Pack]:
        """The packs of the tensors that are present. One that has not changed keeps its buffer."""
        if presence != self._present:
            present = {i: self.entries[i] for i, code in enumerate(presence) if code}
            known = {pack.names: pack for pack in self._packs}
            self._packs = [known.get(p.names, p) for p in self.layout.packs(present, route)]
            self._present = presence
        return self._packs
