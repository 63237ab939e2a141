"""What a strategy remembers between calls, and how that follows the parameters."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from aggbench.errors import InputError
from aggbench.packing.layout import Pack

#: A nested dict as its leaves, each under the keys that lead to it.
Leaves = dict[tuple[Any, ...], Any]


# Buckets that have been repacked keep their own state in case they return, up to this many.
_MOST_DORMANT = 64


class _Section(dict[Any, Any]):
    """A dict that is made on demand, so an empty one is no state."""


def _leaves(tree: Mapping[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and (value or type(value) is not dict):
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def _tree(leaves: Leaves) -> dict[Any, Any]:
    tree: dict[Any, Any] = {}
    for (*path, key), value in leaves.items():
        branch = tree
        for step in path:
            branch = branch.setdefault(step, {})
        branch[key] = value
    return tree


def _saved(value: Any, place: str) -> Any:
    """A copy that `torch.load(weights_only=True)` accepts."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {_saved(k, place): _saved(v, f"{place}[{k!r}]") for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_saved(item, place) for item in value)
    if value is None or type(value) in (bool, int, float, str, torch.Size, torch.dtype):
        return value
    raise InputError(
        f"{place} is a {type(value).__name__}, which a checkpoint cannot hold: keep state as "
        "tensors, Python numbers, strings, and lists and dicts of them"
    )


class Clock:
    """Counts exchanges. Once it has been read, the count is part of a strategy's state."""

    def __init__(self) -> None:
        self.steps, self.was_read = 0, False

    def read(self) -> int:
        self.was_read = True
        return self.steps


class Bucket:
    """What is in `data` during a call of `_agg`.

    Attributes:
        names: the parameters, in the order in which they are packed.
        shapes: their shapes. A complex parameter has a last dimension of 2.
        state: persists from call to call. A tensor shaped like `data` belongs to the parameters
            and survives repacking, with zeros for a newcomer; all else belongs to this bucket.
    """

    def __init__(
        self,
        pack: Pack,
        state: dict[Any, Any],
        clock: Clock,
        notes: dict[str, Any],
        scope: str = "",
    ) -> None:
        self.names, self.shapes, self.state = pack.names, pack.shapes, state
        self._pack, self._clock, self._all_notes, self._scope = pack, clock, notes, scope

    @property
    def step(self) -> int:
        """The number of exchanges before this one."""
        return self._clock.read()

    def _notes(self, name: str) -> dict[str, Any]:
        """State of any shape that belongs to one parameter."""
        notes: dict[str, Any] = self._all_notes.setdefault(name, _Section())
        return notes.setdefault(self._scope, _Section()) if self._scope else notes

    def _within(self, name: str) -> "Bucket":
        """The bucket as a strategy inside this one sees it."""
        scope = f"{self._scope}/{name}"
        return Bucket(
            self._pack, self.state.setdefault(name, _Section()), self._clock, self._all_notes, scope
        )


class Memory:
    """The state of one model's gradients, or of its weights.

    A parameter's state is in the one live bucket that holds the parameter, or else it is parked.
    """

    def __init__(self) -> None:
        self.calls, self.clock = 0, Clock()
        self.notes: dict[str, dict[str, Any]] = {}
        self._buckets: dict[str, Bucket] = {}
        self._parked: dict[str, Leaves] = {}
        self._dormant: dict[tuple[str, ...], Leaves] = {}
        self._layout = ""
        self._unchecked = False

    def holds_state(self) -> bool:
        trees = [self.notes, *(bucket.state for bucket in self._live())]
        any_leaf = any(True for tree in trees for _ in _leaves(tree))
        return any_leaf or self.clock.was_read or bool(self._parked or self._dormant)

    def begin(self, layout: str, shapes: Mapping[str, torch.Size]) -> None:
        """Before a call: check that what was loaded fits the model and the layout."""
        if self._unchecked:
            if self._dormant and layout != self._layout:
                raise InputError(
                    f"the loaded state belongs to the buckets of the layout {self._layout}, and "
                    f"this call is {layout}: use the layout that it was saved with"
                )
            for name in [
                *self._parked,
                *self.notes,
                *(n for names in self._dormant for n in names),
            ]:
                saved = {tensor.shape for tensor in self._parked.get(name, {}).values()}
                if name not in shapes or saved - {shapes[name]}:
                    raise InputError(
                        f"the loaded state has a parameter {name!r} that this model lacks or has "
                        "in another shape: load the state that was saved with this model"
                    )
        self._layout, self._unchecked = layout, False

    def bucket(self, pack: Pack) -> Bucket:
        """The pack's bucket, which takes over the state of any that held its parameters."""
        bucket = self._buckets.get(pack.names[0])
        if bucket is not None and bucket._pack is pack:
            return bucket
        for old in {id(b): b for name in pack.names if (b := self._buckets.get(name))}.values():
            self._dissolve(old, dict(zip(pack.names, pack.shapes, strict=True)))
        own = self._dormant.pop(pack.names, {})
        bucket = Bucket(pack, _tree(own | self._join(pack)), self.clock, self.notes)
        self._buckets.update(dict.fromkeys(pack.names, bucket))
        return bucket

    def _dissolve(self, bucket: Bucket, shapes: dict[str, torch.Size]) -> None:
        """Park its state. A name that has a new shape is a new parameter, and starts afresh."""
        by_parameter, rest = self._divide(bucket)
        for name, shape in zip(bucket.names, bucket.shapes, strict=True):
            del self._buckets[name]
            if shapes.get(name, shape) != shape:
                by_parameter.pop(name, None)
                self.notes.pop(name, None)
                rest = {}
        self._parked.update(by_parameter)
        if rest:
            if len(self._dormant) >= _MOST_DORMANT:
                del self._dormant[next(iter(self._dormant))]
            self._dormant[bucket.names] = rest

    def _live(self) -> list[Bucket]:
        return [bucket for name, bucket in self._buckets.items() if name == bucket.names[0]]

    @staticmethod
    def _divide(bucket: Bucket) -> tuple[dict[str, Leaves], Leaves]:
        """The state that belongs to each parameter, and the rest."""
        by_parameter: dict[str, Leaves] = {}
        rest: Leaves = {}
        for path, value in _leaves(bucket.state):
            if isinstance(value, Tensor) and value.shape == bucket._pack.shape:
                for name, part in zip(bucket.names, bucket._pack.split(value), strict=True):
                    by_parameter.setdefault(name, {})[path] = part.clone()
            else:
                rest[path] = value
        return by_parameter, rest

    def _join(self, pack: Pack) -> Leaves:
        joined: Leaves = {}
        offset = 0
        for name, shape in zip(pack.names, pack.shapes, strict=True):
            for path, part in self._parked.pop(name, {}).items():
                if part.shape != shape:
                    self.notes.pop(name, None)
                else:
                    if path not in joined:
                        joined[path] = torch.zeros(pack.shape, dtype=part.dtype, device=pack.device)
                    joined[path].view(-1)[offset : offset + part.numel()] = part.reshape(-1)
            offset += shape.numel()
        return joined

    def save(self) -> dict[str, Any]:
        parameters = {name: _saved(_tree(leaves), name) for name, leaves in self._parked.items()}
        own = dict(self._dormant)
        for bucket in self._live():
            by_parameter, own[bucket.names] = self._divide(bucket)
            parameters.update({name: _tree(leaves) for name, leaves in by_parameter.items()})
        return {
            "calls": self.calls,
            "steps": self.clock.steps,
            "layout": self._layout,
            "parameters": parameters,
            "notes": _saved(_tree(dict(_leaves(self.notes))), "notes"),
            "buckets": [
                {"names": list(names), "state": _saved(_tree(leaves), "bucket.state")}
                for names, leaves in own.items()
                if leaves
            ],
        }

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "Memory":
        saved, memory = copy.deepcopy(saved), cls()
        memory.calls, memory.clock.steps = int(saved["calls"]), int(saved["steps"])
        memory.notes, memory._layout = dict(saved["notes"]), saved["layout"]
        memory._parked = {name: dict(_leaves(t)) for name, t in saved["parameters"].items()}
        memory._dormant = {tuple(b["names"]): dict(_leaves(b["state"])) for b in saved["buckets"]}
        memory._unchecked = True
        return memory
