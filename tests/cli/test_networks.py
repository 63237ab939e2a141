"""Links, probing, sampling and repeated launches, through the command line."""

import json
import math

import pytest

from aggbench.bench import sampling
from aggbench.bench.workloads import Workload
from aggbench.network import Link
from tests import odd_strategies
from tests.cli.test_train import SPIRALS

QUICK = "--iters 2 --warmup 1"


def test_a_link_holds_every_strategy_and_predictions_have_the_counted_bytes(cli):
    strategies = "--strategy mine.py:Mean --strategy topk --strategy qsgd --strategy pushsum"
    options = f"run --size 256KiB {QUICK} {strategies} --no-baseline"
    result = cli(f"{options} --link '200 Mb/s,1ms' --link local --output two.json")
    two = json.loads(open("two.json").read())["cases"]  # noqa: PTH123, SIM115
    for held, local in zip(two[:4], two[4:], strict=True):
        assert (held["link"], held["emulated"], local["emulated"]) == ("200mbit,1ms", True, False)
        assert held["median_s"] > 8 * held["wire_bytes"] / 200e6 + 0.001
        assert held["relative_error"] == local["relative_error"]
    assert two[5]["decode_s"] > 0 == two[4]["decode_s"]
    assert "emulated 200 Mbit/s and 1 ms" in result.stdout
    counted = {case["spec"]: case["wire_bytes"] for case in cli(f"{options} --world-size 5").cases}
    output = json.loads(cli("predict two.json --world-size 5 --link 1gbit --format json").stdout)
    assert {p["spec"]: p["wire_bytes"] for p in output["predictions"]} == pytest.approx(
        counted, 0.01
    )


def test_training_over_a_link(cli):
    strategy = f"--strategy {odd_strategies.__file__}:ThroughTheStore"
    line = f"train --task mine.py:task --steps 4 {strategy}"
    result = cli(f"{line} --link 1gbit,5ms --stragglers 10% --seed 3")
    baseline, unseen = result.cases
    assert baseline["curve"][-1]["seconds"] > 4 * 4 * 0.005
    assert (baseline["unseen"], unseen["curve"][-1]["wire_bytes"]) == (None, None)
    assert (baseline["cluster"]["stragglers"], baseline["cluster"]["seed"]) == (0.1, 3)
    assert "emulated" in result.stdout


def test_training_on_hosts_counts_the_bytes_between_them(cli):
    cluster = "--world-size 4 --ranks-per-host 2 --transport ring"
    result = cli(f"train {SPIRALS} --steps 2 {cluster} --strategy hierarchical:between=fp16")
    size = 4 * result.cases[0]["elements"]
    # In the second step, since the first also compares the ranks' models.
    sent = [
        case["curve"][2]["wire_bytes"] - case["curve"][1]["wire_bytes"] for case in result.cases
    ]
    assert sent == pytest.approx([1.5 * size, size / 2], 0.05)
    assert "on the busiest host's link" in " ".join(result.stdout.split())


def test_probe_finds_no_more_than_the_link_has(cli):
    found = json.loads(cli("probe --link 1mbit,10ms --format json").stdout)
    link = Link.parse(found["link"])
    assert link.latency_s >= 0.01
    assert 0.25e6 < link.bits_per_s < 2e6


@pytest.mark.parametrize("model", ["resnet50", "gpt-small", "mlp"])
@pytest.mark.parametrize("share", [0.05, 0.3, 1])
def test_a_sample_has_its_share_of_the_tensors_and_elements(model, share):
    workload = Workload.of_model(model, share)
    assert workload.built_elements == pytest.approx(share * workload.elements, rel=0.01)
    assert 0 <= len(workload.stand_ins) - share * workload.tensors < 2
    assert all(map(math.prod, sampling.representatives([(), (1, 1)], share)))


def test_a_model_that_cannot_be_loaded_is_extrapolated_over_several_launches(cli):
    assert "--sample" in cli("run --model mine.py:huge", status=2).stderr
    result = cli(f"run --model mine.py:huge --sample 1e-6 --strategy allreduce {QUICK} --repeat 2")
    (case,) = result.cases
    assert (case["elements"], case["sample"]) == (2**40 + 2**20, 1e-6)
    assert case["wire_bytes"] == pytest.approx(4 * 2**40, rel=1e-4)
    assert (len(case["samples_s"]), len(case["launches"])) == (4, 2)
    assert min(case["samples_s"]) > 10
    assert "extrapolated" in result.stdout


def test_a_servers_link_carries_what_it_gathers(cli):
    cli(f"run --size 4kB {QUICK} --strategy mine.py:Server --no-baseline --output server.json")
    output = cli("predict server.json --world-size 100 --link 1gbit --format json").stdout
    assert json.loads(output)["predictions"][0]["wire_bytes"] == pytest.approx(99 * 4000, 0.001)
