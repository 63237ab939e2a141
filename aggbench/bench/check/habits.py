"""Properties about what a strategy touches, and how it behaves over a long run."""

import io
import pickle
import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from aggbench.aggregators import schedule
from aggbench.aggregators.registry import Recipe
from aggbench.backend import meter, stock_meter
from aggbench.backend.default_group import resolve
from aggbench.bench import memory
from aggbench.bench.check.examiner import Examiner, FailedError, NotApplicableError, holds, show
from aggbench.bench.check.models import MODELS
from aggbench.bench.check.trial import LAYOUTS, Player, Trial, Values, play, zeros
from aggbench.bench.choices import device_of
from aggbench.launcher.worker import report
from aggbench.units import format_bytes

_EXCHANGES = 24
_LONG_RUN = 150


def _generator_states(device: str) -> dict[str, Any]:
    numpy = pickle.dumps(np.random.get_state())
    states = {"torch": torch.get_rng_state().tolist(), "numpy": numpy, "random": random.getstate()}
    return states | ({"CUDA": torch.cuda.get_rng_state().tolist()} if device == "cuda" else {})


def _disturbed(rank: int, recipe: Recipe, trial: Trial) -> list[str]:
    # From the system's entropy, so that no reseeding can land on the same state.
    torch.default_generator.seed()
    np.random.seed()
    random.seed()
    device_of(trial.device)
    before = _generator_states(trial.device)
    play(rank, recipe, trial)
    return [
        name for name, state in _generator_states(trial.device).items() if state != before[name]
    ]


@holds(
    "global random state untouched",
    "Draw from a torch.Generator of your own, seeded by self.bucket.step, or by state.seed in a "
    "Codec.",
)
def random_state(examiner: Examiner) -> None:
    for layout in LAYOUTS[:2]:
        for rank, names in enumerate(
            examiner.run(_disturbed, examiner.trial(MODELS[-1], layout=layout))
        ):
            if names:
                raise FailedError(f"the global generator of {names[0]} changed on rank {rank}")


def _resumed(rank: int, recipe: Recipe, trial: Trial) -> tuple[list[Values], list[Values]]:
    def calls(player: Player, indices: range) -> list[Values]:
        results = []
        for index in indices:
            player.load(trial.inputs(rank, index))
            player.call()
            results.append(player.values())
            report()
        return results

    first, checkpoint = Player(recipe, trial), io.BytesIO()
    period = first.period
    # Within a period, if there is one.
    stop = trial.exchanges * period + 1
    calls(first, range(stop))
    torch.save(first.strategy.state_dict(), checkpoint)
    unbroken = calls(first, range(stop, stop + 3 * period))
    second = Player(recipe, trial)
    second.strategy.load_state_dict(
        torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True)
    )
    resumed = calls(second, range(stop, stop + 3 * period))
    return unbroken[period - 1 :: period], resumed[period - 1 :: period]


@holds(
    "resumes exactly from state_dict",
    "Keep all that changes in self.bucket.state, as tensors and numbers, and count with "
    "self.bucket.step.",
)
def resuming(examiner: Examiner) -> None:
    trials = [examiner.trial(each, layout=layout) for each in MODELS[1::2] for layout in LAYOUTS]
    # The last is for a count that matters only once a warm-up is over.
    for trial in [
        *trials,
        examiner.trial(MODELS[-1], exchanges=-(-_LONG_RUN // schedule.cycle(examiner.strategy))),
    ]:
        for rank, runs in enumerate(examiner.run(_resumed, trial)):
            for unbroken, resumed in zip(*runs, strict=True):
                for name, value in unbroken.items():
                    if (differs := value != resumed[name]).any():
                        raise FailedError(
                            f"on rank {rank}, {name!r} has {show(resumed[name][differs])} after "
                            f"resuming, and {show(value[differs])} without the stop"
                        )


def _growth(rank: int, recipe: Recipe, trial: Trial) -> int:
    player, inputs = Player(recipe, trial), [trial.inputs(rank, index) for index in range(3)]

    def work() -> None:
        for index in range(_EXCHANGES):
            player.exchange(inputs[index % 3])
        player.strategy._agg_wait()

    return memory.growth_bytes(work, work)


@holds("no memory growth", "Replace old state rather than adding to a list.")
def memory_growth(examiner: Examiner) -> None:
    trial = examiner.trial(zeros((256, 128), (256,)))
    growth = max(examiner.run(_growth, trial))
    if growth > trial.parameters["a"].nbytes / 3:
        raise FailedError(f"it holds {format_bytes(growth / _EXCHANGES)} more after each exchange")


def _strays(rank: int, recipe: Recipe, trial: Trial) -> bool:
    group, counted = dist.new_group(), meter.Meter()
    player = Player(recipe, trial, group)
    with (stock_meter if stock_meter.is_needed() else meter).recording(counted):
        for index in range(trial.exchanges):
            player.exchange(trial.inputs(rank, index))
        player.strategy._agg_wait()
    dist.barrier(group)
    dist.destroy_process_group(group)
    return resolve(None).group_name in counted.groups


@holds("keeps to self.group", "Pass group=self.group to every call of torch.distributed.")
def own_group(examiner: Examiner) -> None:
    if any(examiner.run(_strays, examiner.trial(zeros((9, 8), (5,))))):
        raise NotApplicableError(
            "it uses the default group, so it suits neither attach nor a subgroup: pass "
            "group=self.group to every call"
        )


PROPERTIES = [own_group, random_state, resuming, memory_growth]
