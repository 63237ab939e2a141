"""The cost of one call, on a link and on measured curves."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from aggbench.errors import InputError
from aggbench.network import TRANSPORTS, Cluster, Layout, Link, call_cost, nccl_tests
from aggbench.network.curve import Curve
from aggbench.network.trace import KINDS
from tests.network.logs import SIZES, log


def measured(*logs, **described):
    curves = tuple(curve for text in logs for curve in nccl_tests.parse(text))
    return Cluster(transport="nccl", curves=curves, **described)


def on(hosts, per_host):
    return Layout(hosts * per_host, hosts, per_host)


@pytest.mark.parametrize(
    ("transport", "kind", "size", "layout", "latencies"),
    [
        # Stock gloo took 4.2, 12.7, 6.4, 2.3 and 32 through a relay of 20 ms.
        ("gloo", "all_reduce", 4800, on(2, 1), 4),
        ("gloo", "all_reduce", 4800, on(4, 1), 12),
        ("gloo", "all_gather", 4800, on(4, 1), 6),
        ("gloo", "all_to_all", 4800, on(4, 1), 2),
        ("gloo", "all_reduce", 26e6, on(2, 1), 28),
        ("gloo", "all_reduce", 4800, on(2, 8), 60),
        ("shm", "all_reduce", 4800, on(2, 8), 4),
        ("nccl", "all_reduce", 4800, on(256, 8), 16),
        ("nccl", "all_gather", 4800, on(256, 8), 255),
        ("ring", "all_reduce", 4800, on(4, 1), 6),
    ],
)
def test_each_transport_waits_for_its_own_latencies(transport, kind, size, layout, latencies):
    cost = call_cost(Cluster(Link(1e15, 1), transport=transport), kind, size, layout)
    assert cost.seconds == pytest.approx(latencies, 1e-4)


def test_gloos_second_segment_hides_round_trips_in_a_ring_of_more_than_two():
    cluster = Cluster(Link(1e8, 0.001), transport="gloo")
    waits_s = [call_cost(cluster, "all_reduce", 2**24, on(n, 1)).latency_s for n in (2, 4)]
    assert waits_s == pytest.approx([0.016, 0.004])


def test_a_hosts_links_serve_as_many_ranks_and_the_slower_way_bounds_a_ring():
    def seconds(link, layout, sharing=1):
        return call_cost(Cluster.parse(link), "all_reduce", 1e6, layout, sharing).seconds

    assert seconds("8mbit,links=4", on(2, 1)) == seconds("8mbit,links=4", on(2, 1), 4) == 1
    assert seconds("8mbit,links=4", on(2, 8)) == 0.25
    assert seconds("up=4mbit,down=80mbit", on(2, 1)) == 2


def test_a_curve_gives_back_its_own_times_however_bent():
    sizes, times = (4, 2**10, 2**17, 2**20, 2**24, 2**26), (3e-5, 2e-5, 9e-4, 4e-4, 2e-3, 7e-3)
    for transport in TRANSPORTS:
        for layout in (on(1, 8), on(2, 8)):
            curves = (Curve("all_reduce", layout, transport, sizes, times),)
            cluster = Cluster(None, 8, transport=transport, curves=curves)
            found = [call_cost(cluster, "all_reduce", size, layout).seconds for size in sizes]
            assert found == pytest.approx(times)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_link_behind_a_curve_is_found_again(transport):
    """So a probe of two hosts of eight, and a prediction for them, agree."""
    real = Cluster(Link(1e9, 2e-3), 8, transport=transport)
    sizes = [4**power for power in range(1, 14)]
    times = [call_cost(real, "all_reduce", size, on(2, 8)).seconds for size in sizes]
    curves = (Curve("all_reduce", on(2, 8), transport, (*sizes,), (*times,)),)
    found = replace(real, link=None, curves=curves).between
    assert (found.bits_per_s, found.latency_s) == pytest.approx((1e9, 2e-3), 5e-3)


def test_more_hosts_add_a_trees_depth_and_widen_the_range():
    cluster = measured(log(per_host=1))
    costs = [call_cost(cluster, "all_reduce", 8, on(2**depth, 1)) for depth in (1, 3, 9, 13)]
    assert [cost.seconds for cost in costs] == pytest.approx([3e-5, 9e-5, 27e-5, 39e-5], 0.02)
    assert all(far.low < near.low < 1 < near.high < far.high for near, far in pairwise(costs))


def test_the_nearest_of_several_scales_counts():
    cluster = measured(log(first_s=3e-5), log(hosts=64, first_s=9e-4))
    small_s = [call_cost(cluster, "all_reduce", 8, on(n, 4)).seconds for n in (2, 16, 64, 128)]
    assert (small_s[0], small_s[2]) == pytest.approx((3e-5, 9e-4), 1e-3)
    assert small_s == sorted(small_s)


@pytest.mark.parametrize(("with_four", "with_eight"), [(1e10, 1e10), (2e10, 2e10), (4e10, 8e10)])
def test_two_logs_show_whether_ranks_bring_links(with_four, with_eight):
    cluster = measured(log(per_host=1), log(rate=with_four))
    cost = call_cost(cluster, "all_reduce", 2**29, on(2, 8))
    assert cost.link_bytes / cost.seconds == pytest.approx(with_eight, 0.02)


def test_what_the_logs_leave_open_is_in_the_range_or_said():
    one = measured(log(per_host=1, sizes=SIZES[-3:]), ranks_per_host=8)
    assert call_cost(one, "all_reduce", 2**29, on(2, 8)).low < 1 / 8
    assert call_cost(one, "all_reduce", 8, on(2, 1)).low < 0.01
    assert ["count as free" in one.caveats()[0], "-b 8" in one.caveats()[1]] == [True, True]
    inside = measured(log(hosts=1), ranks_per_host=4)
    with pytest.raises(InputError, match="within one host only"):
        inside.require_joins(8)
    (joined,) = inside.with_links(["1000tbit"])
    joined.require_joins(8)
    assert call_cost(joined, "all_reduce", 1e9, on(2, 4)).seconds == pytest.approx(0.175, 0.01)


def in_range(cost, seconds):
    return cost.low * cost.seconds <= seconds <= cost.high * cost.seconds


@pytest.mark.parametrize("count", range(2, 7))
def test_a_sweep_that_ends_early_is_said_to_and_its_range_holds_the_bandwidth(count):
    """The times jump with a change of protocol, and then stay flat for a while."""
    sizes = (8, 2**18, 2**20, 2**22, 2**24, 2**25, 2**30)
    times = (3e-5, 2e-4, 3e-4, 8.9e-4, 9e-4, 1.7e-3, 0.054)
    whole = Curve("all_reduce", on(2, 1), "nccl", sizes, times)
    short = replace(whole, payload_bytes=sizes[:count], seconds=times[:count])
    cluster = Cluster(transport="nccl", curves=(short,))
    cost = call_cost(cluster, "all_reduce", 2**30, on(2, 1))
    assert in_range(cost, 0.054)
    assert cost.seconds > 0.8 * 0.054
    assert "-e 1G" in cluster.caveats()[0]
    assert not replace(cluster, curves=(short, whole)).caveats()


def test_logs_that_disagree_are_both_in_the_range_and_named():
    slow, fast = measured(log(per_host=1)), measured(log(per_host=1, rate=3e10))
    both = replace(slow, curves=slow.curves + fast.curves)
    costs = [call_cost(each, "all_reduce", 2**29, on(2, 1)) for each in (both, slow, fast)]
    assert all(in_range(costs[0], cost.seconds) for cost in costs)
    assert "3 times the bandwidth" in both.caveats()[0]
    assert not measured(log(per_host=1), log(rate=4e10)).caveats()


def test_a_collective_with_no_curve_may_take_as_long_as_an_all_reduce_of_its_result():
    cluster = measured(log(hosts=1))
    for size in (8, 2**26):
        whole_s = call_cost(cluster, "all_reduce", 4 * size, on(1, 4)).seconds
        assert in_range(call_cost(cluster, "all_gather", size, on(1, 4)), whole_s)


def test_any_call_has_a_time_inside_its_range_that_grows_with_its_size():
    rng, logs = random.Random(0), [log(), log(hosts=1, rate=1e11), log("all_gather", 8, 1)]
    for _ in range(400):
        cluster = measured(*logs[: rng.randint(1, 3)]) if rng.random() < 0.1 else None
        cluster = cluster or Cluster(Link(1e9, 1e-4, 5e8, 2), 4, Link(1e11, 1e-6))
        cluster = replace(cluster, transport=rng.choice([*TRANSPORTS]))
        kind = rng.choice([kind for kind in KINDS if kind != "recv"])
        layout = on(rng.choice([1, 2, 3, 8192]), rng.choice([1, 2, 8]))
        place = layout, rng.choice([1, 4]), rng.random() < 0.5
        costs = [call_cost(cluster, kind, size, *place) for size in (0, 1e6, 1e10)]
        assert 0 <= costs[0].seconds <= 1.01 * costs[1].seconds <= 1.02 * costs[2].seconds
        assert all(0 <= cost.low <= 1 <= cost.high for cost in costs)
