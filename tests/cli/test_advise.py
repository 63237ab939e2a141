import json
from pathlib import Path

import pytest

from aggbench.bench.advise import candidates
from aggbench.bench.advise.search import Cutoff

SPIRALS = f"--task {Path(__file__).parents[2]}/examples/own_task.py:spirals"

ODD = """
import time
import torch.distributed as dist
from aggbench import Aggregation

class Hangs(Aggregation):
    def _agg(self, data, op, denom=None):
        time.sleep(1000)

class Diverges(Aggregation):
    def _agg(self, data, op, denom=None):
        dist.all_reduce(data, group=self.group)
        return data * float("nan")
"""

# Each of two ranks would spend 21 evaluations of 50 batches of 0.02 s on a run.
SLOW_VALIDATION = """
import time
import torch
import aggbench

class Model(torch.nn.Linear):
    def forward(self, inputs):
        time.sleep(0 if self.training else 0.02)
        return super().forward(inputs)

def task():
    data = torch.utils.data.TensorDataset(torch.zeros(6400, 64), torch.ones(6400, 64))
    return aggbench.Task(Model(64, 64), data, data, torch.nn.functional.mse_loss, torch.optim.Adam)
"""


def advice(cli, options):
    result = cli(f"advise {SPIRALS} {options} --format json")
    found = json.loads(result.stdout)
    return found | {"rows": {row["spec"]: row for row in found["ranking"]}}, result.document


def test_it_trains_nothing_if_communication_does_not_matter(cli):
    found, saved = advice(cli, "--world-size 32 --ranks-per-host 8 --link 25gbit --step-time 400ms")
    assert (found["recommended"], found["line"], saved["cases"]) == ("allreduce", None, [])
    cli("report results")
    assert "<h1>Change nothing" in Path("report.html").read_text()


def test_a_budget_that_is_too_small_recommends_nothing(cli):
    found, saved = advice(cli, "--link 1mbit --steps 100000 --budget 20s")
    assert (found["recommended"], saved["cases"]) == (None, [])
    assert "budget was too small" in found["text"]


def test_the_evaluations_count_towards_the_budget(cli):
    Path("slow.py").write_text(SLOW_VALIDATION)
    options = "--task slow.py:task --steps 20 --link 1mbit --train-world-size 2 --budget 30s"
    result = cli(f"advise {options} --format json")
    assert result.document["cases"] == []
    assert "budget was too small" in json.loads(result.stdout)["text"]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("--model resnet18", "--step-time"),
        ("--budget soon", "150s, 10min"),
        ("--framework fsdp", "--ranks-per-host"),
        ("--strategy partition:match=typo", "typo"),
        ("--framework fsdp --ranks-per-host 4 --world-size 6", "a multiple"),
        ("--budget 0", "above 0"),
        ("--link local", "such as 1gbit"),
        ("--strategy tpok", "topk"),
    ],
)
def test_bad_input(cli, options, remedy):
    assert remedy in cli(f"advise {SPIRALS} {options}", 2).stderr
    assert not list(Path().glob("results/*"))


@pytest.mark.timeout(400)
def test_a_search_on_two_levels_with_strategies_that_fail(cli, monkeypatch):
    few = {spec: candidates._METHODS[spec] for spec in ("allreduce", "fp16", "qsgd:bits={}")}
    monkeypatch.setattr(candidates, "_METHODS", few)
    Path("odd.py").write_text(ODD)
    cluster = "--world-size 16 --ranks-per-host 4 --link 1mbit --step-time 1ms"
    own = "--strategy odd.py:Hangs --strategy odd.py:Diverges --timeout 2"
    own += " --strategy qsgd --strategy qsgd:bits=8"
    found, saved = advice(cli, f"{cluster} {own} --steps 40 --train-world-size 2")
    rows, best = found["rows"], found["rows"][found["recommended"]]
    assert [rows[f"odd.py:{name}"]["status"] for name in ("Hangs", "Diverges")] == [
        "failed",
        "diverged",
    ]
    assert "qsgd" in best["spec"]
    assert repr(best["spec"]) in found["line"]
    assert best["time_to_target_s"] == pytest.approx(best["steps"] * best["step_s"])
    assert best["time_to_target_s"] < rows["fp16"]["time_to_target_s"]
    # Each host's link carries 1.5 times the 4,482 floats, at the least.
    assert 0.215 < rows["allreduce"]["step_s"] < 0.3
    assert best["seeds"] == rows["allreduce"]["seeds"] >= rows["fp16"]["seeds"] >= 3
    assert len({case["lr"] for case in saved["cases"] if case["spec"] == "allreduce"}) > 1
    nested = [case for case in saved["cases"] if case["strategy"] == "hierarchical"]
    assert {tuple(c["aggregation"]["trace"]["hosts"]) for c in nested if c["status"] == "ok"} == {
        (0, 1)
    }
    (path,) = Path("results").glob("*.json")
    again = json.loads(cli(f"predict {path} --format json").stdout)["predictions"]
    assert again[0] == found["ranking"][0]


def test_a_run_ends_at_the_target_or_when_it_cannot_win():
    def curve(pace, steps):
        points = range(0, steps + 1, 10)
        return [{"step": s, "seconds": 0, "wire_bytes": 0, "loss": 3 - pace * s} for s in points]

    cutoff = Cutoff(target=2, most_steps=200, length=300, plain=curve(0.01, 100), plain_steps=100)
    paces = 0.01, 0.006, 0.004, 0.002
    ends = [next(s for s in range(10, 300, 10) if cutoff(curve(pace, s))) for pace in paces]
    assert ends == [100, 170, 200, 100]
