"""What the predictions assume, and what may make them wrong, in sentences."""

from collections import defaultdict
from typing import Any

from aggbench.analysis import compute, findings
from aggbench.analysis.findings import listed
from aggbench.analysis.predict.forecast import Ranking
from aggbench.analysis.predict.prediction import Prediction
from aggbench.analysis.rows import rows_of
from aggbench.network import TRANSPORTS
from aggbench.units import format_bytes

_RINGS = (
    " Ideal rings are what that release assumed: with a latency, gloo takes longer, and NCCL on "
    "many hosts far less."
)


def _estimate(estimated: list[Prediction]) -> str:
    runs = {each.row["spec"]: each.carried.timed for each in estimated}
    passes = [
        f"{spec} {run.row['compute_s'] / compute.copy_seconds(run):.2g}"
        for spec, run in runs.items()
    ]
    return (
        "Compute times are an estimate, and nothing has run on a GPU: each strategy makes as many "
        f"passes over memory as it took time for on the CPU ({listed(passes)}), at "
        f"{format_bytes(estimated[0].scenario.gpu_bytes_per_s or 0)}/s. Give your card's "
        "--memory-bandwidth, or measured times with --compute-from."
    )


def _about_clusters(rankings: list[Ranking]) -> list[str]:
    found = []
    for cluster in dict.fromkeys(ranking.cluster for ranking in rankings):
        if cluster.measured_between and cluster.between:
            found.append(
                f"The measured times are read as links of {cluster.between.in_words()} between "
                "hosts. Other bandwidths change only their time on the wire."
            )
    rows = [row for each in rankings[0].strategies for row in each.rows if row.shares_links]
    if rows and all(ranking.cluster.ranks_per_host == 1 for ranking in rankings):
        found.append(
            "The run had several ranks on a host, and these predictions have one: give "
            "--ranks-per-host if yours have more."
        )
    return found


def assumptions(rankings: list[Ranking]) -> list[str]:
    predictions = [each for ranking in rankings for each in ranking.predictions]
    transports = listed(TRANSPORTS[ranking.cluster.transport] for ranking in rankings)
    found = [f"Calls are costed for {transports}; --transport chooses another."]
    if estimated := [each for each in predictions if each.is_estimated]:
        found.append(_estimate(estimated))
    elif rankings[0].scenario.compute_scale == 1 and any(
        each.carried.timed.row["device"] == "cpu" for each in predictions
    ):
        found[0] += " Compute times are a CPU's; --device cuda estimates a GPU's."
    if any(each.carried.run.trace is None for each in predictions):
        found.append(
            "This file is of an earlier release, and has the busiest rank's calls but no trace. "
            "Assumed: every rank makes those calls, one after another. Run again for a trace."
        )
        if any(ranking.cluster.transport == "ring" for ranking in rankings):
            found[-1] += _RINGS
    found += _about_clusters(rankings)
    if rankings[0].scenario.step_time_s and any(
        each.step.cover and each.step.exposed == 1 for each in predictions
    ):
        found.append(
            "The gradients fit in one bucket, which leaves after the backward pass, so none of "
            "their traffic hides. Smaller buckets would let it: see bucket_mb."
        )
    by_text = defaultdict(list)
    for each in predictions:
        for text in each.carried.assumptions:
            by_text[text].append(each.row["spec"])
        if source := each.row["stands_in"]:
            text = f"it works between hosts as {source} did alone, since its own run had one host"
            by_text[text].append(each.row["spec"])
    specs = {each.row["spec"] for each in predictions}
    for text, names in by_text.items():
        whom = "all" if {*names} == specs and len(specs) > 1 else listed(names)
        found.append(f"Assumed for {whom}: {text}.")
    if not any(each.row.is_baseline for each in predictions):
        found.append("With no allreduce to go by, it is taken to need no compute time.")
    if not any(each.row.is_half for each in predictions):
        found.append("With no fp16 to go by, 16-bit all-reduce is taken to convert in no time.")
    return found


def _left_out(rankings: list[Ranking], document: dict[str, Any]) -> list[str]:
    strategies = [each for ranking in rankings for each in ranking.strategies]
    shown = {(each.rows[0].method, each.rows[0]["model"]) for each in strategies}
    left = [row for row in rows_of(document) if (row.method, row["model"]) not in shown]
    found = findings.about_flaws([row for row in left if row.is_unseen])
    if others := [row["spec"] for row in left if not row.is_unseen]:
        also = ", and of a matching case in the file of --compute-from" * bool(strategies[0].timed)
        found.append(
            f"Left out, for want of a counted run on two ranks or more{also}: {listed(others)}."
        )
    return found


def warnings(rankings: list[Ranking], document: dict[str, Any]) -> list[str]:
    predictions = [each for ranking in rankings for each in ranking.predictions]
    found = [*dict.fromkeys(text for ranking in rankings for text in ranking.cluster.caveats())]
    timed = [each.carried.timed.row for each in predictions]
    if crowded := [row["world_size"] for row in timed if row["oversubscribed"]]:
        found.append(
            f"The run on {listed(crowded)} ranks was oversubscribed, so its compute times are too "
            "long. Run with fewer ranks or threads, or correct them with --compute-scale."
        )
    elif crowded := [
        r["world_size"] for p in predictions for r in p.scaling.rows if r["oversubscribed"]
    ]:
        found.append(
            f"The run on {listed(crowded)} ranks was oversubscribed, so its bytes and errors are "
            "used, and its times are not."
        )
    pairs = zip(predictions, timed, strict=True)
    if idle := [
        r["spec"] for p, r in pairs if r["world_size"] == 1 and p.scaling.mixes_with_neighbors
    ]:
        found.append(
            f"One rank has no neighbours, so the compute time of {listed(idle)} is too short."
        )
    found += findings.about_workloads([each.row for each in predictions])
    if failed := [each.row["spec"] for each in predictions if each.scaling.failed_sizes]:
        found.append(f"The run of {listed(failed)} failed on some number of ranks: see the file.")
    return found + _left_out(rankings, document)
