"""The commands on strategies that are nested, chained or delayed."""

import math

import pytest

from tests.aggregators.test_driver import DELAYED
from tests.cli.test_run import TINY


def test_a_child_is_measured_after_its_warm_up_and_over_its_period(cli):
    inners = "topk:ratio=0.01", "topk:ratio=0.01,warmup=100", "localsgd:period=4", "allreduce"
    specs = " ".join(f"--strategy 'mine.py:Around:inner=({inner})'" for inner in inners)
    plain, warmed, periodic, exact = cli(f"run {TINY} {specs} --no-baseline").cases
    assert warmed["wire_bytes"] == plain["wire_bytes"] < 200
    assert periodic["period"] == 4
    assert periodic["wire_bytes"] == pytest.approx(exact["wire_bytes"] / 4, rel=0.02)


def test_consensus_and_errors_are_those_of_whole_periods(cli):
    specs = "noloco:period=1", "noloco:period=4", "diloco", "diloco:fragments=2,delay=1"
    line = f"run {TINY} --no-baseline " + " ".join(f"--strategy {spec}" for spec in specs)
    every, fourth, plain, streaming = cli(line).cases
    assert fourth["consensus"]["rounds"] == every["consensus"]["rounds"]
    assert fourth["consensus"]["steps_to_cut"] == 4 * every["consensus"]["steps_to_cut"]
    assert streaming["relative_error"] == pytest.approx(plain["relative_error"])
    assert streaming["deferred_bytes"] == streaming["wire_bytes"] == plain["wire_bytes"]


def test_the_error_of_signs_is_that_at_the_best_scale(cli):
    """With k = 4,096 nothing is lost, and a normal vector's cosine with its signs is √(2/π)."""
    result = cli("run --size 64KiB --iters 2 --warmup 1 --no-baseline --strategy demo:k=4096")
    assert result.cases[0]["relative_error"] == pytest.approx((1 - 2 / math.pi) ** 0.5, abs=0.01)
    assert "its result is signs" in " ".join(result.stdout.split())


def test_a_delayed_exchange_is_timed_with_its_bytes_and_hidden_only_by_training(cli):
    exact, delayed = cli(f"run {TINY} --strategy {DELAYED} --link 1mbit").cases
    assert delayed["wire_bytes"] == exact["wire_bytes"]
    assert min(delayed["samples_s"]) > 8 * delayed["wire_bytes"] / 1e6
    assert delayed["relative_error"] == 1
    assert delayed["accumulated_error"] < 0.1

    exact, delayed = cli(f"train --task mine.py:task --strategy {DELAYED} --link 100kbit").cases
    assert delayed["curve"][-1]["wire_bytes"] == exact["curve"][-1]["wire_bytes"]
    assert delayed["curve"][-1]["seconds"] > 8 * delayed["curve"][-1]["wire_bytes"] / 1e5
    assert delayed["curve"][-1]["loss"] < delayed["curve"][0]["loss"] / 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --model mlp --strategy partition:match=embd", "on mlp: match=embd is in no param"),
        ("run --size 4k --strategy partition", "such as flat"),
        ("train --task mine.py:task --strategy partition:match=embd", "such as weight, bias"),
        ("run --strategy 'diloco:inner=(topk:then=gossip)'", "in inner, in then, 'gossip' is not"),
        ("run --strategy 'partition:rest=(choco:topology=one-peer)' --world-size 4", "that stay"),
        ("check --strategy 'partition:match=a**'", "match is no regular expression"),
    ],
)
def test_a_bad_chain_pattern_or_nesting_starts_no_rank(cli, monkeypatch, line, message):
    monkeypatch.setattr("aggbench.launcher.pool.Pool.__init__", None)
    assert message in " ".join(cli(line, status=2).stderr.split())
