"""Bytes sent and memory held, for ResNet-50 on two ranks unless stated."""

import pytest

import aggbench
from aggbench.backend import meter
from aggbench.bench import memory
from aggbench.units import format_bytes
from tests.benchmarks.race import subject

pytestmark = pytest.mark.timeout(900)

MODEL_BYTES = 4 * 25_557_032


def stepper(model, spec, target):
    """Each step starts on the same gradient tensors, so none is allocated or freed for it."""
    loaded = subject(model)
    grads, strategy = loaded.load(target, 0), aggbench.create(spec)
    aggregate = strategy.agg_grad() if target == "grads" else strategy.agg_model()

    def step():
        for parameter, grad in zip(loaded.parameters, grads, strict=True):
            parameter.grad = grad
        aggregate(loaded.model)

    return step


@pytest.mark.parametrize(
    ("spec", "ideal"),
    [("sign", 1 / 32), ("qsgd:bits=4", 1 / 8), ("topk", 0.02), ("fp16", 0.5), ("randomk", 0.01)],
)
def test_wire_bytes(ranks, figure, spec, ideal):
    def work(rank):
        step = stepper("resnet50", spec, "grads")
        for _ in range(2):
            with meter.recording() as counted:
                step()
        return counted.wire_bytes

    sent, best = max(ranks(2, work)), ideal * MODEL_BYTES
    assert sent >= best
    figure(
        f"bytes of {spec}; its ideal",
        format_bytes(sent),
        format_bytes(best),
        sent / best,
        most=1.05,
    )


# A copy each for a residual and the packed buffer, and then the messages sent and received.
@pytest.mark.parametrize(
    ("spec", "n", "backend", "copies"),
    [
        ("allreduce", 2, "shm", 1),
        ("allreduce", 2, "gloo", 1.01),
        ("fp16", 2, "shm", 1.5),
        ("topk", 2, "shm", 2.1),
        ("threshold:magnitude=3", 2, "shm", 2.1),
        ("randomk", 2, "shm", 2.1),
        ("sign", 2, "shm", 2.1),
        ("qsgd:bits=4", 2, "shm", 1.4),
        ("powersgd:rank=4", 2, "shm", 2.1),
        ("gossip", 2, "shm", 2),
        ("gossip:topology=complete", 4, "shm", 2),
        ("pushsum:topology=complete", 4, "shm", 2),
    ],
)
def test_peak_memory(ranks, figure, spec, n, backend, copies):
    def work(rank):
        target = "weights" if spec.startswith(("gossip", "pushsum")) else "grads"
        stepper("resnet50", spec, target)()
        step = stepper("resnet50", spec, target)
        return memory.peak_bytes(lambda: (step(), step()))

    peak = max(ranks(n, work, backend=backend))
    assert peak > 0
    work = f"memory of {spec}{', on gloo' * (backend == 'gloo')}; the model"
    figure(work, format_bytes(peak), format_bytes(MODEL_BYTES), peak / MODEL_BYTES, most=copies)


def test_no_growth_over_1000_steps(ranks, figure):
    def work(rank):
        step = stepper("resnet50", "allreduce", "grads")

        def repeat(count):
            for _ in range(count):
                step()

        return memory.growth_bytes(lambda: repeat(10), lambda: repeat(1000))

    growth = max(0, *ranks(2, work))
    work = "allreduce's growth in 1,000 steps; the model"
    figure(work, format_bytes(growth), format_bytes(MODEL_BYTES), growth / MODEL_BYTES, most=1e-4)
    assert growth < MODEL_BYTES / 1000
