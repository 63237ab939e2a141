import json

import numpy as np
import pytest

from aggbench import topology
from aggbench.topology.families import FAMILIES
from tests.analysis.cases import counted, save

EXACT = counted("allreduce", 2, ("all_reduce", 4e6))
HALF = counted("fp16", 6, ("all_reduce", 2e6), relative_error=3e-4)
SPARSE = counted("topk", 22, ("all_gather", 8e4), decode_s=0.002, relative_error=0.3)
GOSSIP = counted("gossip", 1, ("send", 4e6), options={"topology": "one-peer"})


def predicted(cli, options, *cases):
    output = json.loads(cli(f"predict {save('in.json', *cases)} {options} --format json").stdout)
    return {each["spec"]: each for each in output["predictions"]} | output


def flowing(cli, options, *cases):
    output = cli(f"predict {save('in.json', *cases)} {options}").stdout
    assert max(map(len, output.splitlines())) <= 100
    return " ".join(output.split())


def test_times_and_break_even_by_hand(cli):
    found = predicted(cli, "--world-size 16 --link 1gbit,1ms", EXACT, HALF, SPARSE)
    assert found["allreduce"]["step_s"] == pytest.approx(0.002 + 7.5e6 / 125e6 + 0.030)
    assert found["topk"]["step_s"] == pytest.approx(0.020 + 16 * 0.001 + 1.2e6 / 125e6 + 0.015)
    assert found["topk"]["break_even_bits_per_s"] == pytest.approx(8 * 6.3e6 / (0.051 - 0.032))
    assert found["topk"]["break_even_16_bit_bits_per_s"] == pytest.approx(8 * 2.55e6 / 0.015)
    assert (found["topk"]["error"], found["allreduce"]["error"]) == (None, 0)
    rate = found["topk"]["break_even_bits_per_s"]
    there = predicted(cli, f"--world-size 16 --link {rate}bit,1ms", EXACT, SPARSE)
    assert there["topk"]["speedup"] == pytest.approx(1)


def test_hosts_step_time_and_compute_scale(cli):
    options = "--world-size 16 --ranks-per-host 8 --link 1gbit --step-time 30ms --compute-scale 0.5"
    exact = predicted(cli, options, EXACT)["allreduce"]
    assert exact["step_s"] == pytest.approx(0.001 + 0.060)
    assert (exact["serial_s"], exact["overlapped_s"]) == pytest.approx((0.091, 0.071))
    assert predicted(cli, "--ranks-per-host 2", EXACT)["allreduce"]["comm_s"] == 0


def test_recommendations(cli):
    cases = EXACT, HALF, SPARSE
    assert "Use topk: predicted 11× faster" in flowing(cli, "--link 100mbit", *cases)
    assert "Use fp16" in flowing(cli, "--link 100mbit --max-error 0.01", *cases)
    fast = flowing(cli, "--link 100gbit", *cases)
    assert "Don't compress" in fast
    assert "depends on the device: with free encoding, topk wins" in fast
    assert "was 0.3 on 2 ranks" in flowing(cli, "--link 100mbit --world-size 4", *cases)


def test_gossip_is_not_recommended_for_being_exact_on_two_ranks(cli):
    found = predicted(cli, "--world-size 64 --link 1gbit --max-error 0.01", EXACT, GOSSIP)
    assert found["gossip"]["speedup"] > 1.5
    assert (found["gossip"]["error"], found["gossip"]["recommended"]) == (None, False)
    assert found["recommendations"][0]["strategy"] == "allreduce"


def test_several_sizes_show_how_a_users_strategy_grows(cli):
    runs = [
        counted("mine", 10 + 5 * n, *[("send", 1000)] * (n - 1), world_size=n, send_rounds=1)
        for n in (2, 4)
    ]
    found = predicted(cli, "--world-size 101 --link 1gbit", *runs)
    assert found["mine"]["wire_bytes"] == pytest.approx(100_000)
    assert found["mine"]["compute_s"] == pytest.approx(0.515)
    alone = predicted(cli, "--world-size 101", runs[0] | {"oversubscribed": True})
    assert alone["mine"]["wire_bytes"] == 1000
    assert "as many neighbours" in str(alone["assumptions"])
    assert "oversubscribed" in alone["warnings"][0]


def test_compute_times_from_one_rank_on_another_device(cli):
    gpu = counted("topk", 3, world_size=1, device="cuda", decode_s=0.0001)
    found = predicted(cli, f"--world-size 8 --compute-from {save('gpu.json', gpu)}", EXACT, SPARSE)
    assert found["topk"]["compute_s"] == pytest.approx(0.0037)
    assert "Left out" in found["warnings"][-1]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("size", [2, 6, 16])
def test_a_topologys_sends_are_those_of_its_matrices(name, size):
    made = topology.create(name, size)
    for count in (1, 2):
        sends = np.mean([(made.matrix(s)[count:, :count] > 0).sum() for s in range(made.period)])
        slack = 0.4 if name == "random" else 0
        assert FAMILIES[name].sends_leaving(size, count) == pytest.approx(sends, abs=slack)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("in.json --link local", "no network"),
        ("in.json --link 100mb", "100MB/s"),
        ("in.json --world-size 1", "2<=x"),
        ("in.json --step-time soon", "cannot read the time"),
        ("in.json --compute-scale -1", "at least 0"),
        ("in.json --compute-from one.json", "in common"),
        ("one.json", "two ranks or more"),
        ("lost.json", "cannot read lost.json"),
    ],
)
def test_bad_input(cli, options, message):
    save("in.json", EXACT)
    save("one.json", counted("topk", 1, world_size=1))
    assert message in " ".join(cli(f"predict {options}", status=2).stderr.split())


def test_what_failed_at_a_size_is_not_recommended_there(cli):
    failed = HALF | {"world_size": 4, "status": "failed"}
    assert "since the run on 4 ranks failed: fp16" in flowing(
        cli, "--world-size 4", EXACT, HALF, failed
    )


def test_a_strategy_that_only_ties_with_an_absent_allreduce_wins_on_no_device(cli):
    found = predicted(cli, "--link 1gbit", GOSSIP)["recommendations"][0]
    assert (found["strategy"], found["depends_on_device"]) == ("allreduce", False)
