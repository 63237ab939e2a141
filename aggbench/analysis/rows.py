"""A case of a result file, with the figures that follow from it and from its baseline."""

import json
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from aggbench.analysis.reader import cluster_of
from aggbench.network import Cluster

#: The keys that make cases comparable: all that identifies one, apart from its strategy.
CONDITIONS = (
    *("model", "sample", "target", "op", "world_size", "hosts", "device", "backend", "dtype"),
    *("link", "cluster", "kernels", "shards", "layout", "bucket_mb"),
)
#: A case's `shards`, if one replica of the model is sharded across all its ranks.
ALL_RANKS = "all"

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
SMALLEST_CHANGE = 1.05
#: Below this, an error is rounding in float32.
ROUNDING = 1e-6

# A result of all zeros has an error of 1. On random values, a sound low-rank one comes near that.
_USELESS_ERROR, _USELESS_SYNTHETIC_ERROR = 0.99, 0.9999
# The ranks' agreement takes a byte for each tensor, and less than this on top.
_CONTROL_BYTES = 64


@dataclass(frozen=True)
class Row:
    """`baseline` is plain all-reduce under the same conditions, if that was measured."""

    case: dict[str, Any]
    baseline: "Row | None" = None

    def __getitem__(self, key: str) -> Any:
        return self._beyond_link if key == "cluster" else self.case.get(key)

    @cached_property
    def emulated_on(self) -> Cluster | None:
        return cluster_of(self.case)

    @cached_property
    def _beyond_link(self) -> Cluster | None:
        """What tells its cluster from others with the same link, backend and seed, if anything."""
        if not self.case.get("cluster") or self.emulated_on is None:
            return None
        rest = replace(self.emulated_on, link=None, transport=Cluster.transport, seed=0)
        return None if rest == Cluster() else rest

    @property
    def ranks_per_host(self) -> int:
        """On the hosts that it ran on, real or emulated."""
        if self.emulated_on:
            return self.emulated_on.ranks_per_host
        return int(-(-self["world_size"] // (self["hosts"] or 1)))

    def pick(self, keys: Iterable[str]) -> dict[str, Any]:
        """Some keys for a record of JSON or CSV, in which the cluster is in words."""
        words = self["cluster"] and self.emulated_on and self.emulated_on.in_words()
        return {key: words if key == "cluster" else self[key] for key in keys}

    @property
    def ok(self) -> bool:
        return bool(self["status"] == "ok")

    @property
    def reason(self) -> str:
        """Why it is not ok, briefly."""
        return str(self["error"] or "no reason is recorded")[:600]

    @property
    def is_baseline(self) -> bool:
        return bool(self["strategy"] == "allreduce" and not any(self["options"].values()))

    @property
    def is_training(self) -> bool:
        return "curve" in self.case

    @property
    def is_recording(self) -> bool:
        """Whether its times are those of a user's whole training step."""
        return "history" in self.case

    @property
    def is_half(self) -> bool:
        return self["strategy"] in ("fp16", "bf16")

    @property
    def is_counted(self) -> bool:
        return self.ok and self["operations"] is not None and self["compute_s"] is not None

    @property
    def is_unseen(self) -> bool:
        """Whether some of its traffic went round the backend, which counts it and delays it."""
        counts = self["curve"][-1] if self.ok and self.is_training else self.case
        return self.ok and counts.get("wire_bytes", 0) is None

    @property
    def is_emulated(self) -> bool:
        """Whether anything was delayed. Hosts alone only group the ranks."""
        return not self.emulated_on.is_free if self.emulated_on else bool(self["emulated"])

    @property
    def escaped_the_link(self) -> bool:
        """Whether its time leaves out traffic that the emulated link should have delayed."""
        return self.is_unseen and self.is_emulated

    @property
    def shares_links(self) -> bool:
        """Whether it ran on several hosts of several ranks, with the bytes between them known."""
        if self.is_training:
            cluster = self.emulated_on
            return cluster is not None and 1 < cluster.ranks_per_host < self["world_size"]
        is_known = self["host_link_bytes"] is not None and self["trace"]
        return bool(is_known and self["trace"]["hosts"].count(0) > 1)

    @property
    def sent_bytes(self) -> float | None:
        """On the busiest link. What stays within a host is left out if there are several."""
        sent: float | None = self["host_link_bytes" if self.shares_links else "wire_bytes"]
        return sent

    @property
    def control_bytes(self) -> int:
        """The most that the ranks' agreement before a call hands over."""
        return int(self["tensors"] + _CONTROL_BYTES)

    @property
    def flaw(self) -> str | None:
        """Why it cannot win however fast it is, as the end of a sentence."""
        # A time to a target loss that was really measured speaks for itself.
        if not self.ok or (self.is_training and not self.escaped_the_link):
            return None
        if self.is_unseen:
            return "some traffic was not seen"
        if (self.error or 0) >= (_USELESS_SYNTHETIC_ERROR if self["synthetic"] else _USELESS_ERROR):
            return "the result is no closer to the true one than zeros are"
        is_silent = self["payload_bytes"] is not None and (
            self["payload_bytes"] * self["period"] <= self.control_bytes < self["elements"] / 100
        )
        if is_silent and (self["disagreement"] or 0) > ROUNDING:
            return "the ranks exchange nothing"
        return None

    @cached_property
    def method(self) -> tuple[Any, ...]:
        """The strategy, its options and its layout."""
        options = re.sub(r"(?<=\d)\.0\b", "", json.dumps(self["options"], sort_keys=True))
        return self["strategy"], options, self["layout"], self["bucket_mb"]

    @cached_property
    def quartiles_s(self) -> tuple[float, float]:
        if len(self["samples_s"]) < 2:
            return self["median_s"], self["median_s"]
        low, _, high = statistics.quantiles(self["samples_s"], n=4, method="inclusive")
        return low, high

    @property
    def spread(self) -> float | None:
        """Half the interquartile range, as a share of the median."""
        low, high = self.quartiles_s
        return (high - low) / 2 / self["median_s"] if len(self["samples_s"]) > 1 else None

    @property
    def speedup(self) -> float | None:
        if self.baseline is None or self.is_unseen or self.baseline.is_unseen:
            return None
        return float(self.baseline["median_s"] / self["median_s"])

    @property
    def model_bytes(self) -> int:
        return int(self["elements"] * ITEM_BYTES[self["dtype"]])

    @property
    def bytes_per_s(self) -> float:
        """Algorithm bandwidth: the uncompressed size over the time."""
        return float(self.model_bytes / self["median_s"])

    @property
    def bus_bytes_per_s(self) -> float:
        """What each link would carry if a ring all-reduce were as fast."""
        return float(self.bytes_per_s * 2 * (self["world_size"] - 1) / self["world_size"])

    @property
    def error(self) -> float | None:
        """The error that rankings use."""
        error: float | None = self["accumulated_error"]
        return self["relative_error"] if error is None else error

    def clearly_beats(self, other: "Row") -> bool:
        """Whether it is faster by enough to matter, and by more than the noise."""
        large = other["median_s"] > SMALLEST_CHANGE * self["median_s"]
        return bool(large and self.quartiles_s[1] < other.quartiles_s[0])


def rows_of(document: dict[str, Any]) -> list[Row]:
    def conditions(row: Row) -> tuple[Any, ...]:
        return tuple(row[key] for key in CONDITIONS)

    bare = [Row(case) for case in document["cases"]]
    baselines = {conditions(row): row for row in bare if row.ok and row.is_baseline}
    return [Row(row.case, baselines.get(conditions(row))) for row in bare]
