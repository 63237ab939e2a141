"""One case of a run as the source of predictions: its calls, and how its ranks were grouped."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

from aggbench import specs
from aggbench.analysis import flows
from aggbench.analysis.flows import ACROSS, HOST, OTHER, WORLD, Flow, Traffic, total_bytes
from aggbench.analysis.rows import ALL_RANKS, Row
from aggbench.errors import InputError, fold
from aggbench.network import Cluster
from aggbench.network.replay import Bound, Replay, replay
from aggbench.network.trace import Trace

_CHILDREN = {
    "hierarchical": ("between",),
    "partition": ("matched", "rest"),
    "localsgd": ("inner",),
    "diloco": ("inner",),
}
_DEFAULT_TOPOLOGIES = {
    "gossip": "ring",
    "decentralized": "ring",
    "choco": "ring",
    "pushsum": "exponential",
    "noloco": "random",
}


def _parts(name: str, options: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A strategy's name and options, and those of the strategies inside a built-in one."""
    yield name, options
    for key in _CHILDREN.get(name, ()):
        if isinstance(text := options.get(key), str):
            with suppress(InputError):
                spec = specs.parse(text)
                given = {k.lower().replace("-", "_"): v for k, v in spec.options.items()}
                yield from _parts(fold(spec.name), {k: specs.literal(v) for k, v in given.items()})


@dataclass(frozen=True)
class Measured:
    """A case whose calls were counted."""

    row: Row

    @property
    def size(self) -> int:
        return int(self.row["world_size"])

    @cached_property
    def trace(self) -> Trace | None:
        """The files of earlier releases have none."""
        return Trace.from_json(self.row["trace"]) if self.row["trace"] else None

    @cached_property
    def _parts(self) -> list[tuple[str, dict[str, Any]]]:
        return list(_parts(self.row["strategy"], self.row["options"]))

    @property
    def is_hierarchical(self) -> bool:
        return any(name == "hierarchical" for name, _ in self._parts)

    @cached_property
    def topology(self) -> str | None:
        """The one that its built-in parts send on, if there is just one."""
        named = {
            fold(str(options.get("topology", _DEFAULT_TOPOLOGIES[name])))
            for name, options in self._parts
            if name in _DEFAULT_TOPOLOGIES
        }
        return named.pop() if len(named) == 1 else None

    @cached_property
    def block_size(self) -> int:
        """The ranks in a group of the lower level, if it makes two levels by hand, or else 1."""
        if self.row["shards"]:
            return 1 if self.row["shards"] == ALL_RANKS else int(self.row["shards"])
        return flows.block_size(self.trace) if self.trace and not self.is_hierarchical else 1

    @property
    def blocks_are_hosts(self) -> bool:
        return self.block_size == self.ranks_per_host > 1

    def host_size_on(self, size: int, ranks_per_host: int) -> int:
        """How many ranks it would treat as one host. A strategy of one level treats each alone."""
        for name, options in self._parts:
            if name == "hierarchical":
                given = options.get("ranks_per_host")
                return min(size, given if type(given) is int and given > 0 else ranks_per_host)
        follows_hosts = self.blocks_are_hosts and size != self.size and 1 < ranks_per_host < size
        return ranks_per_host if follows_hosts else self.block_size

    @cached_property
    def ranks_per_host(self) -> int:
        """On the hosts that it ran on, real or emulated."""
        return self.trace.hosts.count(self.trace.hosts[0]) if self.trace else 1

    @property
    def host_size(self) -> int:
        return self.host_size_on(self.size, self.ranks_per_host)

    @property
    def workers(self) -> int:
        """The ranks that exchange with each other, or with two levels the hosts."""
        return -(-self.size // self.host_size)

    def is_of(self, size: int, ranks_per_host: int) -> bool:
        """Whether it makes the very calls there that it made in the run."""
        return (self.size, self.host_size) == (size, self.host_size_on(size, ranks_per_host))

    @cached_property
    def flows(self) -> list[Flow]:
        if self.trace is None:
            return flows.of_operations(self.row)
        found = flows.of_trace(self.trace, self.host_size)
        if self.row["strategy"] != "hierarchical" or self.host_size > 1:
            return found
        # With one rank on each host it leaves out the calls within a host, which are known.
        often = 1 / self.row["period"]
        within = [(kind, often) for kind in ("reduce_scatter", "all_gather")]
        within += [("all_reduce", 1)] * (self.row["target"] == "weights")
        return [Flow(kind, self.row.model_bytes, count, HOST) for kind, count in within] + [
            flow._replace(group=ACROSS)
            if flow.group == WORLD and (flow.kind == "send" or flow.bytes > self.row.control_bytes)
            else flow
            for flow in found
        ]

    @property
    def has_unknown_groups(self) -> bool:
        """A group of one costs nothing in the run, and yet may have more members elsewhere."""
        saved = self.row["trace"] if not self.is_hierarchical else None
        has_lone_rank = saved is not None and any(len(group) == 1 for group in saved["groups"])
        return has_lone_rank or any(flow.group == OTHER for flow in self.flows)

    @cached_property
    def shares_work(self) -> bool:
        """Whether each of a host's ranks takes a shard to the other hosts, as it then gathers."""
        if self.row["shards"]:
            return True
        gathered = (flow for flow in self.flows if (flow.kind, flow.group) == ("all_gather", HOST))
        return self.is_hierarchical or self.is_the_model(self.host_size * total_bytes(gathered))

    def is_the_model(self, size: float) -> bool:
        """Whether these are the bytes of the model, as it is or widened to float32."""
        whole = self.row.model_bytes, 4 * self.row["elements"]
        return any(math.isclose(size * self.row["period"], each, rel_tol=0.05) for each in whole)

    @cached_property
    def traffic(self) -> Traffic:
        """With one rank on each host, unless it groups its ranks itself."""
        sends = sum(flow.times for flow in self.flows if flow.kind == "send")
        rounds = self.row["send_rounds"] or sends
        return Traffic(tuple(self.flows), self.size, self.host_size, rounds, self.host_size)

    @cached_property
    def replay(self) -> Callable[[Cluster, Bound], Replay] | None:
        """The cost of its trace on a cluster, if it has one."""
        return cache(partial(replay, self.trace)) if self.trace else None
