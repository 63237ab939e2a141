"""Traces: their compact form, how periods become one, and what they cost."""

import json
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aggbench.bench import tracing
from aggbench.network import Cluster
from aggbench.network.replay import replay
from aggbench.network.trace import KINDS, POINT_TO_POINT, ROOTED, Call, Pattern, Trace

WORLD, MEGABYTE = (0, 1, 2, 3), 10**6
GROUPS = [WORLD, (0, 1), (3, 2), (0, 2), (1, 3)]


def trace_of(calls, per_step=1.0):
    return Trace((Pattern(dict(enumerate(map(tuple, calls))), per_step),), (*range(len(calls)),))


def seconds(calls, link="8mbit", **options):
    """On a link on which a megabyte takes a second."""
    return replay(trace_of(calls), Cluster.parse(link, transport="ring", **options)).seconds


@st.composite
def calls_of(draw, rank):
    def call():
        kind = draw(st.sampled_from(KINDS))
        group = draw(st.sampled_from([each for each in GROUPS if rank in each]))
        peer = draw(st.sampled_from(group)) if kind in ROOTED + POINT_TO_POINT else None
        return Call(kind, draw(st.integers(0, 2)), group, peer, draw(st.integers(0, 2)))

    runs = draw(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 5)), max_size=4))
    return [each for width, times in runs for each in [call() for _ in range(width)] * times]


@given(st.tuples(*map(calls_of, WORLD)))
def test_a_trace_is_read_back_as_it_was_and_its_replay_ends(calls):
    trace = trace_of(calls, 0.25)
    assert Trace.from_json(json.loads(json.dumps(trace.to_json()))) == trace
    assert replay(trace, Cluster.parse("1mbit,1ms", 2)).seconds >= 0


def test_ranks_and_blocks_that_do_alike_are_written_once():
    def ring(rank, size):
        block = [Call("send", n, (*range(size),), (rank + 1) % size) for n in (10, 20, 30)]
        return block * 100

    saved = trace_of([ring(rank, 64) for rank in range(64)]).to_json()
    assert [each["order"] for each in saved["patterns"][0]["orders"]] == [[[100, [0, 1, 2]]]]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"groups": [[0, 2]]}, "ranks below 2"),
        ({"calls": []}, "lacks"),
        ({"hosts": [0, 1, 2]}, "all 3 ranks"),
        ({"patterns": [{"orders": [{"ranks": [0, 1], "order": [[2_000_000, [0]]]}]}]}, "at most"),
    ],
)
def test_a_damaged_trace_is_refused(damage, cause):
    with pytest.raises(ValueError, match=cause):
        Trace.from_json(trace_of([[Call("barrier", 0, (0, 1))]] * 2).to_json() | damage)


def test_a_hosts_ranks_share_its_links():
    across = [[Call("all_reduce", MEGABYTE, (rank % 2, rank % 2 + 2))] for rank in WORLD]
    within = [[Call("all_reduce", MEGABYTE, (rank & 2, rank | 1))] for rank in WORLD]
    assert seconds(across) == pytest.approx(1)
    assert seconds(across, ranks_per_host=2) == pytest.approx(2)
    assert seconds(across, "8mbit,links=2", ranks_per_host=2) == pytest.approx(1)
    assert seconds(within, ranks_per_host=2) == 0
    assert seconds(within, ranks_per_host=2, host_link="80mbit") == pytest.approx(0.1)


def test_a_server_takes_in_at_its_rate_down_what_leaves_at_the_rate_up():
    server = [Call("recv", MEGABYTE, WORLD, peer, 3 - peer) for peer in (1, 2, 3)]
    calls = [server, *[[Call("send", MEGABYTE, WORLD, 0)]] * 3]
    assert seconds(calls) == pytest.approx(3)
    assert seconds(calls, "up=8mbit,down=80mbit") == pytest.approx(1)


def test_latencies_overlap_only_in_flight_and_on_different_groups():
    def pair(in_flight, stream):
        first = Call("all_reduce", 0, (0, 1), in_flight=in_flight)
        return seconds([[first, Call("all_reduce", 0, (0, 1), stream=stream)]] * 2, "8mbit,1s")

    assert [pair(0, 1), pair(1, 0), pair(1, 1)] == pytest.approx([4, 4, 2])


def test_a_cycle_must_be_seen_to_repeat():
    dense_in_ten = [100, 10, 11, 10, 9, 10, 10, 11, 10, 10]
    assert tracing.cycle_of([10, 11, 10]) == tracing.cycle_of([7]) == 1
    assert tracing.cycle_of(dense_in_ten + dense_in_ten[:5]) is None
    assert tracing.cycle_of(dense_in_ten * 4) == 10


@given(st.lists(st.tuples(st.integers(1000, 1900), st.integers(0, 99)), min_size=1, max_size=80))
def test_periods_of_any_sizes_and_tags_keep_their_mean_bytes(drawn):
    periods = [((Call("send", size, (0, 1), 1, tag=tag),), ()) for size, tag in drawn]
    patterns = tracing.trace_of(periods, 2 * len(periods), (0, 1)).patterns
    assert len(patterns) <= 32
    assert sum(p.per_step * p.calls[0][0].bytes for p in patterns) == pytest.approx(
        statistics.fmean(size for size, _ in drawn) / 2, 0.03
    )
