"""The conformance suite on the whole registry, the examples, and the long part of the zoo."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

import aggbench
from aggbench import torch_private
from aggbench.aggregators import schedule
from aggbench.aggregators.registry import BUILT_IN, CLAIMS
from aggbench.bench.check.findings import FAILED, NOT_RUN, PASSED
from aggbench_cli import main
from tests import zoo
from tests.zoo import findings

ROOT = Path(__file__).parents[2]
VARIANTS = [
    "topk:momentum=0.9,warmup=3",
    "randomk:error_feedback=false",
    "qsgd:bits=2,error_feedback=true",
    "sign:vote=true",
    "gossip:topology=one-peer,rounds=2",
    "topk:ratio=0.1,decay=0.9,then=(qsgd:bits=4)",
    "diloco:period=4,fragments=2,delay=1,alpha=0.5,inner=codebook",
    "hadamard:then=(blocktopk:k=8,block=64)",
    "partition:matched=(localsgd:period=2),rest=gossip",
]
ON_GRADIENTS = ["a branch used", "a layer unfrozen", "sparse gradients", "accumulated gradients"]
EXAMPLES = [
    f"{ROOT}/examples/{place}"
    for place in ("median.py:Median", "outliers.py:Outliers", "delayed.py:DelayedAllReduce")
]


def failures(found):
    return "\n".join(str(each) for each in found.values() if each.status in (FAILED, NOT_RUN))


@pytest.mark.parametrize("spec", [*BUILT_IN, *EXAMPLES], ids=lambda spec: spec.split("/")[-1])
def test_the_registry_and_the_examples_pass(pools, spec):
    """Three ranks are the hardest, but a ring has strangers only from four."""
    spec += ":period=2" * spec.endswith("loco")  # The calls between exchanges only take time.
    strategy = aggbench.create(spec)
    # Their exchanges are those of others, which run on three.
    is_twin = spec.endswith(("bf16", "eden", "threshold", "partition", "Outliers"))
    found = findings(spec, pools, world_size=2 if is_twin else 3 + strategy.neighbors_only)
    found[zoo.HOSTS] = findings(spec, pools, zoo.HOSTS)[zoo.HOSTS]
    assert not failures(found)
    excused = [f"claim {claim}" for claim in CLAIMS if claim not in strategy.claims]
    excused += {"grads": ["module buffers"], "weights": ON_GRADIENTS, None: []}[strategy.target]
    excused += ["custom_avg"] * ("custom_avg" not in strategy.ops)
    excused += ["infinity and NaN"] * (strategy.neighbors_only or "Median" in spec)
    excused += [zoo.ATTACH] * (not schedule.is_synchronous(strategy))
    left_out = [name for name, finding in found.items() if finding.status != PASSED]
    assert not [name for name in left_out if not name.startswith(tuple(excused))]


@pytest.mark.parametrize("spec", VARIANTS)
def test_other_options_pass(pools, spec):
    assert not failures(findings(spec, pools, world_size=2))


@pytest.mark.parametrize("between", ["(diloco:period=2,inner=powersgd)"])
def test_strategies_pass_between_two_hosts(pools, between):
    assert not failures(findings(f"hierarchical:between={between}", pools))


@pytest.mark.parametrize("name", zoo.RIGHT)
def test_an_unusual_strategy_passes(pools, name):
    cls, size = zoo.RIGHT[name]
    assert not failures(findings(cls, pools, world_size=size))


@pytest.mark.parametrize("name", [name for name, each in zoo.WRONG.items() if each.is_slow])
def test_a_wrong_strategy_fails_the_property_that_names_its_fault(pools, name):
    fault = zoo.WRONG[name]
    report = zoo.report_on(fault, pools)
    assert re.match(f"FAILED .*{fault.words}", report), report


def test_ranks_that_never_come_together_fail_the_claim_that_they_do(pools):
    found = findings("diloco:period=1,alpha=1", pools, "claim agrees_eventually", world_size=2)
    assert "1 times as far apart" in found["claim agrees_eventually"].detail


def test_the_groups_that_a_strategy_makes_do_not_stay_in_a_lent_pool(pools):
    def count(rank):
        return len(torch_private.all_groups())

    before = pools(4).run(count)
    assert findings(zoo.Hierarchical, pools, zoo.HOSTS)[zoo.HOSTS].status == PASSED
    assert max(pools(4).run(count)) <= max(before)


def test_the_command_fails_only_the_subgroup_for_a_division_by_the_worlds_size():
    spec = "tests.zoo:DividesByTheWorld"
    result = CliRunner().invoke(main, ["check", "--strategy", spec, "--world-size", "2"])
    lines = result.stdout.splitlines()
    assert (result.exit_code, lines[0]) == (1, f"Checking {spec} on 2 ranks")
    assert [line for line in lines if line.startswith("FAILED")] == ["FAILED          a subgroup"]
    assert max(map(len, lines)) <= 100
