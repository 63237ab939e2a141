"""How a strategy's counted calls and measured work change with the number of ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

from aggbench import network
from aggbench.analysis.costs import Cost
from aggbench.analysis.rows import Row
from aggbench.errors import fold
from aggbench.network import Load

Law = Callable[[int], float]

#: A kind of call, and its peers if those are not the whole group.
Key = tuple[str, int | None]

# How a count or a size may follow the ranks. Of laws that fit alike, the first is taken.
_LAWS: dict[str, Law] = {
    "constant": lambda n: 1,
    "shard": lambda n: 1 / n,
    "ring": lambda n: min(n - 1, 2),
    "everyone": lambda n: n - 1,
    "others' shards": lambda n: (n - 1) / n,
    "tree": lambda n: (n - 1).bit_length(),
}
_NEIGHBORLY = ("gossip", "pushsum", "choco")
_DECODING_SHARE = 0.5


@dataclass(frozen=True)
class Flow:
    """All of a step's calls of one kind: their bytes, and how many of them wait for a latency."""

    payload: float
    calls: float


def _flows(row: Row) -> dict[Key, Flow]:
    flows: dict[Key, Flow] = {}
    for call in row["operations"]:
        whole = call["kind"] == "send" or call["peers"] == row["world_size"] - 1
        key = call["kind"], None if whole else call["peers"]
        old = flows.get(key, Flow(0, 0))
        flows[key] = Flow(old.payload + call["bytes"] * call["count"], old.calls + call["count"])
    if ("send", None) in flows and row["send_rounds"] is not None:
        flows["send", None] = replace(flows["send", None], calls=row["send_rounds"])
    return flows


def _fit(values: dict[int, float]) -> Law | None:
    """The law that is nearest to what was measured, if that was at two sizes or more."""
    values = {size: value for size, value in values.items() if value > 0}

    def misfit(law: Law) -> float:
        logs = [math.log(value / law(size)) for size, value in values.items()]
        return round(max(logs) - min(logs), 2)

    return min(_LAWS.values(), key=misfit) if len(values) > 1 else None


def _nearest(rows: list[Row], size: int) -> list[Row]:
    return sorted(
        rows, key=lambda row: (abs(math.log(row["world_size"] / size)), -row["world_size"])
    )


@cache
def _sends_leaving(topology: str, size: int, ranks_per_host: int) -> float | None:
    """Messages from the first host to others in a mean round, if the topology is a named one."""
    from aggbench.topology.families import FAMILIES  # Spares the other commands numpy.

    family = next((each for name, each in FAMILIES.items() if fold(name) == fold(topology)), None)
    return family.sends_leaving(size, ranks_per_host) if family else None


@dataclass(frozen=True)
class Scaling:
    """One strategy on one workload. `rows` are its counted runs, one for each world size.

    `timed` are runs whose compute time is to be used instead, such as those on a GPU.
    """

    rows: list[Row]
    timed: list[Row] | None = None
    failed_sizes: frozenset[int] = frozenset()

    @cached_property
    def _measured(self) -> dict[int, dict[Key, Flow]]:
        return {row["world_size"]: _flows(row) for row in self.rows}

    def _sends(self, size: int, ranks_per_host: int = 1) -> float | None:
        row = self.rows[0]
        topology = row["options"].get("topology") if row["strategy"] in _NEIGHBORLY else None
        return _sends_leaving(topology, size, ranks_per_host) if isinstance(topology, str) else None

    def _is_sharded(self, size: int) -> bool:
        """Whether what it gathers is one shard of what it scattered, as in a ring all-reduce."""
        payloads = {kind: flow.payload for (kind, _), flow in self._measured[size].items()}
        scattered = payloads.get("all_to_all", 0) + payloads.get("reduce_scatter", 0)
        return math.isclose(payloads.get("all_gather", -1) * size, scattered, rel_tol=0.05)

    def flows(self, size: int) -> dict[Key, Flow]:
        if size in self._measured:
            return self._measured[size]
        known, scaled = _nearest(self.rows, size)[0]["world_size"], {}
        for key, flow in self._measured[known].items():
            seen = {n: flows[key] for n, flows in self._measured.items() if key in flows}
            payload = _fit({n: each.payload for n, each in seen.items()})
            calls = _fit({n: each.calls for n, each in seen.items()}) or _LAWS["constant"]
            if key[0] == "send" and self._sends(known):
                payload, calls = (lambda n: self._sends(n) or 0), _LAWS["constant"]
            sharded = key[0] == "all_gather" and self._is_sharded(known)
            payload = payload or _LAWS["shard" if sharded else "constant"]
            scaled[key] = Flow(
                flow.payload * payload(size) / payload(known),
                flow.calls * calls(size) / calls(known),
            )
        return scaled

    def load(self, size: int, ranks_per_host: int = 1) -> Load:
        total = Load()
        for (kind, peers), flow in self.flows(size).items() if size > ranks_per_host else ():
            if kind == "send":
                degree = self._sends(size)
                senders = (
                    (self._sends(size, ranks_per_host) or 0) / degree if degree else ranks_per_host
                )
                total += Load(flow.payload * senders, flow.calls)
            else:
                among = size - 1 if peers is None else min(peers, size - 1)
                one = network.load(kind, flow.payload, among, ranks_per_host)
                total += Load(one.bytes, one.hops * flow.calls)
        return total

    def _decoded_bytes(self, size: int) -> float:
        """Of the messages that a rank takes in one by one."""
        copies = {"all_gather": size, "gather": size, "send": 1}
        return sum(
            flow.payload * (copies.get(kind, 0) if peers is None else kind in copies and peers + 1)
            for (kind, peers), flow in self.flows(size).items()
        )

    def timed_rows(self, size: int) -> list[Row]:
        """The nearest first. Ranks that shared cores are used only if there are no others."""
        rows = self.timed or self.rows
        return _nearest([row for row in rows if not row["oversubscribed"]] or rows, size)

    def compute_s(self, size: int) -> float:
        """A fixed part, and one in proportion to the bytes that are decoded."""
        base, *others = self.timed_rows(size)
        decoded, compute_s = self._decoded_bytes(base["world_size"]), float(base["compute_s"])
        decode_s = _DECODING_SHARE * compute_s if base["decode_s"] is None else base["decode_s"]
        slope = decode_s / decoded if decoded else 0
        for other in others[:1]:
            more = self._decoded_bytes(other["world_size"]) - decoded
            if abs(more) > decoded / 5 and (other["compute_s"] - compute_s) / more > 0:
                slope = (other["compute_s"] - compute_s) / more
        return max(0, compute_s + slope * (self._decoded_bytes(size) - decoded))

    def cost(self, size: int, ranks_per_host: int = 1) -> Cost:
        return Cost(self.compute_s(size), self.load(size, ranks_per_host))

    @property
    def mixes_with_neighbors(self) -> bool:
        """Whether its error depends on a graph, which a small group says nothing about."""
        return any(("send", None) in flows for flows in self._measured.values())

    @property
    def is_exact(self) -> bool:
        """At any size. A run fails if that claim is false, but three ranks are all neighbours."""
        claims = self.rows[0].is_baseline or "exact" in (self.rows[0]["claims"] or ())
        return claims and (not self.mixes_with_neighbors or max(self._measured) > 3)

    def is_guesswork(self, size: int) -> bool:
        """Whether it sends to ranks by a rule of its own that was seen at one other size only."""
        unknown = self.mixes_with_neighbors and not self._sends(2)
        return unknown and len(self.rows) == 1 and size not in self._measured

    def assumptions(self, size: int, ranks_per_host: int) -> list[str]:
        """What is taken on trust at this size, each as the end of a sentence on the strategy."""
        found, base = [], self.timed_rows(size)[0]
        unknown_graph = self.mixes_with_neighbors and not self._sends(base["world_size"] + 1)
        if unknown_graph and ranks_per_host > 1:
            found.append("every send leaves the host")
        if size in self._measured and base["world_size"] == size:
            return found
        if self.is_guesswork(size):
            found.append(
                "a rank sends to as many neighbours as it did in the run, which is a guess"
            )
        if any(peers is not None for _, peers in self.flows(size)):
            found.append("subgroups keep their size")
        if self._decoded_bytes(size) > 1.2 * self._decoded_bytes(base["world_size"]):
            part = "the time after a gather or a receive"
            part = "half the compute time" if base["decode_s"] is None else part
            found.append(f"{part} grows with the bytes received")
        return found


def measured_cost(row: Row) -> Cost | None:
    """At the row's own world size, if its calls were counted."""
    return Scaling([row]).cost(row["world_size"]) if row.is_counted else None
