"""`training.record` on real process groups, against figures that are worked out here."""

import json
import time
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import aggbench
from aggbench.analysis import reader, recordings, results
from aggbench.analysis.rows import Row
from aggbench.backend import emulation
from aggbench.backend.meter import Meter
from aggbench.errors import InputError
from aggbench.training import AggregatingOptimizer, attach, record
from aggbench.training.recording.clock import Clock
from aggbench.training.recording.history import History, Window
from aggbench.training.recording.sketch import WIDTH, Sketch

pytestmark = pytest.mark.timeout(120)

ELEMENTS = 64 * 32 + 32 + 32 * 4 + 4
WAYS = {
    "explicit": "topk:ratio=0.1",
    "hook": "qsgd:bits=4",
    "wrapper": "diloco:period=4,inner=(randomk:ratio=0.5)",
    "gossip": "gossip",
    "stock": None,
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.Dropout(0.1), nn.Linear(32, 4))


def train(rank, way, spec, path, steps=14, group=None, **options):
    """The weights at the end, and the state of the random number generator."""
    model, aggregate = network(), None
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    strategy = spec and aggbench.create(spec, group=group)
    if way in ("hook", "stock", "foreign"):
        model = DistributedDataParallel(model, process_group=group)
    if way == "hook":
        attach(model, strategy, bucket_mb=0.001)
    elif way == "foreign":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif way == "explicit":
        aggregate = strategy.agg_grad(by_layer=True)
    elif way != "stock":
        optimizer = AggregatingOptimizer(optimizer, model, strategy)
    torch.manual_seed(rank)
    with record(path, model, optimizer, **options) if path else nullcontext() as recorder:
        for _ in range(steps if group != dist.GroupMember.NON_GROUP_MEMBER else 0):
            optimizer.zero_grad()
            (loss := model(torch.randn(8, 64)).square().mean()).backward()
            if aggregate:
                aggregate(model)
            optimizer.step()
            if recorder:
                recorder.add_loss(loss)
    return [*(p.detach() for p in model.parameters()), torch.get_rng_state()]


def case_of(path):
    (case,) = reader.read(Path(path))["cases"]
    return case


def with_and_without(rank, folder):
    for way, spec in WAYS.items():
        recorded = train(rank, way, spec, folder / f"{way}.json", error_every=2)
        assert all(map(torch.equal, recorded, train(rank, way, spec, None))), way
    train(rank, "foreign", None, folder / "foreign.json")
    train(rank, "hook", "allreduce", folder / "exact.json", error_every=1)


@pytest.mark.parametrize("backend", ["shm", "stock"])
def test_every_way_is_measured_and_trains_to_the_same_bits(ranks, tmp_path, backend):
    ranks(3, with_and_without, tmp_path, backend=backend)
    cases = {path.stem: case_of(path) for path in tmp_path.iterdir()}
    whole = 4 * ELEMENTS * 2 * 2 / 3
    # Neither the samples' traffic is in them, nor the first steps' broadcasts.
    assert cases["stock"]["wire_bytes"] == cases["exact"]["wire_bytes"] == pytest.approx(whole)
    assert cases["foreign"]["wire_bytes"] == pytest.approx(whole / 2)
    assert cases["gossip"]["wire_bytes"] == 2 * 4 * ELEMENTS
    assert cases["wrapper"]["wire_bytes"] == pytest.approx(whole / 8, rel=0.05)
    assert (cases["wrapper"]["period"], cases["wrapper"]["target"]) == (4, "weights")
    assert cases["stock"]["spec"] == "stock DDP"
    assert "fp16_compress_hook" in cases["foreign"]["spec"]
    assert cases["explicit"]["spec"] == "topk:ratio=0.1"
    assert cases["exact"]["relative_error"] < 1e-6 < 0.01 < cases["hook"]["relative_error"]
    for case in cases.values():
        assert (case["status"], case["recorded_steps"], case["closed"]) == ("ok", 14, True)
        assert 0 < case["waiting_s"] < case["median_s"]
        assert recordings.final_loss(Row(case)) > 0


def true_errors(rank, path):
    """Rank 2 records too, and has no part in the strategy. Rank 1 skips steps."""
    group, model = dist.new_group([0, 1]), nn.Linear(300, 200)
    optimizer, found = torch.optim.SGD(model.parameters(), 0), []
    torch.manual_seed(rank)
    with record(path, model, optimizer, error_every=1):
        aggregate = rank < 2 and aggbench.create("topk:ratio=0.2", group=group).agg_grad(True)
        for step in range(6 * (rank < 2)):
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter) ** 3
            exact = torch.cat([p.grad.flatten() for p in model.parameters()])
            dist.all_reduce(exact, group=group)
            aggregate(model, "sum")
            result = torch.cat([p.grad.flatten() for p in model.parameters()])
            found.append(float((result - exact).norm() / exact.norm()))
            if rank == 0 or step % 2:
                optimizer.step()
    return found


def test_the_sampled_error_is_the_true_one_on_a_subgroup(ranks, tmp_path):
    expected = ranks(3, true_errors, tmp_path / "run.json")[0][2:]
    history = case_of(tmp_path / "run.json")["history"][1:]
    assert [each["relative_error"] for each in history] == pytest.approx(expected, rel=0.05)
    assert all(each["residual_norm"] > 0 for each in history)


class Hoarder(aggbench.Aggregation):
    """It takes its time, and never sends what it has."""

    def _agg(self, data, op, denom=None):
        time.sleep(0.004)
        self.bucket.state_tensor("residual").add_(data.abs())
        return data


def warned(rank, path):
    logged = []
    with warnings.catch_warnings(record=True) as caught, emulation.over(None):
        warnings.simplefilter("always")
        train(rank, "wrapper", Hoarder, path, 130, error_every=4, log=logged.append, log_every=60)
    return [str(each.message) for each in caught], logged


def test_it_logs_and_says_once_that_the_residual_grows(ranks, tmp_path):
    (said, logged), others = ranks(2, warned, tmp_path / "run.json")
    assert others == ([], [])
    assert sum("residual of Hoarder keeps growing" in each for each in said) == 1
    assert len(logged) == 2
    assert logged[1]["aggbench/step_s"] > logged[1]["aggbench/waiting_s"] > 0.004


def test_a_residual_that_has_levelled_off_is_no_concern():
    def topics(norms):
        history = [{"step": i + 1, "residual_norm": norm} for i, norm in enumerate(norms)]
        return [*recordings.warnings_about(Row({"history": history, "spec": "topk"}))]

    assert topics([min(step, 10) for step in range(1, 40)]) == []
    assert topics([step**0.5 for step in range(1, 40)]) == ["residual"]


@pytest.mark.parametrize(
    ("waiting_s", "backward_passes", "saves"), [(0.1, 1, True), (0.5, 1, False), (0.5, 8, True)]
)
def test_it_says_when_no_time_is_saved(waiting_s, backward_passes, saves):
    """Of all-reduce's second, a pass of 0.9 s hides 0.6 s, and one of eight an eighth of that."""
    case = {"status": "ok", "spec": "topk", "history": [], "elements": 10**9, "dtype": "float32"}
    case |= {"median_s": 0.9 + waiting_s, "waiting_s": waiting_s, "allreduce_s": 1}
    said = recordings.warnings_about(Row(case | {"backward_passes": backward_passes}))
    assert ("saves no time" not in said.get("time", "")) == saves


def test_only_the_part_of_a_sample_that_was_waited_for_is_taken_off():
    assert Clock(torch.device("cpu")).overlap([(0, 1), (2, 4), (5, 6)], [(3, 9)]) == 2


def refused(rank, path, error_every):
    model = network()
    with pytest.raises(InputError) as caught:
        record(path, model, torch.optim.SGD(model.parameters()), error_every=error_every[rank])
    return str(caught.value)


def test_all_ranks_refuse_what_one_cannot_do(ranks, tmp_path):
    (tmp_path / "file").touch()
    for path, error_every, cause in [
        (tmp_path / "file" / "run.json", (5, 5), "Pass record another path"),
        (tmp_path, (5, 5), "is a folder"),
        (tmp_path / "run.json", (5, None), "pass the same on all"),
        (tmp_path / "run.json", (0, 0), "error_every must be"),
    ]:
        assert all(cause in each for each in ranks(2, refused, path, error_every))
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_long_run_is_small_and_its_median_covers_rare_exchanges():
    history = History()
    for step in range(50_000):
        exchanges, counted, figures = step % 5000 == 0, Meter(), Window()
        counted.operations["all_reduce", step, 1] = 1
        figures.add("step_s", 1 + 5000 * exchanges)
        figures.add("wire_bytes", 5000 * exchanges)
        history.add(figures, counted)
    summary = history.summary()
    assert len(json.dumps(summary)) < 50_000
    assert summary["history"][-1]["step"] == 50_000
    assert summary["median_s"] == pytest.approx(2, rel=0.1)


@given(st.lists(st.integers(0, 3 * WIDTH), max_size=4), st.sampled_from(["float32", "bfloat16"]))
def test_a_sketch_keeps_a_norm_however_the_tensor_is_cut(cuts, dtype):
    data = torch.randn(70 * WIDTH + 5, generator=torch.Generator().manual_seed(0))
    data = data.to(getattr(torch, dtype))
    whole, pieces = (Sketch(1, data.device) for _ in range(2))
    whole.add(data, 0)
    for start, piece in zip([0, *sorted(cuts)], data.tensor_split(sorted(cuts)), strict=True):
        pieces.add(piece, start)
    torch.testing.assert_close(whole.values, pieces.values, atol=1e-3, rtol=0)
    assert float(whole.values.norm()) == pytest.approx(float(data.float().norm()), rel=0.03)


def for_the_commands(rank, folder):
    for way in ("stock", "hook", "gossip"):
        train(rank, way, WAYS[way], folder / f"{way}.json")
    train(rank, "wrapper", WAYS["wrapper"], folder / "short.json", steps=3)


def test_compare_predict_and_report_take_recordings(ranks, tmp_path):
    from click.testing import CliRunner

    from aggbench_cli import main

    def command(*words, code=0):
        done = CliRunner().invoke(main, [str(word) for word in words])
        assert done.exit_code == code, done.output
        return " ".join(done.output.split())

    ranks(2, for_the_commands, tmp_path)
    stock, hook, gossip = (tmp_path / f"{way}.json" for way in ("stock", "hook", "gossip"))
    for path, step_s in ((stock, 0.4), (hook, 0.2), (gossip, 0.5)):
        document = json.loads(path.read_text())
        document["cases"][0] |= {"samples_s": [step_s] * 9, "median_s": step_s, "waiting_s": 0.05}
        path.write_text(results.to_json(document))
    table = command("compare", tmp_path)
    assert "qsgd:bits=4 is 2.0× faster than stock DDP" in table
    assert "gossip saves no time over stock DDP" in table
    assert "3 of the 10 steps" in table
    assert "The gate passed" in command("compare", hook, hook, "--fail-if", "median:10%")
    assert command("compare", tmp_path, "--format", "csv").startswith("file,strategy")

    run = Path(__file__).parents[1] / "analysis/files/run-1.json"
    assert "with 150 ms for the forward" in command("predict", hook, "--world-size", 8)
    assert "with 350 ms for the forward" in command("predict", run, "--step-time", stock)
    predicted = json.loads(command("predict", stock, "--link", "1mbit", "--format", "json"))
    assert predicted["predictions"][0]["comm_s"] == pytest.approx(32e-6 * ELEMENTS, rel=0.05)
    assert "--step-time FILE" in command("predict", gossip, code=2)
    assert "train for longer" in command("predict", tmp_path / "short.json", code=2)
    assert "no file of training.record" in command("predict", run, "--step-time", run, code=2)
    assert "other recordings" in command("compare", run, stock, code=2)

    command("report", tmp_path, run, "--output", page := tmp_path / "page.html")
    for words in ("2.0× faster than stock DDP", "Recorded loss against time", "Time to aggregate"):
        assert words in page.read_text()
