import csv
import gzip
import io
import json
import re
import struct
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from aggbench import Task
from aggbench.aggregators.registry import Recipe
from aggbench.bench.train import batches, loop, optimizers
from aggbench.bench.train.cases import Case, Settings

SPIRALS = f"--task {Path(__file__).parents[2]}/examples/own_task.py:spirals"


def idx(tensor):
    return (
        struct.pack(f">{1 + tensor.dim()}I", 0x800 + tensor.dim(), *tensor.shape)
        + tensor.numpy().tobytes()
    )


@pytest.fixture
def pictures(tmp_path):
    """Three classes, each with one bright row. The training files are gzipped."""
    folder, generator = tmp_path / "pictures", torch.Generator().manual_seed(0)
    folder.mkdir()
    for split, count in (("train", 300), ("t10k", 50)):
        labels = torch.randint(3, (count,), generator=generator)
        images = torch.randint(100, (count, 8, 8), generator=generator)
        images[torch.arange(count), 3 * labels] = 255
        for name, data in (
            ("images-idx3", idx(images.byte())),
            ("labels-idx1", idx(labels.byte())),
        ):
            zipped = split == "train"
            (folder / f"{split}-{name}-ubyte{'.gz' * zipped}").write_bytes(
                gzip.compress(data) if zipped else data
            )
    return folder


def test_what_is_sent_at_the_start_is_no_part_of_a_step(cli):
    options = "--strategy sparseloco:period=[4,16] --strategy fp16 --world-size 3"
    exact, often, seldom, half = cli(f"train {SPIRALS} --steps 24 {options}").cases
    assert [case["startup_all_reduces"] for case in (exact, often, half)] == [0, 1, 0]
    assert often["aggregation"]["wire_bytes"] < exact["aggregation"]["wire_bytes"] / 20
    assert "aggregation" not in seldom


def test_strategies_train_from_the_same_start_to_a_target(cli):
    result = cli(
        f"train {SPIRALS} --steps 100 --seeds 2 --strategy topk:ratio=0.001 --strategy "
        "mine.py:Mean --strategy localsgd"
    )
    exact, other_seed, sparse, _, mean, _, local, _ = result.cases
    assert result.document["kind"] == "train"
    assert {
        "strategy",
        "options",
        "model",
        "world_size",
        "backend",
        "seed",
        "lr",
        "data_sha256",
    } <= set(exact)
    assert [point["step"] for point in exact["curve"]] == list(range(0, 101, 5))
    assert exact["curve"][0] == sparse["curve"][0] == local["curve"][0] != other_seed["curve"][0]
    assert [p["loss"] for p in mean["curve"]] == pytest.approx(
        [p["loss"] for p in exact["curve"]], rel=1e-3
    )
    assert exact["curve"][-1]["accuracy"] > 0.9
    assert exact["curve"][-1]["wire_bytes"] == pytest.approx(100 * 4 * exact["elements"], rel=0.01)
    assert local["curve"][-1]["wire_bytes"] == pytest.approx(13 * 4 * exact["elements"], rel=0.02)
    assert 0 < exact["aggregating_s"] < exact["curve"][-1]["seconds"]
    assert all(
        words in result.stdout
        for words in ("not reached", "±", "within 2%", "reached the target first")
    )
    assert max(map(len, result.stdout.splitlines())) <= 100


def test_a_slow_strategy_gets_more_steps_and_an_interrupted_comparison_resumes(cli, monkeypatch):
    def interrupt(progress, name, total):
        begun.append(name)
        if len(begun) == 4:
            raise KeyboardInterrupt

    command = f"train {SPIRALS} --steps 40 --max-steps 140 --strategy topk:ratio=0.02"
    command += " --strategy topk:ratio=0.0001,error_feedback=false"
    whole, begun = cli(command), []
    lengths = [(case["options"].get("ratio"), case["steps"]) for case in whole.cases]
    assert [steps for ratio, steps in lengths if ratio is None] == [40]
    assert [steps for ratio, steps in lengths if ratio == 0.0001] == [40, 60, 90, 135, 140]
    target = 1.02 * whole.cases[0]["curve"][-1]["loss"]
    *short, last = (case for case in whole.cases if case["options"].get("ratio") == 0.02)
    assert min(point["loss"] for case in short for point in case["curve"]) > target
    assert min(point["loss"] for point in last["curve"]) <= target or last["steps"] == 140
    assert all(case["curve"][-1]["step"] == case["steps"] for case in whole.cases)
    assert re.search(r"> 140 +> \S+ m?s +> \S+ kB +not reached", whole.stdout)
    assert "unfinished" not in whole.document

    with monkeypatch.context() as patch:
        patch.setattr("aggbench_cli.progress.Progress.begin", interrupt)
        stopped = cli(f"{command} --output again.json", status=130)
    assert "same command with --output again.json" in stopped.stderr
    saved = json.loads(Path("again.json").read_text())["cases"]
    assert "other runs or data" in cli(f"{command} --seed 1 --output again.json", status=2).stderr
    cli(f"{command} --output again.json")
    resumed = json.loads(Path("again.json").read_text())["cases"]
    assert all(old.items() <= new.items() for old, new in zip(saved, resumed[:3], strict=True))
    assert [c["curve"][-1]["loss"] for c in resumed] == [
        c["curve"][-1]["loss"] for c in whole.cases
    ]
    assert "exists: add --force" in cli(f"{command} --output again.json", status=2).stderr


DICTS = """
import torch
import aggbench


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return super().forward(x)[:, 0]


def task():
    samples = [{"x": x, "labels": x.sum()} for x in torch.randn(256, 4)]
    loss = lambda output, batch: torch.nn.functional.mse_loss(output, batch["labels"])
    sgd = lambda parameters: torch.optim.SGD(parameters, 0.1)
    return aggbench.Task(Line(4, 1), samples, samples[:32], loss, sgd, 20, 8)
"""


def test_dicts_accumulation_and_bfloat16(cli):
    Path("dicts.py").write_text(DICTS)
    (plain,), (accumulated,), (narrow,) = (
        cli(f"train --task dicts.py:task --strategy allreduce {options}").cases
        for options in ("", "--batch-size 2 --accumulation-steps 4", "--dtype bf16 --skew")
    )
    losses = [point["loss"] for point in plain["curve"]]
    assert [point["loss"] for point in accumulated["curve"]] == pytest.approx(losses, rel=1e-3)
    assert accumulated["curve"][-1]["wire_bytes"] == plain["curve"][-1]["wire_bytes"]
    assert narrow["dtype"] == "bfloat16"
    assert narrow["curve"][-1]["loss"] < losses[0] / 10
    assert plain["curve"][-1]["wire_bytes"] - narrow["curve"][-1]["wire_bytes"] == 20 * 5 * 2


def test_divergence_and_failure_are_recorded_and_the_best_rate_is_shown(cli, pictures):
    result = cli(
        f"train --task images --data {pictures} --steps 20 --batch-size 8 --lr 1e5 --lr 0.03 "
        "--strategy mine.py:Raises --world-size 3",
        status=1,
    )
    assert [case["status"] for case in result.cases] == ["diverged", "ok", "failed", "failed"]
    assert result.cases[1]["curve"][-1]["accuracy"] > 0.9
    assert "Diverged: allreduce (lr 100000" in result.stdout
    assert (
        next(line for line in result.stdout.splitlines() if line.startswith("allreduce")).split()[1]
        == "0.03"
    )


def test_the_text_task_with_a_target_of_ones_own(cli):
    result = cli("train --data mine.py --steps 3", status=2)
    assert "at least 4,096" in result.stderr
    Path("story.txt").write_text("All work and no play. " * 300)
    result = cli(
        "train --data story.txt --steps 6 --batch-size 2 --skew --strategy gossip --no-baseline "
        "--target-loss 5 --format csv"
    )
    (row,) = csv.DictReader(io.StringIO(result.stdout))
    curve = result.cases[0]["curve"][::-1]
    for key in ("step", "seconds", "wire_bytes"):
        expected = np.interp(5, [p["loss"] for p in curve], [p[key] for p in curve])
        assert 0 < float(row[f"{key}_to_target"]) == pytest.approx(expected)


@pytest.mark.parametrize("skew", [False, True])
def test_shards_split_the_data_and_skew_splits_the_labels(ranks, skew):
    data = [(torch.zeros(1), index % 3) for index in range(30)]
    shards = ranks(3, lambda rank: torch.tensor(next(batches.stream(data, 10, 0, skew))))
    assert torch.cat(shards).sort().values.tolist() == list(range(30))
    assert all(len((shard % 3).unique()) == 1 for shard in shards) == skew


DAMAGE = {
    "missing": (lambda path: path.unlink(), "has no file like train-images-idx3-ubyte"),
    "cut": (lambda path: path.write_bytes(path.read_bytes()[:500]), "is damaged"),
    "short": (
        lambda path: path.write_bytes(gzip.decompress(path.read_bytes())[:-1]),
        "bytes that its header gives",
    ),
    "a web page": (lambda path: path.write_text("<html>" * 9), "its header is wrong"),
    "too few": (lambda path: path.write_bytes(idx(torch.ones(2, 8, 8).byte())), "2 images and"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_data_is_refused_before_any_process_starts(cli, pictures, monkeypatch, damage):
    monkeypatch.setattr("aggbench.bench.site.Pool", None)
    corrupt, message = DAMAGE[damage]
    corrupt(pictures / "train-images-idx3-ubyte.gz")
    assert message in cli(f"train --task images --data {pictures}", status=2).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--task images", "needs --data"),
        ("--task imgaes", "Did you mean 'images'"),
        ("--data lost.txt", "cannot read lost.txt"),
        ("--task mine.py:bare", "return an aggbench.Task"),
        ("--task mine.py:nan_task", "loss of mine.py:nan_task is not finite"),
        ("--task mine.py:loader_task", "pass its dataset"),
        ("--task mine.py", "say which function"),
        ("--steps 9 --max-steps 8", "at least the 9 of --steps"),
        ("--lora-rank 4", "is for --task hf:NAME"),
        ("--lr 0", "must be a number above 0"),
        ("--steps 1000000001", "1<=x<=1000000000"),
        ("--seeds 1000 --lr 1 --lr 2 --lr 3", "15,000 cases"),
        ("--target-loss nan", "not nan"),
        ("--strategy topk:ratio=2", "ratio must be"),
    ],
)
def test_bad_options(cli, monkeypatch, options, message):
    monkeypatch.setattr("aggbench.bench.site.Pool", None)
    assert message in cli(f"train {options}", status=2).stderr


def test_a_task_that_does_not_fit_is_refused_with_the_estimate(cli, monkeypatch):
    monkeypatch.setattr("aggbench.bench.site.Pool", None)
    monkeypatch.setattr("aggbench.bench.capacity.memory_limit_bytes", lambda: 4 * 10**8)
    assert "on 2 ranks needs about 406 MB of memory, and 400 MB" in cli("train", status=2).stderr


def test_a_task_with_lazy_layers_padding_and_numpy_s_generator(cli):
    first, second = cli("train --task mine.py:task --strategy allreduce --seeds 2").cases
    assert first["curve"][-1]["accuracy"] > 0.9
    assert first["data_sha256"] != second["data_sha256"]
    (case,) = cli("train --task mine.py:unseeded_task --strategy allreduce", status=1).cases
    assert "differs by rank" in case["error"]


def test_momentum_is_applied_once_under_hierarchical(ranks):
    def work(rank, spec):
        model = torch.nn.Linear(2, 2)
        task = Task(model, [], [], torch.dist, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9))
        case = Case(Recipe.of(spec), "grads", 2, "shm", 0.1, 0, Settings(), {"lr": 0.1})
        return loop._optimizer(task, model, case).param_groups[0]["momentum"]

    spec = "hierarchical:between=(topk:momentum=0.9),ranks_per_host="
    assert (ranks(2, work, f"{spec}1"), ranks(2, work, f"{spec}2")) == ([0, 0], [0.9, 0.9])


def test_demo_gets_plain_sgd_or_adam_without_moments_and_a_rate_for_signs():
    def built(spec, make):
        model, strategy = torch.nn.Linear(2, 2), Recipe.of(spec).build()
        task = Task(model, [], [], torch.dist, make)
        return optimizers.build(task, model, strategy, 2), optimizers.default_lr(
            task, strategy, 0.1
        )

    adam = partial(torch.optim.AdamW, lr=0.1, weight_decay=0.3)
    plain, lr = built("demo", adam)
    assert (type(plain), lr) == (torch.optim.SGD, 0.1)
    assert [plain.param_groups[0][key] for key in ("lr", "momentum", "weight_decay")] == [
        0.2,
        0,
        0.3,
    ]
    assert built("demo", partial(torch.optim.SGD, lr=0.1, momentum=0.9))[1] == 1e-3
    mixed = "partition:match=bias,rest=demo"
    groups = built(mixed, adam)[0].param_groups
    assert [(g["params"][0].dim(), g["betas"]) for g in groups] == [(2, (0, 0)), (1, (0.9, 0.999))]
    plain, lr = built(mixed, partial(torch.optim.SGD, lr=0.1, momentum=0.9))
    assert [(g["lr"], g["momentum"]) for g in plain.param_groups] == [(0.002, 0), (0.2, 0.9)]
    assert lr == 0.1
    with pytest.raises(ValueError, match="RMSprop cannot stand in"):
        built(mixed, torch.optim.RMSprop)


def test_a_billion_steps_start_at_once(cli, monkeypatch):
    def interrupt(progress, text):
        raise KeyboardInterrupt(notes.append(text))

    notes = []
    monkeypatch.setattr("aggbench_cli.progress.Progress.note", interrupt)
    cli("train --task mine.py:task --strategy allreduce --steps 1000000000 --timeout 10", 130)
    assert " of 1000000000" in notes[0]


def test_a_warm_up_that_outlasts_the_run_is_warned_of(cli):
    result = cli("train --task mine.py:task --strategy topk:warmup=1000000000 --no-baseline")
    assert "Warning: topk:warmup=1000000000 takes 1,000,000,001 steps" in result.stderr


def test_the_trace_of_a_training_run_has_its_bytes(cli):
    specs = "topk:ratio=0.1", "localsgd:period=4", "diloco:period=4,fragments=2,delay=1"
    options = " ".join(f"--strategy {spec}" for spec in specs)
    result = cli(f"train {SPIRALS} {options} --steps 40 --world-size 3 --target-loss 10")
    (path,) = Path("results").glob("*.json")
    found = json.loads(cli(f"predict {path} --link 8kbit --transport ring --format json").stdout)
    step_s = {each["spec"]: each["step_s"] for each in found["predictions"]}
    curves = {case["spec"]: case["curve"] for case in result.cases}
    sent = {spec: (c[20]["wire_bytes"] - c[10]["wire_bytes"]) / 20 for spec, c in curves.items()}
    assert step_s == pytest.approx({spec: size / 1000 for spec, size in sent.items()}, rel=0.02)
