"""A trace at other sizes is right, as the replay of a trace made there shows, or has no number."""

import random
from dataclasses import replace
from functools import partial

import pytest

from aggbench.analysis.carrying import NotCarriedError
from aggbench.analysis.rows import Row
from aggbench.analysis.scaling import Scaling
from aggbench.network import Cluster
from aggbench.network.replay import replay
from aggbench.network.trace import Call, Trace
from tests.analysis.cases import counted, traced

MODEL = 4e6
SLOW = Cluster.parse("40mbit", transport="ring")


def exact(rank, ranks, size):
    return [Call("all_reduce", size, ranks)]


def sparse(rank, ranks, size):
    return [Call("all_gather", size / 50, ranks)]


def sharded(rank, ranks, size):
    return [Call("all_to_all", size / 4, ranks), Call("all_gather", size / 4 / len(ranks), ranks)]


def mixed(rank, ranks, size):
    return sparse(rank, ranks, size) + sharded(rank, ranks, size)


def served(rank, ranks, size):
    return [Call("gather", size, ranks, ranks[0]), Call("broadcast", size, ranks, ranks[0])]


def exchanged_with(peers, ranks, size):
    kinds = [(kind, peer) for kind in ("recv", "send") for peer in peers]
    return [Call(k, size, ranks, peer, len(kinds) - 1 - i) for i, (k, peer) in enumerate(kinds)]


def ring(rank, ranks, size):
    peers = {ranks[(ranks.index(rank) + way) % len(ranks)] for way in (-1, 1)}
    return exchanged_with(sorted(peers), ranks, size)


def everyone(rank, ranks, size):
    return exchanged_with([peer for peer in ranks if peer != rank], ranks, size)


def in_turn(rank, ranks, size):
    return [Call("broadcast", size, ranks, root) for root in ranks]


def server(rank, ranks, size):
    if rank:
        return [Call("send", size, ranks, 0), Call("recv", size, ranks, 0)]
    return [Call(kind, size, ranks, peer) for kind in ("recv", "send") for peer in ranks[1:]]


def pairs(rank, ranks, size):
    groups = ranks[rank - rank % 2 :][:2], ranks[rank % 2 :: 2]
    return [Call("all_reduce", size, group) for group in groups]


def scattered_pairs(rank, ranks, size):
    return [Call("all_reduce", size, ranks[rank % (len(ranks) // 2) :: len(ranks) // 2])]


def halves(rank, ranks, size):
    return by_hand("whole", len(ranks) // 2, rank, ranks, size)


def by_hand(style, block, rank, ranks, size):
    """The three usual ways to write a two-level all-reduce, and one that hides its shards."""
    host, across = ranks[rank - rank % block :][:block], ranks[rank % block :: block]
    led = [Call("all_reduce", size, across)] * (rank == host[0])
    shard = Call("all_reduce", size / block, across)
    return {
        "whole": [Call("all_reduce", size, host), Call("all_reduce", size, across)],
        "led": [Call("reduce", size, host, host[0]), *led, Call("broadcast", size, host, host[0])],
        "shards": [
            Call("reduce_scatter", size, host),
            shard,
            Call("all_gather", size / block, host),
        ],
        "padded": [Call("all_reduce", size, host), shard, Call("all_reduce", size, host)],
    }[style]


def narrowed_shard(rank, ranks, size):
    return [Call("reduce_scatter", size, ranks), Call("all_gather", size / 2 / len(ranks), ranks)]


def one_hot(rank, ranks, size):
    return [Call("all_reduce", size * len(ranks), ranks)]


def flat(calls, size, here=1):
    def calls_of(rank, size, here):
        return calls(rank, tuple(range(size)), MODEL)

    return traced("gossip" if calls is ring else "mine", calls_of, size, here)


def hierarchical(calls, size, here, **more):
    def calls_of(rank, size, here):
        first, across = rank - rank % here, tuple(range(rank % here, size, here))
        host, between = tuple(range(first, first + here)), calls(rank, across, MODEL / here)
        if here == 1:
            return between
        shared = Call("all_gather", MODEL / here, host)
        return [Call("reduce_scatter", MODEL, host), *between * (size > here), shared]

    name = "gossip" if calls is ring else "mine"
    return traced(f"hierarchical:between={name}", calls_of, size, here, **more)


def cost(cases, size, cluster):
    return Scaling([*map(Row, cases)]).on(size, cluster).cost


@pytest.mark.parametrize("seed", range(60))
def test_carried_calls_cost_what_the_trace_of_that_cluster_does(seed):
    pick = random.Random(seed).choice
    make, calls = pick([flat, hierarchical]), pick([exact, sparse, sharded, mixed, served, ring])
    here, measured_here = pick([1, 2, 3, 4]), pick([1, 2])
    size, measured = here * pick([2, 3, 5, 8]), measured_here * pick([2, 3])
    link = pick(["1gbit", "1gbit,0.2ms", "up=1gbit,down=4gbit"])
    inside = pick([None, "50gbit,5us"]) if here > 1 else None
    cluster = Cluster.parse(link, here, inside, transport=pick(["shm", "gloo", "nccl"]))
    found = cost([make(calls, measured, measured_here)], size, cluster)
    expected = replay(Trace.from_json(make(calls, size, here)["trace"]), cluster)
    # In a replay a host's groups drift apart, and one's latency or way down hides behind another.
    drifts = make is hierarchical and here > 1 and calls in (sharded, mixed, served)
    least, most = (0.9, 1.6) if drifts else (0.95, 1.05)
    assert least < found.comm.seconds / expected.seconds < most
    assert found.link_bytes == pytest.approx(expected.host_link_bytes, rel=0.01)
    assert found.comm.low_s < found.comm.seconds < found.comm.high_s


@pytest.mark.parametrize(
    ("calls", "here", "models"), [(pairs, 2, 2), (in_turn, 1, 4), (server, 1, 6)]
)
def test_odd_strategies_are_replayed_on_their_own_ranks(calls, here, models):
    found = cost([flat(calls, 4)], 4, replace(SLOW, ranks_per_host=here))
    assert found.comm.seconds == pytest.approx(models * MODEL / 5e6, rel=0.01)


@pytest.mark.parametrize(
    ("calls", "sizes", "reason"),
    [
        (pairs, [4], "not the run's hosts"),
        (halves, [4, 6], "change size"),
        (pairs, [2], "it makes subgroups"),
        (scattered_pairs, [4, 6], "it makes subgroups"),
        (in_turn, [4], "several roots"),
        (in_turn, [2, 4], "several rules"),
        (server, [4], "a rule of its own"),
        (server, [3, 4], "wait for each other"),
        (everyone, [2], "a rule of its own"),
        (narrowed_shard, [2], "may not be a shard"),
        (one_hot, [2], "a copy for each rank"),
        (lambda rank, ranks, size: exact(rank, ranks, 9 ** len(ranks)), [2, 4], "no simple rule"),
    ],
)
def test_what_cannot_be_carried_has_no_number(calls, sizes, reason):
    with pytest.raises(NotCarriedError, match=reason):
        cost([flat(calls, size) for size in sizes], 12, SLOW)


@pytest.mark.parametrize("calls", [in_turn, everyone, narrowed_shard, one_hot])
def test_more_sizes_show_the_rule(calls):
    found = cost([flat(calls, size) for size in (2, 3, 4)], 12, SLOW)
    assert found.seconds == pytest.approx(cost([flat(calls, 12)], 12, SLOW).seconds, rel=0.01)


@pytest.mark.parametrize("style", ["whole", "led", "shards"])
@pytest.mark.parametrize(("size", "here"), [(12, 2), (32, 8)])
def test_a_two_level_all_reduce_by_hand_follows_the_hosts(style, size, here):
    cluster = Cluster.parse("1gbit,0.02ms", here, "50gbit")
    found = cost([flat(partial(by_hand, style, 2), 4, 2)], size, cluster)
    follows, fixed = (
        replay(Trace.from_json(flat(partial(by_hand, style, k), size)["trace"]), cluster)
        for k in (here, 2)
    )
    assert found.comm.seconds == pytest.approx(follows.seconds, rel=0.05)
    assert found.link_bytes == pytest.approx(follows.host_link_bytes)
    assert found.comm.low_s < fixed.seconds < found.comm.high_s


def test_two_sizes_show_that_subgroups_keep_their_size():
    runs, cluster = [flat(pairs, 4), flat(pairs, 6)], Cluster.parse("1gbit", 4)
    expected = replay(Trace.from_json(flat(pairs, 16)["trace"]), cluster)
    assert cost(runs, 16, cluster).comm.seconds == pytest.approx(expected.seconds)
    with pytest.raises(NotCarriedError, match="straddle"):
        cost(runs, 12, Cluster.parse("1gbit", 3))


def test_messages_that_may_be_shards_are_carried_only_to_hosts_of_the_same_size():
    run = flat(partial(by_hand, "padded", 2), 4, 2)
    assert cost([run], 16, Cluster.parse("1gbit", 2)).link_bytes == pytest.approx(1.75 * MODEL)
    with pytest.raises(NotCarriedError, match="shards"):
        cost([run], 16, Cluster.parse("1gbit", 4))


@pytest.mark.parametrize(
    ("measured", "size", "reason"),
    [((2, 2), 16, "ran on one host"), ((4, 2), 4, "plain all-reduce"), ((4, 2), 6, "do not fill")],
)
def test_hierarchical_has_no_number_without_several_whole_hosts(measured, size, reason):
    with pytest.raises(NotCarriedError, match=reason):
        cost([hierarchical(sharded, *measured)], size, Cluster.parse("1gbit", 4))


def test_hierarchical_keeps_the_hosts_that_its_spec_gives():
    case = hierarchical(exact, 4, 2)
    case["options"] |= {"ranks_per_host": 2}
    cluster = Cluster.parse("1gbit", 4)
    expected = replay(Trace.from_json(hierarchical(exact, 16, 2)["trace"]), cluster)
    assert cost([case], 16, cluster).link_bytes == pytest.approx(expected.host_link_bytes)


def test_a_hosts_ranks_share_the_encoding():
    found = cost([hierarchical(exact, 4, 2, compute_ms=40)], 16, Cluster.parse("1gbit", 8)).compute
    assert found.seconds < 0.02 < found.high_s
    copying = hierarchical(exact, 4, 2, compute_ms=40, copy_s=0.004)
    found = cost([copying], 16, Cluster.parse("1gbit", 8)).compute
    assert found.seconds == pytest.approx(0.008 + 0.032 / 4)


def test_an_old_file_does_not_hide_traffic_in_subgroups_or_in_others_broadcasts():
    two_level = counted("mine", 0, world_size=4)
    two_level["operations"] = [{"kind": "all_reduce", "bytes": 2**20, "peers": 1, "count": 2}]
    assert cost([two_level], 4, Cluster.parse("40mbit", 2)).link_bytes >= 2**20
    turns = counted("mine", 0, ("broadcast", 1e6), *[("broadcast", 0)] * 3, world_size=4)
    assert cost([turns], 4, SLOW).seconds == pytest.approx(0.8)
