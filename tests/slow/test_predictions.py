"""Predictions from real runs of strategies whose traffic is easy to miscount."""

import json

import pytest

from tests import odd_strategies
from tests.cli.conftest import cli  # noqa: F401

SIZE = 2**16
CROSSING_S = 8 * SIZE / 20e6
#: How often the tensor crosses the busiest link in a row, on two hosts of two ranks.
CROSSINGS = {
    "TwoLevel": 2,
    "BroadcastsInTurn": 4,
    "ParameterServer": 4,
    "Polling": 1.5,
    "WaitsInTheNextCall": 1.5,
    "SometimesDense": 0.1 * 1.5 + 0.9 * 3 * 0.02,
    "Zeros": 0,
}
HIERARCHICAL = "hierarchical:between=(qsgd:bits=4)"


def test_odd_strategies_on_their_own_cluster_and_on_a_larger_one(cli):  # noqa: F811
    def predicted(options):
        found = json.loads(cli(f"predict odd.json --link 20mbit {options} --format json").stdout)
        return {each["spec"].rpartition(".py:")[2]: each for each in found["predictions"]} | found

    specs = [f"{odd_strategies.__file__}:{name}" for name in (*CROSSINGS, "OwnGloo")]
    strategies = " ".join(f"--strategy '{spec}'" for spec in (HIERARCHICAL, *specs))
    cluster = "--world-size 4 --ranks-per-host 2 --link 20mbit --transport ring"
    cli(f"run {strategies} --size {SIZE} {cluster} --warmup 1 --iters 2 --output odd.json")

    own = predicted("--ranks-per-host 2")
    for name, crossings in CROSSINGS.items():
        assert own[name]["comm_s"] == pytest.approx(crossings * CROSSING_S, rel=0.02, abs=1e-4)
    assert not own["Zeros"]["candidate"]
    assert "OwnGloo" not in own
    assert "some traffic was not seen" in str(own["warnings"])

    larger = predicted("--world-size 32 --ranks-per-host 4")
    around = 2 * 7 / 8 * SIZE
    assert larger["TwoLevel"]["wire_bytes"] == pytest.approx(4 * around, rel=0.01)
    assert larger[HIERARCHICAL]["wire_bytes"] == pytest.approx(around / 8, rel=0.1)
    for name in ("BroadcastsInTurn", "ParameterServer"):
        assert name not in larger
        assert f"{name} on 32 ranks" in str(larger["warnings"])
