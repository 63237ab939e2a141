"""Strategies whose traffic is easy to miscount. A busy machine only adds time: bounds are lower."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from aggbench.analysis import reader
from aggbench.network import Cluster
from aggbench.network.replay import replay
from aggbench.network.trace import Trace
from aggbench_cli import main
from tests import odd_strategies

ODD = odd_strategies.__file__
SIZE, RATE = 2**16, 20e6
CROSSING_S = 8 * SIZE / RATE


def run(folder, names, options):
    """The cases of a run by the last part of their names, and what it printed."""
    specs = [
        f"--strategy={ODD}:{name}" if name[0].isupper() else f"--strategy={name}" for name in names
    ]
    arguments = ["run", *specs, f"--size={SIZE}", "--link=20mbit", "--warmup=1", "--iters=2"]
    path = folder / "result.json"
    result = CliRunner().invoke(main, [*arguments, *options.split(), f"--output={path}"])
    assert result.exit_code == 0, result.output
    cases = reader.read(path)["cases"]
    return {case["strategy"].rpartition(":")[2]: case for case in cases}, result.stdout


@pytest.fixture(scope="module")
def on_two_hosts(tmp_path_factory):
    names = [
        "TwoLevel",
        "BroadcastsInTurn",
        "ParameterServer",
        "hierarchical:between=(localsgd:period=2)",
    ]
    options = "--world-size 4 --ranks-per-host 2 --transport ring --no-baseline"
    return run(tmp_path_factory.mktemp("hosts"), names, options)[0]


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    names = ["SometimesDense", "Polling", "WaitsInTheNextCall", "Zeros", "ThroughTheStore"]
    return run(folder, [*names, f"ThroughFiles:folder={folder}", "OwnGloo"], "")


@pytest.mark.parametrize(
    ("name", "in_one_direction", "in_a_row"),
    [("TwoLevel", 2, 2), ("BroadcastsInTurn", 2, 4), ("ParameterServer", 2, 4)],
)
def test_the_trace_has_what_crosses_and_what_was_emulated(
    on_two_hosts, name, in_one_direction, in_a_row
):
    case = on_two_hosts[name]
    trace, cluster = Trace.from_json(case["trace"]), Cluster.from_json(case["cluster"])
    assert (trace.hosts, cluster.ranks_per_host) == ((0, 0, 1, 1), 2)
    assert case["host_link_bytes"] == pytest.approx(in_one_direction * SIZE, 0.01)
    assert replay(trace, cluster).seconds == pytest.approx(in_a_row * CROSSING_S, 0.01)
    assert min(case["samples_s"]) > 0.99 * in_a_row * CROSSING_S


def test_each_rank_has_its_own_groups_roots_and_peers(on_two_hosts):
    def large(name, rank):
        (pattern,) = Trace.from_json(on_two_hosts[name]["trace"]).patterns
        return [(c.kind, c.ranks, c.peer) for c in pattern.calls[rank] if c.bytes == SIZE]

    world = (0, 1, 2, 3)
    assert large("TwoLevel", 3) == [("all_reduce", (2, 3), None), ("all_reduce", (1, 3), None)]
    assert large("BroadcastsInTurn", 1) == [("broadcast", world, root) for root in world]
    assert large("ParameterServer", 2) == [("send", world, 0), ("recv", world, 0)]
    assert [peer for _, _, peer in large("ParameterServer", 0)] == [1, 2, 3, 1, 2, 3]


def test_a_host_that_is_one_worker_averages_gradients_in_every_step(on_two_hosts):
    (pattern,) = Trace.from_json(on_two_hosts["hierarchical"]["trace"]).patterns
    whole = [c.ranks for c in pattern.calls[2] if (c.kind, c.bytes) == ("all_reduce", SIZE)]
    assert (whole, pattern.per_step) == ([(2, 3), (2, 3)], 0.5)


@pytest.mark.parametrize(
    ("name", "way"),
    [("OwnGloo", "another backend"), ("ThroughTheStore", "store"), ("ThroughFiles", "without")],
)
def test_traffic_that_was_not_seen_has_no_bytes_and_cannot_win(on_two_ranks, name, way):
    cases, printed = on_two_ranks
    assert way in cases[name]["unseen"]
    assert cases[name]["wire_bytes"] is cases[name]["trace"] is cases[name]["comm_s"] is None
    assert name not in printed.strip().split("\n\n")[-1]
    assert cases["Zeros"]["unseen"] is cases["allreduce"]["unseen"] is None


def test_a_time_covers_a_dense_step_that_is_not_declared(on_two_ranks):
    case = on_two_ranks[0]["SometimesDense"]
    assert (case["sample_steps"], len(case["samples_s"])) == (10, 2)
    assert case["wire_bytes"] == pytest.approx(0.1 * SIZE + 0.9 * 0.02 * SIZE, 0.01)
    assert min(case["samples_s"]) > 0.99 * 8 * case["wire_bytes"] / RATE
    assert sorted(each["per_step"] for each in case["trace"]["patterns"]) == pytest.approx(
        [0.1, 0.9]
    )


@pytest.mark.parametrize("name", ["Polling", "WaitsInTheNextCall"])
def test_a_call_that_is_waited_for_out_of_sight_is_in_the_trace_and_the_time(on_two_ranks, name):
    case = on_two_ranks[0][name]
    assert case["median_s"] > 0.99 * CROSSING_S
    replayed = replay(Trace.from_json(case["trace"]), Cluster.from_json(case["cluster"]))
    assert replayed.seconds == pytest.approx(CROSSING_S, 0.01)


def test_a_small_sample_has_the_bytes_of_a_low_rank_strategy(cli):
    Path("wide.py").write_text(
        "from torch import nn\n"
        "def model():\n"
        "    return nn.Sequential(*(nn.Linear(1024, 4096, bias=False) for _ in range(100)))\n"
    )
    strategies = "--strategy powersgd:rank=4 --strategy fp16 --no-baseline"
    result = cli(f"run --model wide.py:model --sample 0.0003 {strategies} --iters 1 --warmup 1")
    low_rank, half = result.cases
    assert low_rank["payload_bytes"] == pytest.approx(100 * 5120 * 4 * 4, 0.02)
    assert (half["payload_bytes"], half["warning"]) == (pytest.approx(100 * 2**23, 0.01), None)
    assert "corrected" in result.stdout
    largest = max(call[1] for call in low_rank["trace"]["calls"])
    assert largest < low_rank["payload_bytes"]


def test_a_cluster_that_cannot_be_meant_is_refused(cli):
    assert "--ranks-per-host" in cli("run --host-link 1gbit", status=2).stderr
    assert "aggbench predict" in cli("run --sample 0.1 --stragglers 5%", status=2).stderr
