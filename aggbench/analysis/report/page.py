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
from aggbench.analysis.advice import Advice
from aggbench.analysis.compare import differences
from aggbench.analysis.compare import recordings as recorded
from aggbench.analysis.compare.entries import IDENTITY, Entry
from aggbench.analysis.conditions import describe, grouped
from aggbench.analysis.predict import to_target_output
from aggbench.analysis.report import charts, makers, plots
from aggbench.analysis.report.palette import Palette
from aggbench.analysis.rows import CONDITIONS, Row, rows_of
from aggbench.analysis.sources import Source
from aggbench.analysis.text import Code, Table, printable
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
    advised = [each.document for each in sources if "advice" in each.document]
    for source in (
        s for s in sources if s.document["kind"] != "record" and s.document not in advised
    ):
        document, name = source.document, f" ({source.name})" * (len(sources) > 1)
        is_run = document["kind"] == "run"
        sentences = _run_findings(rows_of(document)) if is_run else training.verdicts(document)
        found += [f"{sentence[:-1]}{name}." for sentence in sentences]
    # What wins on a network says more than what wins on one host.
    found.sort(
        key=lambda sentence: (
            "aggregated" in sentence,
            ", local" in sentence and " hosts" not in sentence,
        )
    )
    if advised or found:
        return [*(Advice(each).verdict for each in reversed(advised)), *found]
    if rows:
        time = format_seconds(Entry(rows[:1]).times.median_s)
        return [f"{rows[0]['spec']} took {time} a step on {rows[0]['model']}, with no rival."]
    return ["No case succeeded with a time that can be shown."]


def _summary(document: dict[str, Any]) -> list[Table | str]:
    """What the terminal showed for `train` or `advise`."""
    if "advice" not in document:
        blocks = training.blocks(document) if document["cases"] else []
        return blocks[: -len(training.verdicts(document))]  # Those head the page.
    advice = Advice(document)
    blocks = [advice.line[1], Code(advice.line[0])] if advice.line else []
    if advice.ranking:
        blocks += [to_target_output.table(advice.ranking), to_target_output.LEGEND, *advice.remarks]
    return [*blocks, *advice.notes]


def _summaries(sources: list[Source]) -> list[dict[str, Any]]:
    """The latest advice comes first."""
    trained = [each for each in reversed(sources) if each.document["kind"] == "train"]
    trained.sort(key=lambda each: "advice" not in each.document)
    return [
        {
            "name": each.name * (len(sources) > 1),
            "blocks": [(type(block).__name__, block) for block in _summary(each.document)],
        }
        for each in trained[:MOST_PANELS]
    ]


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
            "steps": _cell(entry.figure("step"), "{:,.0f}".format),
            "last loss": _cell(entry.figure("loss"), "{:#.4g}".format),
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
            "colour": palette[row["spec"]][0],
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


def _sections(sources: list[Source], palette: Palette) -> list[dict[str, Any]]:
    sections = []
    for name, maker in makers.MAKERS.items():
        if panels := list(islice(maker.panels(sources), MOST_PANELS + 1)):
            drawn = [p for p in panels[:MOST_PANELS] if len(p.series) <= MOST_SERIES]
            figures = [(p.title, Markup(plots.inline(p, palette))) for p in drawn]
            is_cut = len(drawn) < len(panels)
            sections.append({"name": name, "maker": maker, "figures": figures, "is_cut": is_cut})
    return sections


def render(sources: list[Source], palette: Palette) -> str:
    rows = makers.drawable(sources)
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) in (str, Code) else value,
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    lead, *others = findings_of(sources, rows)
    cases = [Row(case) for each in sources for case in each.document["cases"]]
    succeeded = sum(row.ok and not row.escaped_the_link for row in cases)
    timed = [row for row in rows if not (row.is_training or row.is_recording)]
    notes = [findings.ONLY_AGGREGATION] * any(not row.is_baseline for row in timed)
    notes += findings.cautions(timed)
    for ranking in recorded.RecordedRanking.all_in(recorded.rows_in(sources)):
        notes += ranking.notes()
    notes += findings.about_flaws([row for row in cases if row.escaped_the_link])
    notes += differences.between_machines(sources)[:4]
    notes += ["Where files have the same case, the charts show the last."] * (succeeded > len(rows))
    return template.render(
        lead=lead,
        findings=others[:MOST_PANELS],
        notes=notes,
        summaries=_summaries(sources),
        sections=_sections(sources, palette),
        tables=[*filter(None, (_table(kind, sources, palette) for kind in _KINDS))],
        sources=[*map(_provenance, sources)],
        version=__version__,
    )
