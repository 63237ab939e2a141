"""`run --shards` counts what real FSDP2 sends, and `predict` carries that to other ranks."""

import json

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import aggbench
from aggbench.backend import meter
from aggbench.training import attach
from tests.cli.conftest import cli  # noqa: F401
from tests.training.sharded import mesh_of

MODEL = "import torch\ndef layer():\n    return torch.nn.Linear(256, 511)\n"
BYTES = 4 * 512 * 257  # With FSDP2's padding.


def sent_by_fsdp(rank, spec, replicas):
    mesh = mesh_of(replicas)
    model = fully_shard(torch.nn.Linear(256, 511), mesh=mesh["shard"], reshard_after_forward=True)
    attach(
        model, aggbench.create(spec, group=mesh["replicate"].get_group() if replicas > 1 else None)
    )
    for _ in range(2):
        with meter.recording() as counted:
            model(torch.randn(2, 256)).square().sum().backward()
    return counted.wire_bytes


def test_run_counts_what_fsdp_sends_and_predict_carries_it(cli, ranks, tmp_path):  # noqa: F811
    (tmp_path / "layers.py").write_text(MODEL)
    run = "run --model layers.py:layer --world-size 4 --iters 2 --strategy qsgd --strategy topk"
    hybrid = cli(f"{run} --strategy diloco:period=2 --shards 2 --ranks-per-host 2").cases
    assert {(case["status"], case["shards"]) for case in hybrid} == {("ok", 2)}
    exact, qsgd, *_ = hybrid
    assert exact["relative_error"] < 1e-6 < qsgd["relative_error"] < 0.02
    # A replica's two ranks each all-reduce half of the model with the other host.
    assert exact["host_link_bytes"] == pytest.approx(BYTES, rel=0.01)
    for case in hybrid[:3]:
        real = max(ranks(4, sent_by_fsdp, case["spec"], 2))
        assert case["wire_bytes"] == pytest.approx(real, rel=0.002)

    def predicted(options):
        (path,) = [*tmp_path.glob("results/*.json")]
        text = cli(f"predict {path} --link 1gbit --transport ring --format json {options}").stdout
        found = json.loads(text)["predictions"]
        return {(each["spec"], each["target"]): each["wire_bytes"] for each in found}

    sent = predicted("--world-size 32 --ranks-per-host 8")
    assert sent["allreduce", "grads"] == pytest.approx(2 * 3 / 4 * BYTES, rel=0.02)
    assert sent["qsgd", "grads"] == pytest.approx(sent["allreduce", "grads"] / 4, rel=0.05)

    next(tmp_path.glob("results/*.json")).unlink()
    result = cli(f"{run} --shards 4")
    exact, qsgd, topk = result.cases
    assert "sharded across all ranks" in result.stdout
    assert (topk["status"], qsgd["status"], qsgd["shards"]) == ("skipped", "ok", "all")
    assert qsgd["wire_bytes"] == pytest.approx(max(ranks(4, sent_by_fsdp, "qsgd", 1)))
    sent = predicted("--world-size 16")
    assert sent["allreduce", "grads"] == pytest.approx(3 * 15 / 16 * BYTES, rel=0.02)
    assert sent["qsgd", "grads"] == pytest.approx(2.25 * 15 / 16 * BYTES, rel=0.02)


@pytest.mark.parametrize(
    "options", ["--shards 3", "--shards 0", "--shards x", "--shards 2 --op sum"]
)
def test_bad_shards_are_refused(cli, options):  # noqa: F811
    assert "--shards" in cli(f"run --size 1KiB --world-size 4 {options}", status=2).output
