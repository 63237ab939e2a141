"""Pairing each entry with the one that it is to be compared with."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from aggbench.analysis.compare import change
from aggbench.analysis.compare.entries import Entry, entries_of
from aggbench.analysis.conditions import describe
from aggbench.analysis.sources import Case, Source
from aggbench.errors import InputError

#: What `--across` may vary, each with the keys that change along with it.
ACROSS = {
    "device": ("device", "backend"),
    "backend": ("backend",),
    "layout": ("layout", "bucket_mb"),
    "link": ("link", "hosts"),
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

    @property
    def entry(self) -> Entry:
        entry = self.new or self.old
        assert entry is not None
        return entry

    @cached_property
    def change(self) -> change.Change | None:
        if self.old and self.new and self.old.ok and self.new.ok and self.old is not self.new:
            return change.between(self.old.times, self.new.times)
        return None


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
    return [
        Pair(before, after, first.get(key), later.get(key))
        for after, later in others
        for key in first | later
    ]


def _has_match(pairs: list[Pair]) -> bool:
    return any(pair.old and pair.new for pair in pairs)


def between_files(sources: list[Source]) -> list[Pair]:
    """Each later file against the first."""
    sides = {source.name: entries_of(source.document) for source in sources}
    if not _has_match(pairs := _match(sides)):
        ways = sorted(ACROSS, key=lambda way: len(ACROSS[way]))
        way = next((way for way in ways if _has_match(_match(sides, ACROSS[way]))), None)
        remedy = f"add --across {way}" if way else "run the same command for each"
        raise InputError(f"{sources[0].name} has no case in common with the others: {remedy}")
    return pairs


def across(sources: list[Source], way: str) -> list[Pair]:
    """Each later value of one condition against the first."""
    found: defaultdict[str, dict[str, list[Entry]]] = defaultdict(dict)
    for source in sources:
        for entry in entries_of(source.document):
            value = describe(entry.row, ACROSS[way]) or str(entry.row[way])
            found[value].setdefault(source.name, []).append(entry)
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
            baselines.setdefault(entry.key()[2:], entry)
    return [Pair("baseline", source.name, baselines.get(e.key()[2:]), e) for e in entries]
