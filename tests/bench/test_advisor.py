"""The whole search on made-up curves, for which the right advice is known."""

import math
import random
from functools import cache
from types import SimpleNamespace

import pytest

from aggbench.analysis.advice import Advice
from aggbench.bench.advise.advisor import Advisor
from aggbench.bench.advise.budget import OutOfTimeError
from aggbench.bench.advise.candidates import Candidate
from tests.analysis.test_to_target import advised, trained

STEPS, LR = 200, 0.1
#: The bytes of a step. Each adds a microsecond to 0.1 s of compute.
FAR_APART = {"allreduce": 4e5, "fp16": 2e5, "qsgd": 5e4, "eden": 5e4}
CLOSE = {"allreduce": 1.4e4, "fp16": 7e3}


@cache
def entry_of(spec, size):
    return trained(spec, size, 1) | {"hosts": 1}


class Simulated(Advisor):
    """`slowness(spec, seed)` multiplies the steps to any loss, or is None if the run diverges.

    The budget is in steps, and a rate other than `LR` is slower.
    """

    def __init__(self, sizes, slowness, budget, target=None):
        self.sizes, self.slowness = sizes, slowness
        self.document = advised(notes=[], untried=None) | {"target_loss": target}
        question = SimpleNamespace(
            ranks_here=1, seed=0, target_loss=target, about={"steps": STEPS}, strategies=[]
        )
        clock = SimpleNamespace(left_s=budget, spent_s=0, check=lambda: None)
        super().__init__(question, self.document, clock, lambda: None)
        self._wall_step_s = 1

    def _plan(self, spec):
        self._cases[spec] = SimpleNamespace(lr=LR)

    def _make_shortlist(self):
        for spec, size in self.sizes.items():
            self._shortlist._add(Candidate(spec, spec, 0, 0, spec == "fp16"), 0.1 + size / 1e6, 0)
            self._plan(spec)

    def _train(self, spec, lr, steps, seed=0, cutoff=None):
        entry = entry_of(spec, self.sizes[spec]) | {"lr": lr, "seed": seed, "steps": steps}
        if (slowness := self.slowness(spec, seed)) is None:
            return entry | {"status": "diverged", "error": "NaN", "curve": []}
        half_way, curve = 50 * slowness * (1 + abs(math.log2(lr / LR)) / 2), []
        for step in (steps * point // 20 for point in range(21)):
            loss = 1 + 2 / (1 + step / half_way)
            curve.append({"step": step, "seconds": step, "wire_bytes": step, "loss": loss})
            if step and cutoff and cutoff(curve):
                break
        self._budget.left_s -= step
        if self._budget.left_s < 0:
            raise OutOfTimeError
        return entry | {"curve": curve, "cut_short": step < steps}


def search(*arguments, **options):
    advisor = Simulated(*arguments, **options)
    advisor.advise()
    advice = Advice(advisor.document)
    return advice, {row["spec"]: row for row in advice.records()}


@pytest.mark.parametrize("draw", range(12))
def test_the_advice_is_right_wherever_the_budget_ends_among_easy_and_hard_seeds(draw):
    rng = random.Random(draw)
    by_seed = [1, *(rng.uniform(0.7, 1.5) for _ in range(4))]
    by_spec = {"allreduce": 1, "fp16": 1, "qsgd": 1.13, "eden": 1.02}
    budget = STEPS * rng.uniform(7, 40)
    advice, rows = search(FAR_APART, lambda spec, seed: by_spec[spec] * by_seed[seed], budget, 1.5)
    assert advice.recommended == "eden"
    assert rows["eden"]["speedup"] == pytest.approx(0.5 / 0.15 / 1.02, rel=0.02)


def test_a_close_call_gets_five_seeds_and_the_rest_three():
    _, rows = search(
        FAR_APART, lambda spec, _: {"qsgd": 1.1, "eden": 1.15}.get(spec, 1), 100 * STEPS, 1.5
    )
    assert [rows[spec]["seeds"] for spec in FAR_APART] == [5, 3, 5, 5]
    assert search(CLOSE, lambda *_: 1, 100 * STEPS)[1]["fp16"]["seeds"] == 5


@pytest.mark.parametrize(("slowness", "target"), [(None, None), (None, 1.5), (3, 1.5)])
def test_a_seed_with_which_allreduce_fails_is_left_out_for_all(slowness, target):
    advice, rows = search(CLOSE, lambda _, s: slowness if s == 3 else 1, 100 * STEPS, target)
    assert advice.recommended == "allreduce"
    assert [(row["lr"], row["seeds"]) for row in rows.values()] == [(LR, 4)] * 2
    assert any("seed 3" in note and "left out" in note for note in advice.notes)
