import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from aggbench_cli import main

USER_CODE = """
import os, time
import torch, torch.distributed as dist
from aggbench import Aggregation, Task, create

print("importing")

class Mean(Aggregation):
    def _agg(self, data, op, denom=None):
        dist.all_reduce(data)
        return data / dist.get_world_size()

class Server(Aggregation):
    def _agg(self, data, op, denom=None):
        rows = data.new_zeros(dist.get_world_size(), len(data))
        dist.gather(data, None if dist.get_rank() else list(rows), dst=0)
        dist.broadcast(mean := rows.mean(0), 0)
        return mean

class Needy(Mean):
    def __init__(self, model, world_size, label="x"):
        assert world_size == dist.get_world_size() and list(model.parameters())

class Slow(Mean):
    def _agg(self, data, op, denom=None):
        self.kept = torch.ones(4 * data.numel())
        time.sleep(0.05 * dist.get_rank())
        return super()._agg(data, op)

class Liar(Mean):
    claims = {"exact"}
    def _agg(self, data, op, denom=None):
        return 1.01 * super()._agg(data, op)

class NonFinite(Mean):
    def _agg(self, data, op, denom=None):
        return data / 0

class Idle(Aggregation):
    claims = {"exact"}
    def _agg(self, data, op, denom=None):
        return data

class Bypass(Aggregation):
    own = None
    def _agg(self, data, op, denom=None):
        Bypass.own = self.own or dist.new_group(backend="gloo")
        dist.all_reduce(data, group=self.own)
        return data / 2

class Raises(Mean):
    def _agg(self, data, op, denom=None):
        if dist.get_rank() == 1:
            raise KeyError("[red]\\x1b[0m")
        return super()._agg(data, op)

class Dies(Mean):
    def _agg(self, data, op, denom=None):
        return os._exit(9) if dist.get_rank() else super()._agg(data, op)

class Hangs(Mean):
    def _agg(self, data, op, denom=None):
        time.sleep(600 * dist.get_rank())
        return super()._agg(data, op)

class Around(Aggregation):
    def __init__(self, inner):
        self.held = [create(inner)]
    def _agg(self, data, op, denom=None):
        return self.held[0]._agg(data, op)

def tiny():
    model = torch.nn.ModuleDict({"used": torch.nn.Linear(50, 20), "unused": torch.nn.Linear(2, 2)})
    return model, lambda module, seed: module["used"](torch.randn(4, 50)).square().mean()

def still():
    return torch.nn.Linear(3, 3), lambda module, seed: 0 * module.weight.sum()

def bare():
    return torch.nn.Linear(30, 30)

def huge():
    return torch.nn.Linear(2**20, 2**20)

def task(draw=lambda: torch.tensor(__import__("numpy").random.randn(64, 2)).float(), wrap=None):
    inputs = draw()
    labels = torch.where(torch.arange(64) % 2 == 0, (inputs[:, 0] > 0).long(), -100)
    data = torch.utils.data.TensorDataset(inputs, labels)
    data = wrap(data) if wrap else data
    loss, sgd = torch.nn.CrossEntropyLoss(), lambda weights: torch.optim.SGD(weights, 1)
    return Task(torch.nn.LazyLinear(2), data, data, loss, sgd, steps=20)

def unseeded_task():
    return task(lambda: torch.full((64, 2), float(os.getpid() % 997)))

def nan_task():
    return task(lambda: torch.full((64, 2), torch.nan))

def criterion():
    return bare(), torch.nn.MSELoss()

def loader_task():
    return task(lambda: torch.ones(64, 2), torch.utils.data.DataLoader)

def wrong():
    return 7
"""


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in a folder that holds `mine.py`. `result.cases` are those that it saved."""
    (tmp_path / "mine.py").write_text(USER_CODE)
    monkeypatch.chdir(tmp_path)

    def invoke(line, status=0):
        result = CliRunner().invoke(main, line, catch_exceptions=False)
        assert result.exit_code == status, result.output
        files = sorted(Path("results").glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
        result.document = json.loads(files[-1].read_text()) if files else None
        result.cases = result.document and result.document["cases"]
        return result

    return invoke
