"""Properties about what a strategy keeps between calls, and where."""

import io
import pickle
import random
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from aggbench.aggregators import schedule
from aggbench.aggregators.registry import Recipe
from aggbench.bench import memory
from aggbench.bench.check.checker import Checker, FailedError, checks, largest, show
from aggbench.bench.check.models import MODELS
from aggbench.bench.check.trial import LAYOUTS, Replica, Trial, Values, run_trial, zeros
from aggbench.units import format_bytes

_EXCHANGES = 24
_LONG_RUN = 150


def _generator_states(device: str) -> dict[str, Any]:
    numpy = pickle.dumps(np.random.get_state())
    states = {"torch": torch.get_rng_state().tolist(), "numpy": numpy, "random": random.getstate()}
    return states | ({"CUDA": torch.cuda.get_rng_state().tolist()} if device == "cuda" else {})


def _changed_generators(rank: int, recipe: Recipe, trial: Trial) -> list[str]:
    # From the system's entropy, so that no reseeding can land on the same state.
    torch.default_generator.seed()
    np.random.seed()
    random.seed()
    before = _generator_states(trial.device)
    run_trial(rank, recipe, trial)
    return [
        name for name, state in _generator_states(trial.device).items() if state != before[name]
    ]


@checks(
    "global random state untouched",
    "Draw from a torch.Generator of your own, seeded by self.bucket.step, or by state.seed in a "
    "Codec.",
    largest,
)
def random_state(checker: Checker) -> None:
    for layout in LAYOUTS[:2]:
        for rank, names in enumerate(
            checker.run(_changed_generators, checker.trial(MODELS[-1], layout=layout))
        ):
            if names:
                raise FailedError(f"the global generator of {names[0]} changed on rank {rank}")


def _resumed(rank: int, recipe: Recipe, trial: Trial) -> tuple[list[Values], list[Values]]:
    def calls(replica: Replica, indices: range) -> list[Values]:
        results = []
        for index in indices:
            replica.load(trial.inputs(rank, index))
            replica.call()
            results.append(replica.values())
            replica.end_step()
        return results

    first, checkpoint = Replica(recipe, trial), io.BytesIO()
    period = first.period
    # Within a period, if there is one; and where the last fragment is in flight, if it can be.
    stop = trial.exchanges * period + (not first.streams)
    calls(first, range(stop))
    torch.save(first.strategy.state_dict(), checkpoint)
    unbroken = calls(first, range(stop, stop + 3 * period))
    second = Replica(recipe, replace(trial, after_warm_up=False))
    second.strategy.load_state_dict(
        torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True)
    )
    resumed = calls(second, range(stop, stop + 3 * period))
    exchanges = slice(None) if first.streams else slice(period - 1, None, period)
    return unbroken[exchanges], resumed[exchanges]


@checks(
    "resumes exactly from state_dict",
    "Keep all that changes in self.bucket.state, as tensors and numbers, and count with "
    "self.bucket.step.",
)
def resuming(checker: Checker) -> None:
    trials = [
        checker.trial(each, layout=layout, after_warm_up=False)
        for each in MODELS[1::2]
        for layout in LAYOUTS
    ]
    if checker.runs_longest_trials:
        # For a count that matters only once a warm-up is over, declared or not.
        exchanges = -(-_LONG_RUN // schedule.cycle(checker.strategy))
        trials.append(checker.trial(MODELS[-1], exchanges=exchanges))
    for trial in trials:
        for rank, runs in enumerate(checker.run(_resumed, trial)):
            for unbroken, resumed in zip(*runs, strict=True):
                for key, value in unbroken.items():
                    if (differs := value != resumed[key]).any():
                        raise FailedError(
                            f"on rank {rank}, {trial.names[key]!r} has "
                            f"{show(resumed[key][differs])} after resuming, and "
                            f"{show(value[differs])} without the stop"
                        )


def _growth(rank: int, recipe: Recipe, trial: Trial) -> int:
    replica, inputs = Replica(recipe, trial), [trial.inputs(rank, index) for index in range(3)]

    def work() -> None:
        for index in range(_EXCHANGES):
            replica.exchange(inputs[index % 3])
        replica.strategy._agg_wait()

    return memory.growth_bytes(work, work)


@checks("no memory growth", "Replace old state rather than adding to a list.", largest)
def memory_growth(checker: Checker) -> None:
    trial = checker.trial(zeros((256, 128), (256,)))
    growth = max(checker.run(_growth, trial))
    if growth > trial.parameters["a"].nbytes / 3:
        raise FailedError(f"it holds {format_bytes(growth / _EXCHANGES)} more after each exchange")


PROPERTIES = [random_state, resuming, memory_growth]
