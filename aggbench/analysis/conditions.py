"""Grouping cases by what they share, and saying that in words."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from aggbench.analysis.rows import Row
from aggbench.network import LOCAL, MEASURED, Cluster, Link


def _link(text: str) -> str:
    link = None if text == MEASURED else Link.parse(text)
    return f"emulated {link.in_words()}" if link else "emulated" if text == MEASURED else LOCAL


def _cluster(rest: Cluster | None) -> str:
    """Its link has a phrase of its own."""
    return rest.in_words().removeprefix("no link, ") if rest else ""


PHRASES: dict[str, Callable[[Any], str]] = {
    "model": str,
    "sample": lambda share: f"extrapolated from {100 * share:.3g}%" if share else "",
    "target": lambda target: "gradients" if target == "grads" else target,
    "op": lambda op: f"op {op}",
    "world_size": lambda size: f"{size} rank{'s' * (size != 1)}",
    "hosts": lambda hosts: f"{hosts} hosts" if hosts not in (None, 1) else "",
    "device": str,
    "backend": lambda backend: backend.replace("shm", "shared memory").replace("+", " and "),
    "link": _link,
    "cluster": _cluster,
    "dtype": str,
    "kernels": lambda kernels: "torch kernels" if kernels == "torch" else "",
    "shards": lambda count: f"sharded across {count} ranks" if count else "",
    "layout": lambda layout: "by layer" if layout == "layer" else layout,
    "bucket_mb": lambda size: f"{size:g} MiB" if size else "",
    "steps": lambda steps: f"{steps:,} steps" if steps else "",
    "batch_size": lambda size: f"batches of {size} on each rank" if size else "",
    "accumulation_steps": lambda count: f"{count} batches a step" if count else "",
    "lora_rank": lambda rank: f"LoRA of rank {rank}" if rank else "",
    "skew": lambda skew: "skewed shards" if skew else "",
    "lr": lambda lr: f"lr {lr:g}" if lr else "",
}


def grouped(rows: Iterable[Row], by: Iterable[str] | Callable[[Row], Hashable]) -> list[list[Row]]:
    """By some keys or by a function, in the order in which the groups first appear."""
    groups, keys = defaultdict(list), () if callable(by) else list(by)
    for row in rows:
        groups[by(row) if callable(by) else tuple(row[key] for key in keys)].append(row)
    return list(groups.values())


def varying(rows: list[Row], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({row[key] for row in rows}) > 1]


def shared(rows: list[Row], keys: Iterable[str]) -> list[str]:
    """The keys for a heading. That no link was emulated goes without saying."""
    return [
        key for key in keys if not varying(rows, [key]) and (key, rows[0][key]) != ("link", LOCAL)
    ]


def prefixed(where: str, sentence: str) -> str:
    lead = (
        where[:1].upper() + where[1:] if where.startswith((LOCAL, "emulated")) else f"For {where}"
    )
    return f"{lead}: {sentence}" if where else sentence


def describe(row: Row, keys: Iterable[str]) -> str:
    return ", ".join(filter(None, (PHRASES[key](row[key]) for key in keys)))


def label(varying: list[str], row: Row) -> str:
    """A row's strategy, with its layout if others have another."""
    return f"{row['spec']} ({row['layout']})" if "layout" in varying else str(row["spec"])
