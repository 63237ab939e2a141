"""The conformance suite passes every sound strategy, and catches each kind of broken one."""

import re
from pathlib import Path
from typing import ClassVar

import pytest
import torch
import torch.distributed as dist

import aggbench
from aggbench import Aggregation, Codec
from aggbench.aggregators.registry import BUILT_IN, CLAIMS
from aggbench.bench.check.suite import FAILED, NOT_APPLICABLE, PASSED, Suite

ROOT = Path(__file__).parents[2]
VARIANTS = [
    "topk:momentum=0.9,warmup=3",
    "randomk:error_feedback=false",
    "qsgd:bits=2,error_feedback=true",
    "sign:vote=true",
    "fp16:error_feedback=true",
    "powersgd:rank=2,reuse_query=false",
    "gossip:topology=one-peer,rounds=2",
    "diloco:period=3,inner=(partition:rest=powersgd)",
    "topk:ratio=0.1,decay=0.9,then=(qsgd:bits=4)",
    "threshold:then=sign",
    "partition:matched=(localsgd:period=2),rest=gossip",
]
ON_GRADIENTS = ["a branch used", "a layer unfrozen", "sparse gradients", "accumulated gradients"]
EXAMPLES = [
    f"{ROOT}/examples/{place}"
    for place in ("median.py:Median", "outliers.py:Outliers", "delayed.py:DelayedAllReduce")
]


@pytest.fixture
def findings(pools):
    """A strategy's findings by name, on the session's groups; with `sizes`, on only those."""

    def run(spec, sizes=None):
        suite = Suite(spec, 30, pools)
        suite.sizes = sizes or suite.sizes
        return {finding.name: finding for finding in suite}

    return run


def failures(found):
    return {name: str(finding) for name, finding in found.items() if finding.status == FAILED}


@pytest.mark.parametrize("spec", [*BUILT_IN, *EXAMPLES], ids=lambda spec: spec.split("/")[-1])
def test_the_registry_and_the_examples_pass(findings, spec):
    """Built-in ones on the largest of the suite's groups, which is the hardest."""
    found = findings(spec, Suite(spec).sizes[-1:] if spec in BUILT_IN else [2])
    assert not failures(found)
    strategy = aggbench.create(spec)
    excused = [f"claim {claim}" for claim in CLAIMS if claim not in strategy.claims]
    excused += {"grads": ["module buffers"], "weights": ON_GRADIENTS, None: []}[strategy.target]
    excused += ["custom_avg"] * ("custom_avg" not in strategy.ops)
    excused += ["infinity and NaN"] * (strategy.neighbors_only or "Median" in spec)
    left_out = [name for name, finding in found.items() if finding.status != PASSED]
    assert not [name for name in left_out if not name.startswith(tuple(excused))]


@pytest.mark.parametrize("spec", VARIANTS)
def test_other_options_pass(findings, spec):
    assert not failures(findings(spec, [2]))


class Mean(Aggregation):
    def _agg(self, data, op, denom=None):
        dist.all_reduce(data, group=self.group)
        return data / dist.get_world_size(self.group)


class Silent(Aggregation):
    def _agg(self, data, op, denom=None):
        return data


class Undivided(Aggregation):
    def _agg(self, data, op, denom=None):
        dist.all_reduce(data)
        return data


class Sparse(Mean):
    """Top-k with error feedback, but for infinity and NaN."""

    def residual(self, data):
        return self.bucket.state.setdefault("residual", torch.zeros_like(data))

    def _agg(self, data, op, denom=None):
        total = self.residual(data).add_(data)
        limit = total.abs().flatten().topk(max(1, data.numel() // 8)).values[-1]
        sent = torch.where(total.abs() >= limit, total, 0)
        total -= sent
        return super()._agg(sent, op)


class Forgetful(Sparse):
    def residual(self, data):
        return torch.zeros_like(data)


class Secretive(Sparse):
    def __init__(self):
        self.kept = {}

    def residual(self, data):
        return self.kept.setdefault((self.bucket.names, data.dtype), torch.zeros_like(data))


class Reseeding(Mean):
    def _agg(self, data, op, denom=None):
        torch.manual_seed(0)
        return super()._agg(data, op)


class Leaking(Mean):
    history: ClassVar = []

    def _agg(self, data, op, denom=None):
        self.history.append(data.clone())
        return super()._agg(data, op)


class Boastful(Sparse):
    claims = frozenset({"exact", "unbiased", "tracks_mean"})


class FloatIndices(Aggregation):
    claims = frozenset({"agrees"})

    def _agg(self, data, op, denom=None):
        flat = data.flatten()
        dist.broadcast(flat, 0)
        result, index = torch.zeros_like(flat), flat.abs().argmax()
        result[int(index.to(flat.dtype).clamp(max=min(60_000, len(flat) - 1)))] = flat[index]
        return result


class FlatOnly(Mean):
    def _agg(self, data, op, denom=None):
        return super()._agg(data, op) + 0 * data.dot(data)


class Unguarded(Codec):
    def encode(self, data, state):
        return (data / data.abs().max()).half(), data.abs().max()

    def decode(self, message, like):
        return message[0].to(like.dtype) * message[1]


class Tiring(Mean):
    claims = frozenset({"exact"})
    calls = 0

    def _agg(self, data, op, denom=None):
        self.calls += 1
        return super()._agg(data, op) if self.calls < 60 else data


class Short(Sparse):
    claims = frozenset({"tracks_mean"})

    def _agg(self, data, op, denom=None):
        return 0.9 * super()._agg(data, op)


class Negated(aggbench.CompressedAggregation):
    def __init__(self):
        super().__init__(Codec(), error_feedback=False)
        self.codec.encode = lambda data, state: (data,)
        self.codec.decode = lambda message, like: -message[0]


NO_MEAN = "reaches the mean in some sense"
BROKEN = {
    Silent: {NO_MEAN},
    Undivided: {NO_MEAN},
    Forgetful: {NO_MEAN},
    Secretive: {"resumes exactly from state_dict", "infinity and NaN"},
    Tiring: {"claim exact", "resumes exactly from state_dict"},
    Short: {"claim tracks_mean"},
    Negated: {NO_MEAN},
    Reseeding: {"global random state untouched"},
    Leaking: {"no memory growth"},
    Boastful: {"claim exact", "claim unbiased"},
    FloatIndices: {"the last of 70,000 float16 elements"},
    Unguarded: {"all zeros", "a branch used on one rank, and one on none"},
}


@pytest.mark.parametrize("broken", BROKEN, ids=lambda cls: cls.__name__)
def test_broken_strategies_are_caught(findings, broken):
    failed = failures(findings(broken, [2]))
    assert BROKEN[broken] <= set(failed)
    assert broken is Boastful or BROKEN[broken] == set(failed)
    assert all(re.search(r"(?s)example: 2 ranks.*seen: .*hint: ", text) for text in failed.values())


def test_a_crash_is_shown_on_the_smallest_model_that_has_it(pools):
    suite = iter(Suite(FlatOnly, 30, pools))
    packed, by_layer = next(suite), next(suite)
    assert (packed.status, by_layer.status) == (PASSED, FAILED)
    assert by_layer.example == "2 ranks, layer grads, op avg, on float32[3, 2]"
    assert "1D tensors expected" in by_layer.detail


def test_a_strategy_without_claims_is_told_which_hold(findings):
    found = findings(Sparse, [2])
    statuses = [found[f"claim {c}"].status for c in ("exact", "unbiased", "tracks_mean", "agrees")]
    assert statuses == [NOT_APPLICABLE, NOT_APPLICABLE, PASSED, PASSED]
    assert found[NO_MEAN].status == PASSED


class Deadlocked(Mean):
    def _agg(self, data, op, denom=None):
        dist.recv(data, (dist.get_rank() + 1) % dist.get_world_size())
        return data


def test_check_from_a_users_test_catches_a_hang():
    with pytest.raises(AssertionError, match=r"(?s)FAILED +no hang.*timed out"):
        aggbench.testing.check(Deadlocked, timeout=2)


def test_check_from_a_users_test_passes(capsys):
    aggbench.testing.check(Mean)
    assert "passed          claim exact: not claimed, but it holds" in capsys.readouterr().out


def test_a_graph_of_ones_own_is_checked_at_its_size(tmp_path):
    (tmp_path / "path.txt").write_text("0 1\n1 2\n2 3\n")
    assert Suite(f"gossip:topology={tmp_path}/path.txt").sizes == [4]
    assert Suite("gossip").sizes == [2, 3, 5]


def test_an_unknown_claim_is_refused():
    with pytest.raises(ValueError, match="unknown claim 'fast'"):
        Suite(type("Fast", (Mean,), {"claims": {"fast"}}))
