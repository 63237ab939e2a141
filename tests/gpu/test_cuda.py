"""What only a GPU can show."""

import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch.nn.parallel import DistributedDataParallel

import aggbench
from aggbench import comm, stats
from aggbench.aggregators.registry import BUILT_IN
from aggbench.training import attach, autocast_forward
from aggbench_cli import main
from tests.gpu.conftest import RESULTS, needs_gpu

pytestmark = needs_gpu
EVERY = " ".join(f"--strategy {name}" for name in BUILT_IN)
GREEDY = """
import torch, aggbench
class Greedy(aggbench.Aggregation):
    def _agg(self, data, op, denom=None):
        return data.new_empty(2**40)
"""


@pytest.fixture
def command(tmp_path):
    def invoke(line, name, status=0):
        path = Path(RESULTS or tmp_path) / f"{name}.json"
        result = CliRunner().invoke(main, f"{line} --device cuda --output '{path}' --force")
        print(result.output)
        assert result.exit_code == status
        return json.loads(path.read_text())

    return invoke


def test_every_strategy_on_one_rank(command):
    document = command(f"run --model resnet50 --world-size 1 --iters 20 {EVERY}", "one-rank")
    assert all(document["machine_info"][key] for key in ("gpus", "driver", "cuda", "nccl"))
    cases = {case["strategy"]: case for case in document["cases"]}
    assert 1.9 < cases["topk"]["peak_device_memory_bytes"] / (4 * cases["topk"]["elements"]) < 2.5
    assert 0 < cases["topk"]["decode_s"] <= cases["topk"]["compute_s"]


def test_every_strategy_on_two_ranks(command):
    for case in command(f"run --model mlp --iters 5 {EVERY}", "two-ranks")["cases"]:
        assert case["staged"] == (torch.cuda.device_count() < 2) == (case["backend"] != "nccl")
        assert case["wire_bytes"] > 0


def test_nccl_and_a_case_that_runs_out_of_memory(command, tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY)
    strategies = f"--strategy {tmp_path}/greedy.py:Greedy --strategy topk --strategy qsgd"
    line = f"run --model mlp --iters 3 --backend nccl --world-size 1 {strategies}"
    _, greedy, *others = command(line, "nccl", status=1)["cases"]
    assert "out of memory" in greedy["error"]
    assert [(case["status"], case["backend"]) for case in others] == [("ok", "nccl")] * 2


def test_training(command):
    for case in command("train --steps 40 --strategy topk --strategy gossip", "train")["cases"]:
        assert case["curve"][-1]["loss"] < case["curve"][0]["loss"] - 1


def test_the_conformance_suite():
    aggbench.testing.check("allreduce", device="cuda")


@pytest.mark.parametrize("spec", [n for n in BUILT_IN if not n.endswith(("threshold", "loco"))])
def test_a_step_never_waits_for_the_gpu(spec):
    model, strategy = torch.nn.Linear(300, 300).cuda(), aggbench.create(spec)
    aggregate = (strategy.agg_model if strategy.target == "weights" else strategy.agg_grad)(True)
    model(torch.randn(4, 300, device="cuda")).sum().backward()
    aggregate(model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(strategy.period):
            aggregate(model)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.weight.grad.isfinite().all()


def test_an_offloaded_anchor_leaves_the_gpu_and_changes_nothing():
    def trained(offload):
        torch.manual_seed(0)
        model = torch.nn.Linear(1000, 1000).cuda()
        before = torch.cuda.memory_allocated()
        aggregate = aggbench.create(f"diloco:period=1,offload={offload}").agg_model()
        for _ in range(3):
            model.weight.data.add_(1)
            aggregate(model)
        return model.weight.cpu(), (torch.cuda.memory_allocated() - before) / model.weight.nbytes

    (ours, held), (expected, usual) = trained(True), trained(False)
    assert torch.equal(ours, expected)
    assert held < 0.1 < 2 < usual


def test_the_hook_follows_a_side_stream(ranks):
    def work(rank, hooked):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(6))).cuda()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            forward = DistributedDataParallel(model, bucket_cap_mb=1) if hooked else model
            strategy = attach(forward, "topk", bucket_mb=2) if hooked else aggbench.create("topk")
            for step in range(3):
                model.zero_grad()
                torch.manual_seed(10 * step + rank)
                loss = forward(torch.randn(64, 512, device="cuda")).square().mean()
                torch.cuda._sleep(50_000_000)  # The host runs far ahead of the gradients.
                loss.backward()
                if not hooked:
                    strategy.agg_grad(bucket_mb=2)(model)
            return torch.cat([p.grad.flatten() for p in model.parameters()]).cpu()

    assert all(map(torch.equal, ranks(2, work, True), ranks(2, work, False)))


def test_use_cuda_and_statistics_keep_the_callers_device(ranks):
    def work(rank):
        model, average = torch.nn.Linear(2, 2), stats.Average()
        model.weight.grad = torch.full((2, 2), float(rank))
        aggbench.AllReduceAggregation(use_cuda=True).agg_grad()(model)
        rows = torch.eye(4, device="cuda")[: 1 + 2 * rank]
        average.update(rows)
        results = [comm.all_reduce(rows[0]), comm.all_gather(rows), comm.broadcast(rows)]
        results += [average.compute(), stats.sinkhorn(rows), *stats.kmeans(rows, 2)]
        return model.weight.grad.tolist(), {each.device.type for each in results}

    assert ranks(2, work) == [([[0.5, 0.5]] * 2, {"cuda"})] * 2


def test_autocast_in_data_parallels_threads():
    model = autocast_forward(
        torch.nn.DataParallel(torch.nn.Linear(2, 2).cuda(), [0, 0]), torch.bfloat16
    )
    assert model(torch.ones(4, 2, device="cuda")).dtype == torch.bfloat16
