"""The conformance suite catches each kind of fault. `tests/slow/` has the long part."""

import re

import pytest
import torch.distributed as dist
from click.testing import CliRunner

import aggbench
from aggbench.bench.check import names
from aggbench.bench.check.findings import FAILED, NOT_APPLICABLE, NOT_RUN, PASSED
from aggbench.bench.check.suite import Suite
from aggbench_cli import main
from tests import zoo
from tests.zoo import findings


class Plain(aggbench.Aggregation):
    def _agg(self, data, op, denom=None):
        dist.all_reduce(data)
        return data / dist.get_world_size()


@pytest.mark.parametrize("name", [name for name, each in zoo.WRONG.items() if not each.is_slow])
def test_a_wrong_strategy_fails_the_property_that_names_its_fault(pools, name):
    fault = zoo.WRONG[name]
    report = zoo.report_on(fault, pools)
    assert re.match(f"FAILED .*{fault.words}", report), report


def test_a_strategy_without_claims_passes_and_is_told_which_hold(pools):
    found = findings(zoo.Sparse, pools, world_size=2)
    statuses = [found[f"claim {c}"].status for c in ("exact", "unbiased", "tracks_mean", "agrees")]
    assert statuses == [NOT_APPLICABLE, NOT_APPLICABLE, PASSED, PASSED]
    assert not [str(each) for each in found.values() if each.status in (FAILED, NOT_RUN)]
    assert {found[n].status for n in (zoo.NO_MEAN, zoo.SUBGROUP, zoo.ATTACH, zoo.WRAPPER)} == {
        PASSED
    }
    assert "world size of at least 4" in found[zoo.HOSTS].detail


@pytest.mark.parametrize(
    ("spec", "name", "reason"),
    [
        ("localsgd", zoo.ATTACH, "DDP needs the same gradients on all ranks in every step"),
        (zoo.OnTheWholeModel, zoo.ATTACH, "_agg_gradients_by_model would never run"),
        (Plain, zoo.SUBGROUP, "it uses the default group throughout"),
        (Plain, zoo.OPS, "it ignores op, so every op gives avg"),
        (zoo.WholeWorldOnly, zoo.SUBGROUP, "it refuses: WholeWorldOnly needs all ranks"),
    ],
)
def test_what_is_refused_by_design_is_not_applicable(pools, spec, name, reason):
    finding = findings(spec, pools, name)[name]
    assert finding.status == NOT_APPLICABLE
    assert reason in finding.detail


def test_an_error_that_speaks_of_a_timeout_is_no_hang(pools):
    class Raises(zoo.ExactMean):
        def _agg(self, data, op, denom=None):
            if not data.any():
                raise TimeoutError("timed out on different collectives")
            return super()._agg(data, op)

    found = findings(Raises, pools, "all zeros|a bfloat16", world_size=2)
    assert found["all zeros"].hint.startswith("Guard each division")
    assert found["a bfloat16 model"].status == found["no hang"].status == PASSED


def test_a_hang_is_caught_from_a_users_test():
    class Deadlocked(zoo.Mean):
        def _agg(self, data, op, denom=None):
            dist.recv(data, (dist.get_rank() + 1) % dist.get_world_size())
            return data

    with pytest.raises(AssertionError, match=r"(?s)FAILED +no hang.*example: 3 ranks.*timed out"):
        aggbench.testing.check(Deadlocked, world_size=3, timeout=2)


@pytest.mark.parametrize(
    "pattern",
    [
        "embed|norm|bias",
        r"^blocks\.(1[0-2]|2\d)\.attn\.[qk]_proj",
        r"\.lora_[AB]\.",
        r"(?i)LayerNorm\.(?:weight|bias)$",
        r"^head\.weight$",
        r"^(?!.*embed)",
        "weight|bias|norm",
    ],
)
def test_a_partition_keeps_its_pattern_and_each_part_gets_the_first_parameter(pattern):
    strategy = aggbench.PartitionAggregation(pattern)
    namings = names.namings(strategy)
    assert {bool(re.search(pattern, naming["a"])) for naming in namings} == {True, False}
    assert all(len({*naming.values()}) == len(names.USUAL_NAMES) for naming in namings)
    assert not names.unreached(strategy)


def test_nested_partitions_are_all_reached_or_reported():
    nested = aggbench.create("partition:match=embed,rest=(partition:match=lora)")
    firsts = [naming["a"] for naming in names.namings(nested)]
    assert sorted(("embed" in n, "lora" in n) for n in firsts) == [(0, 0), (0, 1), (1, 0)]
    shadowed = aggbench.create("partition:match=norm,rest=(partition:match=layernorm)")
    assert names.unreached(shadowed) == ["matched of the partition with match=layernorm"]


def test_the_world_sizes_suit_the_strategy(tmp_path):
    (tmp_path / "path.txt").write_text("0 1\n1 2\n2 3\n")
    path = f"gossip:topology={tmp_path}/path.txt"
    assert Suite(path).sizes == [4]
    assert Suite("gossip").sizes == [2, 3, 4, 5]
    assert Suite(zoo.EvenSizesOnly).sizes == [2, 4]
    assert Suite("topk", world_size=[6, 2, 6]).sizes == [2, 6]
    with pytest.raises(ValueError, match="no rank 3 among 3"):
        Suite(path, world_size=3)


@pytest.mark.parametrize("size", [1, 0, -2, 10**9, 2.5, "4", True, [], [2, 33]])
def test_an_absurd_world_size_starts_no_rank(monkeypatch, size):
    monkeypatch.delattr("aggbench.bench.check.ranks.Pool")
    with pytest.raises(ValueError, match="world_size"):
        aggbench.testing.check("allreduce", world_size=size)
    if size != "4":
        result = CliRunner().invoke(main, ["check", "--strategy=topk", f"--world-size={size}"])
        assert result.exit_code == 2
        assert "--world-size" in result.output


def test_an_unknown_claim_is_refused():
    with pytest.raises(ValueError, match="unknown claim 'fast'"):
        Suite(type("Fast", (zoo.Mean,), {"claims": {"fast"}}))
