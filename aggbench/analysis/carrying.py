"""Carrying a strategy's measured calls to other numbers of ranks, where that is sound."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

from aggbench.analysis.flows import ACROSS, HOST, OTHER, Flow, Traffic, total_bytes
from aggbench.analysis.measured import Measured
from aggbench.errors import fold
from aggbench.network import Cluster, Link

#: How a count or a size follows the number of workers.
Law = Callable[[int], float]


class NotCarriedError(Exception):
    """Its text says why there is no number, and how to get one, as the end of a sentence."""


def _constant(workers: int) -> float:
    return 1


def _shard(workers: int) -> float:
    return 1 / workers


_LAWS: list[Law] = [
    _constant,
    _shard,
    lambda n: n,
    lambda n: n - 1,
    lambda n: (n - 1) / n,
    lambda n: min(n - 1, 2),
    lambda n: (n - 1).bit_length(),
]
# Padding, and messages whose size depends on the data, make a law fit this badly.
_MISFIT = 1.15
# A flag and a scale stay with a shard, however small.
_SMALLEST_SHARD_BYTES = 8
_SCATTERS, _GATHERS = ("all_to_all", "reduce_scatter", "scatter"), ("all_gather", "gather")
_ANOTHER_SIZE = "Run it on that many ranks, or on two or three other numbers of them"


@cache
def _sends_leaving(topology: str | None, workers: int, count: int) -> float | None:
    """Messages from the first workers to the others in a mean round of a named topology."""
    if topology is None:
        return None
    from aggbench.topology.families import FAMILIES  # Spares the other commands numpy.

    family = next((each for name, each in FAMILIES.items() if fold(name) == topology), None)
    return family.sends_leaving(workers, min(workers, count)) if family else None


def _between_workers(run: Measured, kinds: Iterable[str]) -> list[Flow]:
    return [flow for flow in run.flows if flow.kind in kinds and flow.group != HOST]


def _is_shard_of(part: Flow, whole: Flow, workers: int) -> bool:
    is_pair = part.kind in _GATHERS and whole.kind in _SCATTERS and part.group == whole.group
    return is_pair and math.isclose(part.bytes * workers, whole.bytes, rel_tol=0.05)


def _expected_size(run: Measured, flow: Flow) -> Law:
    """A message keeps its size, unless it is one shard of what was scattered."""
    scattered = _between_workers(run, _SCATTERS) if flow.kind in _GATHERS else ()
    return _shard if any(_is_shard_of(flow, each, run.workers) for each in scattered) else _constant


def _has_named_topology(run: Measured) -> bool:
    return bool(_sends_leaving(run.topology, 2, 1))


def _sends_by_own_rule(run: Measured) -> bool:
    return bool(_between_workers(run, ["send"])) and not _has_named_topology(run)


def _why_one_size_is_too_few(run: Measured) -> str | None:
    """What in its calls may follow the number of ranks in a way that one run does not show."""
    if _sends_by_own_rule(run):
        return "it sends to peers by a rule of its own"
    if run.block_size > 1 and not run.blocks_are_hosts:
        return (
            f"its subgroups of {run.block_size} may be of another size on other ranks, and were "
            "not the run's hosts (see --ranks-per-host)"
        )
    for pattern in run.trace.patterns if run.trace and not run.is_hierarchical else ():
        roots = {c.peer for c in pattern.calls[0] if c.kind not in ("send", "recv")}
        if len(roots - {None}) > 1:
            return "its calls have several roots, so there may be one for each rank"
    whole = run.workers * max(run.row.model_bytes, 4 * run.row["elements"])
    copied = _between_workers(run, ["all_reduce", "broadcast", "reduce", *_SCATTERS])
    if any(flow.bytes > max(run.row.control_bytes, 0.99 * whole) for flow in copied):
        return "one of its messages may hold a copy for each rank"
    gathered = _between_workers(run, _GATHERS)
    for each in _between_workers(run, _SCATTERS) if gathered else ():
        if not any(_is_shard_of(flow, each, run.workers) for flow in gathered):
            return "what it gathers may or may not be a shard"
    return None


def _correction(values: dict[int, float], known: int, workers: int) -> float:
    """The factor by which `values[known]` changes at `workers`, by the laws that fit all of them.

    The values are what was measured over what was expected, so most are constant.
    """

    def misfit(law: Law) -> float:
        ratios = [value / law(size) for size, value in values.items()]
        return max(ratios) / min(ratios) if min(ratios) else math.inf

    best = min(map(misfit, _LAWS))
    if misfit(_constant) <= _MISFIT:
        return 1
    factors = [law(workers) / law(known) for law in _LAWS if misfit(law) <= 1.02 * best]
    if best > _MISFIT:
        raise NotCarriedError("its calls follow the ranks by no simple rule. Run it on that many")
    if max(factors) > _MISFIT * min(factors):
        raise NotCarriedError("several rules fit how its calls grew. Add a third --world-size")
    return factors[0]


def expected(run: Measured, workers: int, host_size: int) -> list[Flow]:
    """The calls that a strategy would make with so many workers, going by one run of it."""
    found, share = [], run.host_size / host_size if run.shares_work else 1
    for flow in run.flows:
        size, count = flow.bytes, flow.times
        if flow.group == HOST:
            # Unequal shards are shared by one broadcast from each rank.
            is_shard = flow.kind == "broadcast" and run.is_hierarchical
            size *= share if is_shard or flow.kind == "all_gather" else 1
            count /= share if is_shard else 1
        else:
            law = _expected_size(run, flow)
            size *= law(workers) / law(run.workers) * (share if flow.group == ACROSS else 1)
            parts = workers if flow.kind in _SCATTERS else 1
            size = max(size, parts * min(flow.bytes / run.workers, _SMALLEST_SHARD_BYTES))
        if flow.kind == "send" and (degree := _sends_leaving(run.topology, run.workers, 1)):
            count *= (_sends_leaving(run.topology, workers, 1) or 0) / degree
        found.append(flow._replace(bytes=size, times=count))
    return found


def _corrected(base: Measured, others: list[Measured], workers: int, host_size: int) -> Traffic:
    """A strategy's calls with so many workers, scaled from `base` by the rule that `others` fit."""
    found, rounds = expected(base, workers, host_size), base.traffic.send_rounds
    foreseen = [(run, expected(base, run.workers, run.host_size)) for run in others]

    def correction(kind: str, figure: Callable[[list[Flow]], float]) -> float:
        values = {base.workers: 1.0}
        for run, flows in foreseen:
            ours = figure([flow for flow in flows if flow.kind == kind and flow.group != HOST])
            values[run.workers] = figure(_between_workers(run, [kind])) / ours if ours else 1
        return _correction(values, base.workers, workers)

    kinds = {flow.kind for flow in base.flows}
    if any(flow.kind not in kinds for run in others for flow in run.flows if flow.group != HOST):
        raise NotCarriedError("it made other kinds of calls on other ranks. Run it on that many")
    for kind in kinds if others else ():
        if kind == "send" and _has_named_topology(base):
            continue
        more_bytes, more_calls = correction(kind, total_bytes), 1.0
        if kind == "send":
            seen = {run.workers: run.traffic.send_rounds / rounds for run in (base, *others)}
            rounds *= _correction(seen, base.workers, workers)
        elif not base.is_hierarchical:
            more_calls = correction(kind, lambda flows: sum(flow.times for flow in flows))
        found = [
            flow._replace(bytes=flow.bytes * more_bytes / more_calls, times=flow.times * more_calls)
            if flow.kind == kind and flow.group != HOST
            else flow
            for flow in found
        ]
    return Traffic(tuple(found), workers * host_size, host_size, rounds)


def _require_known_blocks(base: Measured, runs: list[Measured], host_size: int) -> None:
    """Two levels that were made by hand are known only from their calls."""
    if any(run.block_size != base.block_size < run.size for run in runs):
        raise NotCarriedError("its subgroups change size with the ranks. Run it on that many")
    if host_size == base.host_size or base.shares_work:
        return
    kinds = {flow.kind for flow in base.flows if flow.group == HOST}
    across = total_bytes(flow for flow in base.flows if flow.group == ACROSS)
    if kinds - {"all_reduce", "reduce", "broadcast", "barrier"} or (
        across > base.row.control_bytes and not base.is_the_model(across)
    ):
        raise NotCarriedError(
            f"its messages may or may not be shards of a host's. Run it with --ranks-per-host "
            f"{host_size}"
        )


def _require_carriable(base: Measured, others: list[Measured], size: int, here: int) -> None:
    host_size = base.host_size_on(size, here)
    if base.is_hierarchical:
        remedy = "Run it with --world-size 4 --ranks-per-host 2"
        if base.workers == 1:
            raise NotCarriedError(f"it ran on one host, so nothing went between hosts. {remedy}")
        if base.host_size == 1 < host_size and base.row["strategy"] != "hierarchical":
            raise NotCarriedError(f"it ran with one rank on each host. {remedy}")
        if size == host_size:
            raise NotCarriedError("on one host it is a plain all-reduce")
    if size % host_size:
        raise NotCarriedError(f"{size:,} ranks do not fill its groups of {host_size:,}")
    if size > here and here % host_size and host_size % here:
        raise NotCarriedError(f"its groups of {host_size:,} would straddle hosts of {here:,}")
    if base.has_unknown_groups:
        raise NotCarriedError(
            "it makes subgroups, which may be others on other ranks. Run it on that many"
        )
    if base.trace and not others and (why := _why_one_size_is_too_few(base)):
        raise NotCarriedError(f"{why}. {_ANOTHER_SIZE}")
    if base.replay and _sends_by_own_rule(base):
        cluster = Cluster(Link(1e6), base.host_size, transport="ring")
        if base.replay(cluster, None).seconds > _MISFIT * base.traffic.send(cluster).seconds:
            raise NotCarriedError("its ranks wait for each other's sends. Run it on that many")


def carry(runs: list[Measured], size: int, cluster: Cluster) -> tuple[Traffic, list[str]]:
    """A strategy's calls on `size` ranks, from the first of its runs, and what that assumes.

    Raises:
        NotCarriedError: if the runs do not show what it would send.
    """
    base, ranks_per_host, assumed, low, high = runs[0], cluster.ranks_per_host, [], 1.0, 1.0
    host_size, here = base.host_size_on(size, ranks_per_host), min(size, ranks_per_host)
    workers, traffic = size // host_size, base.traffic
    others = [*{run.workers: run for run in runs if run.workers not in (1, base.workers)}.values()]
    if not base.is_of(size, ranks_per_host):
        if base.block_size > 1:
            _require_known_blocks(base, runs, host_size)
        _require_carriable(base, others, size, here)
        traffic = _corrected(base, others, workers, host_size)
        if not others and workers != base.workers:
            assumed.append(
                f"a step makes the calls that it made on {base.size:,} ranks, and a message keeps "
                "its size unless it is a shard. Run a second --world-size to have that measured"
            )
        if not others and _sends_by_own_rule(base):
            assumed.append("a rank sends to as many neighbours as in the run, which is a guess")
            high *= max(1, (workers - 1) / (base.workers - 1))
        if base.shares_work and host_size != base.host_size:
            assumed.append("a host's ranks share its messages and its encoding equally")
        if base.blocks_are_hosts and host_size == ranks_per_host:
            assumed.append("its subgroups are the hosts, as they were in the run")
        if base.blocks_are_hosts and host_size != base.host_size:
            # They may instead be of a fixed size, which the range must cover.
            fixed = _corrected(base, others, -(-size // base.host_size), base.host_size)
            ratio = fixed.send(cluster).seconds / (traffic.send(cluster).seconds or math.inf)
            low, high = min(low, ratio), max(high, ratio)

    senders: float = here
    if degree := _sends_leaving(base.topology, workers, 1):
        leaving = _sends_leaving(base.topology, workers, max(1, here // host_size)) or 0
        senders = min(here, host_size) * leaving / degree
    elif _sends_by_own_rule(base):
        if here > host_size:
            assumed.append("every send leaves the host")
            low *= host_size / here
        if base.trace is None:
            assumed.append("a rank receives while it sends, which a parameter server does not")
            high *= 2
    if any(flow.group == OTHER for flow in base.flows):
        assumed.append("every subgroup is spread over the hosts")
        low /= here
    return replace(traffic, senders=senders, low=low, high=high), assumed


def is_guess(runs: list[Measured], size: int) -> bool:
    """Whether an old file shows sends by a rule of its own, at one other size only."""
    return _sends_by_own_rule(runs[0]) and {run.size for run in runs} == {runs[0].size} != {size}
