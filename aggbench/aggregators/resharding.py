"""One rank's state from the states that other ranks saved, on another number of them or mesh.

What is shaped like a parameter becomes its mean over the ranks that had it. So residuals keep their
mean, and an anchor that all had stays as it is. Anything else carries over if those ranks agree.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from aggbench import trees
from aggbench.aggregators import children
from aggbench.aggregators.driver import TARGETS
from aggbench.aggregators.state import State
from aggbench.errors import InputError
from aggbench.packing.dtensors import Region
from aggbench.packing.shards import parameter_of, stretch_of
from aggbench.trees import Path

if TYPE_CHECKING:
    from aggbench.aggregators.base import Aggregation

_RESET = object()


class Saved(NamedTuple):
    """A rank's `state_dict` or a part of it, and the regions of the model that the rank had."""

    state: Any
    regions: Mapping[str, Region]

    def __call__(self, *path: Any) -> "Saved":
        """The part of the state at a path. What is missing is empty."""
        state = self.state
        for key in path:
            state = state.get(key, {})
        return Saved(state, self.regions)


class _Place(NamedTuple):
    """The elements of a region that a state was for: under `hierarchical`, only some."""

    region: Region
    stretch: range


def _is_core(state: Any) -> bool:
    """A subclass may have put what `Aggregation.state_dict` returns anywhere in its own."""
    return isinstance(state, Mapping) and {"version", "kind", *TARGETS} <= state.keys()


def outline(state: Any) -> Any:
    """A `state_dict` without the values of what is shaped like a parameter, to send to all."""
    if not isinstance(state, Mapping):
        return state
    if not {"calls", "parameters", "notes"} <= state.keys():
        return {key: outline(value) for key, value in state.items()}
    return {**state, "parameters": trees.rebuilt(state["parameters"], lambda _, t: t.to("meta"))}


def _are_equal(a: Any, b: Any) -> bool:
    ours, theirs = dict(trees.leaves(a)), dict(trees.leaves(b))
    return ours.keys() == theirs.keys() and all(
        type(x) is type(y) and (torch.equal(x, y) if isinstance(x, Tensor) else _is_true(x == y))
        for x, y in ((ours[path], theirs[path]) for path in ours)
    )


def _is_true(comparison: Any) -> bool:
    return bool(comparison.all() if hasattr(comparison, "all") else comparison)


def _common(values: Sequence[Any]) -> Any:
    return values[0] if values and all(_are_equal(values[0], v) for v in values[1:]) else _RESET


def _dicts(tree: Mapping[Any, Any], path: Path = ()) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """Each dict in a tree, less the dicts in it. Its entries are kept or reset together."""
    if own := {key: v for key, v in tree.items() if not (isinstance(v, dict) and v)}:
        yield path, own
    for key in [key for key in tree if key not in own]:
        yield from _dicts(tree[key], (*path, key))


def _update(tree: dict[Any, Any], path: Path, entries: Mapping[Any, Any]) -> None:
    for key in path:
        tree = tree.setdefault(key, {})
    tree.update(entries)


class Resharding:
    """All the ranks that load make one, and call `state_dict` together.

    Args:
        regions: this rank's part of each of the model's tensors.
        all_regions: those of every rank that loads.
        shapes: by target, those of the tensors that a call has on this rank.
        add_up: sums a tensor over the ranks that load.

    Attributes:
        reset: what could not carry over, in words.
    """

    def __init__(
        self,
        regions: Mapping[str, Region],
        all_regions: Sequence[Mapping[str, Region]],
        shapes: Mapping[str, Mapping[str, torch.Size]],
        add_up: Callable[[Tensor], Tensor],
    ) -> None:
        self._regions, self._all_regions = regions, all_regions
        self._shapes, self._add_up = shapes, add_up
        self.reset: set[str] = set()

    def state_dict(
        self, strategy: "Aggregation", outlines: Sequence[Saved], here: Sequence[Saved]
    ) -> Any:
        """This rank's, from every saved state's `outline` and the states that it has read."""
        return self._merge(strategy, strategy.state_dict(), outlines, here, "state_dict()")

    def _merge(
        self,
        strategy: "Aggregation",
        now: Any,
        outlines: Sequence[Saved],
        here: Sequence[Saved],
        place: str,
    ) -> Any:
        states = [each.state for each in outlines]
        if not all(isinstance(state, dict) for state in [now, *states]):
            if (common := _common(states)) is _RESET:
                self.reset.add(f"{place} of {type(strategy).__name__}")
            return now if common is _RESET else common
        merged = {}
        if _is_core(first := states[0]):
            merged = {key: first[key] for key in ("version", "kind", "made_by") if key in first}
            merged |= {"rank": now.get("rank")} | self._states(strategy, outlines, here)
            held = children.by_path(strategy)
            for path in sorted({path for s in states for path in s.get("_agg_children", ())}):
                parts = ([each("_agg_children", path) for each in s] for s in (outlines, here))
                states_of_child = self._states(held.get(path, strategy), *parts)
                _update(merged, ("_agg_children", path), states_of_child)
        for key in {key: None for state in states for key in state if key not in merged}:
            everyones, own = ([each(key) for each in saved] for saved in (outlines, here))
            value = self._merge(strategy, now.get(key, _RESET), everyones, own, f"{place}[{key!r}]")
            merged |= {} if value is _RESET else {key: value}
        return merged

    def _states(
        self, strategy: "Aggregation", outlines: Sequence[Saved], here: Sequence[Saved]
    ) -> dict[str, Any]:
        found = {}
        for target in TARGETS:
            saved, self._target = [each(target) for each in outlines], target
            self._family = {(): strategy} | {
                tuple(each.key for each in child.lineage): child.strategy()
                for child in children.find(strategy, children.MOST_OBJECTS)
            }
            latest = max((each.state for each in saved), key=lambda state: state.get("calls", -1))
            found[target] = State().save(brief=True) | {
                **{
                    key: latest[key]
                    for key in ("calls", "steps", "layout", "called")
                    if key in latest
                },
                "parameters": self._means(saved, [each(target) for each in here]),
                "notes": self._notes(saved),
                "buckets": self._buckets(saved),
                **{
                    mark: {k: v for each in saved for k, v in each(mark).state.items()}
                    for mark in ("replaced", "frozen")
                },
                "leaves_out_frozen": any(each.state.get("leaves_out_frozen") for each in saved),
            }
        return found

    def _lineage(self, path: Path) -> list[Any]:
        """The strategies from the outermost down to the one whose state lies at a path."""
        keys = tuple(str(key).removeprefix("/") for key in path)
        return [self._family[keys[:n]] for n in range(len(keys) + 1) if keys[:n] in self._family]

    def _is_personal(self, path: Path) -> bool:
        """Neighbours' states describe each other. A child that nothing holds is unknown."""
        is_unknown = any(str(key).lstrip("/").startswith("<") for key in path)
        return is_unknown or bool(self._lineage(path)[-1].neighbors_only)

    def _note_reset(self, path: Path, keys: Any) -> None:
        owner = type(self._lineage(path)[-1]).__name__
        self.reset.update(f"{key!r} of {owner}" for key in keys)

    def _place(self, saved: Saved, key: str) -> tuple[str, _Place]:
        region = saved.regions.get(name := parameter_of(key)[0])
        if region is None or name not in self._regions or self._regions[name].whole != region.whole:
            raise InputError(
                f"the loaded state has a parameter {name!r} that this model lacks or has in "
                "another shape: load the state that was saved with this model"
            )
        return name, _Place(region, stretch_of(key, region.numel()))

    def _own_part(self, name: str, path: Path) -> tuple[str, torch.Size] | None:
        """The key and the shape of this rank's state for a parameter, if it has any."""
        part = name, torch.Size(self._regions[name].sizes)
        for parent in self._lineage(path)[:-1]:
            if part[1].numel() and (hosts := parent._agg_hosts) is not None:
                if hosts.count == 1 and parent.target != "weights":
                    self.reset.add(f"all of {type(parent).__name__}, which one host does not use")
                    return None
                part = hosts._own_part(parent, *part, self._shapes[self._target])
        return part if part[1].numel() else None

    def _means(self, outlines: Sequence[Saved], here: Sequence[Saved]) -> dict[str, Any]:
        places = defaultdict[tuple[str, Path], Counter[_Place]](Counter)
        dtypes, values = {}, defaultdict(list)
        for saved in outlines:
            for (key, *path), tensor in trees.leaves(saved("parameters").state):
                name, place = self._place(saved, key)
                places[name, (*path,)][place] += 1
                dtypes[name, (*path,)] = tensor.dtype
        for saved in here:
            for (key, *path), tensor in trees.leaves(saved("parameters").state):
                name, place = self._place(saved, key)
                values[name, (*path,)].append((place, tensor))

        found: dict[str, Any] = {}
        for (name, at), counts in places.items():
            mean = None
            if not self._is_personal(at[:-1]):
                mean = self._mean(name, dtypes[name, at], counts, values[name, at])
            if mean is None:
                self._note_reset(at[:-1], at[-1:])
            elif part := self._own_part(name, at[:-1]):
                own = stretch_of(part[0], mean.numel())
                piece = mean.reshape(-1)[own.start : own.stop].view(part[1])
                _update(found, (part[0], *at[:-1]), {at[-1]: piece})
        return found

    def _mean(
        self,
        name: str,
        dtype: torch.dtype,
        counts: Counter[_Place],
        values: Sequence[tuple[_Place, Tensor]],
    ) -> Tensor | None:
        """This rank's region of it, or None for integers that differ. No more is held at a time."""
        is_whole_number = not (dtype.is_floating_point or dtype.is_complex)
        wide = torch.complex128 if dtype.is_complex else torch.float64
        mine, has_mean = torch.zeros(self._regions[name].sizes, dtype=dtype, device="cpu"), True
        for region in sorted({each[name] for each in self._all_regions if each[name].numel()}):
            total = self._add_up(_sum_in(region, values, wide))
            if is_whole_number or region == self._regions[name]:
                mean = total / _sum_in(region, [*counts.items()], torch.float64).clamp(min=1)
                mine = mean.to(dtype) if region == self._regions[name] else mine
            if is_whole_number:
                squares = self._add_up(
                    _sum_in(region, [(p, v.double() ** 2) for p, v in values], wide)
                )
                has_mean &= torch.equal(squares, total * mean)
        return mine if has_mean else None

    def _notes(self, outlines: Sequence[Saved]) -> dict[str, Any]:
        holders = defaultdict(list)
        for saved in outlines:
            for key, tree in saved("notes").state.items():
                name, place = self._place(saved, key)
                for path, entries in _dicts(tree):
                    holders[name, path].append((place, entries))

        found: dict[str, Any] = {}
        for (name, path), held in holders.items():
            if (part := self._own_part(name, path)) is None:
                continue
            region = self._regions[name]
            own = _Place(region, stretch_of(part[0], region.numel()))
            # A tensor is about the elements that its rank had, and a flag may hold for any.
            alike = [entries for place, entries in held if place == own]
            if not alike and not any(isinstance(v, Tensor) for _, v in trees.leaves(held[0][1])):
                alike = [entries for _, entries in held]
            if self._is_personal(path) or (common := _common(alike)) is _RESET:
                self._note_reset(path, held[0][1])
            else:
                _update(found, (part[0], *path), common)
        return found

    def _buckets(self, outlines: Sequence[Saved]) -> list[dict[str, Any]]:
        """Other shards make other buckets, so only ranks that had this one's regions count."""
        alike = [saved for saved in outlines if saved.regions == self._regions]
        holders = defaultdict(list)
        for saved in alike or outlines:
            for bucket in saved.state.get("buckets", ()):
                for path, entries in _dicts(bucket["state"]):
                    holders[(*bucket["names"],), path].append(entries)

        found = defaultdict[tuple[str, ...], dict[Any, Any]](dict)
        for (keys, path), held in holders.items():
            is_divided = any(each._agg_hosts for each in self._lineage(path)[:-1])
            if not alike or is_divided or self._is_personal(path) or _common(held) is _RESET:
                self._note_reset(path, held[0])
            else:
                _update(found[keys], path, held[0])
        return [{"names": [*names], "state": state} for names, state in found.items()]


def _sum_in(region: Region, values: Sequence[tuple[_Place, Any]], dtype: torch.dtype) -> Tensor:
    """The sum, within a region, of tensors or numbers that each lie in a place."""
    total = torch.zeros(region.sizes, dtype=dtype, device="cpu")
    for (theirs, stretch), value in values:
        if (target := total[region.overlap(theirs)]).numel():
            spread = total.new_zeros(theirs.numel())
            spread[stretch.start : stretch.stop] = torch.as_tensor(value, device="cpu").reshape(-1)
            target += spread.view(theirs.sizes)[theirs.overlap(region)]
    return total
