import argparse

import pytest
import torch
from safetensors.torch import save_file

from aggbench.bench import runner
from aggbench.bench.models import BUILT_IN
from aggbench.bench.models.checkpoint import read_shapes
from aggbench.bench.workloads import Workload
from aggbench.errors import InputError

STATE = {"0.weight": torch.ones(3, 2), "1.running_var": torch.ones(3), "1.steps": torch.tensor(4)}


def gradient(model, loss, seed):
    model.zero_grad()
    loss(model, seed).backward()
    return torch.cat([p.grad.flatten()[:100] for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("name", [*BUILT_IN, "examples/own_model.py:tagger"])
def test_gradients_follow_the_seed(name, request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)
    workload = Workload.of_model(name)
    model, loss = workload.build()
    first = gradient(model, loss, 1)
    assert first.isfinite().all()
    assert not workload.synthetic
    assert all(parameter.grad.any() for parameter in model.parameters())
    if name not in ("gpt-small", "resnet50"):
        assert torch.equal(gradient(model, loss, 1), first)
        assert not torch.equal(gradient(model, loss, 2), first)


@pytest.mark.parametrize(
    "saved",
    [
        STATE,
        {"epoch": 3, "state_dict": STATE},
        {"model": {f"module.{name}": value for name, value in STATE.items()}, "optimizer": {}},
        STATE | {"tied.weight": STATE["0.weight"]},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoints(tmp_path, saved, zipped):
    torch.save(saved, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    assert read_shapes(tmp_path / "model.pt") == {"0.weight": (3, 2)}


def test_safetensors(tmp_path):
    save_file(STATE, tmp_path / "model.safetensors")
    workload = Workload.of_model(str(tmp_path / "model.safetensors"))
    assert (workload.tensors, workload.elements, workload.synthetic) == (1, 6, True)
    assert [name for name, _ in workload.build()[0].named_parameters()] == ["0.weight"]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"model": STATE, "args": argparse.Namespace()}, "only code could restore"),
        (torch.nn.Linear(2, 2), "only code could restore"),
        ({"epoch": 3}, "no floating-point tensors"),
        (b"PK\x03\x04 cut short", "damaged"),
        (b"", "damaged"),
    ],
)
def test_bad_checkpoints(tmp_path, saved, message):
    path = tmp_path / "model.pt"
    path.write_bytes(saved) if isinstance(saved, bytes) else torch.save(saved, path)
    with pytest.raises(InputError, match=message):
        Workload.of_model(str(path))


def test_a_transformers_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=300, n_embd=8, n_layer=1, n_head=1, n_positions=32)
    saved = transformers.GPT2LMHeadModel(config)
    saved.save_pretrained(tmp_path)
    workload = Workload.of_model(f"hf:{tmp_path}")
    model, loss = workload.build()
    assert workload.elements == saved.num_parameters()
    assert torch.equal(model.lm_head.weight, saved.lm_head.weight)
    assert gradient(model, loss, 0).any()
    with pytest.raises(InputError, match="cannot load hf:"):
        Workload.of_model(f"hf:{tmp_path}/lost/model")


def test_launches_of_unlike_speed_keep_their_split_of_time():
    launches = [
        {"status": "ok", "launches": [], "samples_s": [s] * n, "median_s": s, "compute_s": 0.9 * s}
        for s, n in ((1, 5), (3, 1))
    ]
    assert runner._pooled(launches)["comm_s"] == pytest.approx(0.1)
