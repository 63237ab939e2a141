"""The HTML page."""

from collections.abc import Callable
from functools import partial
from importlib.resources import files
from itertools import islice
from typing import Any

import jinja2
from markupsafe import Markup

from aggbench import __version__
from aggbench.analysis import conditions, findings, recordings, tables, training
from aggbench.analysis.compare import differences
from aggbench.analysis.compare import recordings as recorded
from aggbench.analysis.compare.entries import IDENTITY, Entry
from aggbench.analysis.conditions import describe, grouped
from aggbench.analysis.report import charts, plots
from aggbench.analysis.report.palette import Palette
from aggbench.analysis.rows import CONDITIONS, Row, rows_of
from aggbench.analysis.sources import Source
from aggbench.analysis.text import printable
from aggbench.units import format_bytes, format_seconds

MOST_PANELS, MOST_SERIES = 12, 120
_KINDS = ("run", "train", "record")

#: A cell's text, and the number that it sorts by.
Cell = tuple[str, float | None]


def _run_findings(rows: list[Row]) -> list[str]:
    keys = [key for key in CONDITIONS if key not in ("layout", "bucket_mb")]
    named = {"model", "sample", "world_size", "hosts", "link", "cluster"}
    named.update(conditions.varying(rows, keys))
    label, found = partial(conditions.label, conditions.varying(rows, ["layout"])), []
    for group in grouped(charts.without_sweeps(rows), keys):
        if verdict := findings.verdict(group, label, with_bytes=False):
            where = describe(group[0], [key for key in keys if key in named])
            found.append(conditions.prefixed(where, verdict))
    return found


def findings_of(sources: list[Source], rows: list[Row]) -> list[str]:
    """Each comes from within one file, unless it is of recordings, which have a file each."""
    rankings = recorded.RecordedRanking.all_in(recorded.rows_in(sources))
    found = [sentence for ranking in rankings for sentence in ranking.verdicts()]
    for source in (each for each in sources if each.document["kind"] != "record"):
        document, name = source.document, f" ({source.name})" * (len(sources) > 1)
        is_run = document["kind"] == "run"
        sentences = _run_findings(rows_of(document)) if is_run else training.verdicts(document)
        found += [f"{sentence[:-1]}{name}." for sentence in sentences]
    # What wins on a network says more than what wins on one host.
    found.sort(key=lambda sentence: ", local" in sentence and " hosts" not in sentence)
    if found:
        return found
    if rows:
        time = format_seconds(Entry(rows[:1]).times.median_s)
        return [f"{rows[0]['spec']} took {time} a step on {rows[0]['model']}, with no rival."]
    return ["No case succeeded with a time that can be shown."]


def _cell(value: float | None, show: Callable[[float], str]) -> Cell:
    return "?" if value is None else show(value), value


def _cells(row: Row) -> dict[str, Cell]:
    if row.is_recording:
        return {name: _cell(*figure) for name, figure in recordings.figures(row).items()}
    entry = Entry([row])
    cells = {"step time": _cell(entry.figure("median_s"), format_seconds)}
    if row.is_training:
        return cells | {
            "seed": (str(row["seed"]), row["seed"]),
            "final loss": _cell(entry.figure("loss"), "{:#.4g}".format),
            "accuracy": _cell(entry.figure("accuracy"), "{:.1%}".format),
            "time": _cell(entry.figure("seconds") if entry.is_timed else None, format_seconds),
            "sent": _cell(entry.figure("sent_bytes"), format_bytes),
        }
    crossing = tables.break_even(row) if row.ok else None
    return cells | {
        "speed": _cell(row.speedup if row.ok else None, findings.format_speed),
        "compute": _cell(entry.figure("compute_s"), format_seconds),
        "sent": _cell(entry.figure("sent_bytes"), format_bytes),
        "error": _cell(entry.figure("error"), findings.format_error),
        "memory": _cell(entry.figure("peak_memory_bytes"), format_bytes),
        "break-even (predicted)": (str(crossing or ""), crossing.bits_per_s if crossing else None),
    }


def _table(kind: str, sources: list[Source], palette: Palette) -> dict[str, Any] | None:
    found = [
        (s.name, r) for s in sources if s.document["kind"] == kind for r in rows_of(s.document)
    ]
    if not found:
        return None
    rows = [row for _, row in found]
    around, several = conditions.varying(rows, IDENTITY), len({name for name, _ in found}) > 1
    body = [
        {
            "spec": row["spec"],
            "colour": palette[row["strategy"]][0],
            "where": ", ".join(filter(None, [describe(row, around), name * several])),
            "cells": list(_cells(row).values()),
            "trouble": None if row.ok else f"{row['status']}: {row.reason}",
        }
        for name, row in found
    ]
    caption = describe(rows[0], conditions.shared(rows, IDENTITY))
    return {
        "caption": caption,
        "header": list(_cells(rows[0])),
        "rows": body,
        "has_where": around or several,
    }


def _machine(info: dict[str, Any]) -> str:
    def spell(key: str, value: Any) -> str:
        is_size = key.endswith("_bytes") and type(value) is int and 0 <= value < 1e30
        value = format_bytes(value) if is_size else value
        value = ", ".join(map(str, value)) if isinstance(value, list) else value
        return f"{key.removesuffix('_bytes').replace('_', ' ')}: {value}"

    return "; ".join(spell(k, v) for k, v in info.items() if k != "hosts" and v not in (None, []))


def _provenance(source: Source) -> dict[str, Any]:
    document, hosts = source.document, source.document["machine_info"].get("hosts")
    hosts = [host for host in hosts if isinstance(host, dict)] if isinstance(hosts, list) else []
    commit = document.get("commit_info") or {}
    return {
        "name": source.name,
        "datetime": document["datetime"],
        "command": document["command"],
        "machines": [*map(_machine, hosts or [document["machine_info"]])],
        "is_cluster": bool(hosts),
        "commit": f"{commit.get('id') or ''!s:.12}" + ", with changes" * bool(commit.get("dirty")),
    }


def _sections(rows: list[Row], palette: Palette) -> list[dict[str, Any]]:
    sections = []
    for name, maker in charts.MAKERS.items():
        if panels := list(islice(maker.panels(rows), MOST_PANELS + 1)):
            drawn = [p for p in panels[:MOST_PANELS] if len(p.series) <= MOST_SERIES]
            figures = [(p.title, Markup(plots.inline(p, palette))) for p in drawn]
            is_cut = len(drawn) < len(panels)
            sections.append({"name": name, "maker": maker, "figures": figures, "is_cut": is_cut})
    return sections


def render(sources: list[Source], rows: list[Row], palette: Palette) -> str:
    """`rows` are those to draw: the ones that succeeded, each case once."""
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    lead, *others = findings_of(sources, rows)
    cases = [Row(case) for each in sources for case in each.document["cases"]]
    succeeded = sum(row.ok and not row.escaped_the_link for row in cases)
    notes = findings.cautions([row for row in rows if not (row.is_training or row.is_recording)])
    for ranking in recorded.RecordedRanking.all_in(recorded.rows_in(sources)):
        notes += ranking.notes()
    notes += findings.about_flaws([row for row in cases if row.escaped_the_link])
    notes += differences.between_machines(sources)[:4]
    notes += ["Where files have the same case, the charts show the last."] * (succeeded > len(rows))
    return template.render(
        lead=lead,
        findings=others[:MOST_PANELS],
        notes=notes,
        sections=_sections(rows, palette),
        tables=[*filter(None, (_table(kind, sources, palette) for kind in _KINDS))],
        sources=[*map(_provenance, sources)],
        version=__version__,
    )
