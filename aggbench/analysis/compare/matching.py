"""Pairing each entry with the one that it is to be compared with."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from aggbench.analysis.compare import change
from aggbench.analysis.compare.entries import IDENTITY, Entry, entries_of
from aggbench.analysis.conditions import describe, varying
from aggbench.analysis.sources import Case, Source
from aggbench.errors import InputError

#: What `--across` may vary, each with the keys that change along with it.
ACROSS = {
    "device": ("device", "backend"),
    "backend": ("backend",),
    "layout": ("layout", "bucket_mb"),
    "link": ("link", "cluster", "hosts", "backend"),
    "world_size": ("world_size", "hosts"),
    "dtype": ("dtype",),
    "kernels": ("kernels",),
}


@dataclass(frozen=True)
class Pair:
    """An entry of the side that is named `after`, and its match from the side `before`."""

    before: str
    after: str
    old: Entry | None
    new: Entry | None
    on_same_machine: bool = False
    is_ranking: bool = False

    @property
    def succeeded(self) -> bool:
        """Whether there are two sides, and both are ok."""
        return bool(self.old and self.new and self.old.ok and self.new.ok)

    @property
    def is_drift_corrected(self) -> bool:
        """Whether the change allows for how fast the machine was at the time of each."""
        sides = self.old, self.new
        return self.on_same_machine and all(e and e.ok and e.times.calibrations_s for e in sides)

    @property
    def entry(self) -> Entry:
        entry = self.new or self.old
        assert entry is not None
        return entry

    @cached_property
    def change(self) -> change.Change | None:
        old, new = self.old, self.new
        if not (old and new and old.is_timed and new.is_timed) or old is new:
            return None
        if self.is_ranking and (old.row.is_unseen or new.row.is_unseen):
            return None
        sides = old.times, new.times
        return change.between(
            *(side.drift_corrected() if self.is_drift_corrected else side for side in sides)
        )


def _keyed(entries: list[Entry], without: tuple[str, ...]) -> dict[object, Entry]:
    """Entries that are alike are numbered, so that none is lost."""
    seen: Counter[object] = Counter()
    keyed: dict[object, Entry] = {}
    for entry in entries:
        seen[key := entry.key(without)] += 1
        keyed[key, seen[key]] = entry
    return keyed


def _match(sides: dict[str, list[Entry]], without: tuple[str, ...] = ()) -> list[Pair]:
    (before, first), *others = ((name, _keyed(each, without)) for name, each in sides.items())
    pairs = []
    for after, later in others:
        # A spec stays the same case when a new version gives it one more option.
        lone = {
            (e.row["spec"], e.conditions(without)): k for k, e in first.items() if k not in later
        }
        for key in [key for key in later if key not in first]:
            if old_key := lone.pop((later[key].row["spec"], later[key].conditions(without)), None):
                later[old_key] = later.pop(key)
        pairs += [Pair(before, after, first.get(key), later.get(key)) for key in first | later]
    return pairs


def _has_match(pairs: list[Pair]) -> bool:
    return any(pair.old and pair.new for pair in pairs)


def _machine(source: Source) -> list[Any]:
    """What the time of the calibration work depends on, apart from the moment."""
    return [source.document["machine_info"].get(k) for k in ("cpu", "cores", "python", "torch")]


def between_files(sources: list[Source]) -> list[Pair]:
    """Each later file against the first."""
    sides = {source.name: entries_of(source.document) for source in sources}
    if not _has_match(pairs := _match(sides)):
        ways = sorted(ACROSS, key=lambda way: len(ACROSS[way]))
        way = next((way for way in ways if _has_match(_match(sides, ACROSS[way]))), None)
        rows = [entry.row for entries in sides.values() for entry in entries[:1]]
        apart = ", ".join(varying(rows, IDENTITY)) or "strategies"
        remedy = f"add --across {way}" if way else f"their {apart} differ; run one command for all"
        raise InputError(f"{sources[0].name} has no case in common with the others: {remedy}")
    machines = {source.name: _machine(source) for source in sources}
    return [replace(p, on_same_machine=machines[p.before] == machines[p.after]) for p in pairs]


def across(sources: list[Source], way: str) -> list[Pair]:
    """Each later value of one condition against the first."""
    found: defaultdict[str, dict[str, list[Entry]]] = defaultdict(dict)
    everything = [(source.name, e) for source in sources for e in entries_of(source.document)]
    keys = varying([entry.row for _, entry in everything], ACROSS[way])
    for name, entry in everything if {way, "hosts", "cluster"} & {*keys} else ():
        value = describe(entry.row, keys) or str(entry.row[way])
        found[value].setdefault(name, []).append(entry)
    sides: dict[str, list[Entry]] = {}
    for value, by_file in found.items():
        entries = [entry for each in by_file.values() for entry in each]
        if len({entry.key() for entry in entries}) == len(entries):
            sides[value] = entries
        else:
            sides |= {f"{value} ({name})": each for name, each in by_file.items()}
    if len(found) < 2 or not _has_match(pairs := _match(sides, ACROSS[way])):
        flag = way.replace("_", "-")
        raise InputError(f"no two cases differ in {way} alone: run with more than one --{flag}")
    return pairs


def against_baseline(source: Source, is_baseline: Callable[[Case], bool]) -> list[Pair]:
    """Each entry against the first baseline that succeeded under its conditions."""
    entries = entries_of(source.document)
    baselines: dict[Any, Entry] = {}
    for entry in sorted(entries, key=lambda entry: not entry.row.is_baseline):
        if entry.ok and is_baseline(entry.row.case):
            baselines.setdefault(entry.conditions(), entry)
    return [
        Pair("baseline", source.name, baselines.get(each.conditions()), each, is_ranking=True)
        for each in entries
    ]
