import pickle
from importlib.metadata import EntryPoint

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aggbench
from aggbench import specs
from aggbench.aggregators import registry
from aggbench.errors import InputError

MINE = """
import aggbench
class Scaled(aggbench.Aggregation):
    def __init__(self, factor, label="x"):
        self.factor, self.label = factor, label
class Halved(aggbench.Codec):
    def __init__(self, bits=16):
        self.bits = bits
class Unrelated: ...
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "my dir").mkdir()
    (tmp_path / "my dir/mine.py").write_text(MINE)
    (tmp_path / "broken.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_registered", {})
    return "my dir/mine.py"


@pytest.mark.parametrize(
    ("spec", "cls"),
    [
        ("TopK", aggbench.SparsifiedAggregation),
        (" top-k : Ratio = 1e-2 ", aggbench.SparsifiedAggregation),
        ("sparsified", aggbench.SparsifiedAggregation),
        ("all_reduce:divide-before=True", aggbench.AllReduceAggregation),
        ("decentralized:topology=One_Peer", aggbench.DecentralizedAggregation),
        ("aggbench:PowerAggregation:rank=3", aggbench.PowerAggregation),
    ],
)
def test_spellings(spec, cls):
    assert type(aggbench.create(spec)) is cls


def test_nested_specs():
    strategy = aggbench.create("diloco:inner=(qsgd:bits=4,error_feedback=true),period=5")
    assert (strategy.period, strategy.inner.codec.bits, strategy.inner.error_feedback) == (
        5,
        4,
        True,
    )


def test_classes_from_files(mine):
    strategy = aggbench.create(f"{mine}:Scaled:factor=2.5,label=(a,b)")
    assert (strategy.factor, strategy.label) == (2.5, "a,b")
    wrapped = aggbench.create(f"{mine}:Halved:bits=8,error_feedback=false")
    assert (wrapped.codec.bits, wrapped.error_feedback) == (8, False)
    recipe = registry.Recipe.of(f"{mine}:Scaled:factor=1")
    assert pickle.loads(pickle.dumps(recipe)) == recipe


def test_register_and_entry_points(mine, monkeypatch):
    @aggbench.register("my-mean")
    class Mean(aggbench.Aggregation):
        pass

    points = [EntryPoint("plugged", "aggbench:PowerAggregation", "aggbench.strategies")]
    monkeypatch.setattr(registry, "entry_points", lambda group: points)
    assert type(aggbench.create("My_Mean")) is Mean
    assert aggbench.create("plugged:rank=2").codec.rank == 2
    assert registry.names()[-2:] == ["my-mean", "plugged"]
    with pytest.raises(InputError, match="taken by topk"):
        aggbench.register("Top-K")(Mean)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("tpok", "Did you mean 'topk'"),
        ("topk:ration=0.1", "Did you mean 'ratio'"),
        ("topk:ratio=2", "ratio must be a number above 0 and at most 1, not 2"),
        ("topk:ratio=nan", "ratio must be"),
        ("topk:ratio", "options are key=value"),
        ("topk:0.1", "options are key=value"),
        ("topk:ratio=0.1,Ratio=0.2", "twice"),
        ("topk:error_feedback=no", "must be true or false"),
        ("topk:momentum=0.9,error_feedback=false", "leave error_feedback on"),
        ("qsgd:bits=3", "2, 4 or 8"),
        ("powersgd:rank=0", "at least 1"),
        ("gossip:topology=rnig", "Did you mean 'ring'"),
        ("localsgd:period=1.5", "whole number"),
        ("diloco:inner=(qsgd:bits=4", "lacks a closing"),
        ("diloco:inner=gossip", "inner must aggregate gradients"),
        ("choco:codec=allreduce", "not a compressor"),
        ("", "names no strategy"),
        ("lost.py:Mean", "there is no file lost.py"),
        ("broken.py:Mean", "cannot import broken.py: ZeroDivisionError"),
        ("no.such.module:Mean", "cannot import no.such.module"),
        ("{}", "say which class"),
        ("{}:Scald", "Did you mean 'Scaled'"),
        ("{}:Scaled", "needs the option factor"),
        ("{}:Unrelated", "must be a subclass"),
    ],
)
def test_bad_specs(mine, spec, message):
    with pytest.raises(InputError, match=message):
        aggbench.create(spec.format(mine))


def test_sweeps():
    assert specs.expand("diloco:period=[2,4],inner=(qsgd:bits=[4,8])") == [
        f"diloco:period={period},inner=(qsgd:bits={bits})" for period in (2, 4) for bits in (4, 8)
    ]
    assert specs.expand("choco:codec=[sign,(topk:ratio=0.1)]")[1] == "choco:codec=(topk:ratio=0.1)"


@given(
    name=st.sampled_from(list(registry.BUILT_IN)),
    words=st.lists(
        st.sampled_from(
            [
                *"=,()[]:",
                "0",
                "-1",
                "inf",
                "none",
                "true",
                "é",
                "ratio",
                "bits",
                "inner",
                "codec",
                "period",
                "topology",
                "rank",
                "vote",
                "=",
                "sign",
            ]
        )
    ),
)
def test_any_spec_gives_a_strategy_or_a_clear_error(name, words):
    try:
        made = [aggbench.create(spec) for spec in specs.expand(f"{name}:{''.join(words)}")]
    except InputError:
        return
    assert all(isinstance(strategy, aggbench.Aggregation) for strategy in made)
