from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aggbench import network, specs, units
from aggbench.analysis.compare.gate import Limit
from aggbench.errors import InputError
from aggbench.network import Link


@pytest.mark.parametrize(
    "text",
    [
        "1gbit",
        "1Gbit",
        "1gbps",
        "1 Gb/s",
        "125MB/s",
        "125 MBps",
        "1000mbit/s",
        "1e9bit",
        " 1GBIT,0",
    ],
)
def test_spellings_of_a_gigabit(text):
    assert Link.parse(text) == Link(1e9)


def test_latencies_and_the_canonical_spelling():
    assert {str(Link.parse(f"100 Mbps, {t}")) for t in ("5ms", "5000us", "5000 µs", "0.005s")} == {
        "100mbit,5ms"
    }
    assert Link.parse("1MiB/s") == Link(8 * 2**20)
    assert Link.parse("Local") is None


@pytest.mark.parametrize("text", ["100mb", "100MB", "100m", "100mb/s", "100 MBPS"])
def test_an_ambiguous_unit_gets_both_readings(text):
    with pytest.raises(InputError, match=r"100mbit, or 100MB/s"):
        Link.parse(text)


@pytest.mark.parametrize(
    "text", ["", "fast", "0gbit", "-1gbit", "1gbit,5", "1gbit,", "1,5gbit", "1e99gbit", 5]
)
def test_bad_links(text):
    with pytest.raises(InputError):
        Link.parse(text)


@settings(max_examples=400)
@given(st.text() | st.text("0123456789.,e- kmgtKMGiİ\u0131\u017fbBps/()[]=:%µ", max_size=14))
def test_parsers_give_a_value_or_a_clear_error(text):
    for parse in (
        units.parse_sizes,
        units.parse_seconds,
        specs.parse,
        specs.expand,
        specs.literal,
        Limit.parse,
    ):
        with suppress(InputError):
            parse(text)
    with suppress(InputError):
        link = Link.parse(text)
        assert link is None or str(Link.parse(str(link))) == str(link)


def test_the_bytes_that_a_rank_sends_in_ideal_rings():
    sent = {"all_reduce": 1400, "all_gather": 5600, "all_to_all": 700, "reduce_scatter": 700}
    sent |= {"scatter": 700, "gather": 800, "broadcast": 800, "reduce": 800, "barrier": 0}
    assert {kind: network.wire_bytes(kind, 800, 7) for kind in sent} == sent
    assert {network.wire_bytes(kind, 800, 0) for kind in sent} == {0}
