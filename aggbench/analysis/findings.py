"""What a run shows, and what a reader should know about it, in sentences."""

from collections.abc import Callable, Iterable
from typing import Any

from aggbench.analysis.conditions import grouped
from aggbench.analysis.rows import ROUNDING, Row
from aggbench.network import Cluster

NOT_RANKED = "not ranked"
ONLY_AGGREGATION = (
    "This ranks the time to aggregate, not to learn: a lossy strategy may need more steps, or "
    "never arrive. aggbench advise measures which one reaches your loss soonest."
)


def format_error(error: float | None) -> str:
    if error is None:
        return "?"
    return f"{error:.0e}".replace("e-0", "e-") if 0 < error < 1e-3 else f"{error:.2g}"


def times(ratio: float) -> str:
    return (
        f"{ratio:,.0f}×" if ratio >= 9.95 else f"{ratio:.1f}×" if ratio >= 1.15 else f"{ratio:.2f}×"
    )


def format_speed(ratio: float | None) -> str:
    return "?" if ratio is None else times(ratio) if ratio > 0.1 else f"{ratio:.2g}×"


def error_kind(row: Row) -> str:
    """What `row.error` is, with its article."""
    return "an error" if row["accumulated_error"] is None else "an accumulated error"


def _with_error(row: Row) -> str:
    lossy = row.error is not None and row.error > ROUNDING and not row.is_baseline
    values = " on random numbers" * bool(row["synthetic"])
    return f", at {error_kind(row)} of {format_error(row.error)}{values}" if lossy else ""


def _saving(row: Row) -> float:
    theirs = row.baseline and row.baseline.sent_bytes
    return theirs / row.sent_bytes if theirs and row.sent_bytes else 0


def verdict(rows: list[Row], label: Callable[[Row], str], with_bytes: bool = True) -> str | None:
    """What aggregated fastest among cases on the same workload."""
    sound = (row for row in rows if row.ok and not row.flaw)
    ranked = sorted(sound, key=lambda row: row["median_s"])
    if len(ranked) < 2:
        is_alone = ranked and any(row.flaw for row in rows)
        return f"{label(ranked[0])} had no rival that could be ranked." if is_alone else None
    best = ranked[0]
    rival = best.baseline if best.speedup and best.baseline and not best.is_baseline else ranked[1]
    if best.clearly_beats(rival):
        ratio = times(rival["median_s"] / best["median_s"])
        per_step = f" per step, exchanging on one in {best['period']}" * (best["period"] > 1)
        sentence = (
            f"{label(best)} aggregated fastest, {ratio} faster than {label(rival)}{per_step}"
            f"{_with_error(best)}."
        )
    else:
        sentence = f"{label(best)} and {label(rival)} aggregated about as fast."
    lightest = max(ranked, key=_saving)
    if with_bytes and _saving(lightest) > 1.15:
        sentence += (
            f" {label(lightest)} sent the fewest bytes{' between hosts' * lightest.shares_links}, "
            f"{times(_saving(lightest))} fewer than allreduce{_with_error(lightest)}."
        )
    return sentence


def where(world_size: int, cluster: Cluster) -> dict[str, Any]:
    """The keys of a prediction that say what it is for."""
    return {
        "world_size": world_size,
        "ranks_per_host": cluster.ranks_per_host,
        "link": cluster.name,
        "cluster": cluster.in_words(),
        "transport": cluster.transport,
    }


def listed(names: Iterable[object], most: int = 15) -> str:
    distinct = list(dict.fromkeys(map(str, names)))
    return ", ".join(distinct[:most]) + f" and {len(distinct) - most:,} more" * (
        len(distinct) > most
    )


def _names(rows: list[Row], key: str) -> str:
    return listed(row[key] for row in rows)


def about_ranks(rows: list[Row]) -> list[str]:
    crowded = [row for row in rows if row["oversubscribed"]]
    note = (
        f"Oversubscribed: the threads of {_names(crowded, 'world_size')} ranks outnumber the "
        "cores, which inflates their times. Use fewer ranks or threads for times to rely on."
    )
    staged = (
        "Staged: without NCCL, as when ranks share a GPU, CUDA tensors travel through pinned host "
        "buffers. Give each rank a GPU, or use --world-size 1 and aggbench predict --compute-from."
    )
    return [note] * bool(crowded) + [staged] * any(row["staged"] for row in rows)


def about_hosts(rows: list[Row]) -> list[str]:
    note = (
        "Where hosts have several ranks, the bytes sent are those on the busiest host's link, and "
        "leave out what stays within a host."
    )
    return [note] * any(row.shares_links for row in rows)


def about_workloads(rows: list[Row]) -> list[str]:
    notes = []
    if found := [row for row in rows if row["sample"]]:
        notes.append(
            f"Extrapolated: the times, bytes and memory of {_names(found, 'model')} are scaled up "
            "from a sample of its layers. Its values are synthetic, so a compressor's error says "
            "little: measure that on a smaller model of its kind."
        )
    if found := [row for row in rows if row["synthetic"] and not row["sample"]]:
        what = "--size" if all(row["size_bytes"] for row in found) else _names(found, "model")
        notes.append(
            f"The values of {what} are synthetic, so a compressor's error says little. For real "
            "gradients, pass a built-in model or a factory with a loss."
        )
    for alike in grouped((row for row in rows if row["warning"]), ["warning"]):
        notes.append(f"Warning for {_names(alike, 'spec')}: {alike[0]['warning'].rstrip('.')}.")
    return notes


def about_flaws(rows: list[Row]) -> list[str]:
    """Which cases cannot win, and why."""
    notes = []
    for alike in grouped((row for row in rows if row.flaw), lambda row: row.flaw):
        note = f"Not ranked, since {alike[0].flaw}: {_names(alike, 'spec')}."
        if alike[0].is_unseen:
            causes = listed(row["unseen"] or "it went round the backend" for row in alike)
            note += f" It was neither counted nor delayed: {causes}. Communicate on self.group."
        notes.append(note)
    return notes


def cautions(rows: list[Row]) -> list[str]:
    """Each with its remedy, where there is one."""
    rows = [row for row in rows if row.ok]
    notes = about_workloads(rows)
    notes += about_ranks(rows) + about_hosts(rows)
    if found := [
        row
        for row in rows
        if row["consensus"] and row["world_size"] <= 3 and (row["disagreement"] or 0) < ROUNDING
    ]:
        notes.append(
            f"Two or three ranks make a complete graph, so the full agreement under "
            f"{_names(found, 'spec')} says nothing about more ranks. Try --world-size 4 or more."
        )
    if found := [row for row in rows if row["period"] > 1]:
        notes.append(
            f"Time and bytes of {_names(found, 'spec')} are per step, averaged over whole periods. "
            "The error is that of an exchange."
        )
    notes += about_flaws(rows)
    if found := [row for row in rows if (row.spread or 0) > 0.25]:
        notes.append(
            f"The times of {_names(found, 'spec')} vary widely. Close other programs, or raise "
            "--iters."
        )
    return notes
