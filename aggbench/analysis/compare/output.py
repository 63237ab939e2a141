"""The output of `aggbench compare`."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aggbench.analysis import conditions, findings, text
from aggbench.analysis.compare import gate
from aggbench.analysis.compare.change import Change
from aggbench.analysis.compare.entries import IDENTITY, Entry
from aggbench.analysis.compare.matching import Pair
from aggbench.analysis.conditions import describe
from aggbench.analysis.findings import NOT_RANKED
from aggbench.analysis.text import Table
from aggbench.units import format_bytes, format_seconds

_LEGEND = (
    "change: in time, with its 95% confidence interval. It is called faster or slower only if it "
    "is over 5% and the interval leaves out zero."
)
_ACCUMULATED = " error: accumulated over 30 steps, for gradients."
_PACED = (
    " It allows for the machine's speed during each launch, so it can differ from that between the "
    "two times."
)


def _percent(ratio: float) -> str:
    return f"{ratio - 1:+.0%}" if ratio < 10 else findings.times(ratio)


def _change_cells(change: Change | None) -> list[str]:
    if change is None:
        return ["", "", ""]
    interval = f"{_percent(change.low)} to {_percent(change.high)}"
    return [_percent(change.ratio), interval, change.verdict]


def _time(entry: Entry | None) -> str:
    if entry is None:
        return "missing"
    if not entry.ok:
        return str(entry.row["status"])
    return format_seconds(entry.times.median_s) if entry.is_timed else "?"


def _figure(entry: Entry | None, name: str) -> str:
    value = entry.figure(name) if entry else None
    if entry is None or value is None:
        return "?"
    if name.endswith("bytes"):
        return format_bytes(value)
    return f"{value:#.4g}" if entry.row.is_training else findings.format_error(value)


def _both(pair: Pair, name: str) -> str:
    """One value if it has stayed as it was."""
    return " to ".join(dict.fromkeys(_figure(e, name) for e in (pair.old, pair.new) if e and e.ok))


@dataclass(frozen=True)
class Outcome:
    """`varied` are the conditions that tell the sides apart. A ranking has one side only."""

    pairs: list[Pair]
    is_ranking: bool
    varied: tuple[str, ...]
    limits: list[gate.Limit]
    warnings: list[str]

    @property
    def regressions(self) -> list[tuple[Pair, str]]:
        return [(pair, each) for pair in self.pairs for each in gate.regressions(pair, self.limits)]

    def _ranking(self, title: str, pairs: list[Pair]) -> Table:
        header = ["strategy", "time", "speed", "change", "interval", "", "sent", "error", "memory"]
        body = []
        for pair in pairs:
            entry, change = pair.entry, pair.change
            speed = 1 if pair.old is entry else 1 / change.ratio if change else None
            cells = [findings.format_speed(speed), *_change_cells(change)]
            cells[-1] = NOT_RANKED if entry.row.flaw else cells[-1]
            cells += [_figure(entry, name) for name in ("sent_bytes", "error", "peak_memory_bytes")]
            body.append([entry.row["spec"], _time(entry), *cells * entry.ok])
        baseline = next((pair.old.row["spec"] for pair in pairs if pair.old), None)
        against = f"ranked against {baseline}" if baseline else "with no baseline"
        return Table(", ".join(filter(None, [title, against])), header, body)

    def _sides(self, title: str, pairs: list[Pair]) -> Table:
        first = pairs[0]
        names = [first.before, first.after] if self.varied else ["before", "after"]
        names = names if sum(map(len, names)) <= 32 else ["first", "second"]
        quality = "loss" if first.entry.row.is_training else "error"
        shown = {"sent": "sent_bytes", quality: "error"}
        shown |= {each.figure: each.figure for each in self.limits if "_memory" in each.figure}
        body = [
            [pair.entry.row["spec"], _time(pair.old), _time(pair.new), *_change_cells(pair.change)]
            + [_both(pair, name) for name in shown.values()]
            for pair in pairs
        ]
        title = "; ".join(filter(None, [f"From {first.before} to {first.after}", title]))
        return Table(title, ["strategy", *names, "change", "interval", "", *shown], body)

    def blocks(self) -> list[Table | str]:
        rows, keys = (
            [p.entry.row for p in self.pairs],
            [k for k in IDENTITY if k not in self.varied],
        )
        around, tables = conditions.varying(rows, keys), defaultdict(list)
        for pair in self.pairs:
            tables[pair.after, describe(pair.entry.row, around)].append(pair)
        table = self._ranking if self.is_ranking else self._sides
        heading = describe(rows[0], conditions.shared(rows, keys))

        def name(pair: Pair) -> str:
            where = describe(pair.entry.row, around)
            return f"{pair.entry.row['spec']} on {where}" if where else str(pair.entry.row["spec"])

        return [
            *([heading] if heading else []),
            *(table(title, pairs) for (_, title), pairs in tables.items()),
            _LEGEND
            + _PACED * any(pair.is_drift_corrected for pair in self.pairs)
            + _ACCUMULATED * any(row["accumulated_error"] is not None for row in rows),
            *self._troubles(name),
            *findings.about_workloads(rows),
            *findings.about_ranks(rows),
            *findings.about_hosts(rows),
            *findings.about_flaws(rows),
            *(f"Warning: {warning}" for warning in self.warnings),
            *self._verdicts(name),
        ]

    def _troubles(self, name: Callable[[Pair], str]) -> list[str]:
        found = []
        for pair in self.pairs:
            for side, entry in ((pair.before, pair.old), (pair.after, pair.new)):
                if entry and not entry.ok:
                    status = entry.row["status"].capitalize()
                    found.append(f"{status} in {side}: {name(pair)}: {entry.row.reason}")
        return list(dict.fromkeys(found))

    def _verdicts(self, name: Callable[[Pair], str]) -> list[str]:
        if self.is_ranking:
            ahead = [pair for pair in self.pairs if _status(pair) == "faster"]
            best = min(
                ahead, key=lambda pair: pair.change.ratio if pair.change else 1, default=None
            )
            if best is None or best.change is None or best.old is None:
                compared = any(pair.change for pair in self.pairs)
                sound = " that can be ranked" * any(pair.entry.row.flaw for pair in self.pairs)
                return [f"Nothing{sound} is clearly faster than the baseline."] if compared else []
            return [
                f"The largest lead is that of {name(best)}: "
                f"{findings.times(1 / best.change.ratio)} "
                f"faster than {best.old.row['spec']}, at {findings.error_kind(best.entry.row)} of "
                f"{_figure(best.new, 'error')}."
            ]
        tally = ", ".join(f"{n:,} {what}" for what, n in Counter(map(_status, self.pairs)).items())
        found = [f"In time: {tally}."]
        found += [f"Regression in {p.after}: {name(p)} {what}." for p, what in self.regressions]
        passed = self.limits and len(found) == 1
        for pair in self.pairs:
            found += [
                f"Not shown to pass: {name(pair)} {d}." for d in gate.doubts(pair, self.limits)
            ]
        if passed:
            found.append(f"The gate passed: {', '.join(map(str, self.limits))}.")
        return found

    def _record(self, pair: Pair) -> dict[str, Any]:
        row, change = pair.entry.row, pair.change
        sides = {"": pair.new, "reference_": pair.old}
        return {
            **row.pick(["strategy", "options", "spec", *IDENTITY]),
            "side": pair.after,
            "reference": (pair.old and pair.old.row["spec"]) if self.is_ranking else pair.before,
            **{f"{p}status": e.row["status"] if e else "missing" for p, e in sides.items()},
            "error": pair.new.row["error"] if pair.new else None,
            **{
                p + name: e.figure(name) if e else None
                for name in gate.FIGURES
                for p, e in sides.items()
            },
            "ratio": change.ratio if change else None,
            "ratio_low": change.low if change else None,
            "ratio_high": change.high if change else None,
            "paced": pair.is_drift_corrected,
            "verdict": _status(pair),
            "regression": "; ".join(gate.regressions(pair, self.limits)) or None,
            **{p + "host_link_bytes": e and e.figure("host_link_bytes") for p, e in sides.items()},
        }

    def render(self, style: str) -> str:
        if style not in ("csv", "json"):
            return text.lay_out(self.blocks(), style)
        records = [*map(self._record, self.pairs)]
        if style == "csv":
            return text.comma_separated(records)
        return json.dumps({"comparisons": records, "warnings": self.warnings}, indent=2) + "\n"


def _status(pair: Pair) -> str:
    if pair.old is pair.new:
        return "baseline"
    if pair.is_ranking and pair.entry.row.flaw:
        return NOT_RANKED
    if pair.change:
        return pair.change.verdict
    if pair.succeeded:
        return NOT_RANKED
    if pair.new is None or not pair.new.ok:
        return str(pair.new.row["status"]) if pair.new else "missing"
    return "passing again" if pair.old else "unmatched"
