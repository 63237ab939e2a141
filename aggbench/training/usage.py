"""Which of a model's parameters got a gradient on any rank since the last exchange."""

import weakref
from functools import partial
from itertools import compress

import torch
import torch.distributed as dist
from torch import Tensor

from aggbench.backend import routes
from aggbench.packing.layout import Pack


def _note(used: set[int], index: int, parameter: Tensor) -> None:
    # DDP sends an undefined gradient to an output that the loss has left out.
    if parameter.grad is not None:
        used.add(index)


def on_any_rank(mine: list[bool], group: dist.ProcessGroup | None) -> list[bool]:
    control, device = routes.for_values(torch.device("cpu"), (), group)
    flags = torch.tensor(mine, dtype=torch.uint8, device=device)
    dist.all_reduce(flags, dist.ReduceOp.MAX, control)
    return [*map(bool, flags.tolist())]


class UsedParts:
    """The parts of packs that have gradients. One that stays the same keeps its buffer."""

    def __init__(self) -> None:
        self._parts: dict[Pack, Pack] = {}

    def of(self, pack: Pack, mine: list[bool], group: dist.ProcessGroup | None) -> Pack | None:
        """The pack less what no rank has used, given what this one has. All ranks ask."""
        used = [*compress(pack.indices, on_any_rank(mine, group))]
        if len(used) in (0, len(pack.indices)):
            return pack if used else None
        if pack not in self._parts or self._parts[pack].indices != used:
            self._parts[pack] = Pack({index: pack.entries[index] for index in used}, pack.device)
        return self._parts[pack]


class UsedParameters:
    """Notes which get a gradient. `parameters` are keyed by their index in the model."""

    def __init__(self, parameters: dict[int, Tensor]) -> None:
        self._used: set[int] = set()
        self._parts = UsedParts()
        for index, parameter in parameters.items():
            handle = parameter.register_post_accumulate_grad_hook(partial(_note, self._used, index))
            weakref.finalize(self, handle.remove)

    def part_of(self, pack: Pack, group: dist.ProcessGroup | None) -> Pack | None:
        """The pack less what no rank has used. All ranks ask, once DDP has handed it all over."""
        return self._parts.of(pack, [index in self._used for index in pack.indices], group)

    def clear(self) -> None:
        self._used.clear()
