"""`probe --output`, on an emulated cluster whose links are known."""

import json
from pathlib import Path

from aggbench.bench.probe import KINDS
from aggbench.network import Cluster, Layout, call_cost
from tests.cli.conftest import cli  # noqa: F401


def test_a_probe_saves_each_collective_at_each_level(cli):  # noqa: F811
    cluster = "--world-size 4 --ranks-per-host 2 --link 400kbit,1ms --host-link 400kbit"
    found = json.loads(cli(f"probe {cluster} --output new/net.json --format json").stdout)
    assert (found["hosts"], found["ranks_per_host"], found["emulated"]) == (2, 2, True)
    probed = Cluster.parse(network="new/net.json")
    for level in (1, 2):
        assert {c.kind for c in probed.curves if c.layout.hosts == level} == {*KINDS}
    assert Layout(2, 2, 1) in {c.layout for c in probed.curves if c.kind == "all_reduce"}
    true = Cluster.parse("400kbit,1ms", 2, "400kbit")
    for curve in probed.curves:
        least = call_cost(true, curve.kind, curve.payload_bytes[-1], curve.layout)
        assert curve.seconds[-1] > 0.99 * least.seconds


def test_a_probe_refuses_an_output_before_it_measures(cli):  # noqa: F811
    Path("taken").write_text("kept")
    assert "--force" in cli("probe --output taken", status=2).stderr
    assert "cannot write" in cli("probe --output taken/net.json", status=2).stderr
    assert Path("taken").read_text() == "kept"
