"""Take advice from local runs alone, and then really train its shortlist on the emulated network.

    python scripts/check_advice.py FOLDER

The real runs have other seeds, and the rates and schedules of the advice. Result files that are in
the folder already are used as they are.
"""

import math
import statistics
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from aggbench.analysis import reader, results, text
from aggbench.analysis.advice import Advice
from aggbench.analysis.time_to_target import crossing, search_margin
from aggbench.bench.ranks import Ranks
from aggbench.bench.site import Site
from aggbench.bench.train import cases, runner
from aggbench.network import Cluster
from aggbench.units import format_seconds

TASKS = ("language_model", "classifier")
#: The ranks, those on a host, the link, and the budget.
NETWORKS = {
    "500mbit": (2, 1, "500mbit", "5min"),
    "50mbit": (2, 1, "50mbit,1ms", "5min"),
    "2x2-100mbit": (4, 2, "100mbit", "8min"),
}
SEEDS = (20, 21, 22)
# A strategy with no predicted time is given up after so many times the advised one's real time.
_PATIENCE = 1.5
_NO_TRAFFIC = "localsgd:period=1000000"

Curve = list[dict[str, Any]]


def _ignore(progress: str) -> None:
    pass


def _case(task: str, spec: str, size: int, seed: int, **changes: Any) -> cases.Case:
    seeds, settings = range(seed, seed + 1), cases.Settings(task, steps=changes.pop("steps", None))
    (case,) = cases.plan(Site(), [spec], [size], ["auto"], [], [], seeds, settings, baseline=False)
    return replace(case, **changes)


def advise(task: str, network: str, path: Path) -> None:
    size, per_host, link, budget = NETWORKS[network]
    options = ["--world-size", str(size), "--ranks-per-host", str(per_host), "--link", link]
    if Site().cores_per_rank(size) < 1:
        # The ranks of the emulated cluster will share cores, so its passes take longer.
        with closing(Ranks(Site())) as ranks:
            alone = [_case(task, _NO_TRAFFIC, size, seed) for seed in range(3)]
            ends = [runner.train_once(ranks, case, _ignore)["curve"][-1] for case in alone]
        step_time = f"{1000 * statistics.median(e['seconds'] / e['step'] for e in ends):.3g}ms"
        options += ["--train-world-size", str(size), "--step-time", step_time]
    command = [sys.executable, "-m", "aggbench", "advise", "--task", task, "--budget", budget]
    subprocess.run([*command, *options, "--output", str(path)], check=True, stdout=sys.stderr)


def _is_over(target: float, most_s: float, curve: Curve) -> bool:
    return crossing(curve, target) is not None or curve[-1]["seconds"] > most_s


def _to_target(runs: list[dict[str, Any]], spec: str, key: str = "seconds") -> float:
    """The mean over the seeds, which is infinite unless all of them arrived."""
    own = [run for run in runs if run["spec"] == spec and "target_loss" in run]
    last = {run["seed"]: crossing(run["curve"], run["target_loss"]) for run in own}
    return statistics.fmean(point[key] if point else math.inf for point in last.values())


def really_train(task: str, advice: Advice, path: Path) -> None:
    size, cluster = advice["world_size"], Cluster.from_json(advice["cluster"])
    runs: list[dict[str, Any]] = []
    rows = [row for row in advice.records() if row["status"] == "ok"]
    plain_lr = next(row["lr"] for row in rows if row["spec"] == "allreduce")
    with closing(Ranks(Site())) as ranks:
        targets = {}
        for seed in SEEDS:
            local = runner.train_once(
                ranks, _case(task, "allreduce", size, seed, lr=plain_lr), _ignore
            )
            first, last = (local["curve"][index]["loss"] for index in (0, -1))
            targets[seed] = last + search_margin(first, last)
        # Strategies take turns, so that a slow minute of the machine does not fall on one alone.
        for seed, row in product(SEEDS, sorted(rows, key=lambda row: not row["recommended"])):
            advised_s = math.inf
            if advice.recommended and row["time_to_target_s"] is None:
                advised_s = _to_target([r for r in runs if r["seed"] == seed], advice.recommended)
            cutoff = partial(_is_over, targets[seed], _PATIENCE * advised_s)
            for steps in (row["schedule_steps"], math.ceil(1.5 * row["schedule_steps"])):
                how = {"steps": steps, "lr": row["lr"], "cluster": cluster, "cutoff": cutoff}
                run = runner.train_once(ranks, _case(task, row["spec"], size, seed, **how), _ignore)
                run.pop("aggregation", None)
                runs.append(run | {"target_loss": targets[seed]})
                if run["status"] != "ok" or cutoff(run["curve"]):
                    break
    document = results.new_document("train", "make advice", machine_info=Site().machine_info())
    path.write_text(results.to_json(document | {"cases": runs}))


def judge(name: str, advice: Advice, runs: list[dict[str, Any]]) -> tuple[text.Table, bool]:
    if advice.recommended is None:
        return text.Table(f"{name}: {advice.verdict}", ["strategy"], []), False
    rows = [row for row in advice.records() if row["status"] == "ok"]
    real_s = {row["spec"]: _to_target(runs, row["spec"]) for row in rows}
    body, errors, in_steps = [], [], []
    for row in rows:
        ours_s, theirs_s = row["time_to_target_s"] or math.inf, real_s[row["spec"]]
        cells = [format_seconds(s) if s < math.inf else "given up" for s in (ours_s, theirs_s)]
        if ours_s + theirs_s < math.inf:
            errors.append(ours_s / theirs_s - 1)
            in_steps.append(row["steps"] / _to_target(runs, row["spec"], "step") - 1)
            cells += [f"{errors[-1]:+.0%}", f"{in_steps[-1]:+.0%}"]
        elif ours_s < math.inf:  # It was to arrive, and never did.
            errors.append(-1)
        step = format_seconds(row["step_s"]) if row["step_s"] else "?"
        body.append([row["spec"] + " (advised)" * row["recommended"], step, *cells])
    behind = real_s[advice.recommended] / min(real_s.values()) - 1
    worst = max(errors, key=abs)
    title = (
        f"{name}: the advised strategy is {behind:.0%} behind the best. Predictions are off by a "
        f"median of {statistics.median(map(abs, errors)):.0%}, and by {worst:+.0%} at worst. "
        f"Their steps alone are off by {max(in_steps, key=abs, default=math.nan):+.0%} at worst."
    )
    table = text.Table(title, ["strategy", "step", "predicted", "real", "off", "in steps"], body)
    return table, behind <= 0.1 and abs(worst) <= 0.25


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    good = 0
    for name, network in product(TASKS, NETWORKS):
        task = f"scripts/study_tasks.py:{name}"
        advised, real = (folder / f"{name}-{network}{end}.json" for end in ("", "-real"))
        if not advised.exists():
            real.unlink(missing_ok=True)
            advise(task, network, advised)
        advice = Advice(reader.read(advised))
        if advice.recommended and not real.exists():
            really_train(task, advice, real)
        runs = reader.read(real)["cases"] if advice.recommended else []
        table, is_good = judge(f"{name}, {network}", advice, runs)
        print(text.plain(table), end="\n\n", flush=True)
        good += is_good
    print(f"In {good} of 6, the advice is within 10% of the best and every time within 25%.")
    sys.exit(good < 5)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
