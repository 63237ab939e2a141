import json
import re
from pathlib import Path

import numpy as np
import pytest

from aggbench import topology
from aggbench.network import Cluster, Layout
from aggbench.network.curve import Curve
from aggbench.network.curve_files import to_text
from aggbench.network.trace import Call
from aggbench.topology.families import FAMILIES
from tests.analysis.cases import counted, save, traced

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


@pytest.mark.parametrize(
    ("size", "compute_ms", "step_ms", "free_ms"),
    [
        (32e6, 20, 20 + 35 - 16 * 14 / 15, 32 + 3),
        (32e6, 100, 100 + 35 / 15, 35),
        (2e6, 20, 20 + 2.2, 2.2),
    ],
    ids=["the link is slower", "the encoding is slower", "one piece"],
)
def test_pipelined_traffic_hides_behind_encoding(cli, size, compute_ms, step_ms, free_ms):
    """32 MB are 15 pieces on two ranks, and each piece waits for two latencies."""

    def calls(rank, world_size, _):
        return (Call("all_reduce", size, tuple(range(world_size)), pipelined=True),)

    case = traced("fp16", calls, compute_ms=compute_ms, pipelined_s=0.8e-3 * compute_ms)
    found = predicted(cli, "--link 8gbit,100us --transport ring", case)["fp16"]
    assert found["step_s"] == pytest.approx(step_ms / 1000)
    assert found["free_encoding_step_s"] == pytest.approx(free_ms / 1000)
    assert found["compute_s"] + found["comm_s"] == pytest.approx(found["step_s"])
    # Under DDP buckets are whole, and this model is a single one.
    hooked = predicted(cli, "--link 8gbit,100us --transport ring --step-time 1", case)["fp16"]
    assert hooked["end_to_end_s"] == pytest.approx(1 + (compute_ms + free_ms) / 1000)


def test_hosts_step_time_and_compute_scale(cli):
    options = "--world-size 16 --ranks-per-host 8 --link 1gbit --step-time 30ms --compute-scale 0.5"
    exact = predicted(cli, options, EXACT)["allreduce"]
    assert exact["step_s"] == pytest.approx(0.001 + 0.060)
    assert (exact["serial_s"], exact["overlapped_s"]) == pytest.approx((0.091, 0.071))
    assert predicted(cli, "--ranks-per-host 2", EXACT)["allreduce"]["comm_s"] == 0


def test_recommendations(cli):
    cases = EXACT, HALF, SPARSE
    assert "alone, topk leads: predicted 11× faster" in flowing(cli, "--link 100mbit", *cases)
    assert "fp16 leads" in flowing(cli, "--link 100mbit --max-error 0.01", *cases)
    fast = flowing(cli, "--link 100gbit", *cases)
    assert "Don't compress" in fast
    assert "depends on the device: with free encoding, topk wins" in fast
    assert "was 0.3 on 2 ranks" in flowing(cli, "--link 100mbit --world-size 4", *cases)


def test_an_error_on_random_numbers_recommends_nothing_lossy(cli):
    cases = [each | {"synthetic": True} for each in (EXACT, HALF, SPARSE)]
    found = predicted(cli, "--link 100mbit", *cases)
    assert [each["spec"] for each in found["predictions"] if each["recommended"]] == ["allreduce"]
    text = flowing(cli, "--link 100mbit", *cases)
    assert "topk is predicted 11× faster than allreduce, but an error on random numbers" in text
    assert "aggbench advise" in text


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
        ("in.json --transport mpi", "nccl"),
        ("in.json --device cuda", "run it again"),
        ("in.json --memory-bandwidth 2000", "bits or in bytes"),
        ("in.json --memory-bandwidth 0TB/s", "1GB/s to"),
        ("in.json --memory-bandwidth 2TB/s --device cpu", "leave out"),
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


def all_reduce(size):
    return lambda rank, ranks, here: [Call("all_reduce", size, tuple(range(ranks)))]


def test_a_16_bit_all_reduce_that_was_not_run_pays_for_the_ranks_agreement_too(cli):
    exact = counted("allreduce", 0, ("all_reduce", 22), ("all_reduce", 4e6))
    sparse = counted("topk", 10, ("all_reduce", 22), ("all_reduce", 4e4))
    found = predicted(cli, "--link 1gbit,50ms", exact, sparse)["topk"]
    assert found["break_even_16_bit_bits_per_s"] == pytest.approx(8 * 1.96e6 / 0.01)


def test_a_range_holds_its_prediction_and_widens_with_the_distance(cli):
    widths = []
    for size in (2, 16, 1024):
        found = predicted(cli, f"--world-size {size} --link 100gbit", EXACT, SPARSE)["topk"]
        assert found["step_low_s"] < found["step_s"] < found["step_high_s"]
        widths.append(found["step_high_s"] / found["step_low_s"])
    assert widths[0] < widths[1] < widths[2]


def test_ranges_that_overlap_are_a_tie_and_the_more_faithful_is_recommended(cli):
    near = counted("near", 2, ("all_reduce", 3.3e6), relative_error=0.01)
    assert "A tie: near is predicted 1.2× faster" in flowing(cli, "--link 100mbit", EXACT, near)
    (found,) = predicted(cli, "--link 100mbit", EXACT, near)["recommendations"]
    assert (found["strategy"], found["tied_with"]) == ("allreduce", ["near"])
    rough = counted("rough", 6, ("all_reduce", 1.7e6), relative_error=0.2)
    (found,) = predicted(cli, "--link 100mbit", EXACT, HALF, rough)["recommendations"]
    assert (found["strategy"], found["tied_with"]) == ("fp16", ["rough"])


def test_the_ranking_is_end_to_end_with_the_overlap_that_a_strategy_has(cli):
    options = "--link 500mbit --step-time 100ms"
    found = predicted(cli, options, *(each | {"bucket_mb": 0.25} for each in (EXACT, SPARSE)))
    assert found["topk"]["step_s"] < found["allreduce"]["step_s"]
    assert found["allreduce"]["end_to_end_s"] == pytest.approx(0.102 + 0.064 * 2**18 / 4e6)
    assert [each["spec"] for each in found["predictions"]] == ["allreduce", "topk"]
    weights = EXACT | {"target": "weights"}
    late = weights | {"strategy": "late", "spec": "late", "delay": 1, "deferred_steps": 1}
    late["deferred_bytes"] = late["wire_bytes"]
    found = predicted(cli, options, weights, late)
    assert found["allreduce"]["end_to_end_s"] == pytest.approx(0.166)
    assert found["late"]["end_to_end_s"] == pytest.approx(0.102)


def test_a_model_in_one_bucket_hides_nothing(cli):
    found = predicted(cli, "--link 500mbit --step-time 100ms", EXACT, SPARSE)
    exact = found["allreduce"]
    assert (exact["end_to_end_s"], exact["overlapped_s"]) == pytest.approx((0.166, 0.102))
    assert found["recommendations"][0]["strategy"] == "topk"
    assert "buckets so small that the last one is free, allreduce" in str(found["recommendations"])
    assert "fit in one bucket" in str(found["assumptions"])


@pytest.mark.parametrize("bucket_mb", [None, 1, 0.01])
def test_the_bandwidth_that_keeps_gpus_busy_does(cli, bucket_mb):
    exact, sparse = (each | {"bucket_mb": bucket_mb} for each in (EXACT, SPARSE))
    options = "--world-size 16 --ranks-per-host 4 --step-time 100ms --link"
    found = predicted(cli, f"{options} 100mbit,0.1ms", exact, sparse)
    rate = found["allreduce"]["busy_bits_per_s"]
    there = predicted(cli, f"{options} {rate}bit,0.1ms", exact)["allreduce"]
    assert there["end_to_end_s"] == pytest.approx(0.1 / 0.9, rel=1e-3)
    assert found["topk"]["busy_bits_per_s"] is None
    assert "no bandwidth is enough for topk" in found["recommendations"][0]["busy"]
    assert "because of encoding" in found["recommendations"][0]["busy"]
    (passes,) = re.findall(r"pass of (.*?) ms or more", flowing(cli, "--link 1gbit", exact))
    there = predicted(cli, f"--link 1gbit --step-time {passes}ms", exact)["allreduce"]
    assert there["busy_share"] == pytest.approx(0.9, rel=1e-3)


def test_why_two_hosts_are_slower_than_one(cli):
    options = "--world-size 8 --ranks-per-host 4 --link 100mbit --step-time 90ms"
    text = flowing(cli, options, EXACT)
    assert "puts 7.00 MB on each host's link in every step, which takes 560 ms" in text
    assert "from 92.0 ms to 652 ms: 0.28× the samples a second, so two hosts are slower" in text


@pytest.mark.parametrize("more", ["", "--host-link 300mbit", "--stragglers 20%"])
def test_two_hosts_are_as_fast_as_one_with_the_passes_that_it_names(cli, more):
    options = f"--world-size 8 --ranks-per-host 4 --link 100mbit {more}"
    (limit,) = re.findall(r"passes take under (.*?) ms", flowing(cli, options, EXACT))
    assert "1.00× the samples" in flowing(cli, f"{options} --step-time {limit}ms", EXACT)


def test_stragglers_cost_less_when_ranks_meet_less_often(cli):
    often = counted("often", 0, ("all_reduce", 8), target="weights")
    seldom = often | {"strategy": "seldom", "spec": "seldom", "period": 100}
    found = predicted(cli, "--world-size 64 --stragglers 20% --step-time 1", often, seldom)
    draws = abs(np.random.default_rng(0).normal(size=(400, 100, 64)))
    assert found["often"]["serial_s"] == pytest.approx(1 + 0.2 * draws.max(2).mean(), rel=0.01)
    slowest = draws.mean(1).max(1).mean()
    assert found["seldom"]["serial_s"] == pytest.approx(1 + 0.2 * slowest, rel=0.01)


def test_a_gpus_encoding_is_estimated_from_passes_over_memory(cli):
    large = SPARSE | {"elements": 10**9, "compute_s": 5.0, "copy_s": 1.0}
    found = predicted(cli, "--device cuda --memory-bandwidth 1TB/s", large)
    assert found["topk"]["compute_s"] == pytest.approx(5 * 8e9 / 1e12, rel=0.01)
    assert (found["topk"]["compute_estimated"], found["topk"]["transport"]) == (True, "nccl")
    assert found["topk"]["step_high_s"] > 2 * found["topk"]["step_s"]
    assert "an estimate for a GPU" in flowing(cli, "--device cuda", large)
    measured = predicted(cli, "--device cuda", large | {"device": "cuda"})["topk"]
    assert (measured["compute_s"], measured["compute_estimated"]) == (5, False)


def test_the_transport_is_the_one_that_will_be_used(cli):
    new, options = traced("allreduce", all_reduce(8)), "--world-size 1024 --link 100gbit,1ms"
    times = {
        flags: predicted(cli, f"{options} {flags}", new)["allreduce"]["comm_s"]
        for flags in ("", "--transport gloo", "--transport nccl", "--transport ring")
    }
    assert times[""] == times["--transport gloo"] > times["--transport ring"]
    assert times["--transport nccl"] < times["--transport ring"] / 50
    old = predicted(cli, options, counted("allreduce", 0, ("all_reduce", 8)))
    assert old["allreduce"]["comm_s"] == times["--transport ring"]
    assert "no trace" in str(old["assumptions"])


def measured(name, layout, latency_s, sizes=(8, 2**20, 2**30)):
    times = tuple(latency_s + size / 1e9 for size in sizes)
    Path(name).write_text(to_text([Curve("all_reduce", layout, "nccl", sizes, times)], {}))
    return name


def test_a_measured_network_gives_the_times_the_hosts_and_the_transport(cli):
    options = f"--network {measured('net.json', Layout(16, 2, 8), 600e-6)}"
    tiny, widths = traced("allreduce", all_reduce(8)), []
    found = predicted(cli, options, tiny)["allreduce"]
    assert (found["world_size"], found["ranks_per_host"], found["transport"]) == (16, 8, "nccl")
    assert found["comm_s"] == pytest.approx(600e-6, rel=0.01)
    for size in (16, 64, 65_536):
        found = predicted(cli, f"{options} --world-size {size}", tiny)["allreduce"]
        widths.append(found["step_high_s"] / found["step_low_s"])
    assert widths[0] < widths[1] < widths[2]


def test_bandwidths_on_a_measured_network_agree_with_its_times(cli):
    """Middle sizes take far longer than latency and bandwidth explain, as on real networks."""
    sizes, times = (8, 2**20, 2**23, 2**28, 2**30), (1e-5, 1e-4, 0.05, 0.076, 0.16)
    curve = Curve("all_reduce", Layout(2, 2, 1), "nccl", sizes, times)
    Path("net.json").write_text(to_text([curve], {}))
    small = counted("small", 12, ("all_reduce", 4e4))
    found = predicted(cli, "--network net.json --step-time 100ms", EXACT, small)
    assert (found["small"]["speedup"] > 1.5, found["small"]["beats_allreduce"]) == (True, "always")
    assert found["allreduce"]["busy_share"] < 0.9
    assert found["allreduce"]["busy_bits_per_s"] is None
    assert "read as links of 76.7 Gbit/s" in str(found["assumptions"])


def test_a_run_on_gpus_is_costed_for_nccl_however_its_ranks_were_grouped(cli):
    grouped = {"device": "cuda", "cluster": Cluster(None, 2).to_json(), "emulated": True}
    run = traced("allreduce", all_reduce(4e6), 4, 2, host_link_bytes=4e6, **grouped)
    found = predicted(cli, "--link 1gbit", run)
    assert found["allreduce"]["transport"] == "nccl"
    assert "give --ranks-per-host" in str(found["assumptions"])
    assert "joins the ranks" in cli("predict in.json --host-link 1gbit", status=2).stderr


def test_a_log_of_one_host_says_nothing_about_two(cli):
    options = f"--network {measured('one.json', Layout(8, 1, 8), 20e-6, (2**25, 2**30))}"
    assert "sizes start at" in flowing(cli, options, EXACT)
    assert "add a log of two hosts" in cli(f"predict in.json {options} --world-size 16", 2).stderr
    assert predicted(cli, f"{options} --link 1gbit", EXACT)["allreduce"]["world_size"] == 16


def test_no_number_is_given_in_any_format(cli):
    def in_turn(rank, ranks, here):
        return [Call("broadcast", 4e6, tuple(range(ranks)), root) for root in range(ranks)]

    mine, options = traced("mine", in_turn), "--world-size 8 --link 1gbit"
    assert "mine ? " in flowing(cli, options, EXACT, mine)
    assert "No number for mine: its calls have several roots" in flowing(cli, options, mine)
    found = predicted(cli, options, EXACT, mine)
    assert "mine" not in found
    assert "No number for mine on 8 ranks" in found["warnings"][-1]
    commas = cli(f"predict in.json {options} --format csv")
    assert ("mine" in commas.stdout, "No number for mine" in commas.stderr) == (False, True)


def test_a_run_of_between_alone_stands_in_for_hierarchical_on_one_host(cli):
    alone = traced("hierarchical:between=fp16", all_reduce(4e6), ranks_per_host=2)
    half = traced("fp16", all_reduce(2e6), ranks_per_host=2, relative_error=3e-4)
    options = "--world-size 16 --ranks-per-host 8 --link 1gbit"
    assert "it ran on one host" in flowing(cli, options, alone)
    assert predicted(cli, options, alone, half)[alone["spec"]]["wire_bytes"] == 2e6
    assert "between hosts as fp16 did alone" in flowing(cli, options, alone, half)
    assert "was 0.0003" in flowing(cli, options, alone, half).replace("3e-4", "0.0003")
