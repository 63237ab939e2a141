"""What a strategy keeps between calls, and how that follows the parameters."""

import copy
import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from aggbench import trees
from aggbench.aggregators.children import Child
from aggbench.aggregators.pending import DeferredExchange
from aggbench.errors import InputError
from aggbench.packing.layout import Pack
from aggbench.packing.shards import parameter_of

Tree = dict[Any, Any]

# Buckets that have been repacked keep their own state in case they return, up to this many.
_MOST_FORMER_BUCKETS = 64
_MARKS = ("replaced", "frozen", "called", "regions", "shards")


class _Section(Tree):
    """A dict that is made on demand, so an empty one is no state."""


def section(tree: Tree, child: Child | None, prefix: str = "") -> Tree:
    """A child's part of the outermost strategy's state."""
    if child is None:
        return tree
    outer = [tree]
    for each in child.lineage:
        if prefix + each.key not in outer[-1]:
            # Older checkpoints have a child under any attribute that held it, or else its class.
            names = [key for _, key in each.aliases] + [type(each.strategy()).__name__]
            places = ((above, prefix + name) for name in names for above in outer)
            found = (above.pop(key) for above, key in places if isinstance(above.get(key), dict))
            outer[-1][prefix + each.key] = next(found, _Section())
        outer.append(outer[-1][prefix + each.key])
    return outer[-1]


def _split(tree: Tree, pack: Pack | None = None) -> tuple[dict[str, Tree], Tree]:
    """Copies of what is shaped like the pack, by parameter; and the rest, less empty sections."""
    by_parameter: dict[str, Tree] = {}
    rest: Tree = {}
    for key, value in tree.items():
        parts: Mapping[str, Any] = {}
        if isinstance(value, dict) and (value or type(value) is not dict):
            parts, others = _split(value, pack)
            rest |= {key: others} if others else {}
        elif pack is not None and isinstance(value, Tensor) and value.shape == pack.shape:
            parts = dict(zip(pack.names, map(Tensor.clone, pack.split(value)), strict=True))
        else:
            rest[key] = value
        for name, part in parts.items():
            by_parameter.setdefault(name, {})[key] = part
    return by_parameter, rest


def _insert(tree: Tree, parts: Tree, pack: Pack, offset: int) -> None:
    """Copy one parameter's state to its place in a bucket's."""
    for key, part in parts.items():
        if isinstance(part, dict):
            _insert(tree.setdefault(key, {}), part, pack, offset)
            continue
        if not isinstance(tree.get(key), Tensor) or tree[key].shape != pack.shape:
            tree[key] = torch.zeros(pack.shape, dtype=part.dtype, device=pack.device)
        tree[key].view(-1)[offset : offset + part.numel()] = part.reshape(-1)


def _fits(parts: Tree, shape: torch.Size) -> bool:
    return all(part.shape == shape for _, part in trees.leaves(parts))


def plain_copy(value: Any, place: str) -> Any:
    """A copy that `torch.load(weights_only=True)` accepts."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {plain_copy(k, place): plain_copy(v, f"{place}[{k!r}]") for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(plain_copy(item, place) for item in value)
    if value is None or type(value) in (bool, int, float, str, torch.Size, torch.dtype):
        return value
    raise InputError(
        f"{place} is a {type(value).__name__}, which a checkpoint cannot hold: keep state as "
        "tensors, Python numbers, strings, and lists and dicts of them"
    )


class State:
    """The state of one model's gradients, or of its weights.

    Attributes:
        calls, steps: the calls so far, and the exchanges among them.
        step_matters: a strategy has read `steps` or has a period, which makes them state too.
        layers: by parameter, the state of any shape, which `bucket.layer_states` gives.
        deferred: by pack, the exchanges that go on from earlier calls, in the order of their start.
        delay: the most calls for which one was deferred.
        shapes: those of the model's tensors in the last call.
        fragments: by their number, the fragment of each of those tensors.
        shards: by the path of a strategy with hosts, which shard this rank's state is for.
        regions: by sharded parameter, the part of it that this rank's state is for.
        world_size: that of the last call, or None if an older checkpoint does not say.
        saver: the rank that saved it, until the ranks have compared their states.
        compared: whether the ranks have found that they are at the same call.
        replaced: by parameter, the call before which its weights were last replaced from outside.
        called: by the path of a child with a period, the last call in which its `_agg` ran.
        frozen: by frozen parameter, the signature of the weights that all ranks had.
        leaves_out_frozen: whether the ranks agree before each exchange on which not to send.
    """

    def __init__(self) -> None:
        self.calls = self.steps = self.delay = 0
        self.step_matters = self.compared = self.leaves_out_frozen = False
        self.world_size: int | None = None
        self.saver: int | None = None
        self.replaced: dict[str, int] = {}
        self.frozen: dict[str, int] = {}
        self.called: dict[str, int] = {}
        self.layers: dict[str, Tree] = {}
        self.shapes: Mapping[str, torch.Size] = {}
        self.fragments: dict[int, dict[str, int]] = {}
        self.regions: dict[str, str] = {}
        self.shards: dict[str, str] = {}
        self.deferred: dict[Pack, list[DeferredExchange]] = {}
        # A parameter's state is in the one bucket that holds the parameter now, or is unpacked.
        self._packs: dict[str, Pack] = {}
        self._buckets: dict[Pack, Tree] = {}
        self._unpacked: dict[str, Tree] = {}
        self._former_buckets: dict[tuple[str, ...], Tree] = {}
        self._layout = ""
        self._unchecked = False

    def has_entries(self) -> bool:
        any_kept = any(_split(tree)[1] for tree in (self.layers, *self._buckets.values()))
        return bool(any_kept or self._unpacked or self._former_buckets)

    def residuals(self) -> list[Tensor]:
        """What error feedback holds back, in any child too."""
        found = trees.leaves([*self._buckets.values()])
        return [leaf for path, leaf in found if path[-1] == "residual" and isinstance(leaf, Tensor)]

    def is_in_use(self) -> bool:
        """Whether a strategy has fetched it or loaded it. That is quicker to tell than entries."""
        return bool(self._buckets or self._unpacked or self.layers or self._former_buckets)

    def begin(
        self,
        layout: str,
        shapes: Mapping[str, torch.Size],
        world_size: int,
        regions: dict[str, str],
    ) -> None:
        """Before an exchange: check that what was loaded fits the model, layout and group."""
        if self._unchecked:
            for name, then in self.regions.items() if self.has_entries() else ():
                if name in shapes and regions.get(name) != then:
                    raise InputError(
                        f"the loaded state is for the shard {then} of {name!r}, and this rank has "
                        f"{regions.get(name, 'all of it')}: load each rank's own state, or reshard "
                        "it with aggbench.training.DistributedState"
                    )
            if self._former_buckets and layout != self._layout:
                raise InputError(
                    f"the loaded state belongs to the buckets of the layout {self._layout}, and "
                    f"this call is {layout}: use the layout that it was saved with"
                )
            in_buckets = (name for names in self._former_buckets for name in names)
            for key in [*self._unpacked, *self.layers, *in_buckets]:
                name, whole = parameter_of(key)
                if name not in shapes or not (
                    whole == str([*shapes[name]])
                    if whole
                    else _fits(self._unpacked.get(name, {}), shapes[name])
                ):
                    raise InputError(
                        f"the loaded state has a parameter {name!r} that this model lacks or has "
                        "in another shape: load the state that was saved with this model"
                    )
        if self.world_size not in (None, world_size) and self.has_entries():
            warnings.warn(
                f"this state is from a group of {self.world_size} ranks, and goes on in one of "
                f"{world_size}: what the ranks had not sent yet, such as residuals, no longer adds "
                "up. Use as many ranks as before, or aggbench.training.DistributedState",
                stacklevel=2,
            )
        self._layout, self._unchecked, self.world_size = layout, False, world_size
        self.shapes, self.regions = shapes, regions

    def drop_loaded(self, is_foreign: Callable[[str], bool]) -> None:
        """Drop what was loaded under some keys, which no bucket will ask for."""
        self._unpacked = {key: v for key, v in self._unpacked.items() if not is_foreign(key)}
        self.layers = {key: v for key, v in self.layers.items() if not is_foreign(key)}
        former = self._former_buckets.items()
        self._former_buckets = {keys: v for keys, v in former if not is_foreign(keys[0])}

    def finish_deferred(self, pack: Pack | None = None, call: float = math.inf) -> None:
        """Take the exchanges of one pack, or of all, as far as they must be by a call."""
        for each in list(self.deferred) if pack is None else [pack]:
            tasks = self.deferred.get(each, [])
            while task := next((task for task in tasks if task.due <= call), None):
                task.require_group()  # First, so that a second try is refused too.
                tasks.remove(task)
                with torch.no_grad():
                    task.finish()
            for task in [*tasks]:
                with torch.no_grad():
                    task.catch_up(call)
            if not tasks:
                self.deferred.pop(each, None)

    def of(self, pack: Pack) -> Tree:
        """The pack's state, which takes over that of any packs that held its parameters."""
        if pack not in self._buckets:
            shapes = dict(zip(pack.names, pack.shapes, strict=True))
            for name in pack.names:
                if name in self._packs:
                    self._unpack(self._packs[name], shapes)
            tree, offset = self._former_buckets.pop(pack.names, {}), 0
            for name, shape in shapes.items():
                if _fits(parts := self._unpacked.pop(name, {}), shape):
                    _insert(tree, parts, pack, offset)
                else:
                    self.layers.pop(name, None)
                offset += shape.numel()
            self._packs.update(dict.fromkeys(pack.names, pack))
            self._buckets[pack] = tree
        return self._buckets[pack]

    def of_layer(self, name: str) -> Tree:
        return self.layers.setdefault(name, _Section())

    def _unpack(self, pack: Pack, shapes: dict[str, torch.Size]) -> None:
        """A name that has a new shape is a new parameter, and starts afresh."""
        self.finish_deferred(pack)
        by_parameter, rest = _split(self._buckets.pop(pack), pack)
        for name, shape in zip(pack.names, pack.shapes, strict=True):
            del self._packs[name]
            if shapes.get(name, shape) != shape:
                by_parameter.pop(name, None)
                self.layers.pop(name, None)
                rest = {}
        self._unpacked.update(by_parameter)
        if rest:
            if len(self._former_buckets) >= _MOST_FORMER_BUCKETS:
                del self._former_buckets[next(iter(self._former_buckets))]
            self._former_buckets[pack.names] = rest

    def save(self, brief: bool) -> dict[str, Any]:
        """`brief` leaves out what only a strategy with state needs."""
        parameters = {name: plain_copy(tree, name) for name, tree in self._unpacked.items()}
        own = dict(self._former_buckets)
        for pack, tree in self._buckets.items():
            by_parameter, own[pack.names] = _split(tree, pack)
            parameters.update(by_parameter)
        facts = {"world_size": self.world_size, "has_entries": self.has_entries()}
        marks: dict[str, Any] = {key: {**getattr(self, key)} for key in _MARKS}
        marks["leaves_out_frozen"] = self.leaves_out_frozen
        return {
            "calls": self.calls,
            "steps": self.steps,
            "layout": self._layout,
            "parameters": parameters,
            "notes": plain_copy(_split(self.layers)[1], "bucket.layer_states"),
            "buckets": [
                {"names": list(names), "state": plain_copy(tree, "bucket.state")}
                for names, tree in own.items()
                if tree
            ],
            **({} if brief else facts),
            **{key: names for key, names in marks.items() if names},
        }

    @classmethod
    def load(cls, saved: Mapping[str, Any], saver: int | None) -> "State":
        saved, state = copy.deepcopy(saved), cls()
        state.calls, state.steps = int(saved["calls"]), int(saved["steps"])
        state.layers, state._layout = dict(saved["notes"]), saved["layout"]
        for tree in state.layers.values():
            # Older checkpoints have a grandchild under one key, such as `/local/inner`.
            for key in [key for key in tree if re.fullmatch(r"(/\w+){2,}", str(key))]:
                branch = tree
                for step in re.findall(r"/\w+", key):
                    branch = branch.setdefault(step, {})
                branch.update(tree.pop(key))
        state._unpacked = {name: dict(tree) for name, tree in saved["parameters"].items()}
        state._former_buckets = {tuple(b["names"]): dict(b["state"]) for b in saved["buckets"]}
        state.world_size, state.saver, state._unchecked = saved.get("world_size"), saver, True
        state.leaves_out_frozen = bool(saved.get("leaves_out_frozen"))
        for key in _MARKS:
            getattr(state, key).update(saved.get(key, {}))
        if saved.get("has_entries") and not state.has_entries():
            raise InputError(
                "this state has lost its tensors, as happens when torch.distributed.checkpoint "
                "loads into a strategy that has not run: save and load "
                "aggbench.training.DistributedState(strategy, model) in the strategy's place"
            )
        return state
