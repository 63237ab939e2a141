"""What a file of `aggbench advise` concludes, and the line to paste."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from aggbench.analysis import findings, text
from aggbench.analysis.costs import Time
from aggbench.analysis.predict import forecast, to_target, to_target_output
from aggbench.analysis.predict.prediction import (
    BACKWARD_SHARE,
    LEAD,
    Scenario,
    Step,
    last_bucket_share,
)
from aggbench.analysis.predict.to_target import Estimate, TargetRanking
from aggbench.analysis.rows import Row
from aggbench.analysis.text import Code, Table
from aggbench.network import Cluster
from aggbench.units import format_bytes, format_seconds

_WRAPPER = "optimizer = aggbench.training.AggregatingOptimizer(optimizer, model, {})"
#: Where each framework's line goes, and the line with a place for the strategy.
LINES = {
    "ddp": ("After wrapping the model in DDP", "aggbench.training.attach(ddp_model, {})"),
    "fsdp": (
        'With fully_shard on mesh["shard"] within each host, and mesh["replicate"] across hosts',
        "aggbench.training.attach(model, {})",
    ),
    "trainer": ("Before trainer.train()", "aggbench.integrations.transformers.attach(trainer, {})"),
    "accelerate": (
        "In place of accelerator.prepare for the model and the optimizer",
        "model, optimizer = "
        "aggbench.integrations.accelerate.prepare(accelerator, model, optimizer, {})",
    ),
    "lightning": (
        "Among the Trainer's arguments",
        "Trainer(strategy=aggbench.integrations.lightning.AggregationStrategy({}))",
    ),
    "optimizer": ("With a model that is not in DDP", _WRAPPER),
}
_OPTIMIZERS = {
    "plain SGD": "with plain SGD in place of your optimizer and no clipping",
    "no momentum": "with SGD's own momentum turned off",
}


def _line(row: Row, framework: str) -> tuple[str, str]:
    """The line to paste, and where it goes."""
    spec, (where, line) = row["typed"] or row["spec"], LINES[framework]
    strategy = repr(spec)
    if framework == "fsdp":
        between = row["strategy"] == "hierarchical" and row["options"].get("between")
        strategy = f'aggbench.create({between or spec!r}, group=mesh["replicate"].get_group())'
    if framework in ("ddp", "fsdp") and row["target"] == "weights":
        line, where = _WRAPPER, "In place of DDP" if framework == "ddp" else where
    return line.format(strategy), where


def _how_to_train(best: Estimate, plain: Estimate | None, own: tuple[float, int] | None) -> str:
    """`own` has a stand-in's own rate and length, since only ratios to those can carry over."""

    def figures(each: Estimate) -> tuple[str, str]:
        lr, steps = each.row["sgd_lr"] or each.row["lr"], _length(each)
        return (
            (f"{lr / own[0]:.2g}×", f"{steps / own[1]:.2g}×") if own else (f"{lr:g}", f"{steps:,}")
        )

    words = "at {} your learning rate, on a schedule of {} your steps"
    how = (words if own else "at a peak learning rate of {} on a schedule of {} steps").format(
        *figures(best)
    )
    how += " (allreduce: {} and {})".format(*figures(plain)) if plain and plain.runs.ok else ""
    return ", ".join(filter(None, [f"Train {how}", _OPTIMIZERS.get(best.row["optimizer_change"])]))


def _length(each: Estimate) -> int:
    return int(max(row["steps"] or 1 for row in each.runs.rows))


@dataclass(frozen=True)
class Advice:
    """`document` has the key `advice`."""

    document: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self.document["advice"].get(key)

    @cached_property
    def scenario(self) -> Scenario:
        return Scenario(
            [int(self["world_size"])],
            [Cluster.from_json(self["cluster"])],
            self["step_time_s"],
            gpu_bytes_per_s=self["gpu_bytes_per_s"],
            overlap=(self["framework"] != "optimizer") / (self["accumulation_steps"] or 1),
        )

    @cached_property
    def allreduce_step(self) -> Time:
        """Worked out from the model's size alone."""
        (size,), (cluster,) = self.scenario.world_sizes, self.scenario.clusters
        exposed = last_bucket_share(self["model_bytes"])
        cover = BACKWARD_SHARE * self.scenario.overlap
        cost = forecast.plain_allreduce(self["model_bytes"], size, cluster)
        return Step(cost, self["passes_s"], cluster.slowest(size), cover, exposed).total

    @property
    def could_gain(self) -> bool:
        """Whether even free communication would be worth a change, at the slow end of the range."""
        return bool(self.allreduce_step.high_s >= LEAD * self["passes_s"])

    @cached_property
    def ranking(self) -> TargetRanking | None:
        if not self.document["cases"]:
            return None
        scenario = self.scenario
        if not any(case.get("passes_s") for case in self.document["cases"]):
            scenario = replace(scenario, step_time_s=self["passes_s"])
        return to_target.rankings(self.document, scenario)[0]

    @property
    def _best(self) -> Estimate | None:
        return self.ranking.recommended if self.ranking else None

    @property
    def _was_cut_off(self) -> bool:
        """Whether the search was cut off before anything had beaten all-reduce."""
        return self["untried"] != [] and (self._best is None or self._best.row.is_baseline)

    @property
    def recommended(self) -> str | None:
        if not self["matters"]:
            return "allreduce"
        return self._best.spec if self._best and not self._was_cut_off else None

    def _share(self) -> str:
        (size,), (cluster,) = self.scenario.world_sizes, self.scenario.clusters
        step, passes_s = self.allreduce_step, self["passes_s"]
        return (
            f"on {size:,} ranks with {cluster.in_words()}, an all-reduce of "
            f"{format_bytes(self['model_bytes'])} is predicted to lengthen a step of "
            f"{format_seconds(passes_s)} to {format_seconds(step.seconds)} (at most "
            f"{format_seconds(step.high_s)})"
        )

    @property
    def verdict(self) -> str:
        """One sentence."""
        if not self["matters"]:
            return f"Change nothing: {self._share()}, so communication does not matter."
        if self._was_cut_off and self["untried"] is None:
            return "No advice: the search was interrupted before it could conclude anything."
        if self.ranking is None or self._was_cut_off:
            return "No advice: the budget was too small to conclude anything. Raise --budget."
        return to_target_output.verdict(self.ranking)

    @property
    def line(self) -> tuple[str, str] | None:
        """The code to paste, and a sentence that leads to it."""
        if not (self.ranking and (best := self._best) and self.recommended) or best.row.is_baseline:
            return None
        code, where = _line(best.row, self["framework"])
        first = self.document["cases"][0]  # It has the task's own rate and steps.
        own = (
            (first["lr"] or 1, first.get("steps") or 1) if self["model"] != first["model"] else None
        )
        how = _how_to_train(best, self.ranking.baseline, own)
        return code, f"{how}. {where}:"

    @property
    def notes(self) -> list[str]:
        """What was measured and assumed, and how the search went."""
        if not self["matters"]:
            origin = "was given" if self["step_time_s"] else "was measured here, on one rank"
            said = (
                f"Nothing was trained. The time of the forward and backward pass {origin}, and the "
                f"bytes are those of {self['model']}."
            )
            said += " Traffic is assumed to overlap a backward pass." * bool(self.scenario.overlap)
            return [said, *self.scenario.clusters[0].caveats(), *(self["notes"] or ())]
        found = [f"Communication matters: {self._share()}."]
        found += to_target_output.basis(self.ranking) if self.ranking else []
        if self["framework"] == "fsdp":
            found.append(
                "FSDP2's own calls within a host are taken to be a part of your step time."
            )
        found += self["notes"] or ()
        if self["untried"]:
            found.append(
                f"With a larger --budget, these might win: {findings.listed(self['untried'], 3)}."
            )
        if self["untried"] is None and not self._was_cut_off:
            found.append("The search was interrupted, so others might have won.")
        return found

    def blocks(self) -> list[Table | str]:
        """The conclusion comes last, where a terminal shows it."""
        found: list[Table | str] = [*self.notes]
        if self.ranking:
            found += [to_target_output.table(self.ranking), to_target_output.LEGEND, *self.remarks]
        found.append(self.verdict)
        return [*found, self.line[1], Code(self.line[0])] if self.line else found

    @property
    def remarks(self) -> list[str]:
        if self.ranking is None:
            return []
        found = to_target_output.close_calls(self.ranking) if self.recommended else []
        return found + to_target_output.troubles(self.ranking)

    def records(self) -> list[dict[str, Any]]:
        if self.ranking is None:
            times = {"steps": None, "step_s": self.allreduce_step.seconds, "time_to_target_s": None}
            return [{"spec": "allreduce", **times, "recommended": not self["matters"]}]
        return [
            to_target_output.record(each, self.ranking)
            | {"recommended": each.spec == self.recommended}
            for each in self.ranking.estimates
        ]

    def render(self, style: str) -> str:
        if style == "csv":
            return text.comma_separated(self.records())
        if style != "json":
            return text.lay_out(self.blocks(), style)
        found = {
            "recommended": self.recommended,
            "text": self.verdict,
            "line": self.line and self.line[0],
            "ranking": self.records(),
            "notes": [*self.notes, *self.remarks],
        }
        return json.dumps(found, indent=2) + "\n"
