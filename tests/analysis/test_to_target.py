"""Times to a loss, and the advice that follows from them, from files made by hand."""

import csv
import html
import json
import re
from pathlib import Path

import pytest

from aggbench.analysis.advice import LINES, Advice
from aggbench.network import Cluster
from aggbench.network.trace import Call
from tests.analysis.cases import SHARED, counted, document, save, traced

#: With this, an all-reduce of n bytes on two ranks takes n microseconds.
LINK = "--link 8mbit --transport ring"


def trained(spec, size, steps, seed=0, lr=0.1, length=1000, kind="all_reduce", **more):
    """It sends `size` bytes in a step, and its loss passes 2 after `steps`, or never."""

    def calls(rank, world_size, _):
        peer = 1 - rank if kind == "send" else None
        kinds = ("send", "recv") if kind == "send" else (kind,)
        return tuple(Call(each, size, tuple(range(world_size)), peer) for each in kinds)

    step = traced(spec, calls)
    losses = [(0, 3), (steps, 2), (length, 1)] if steps else [(0, 3), (length, 2.5)]
    curve = [{"step": s, "seconds": s / 100, "wire_bytes": s * size, "loss": y} for s, y in losses]
    about = {"strategy": spec.split(":")[0], "spec": spec, "world_size": 2, "steps": length}
    about |= {"lr": lr, "seed": seed, "curve": curve, "aggregating_s": 0, "passes_s": 0.1}
    keys = "samples_s median_s compute_s decode_s operations wire_bytes trace send_rounds"
    own = {key: step[key] for key in [*keys.split(), "tensors", "elements"]}
    return SHARED | about | {"aggregation": own} | more


EXACT, HALF = trained("allreduce", 4e5, 100), trained("fp16", 2e5, 100)
SPARSE = trained("topk", 4e3, 400)


def predicted(cli, options, *cases, others=""):
    path = save("train.json", *cases, kind="train", target_loss=2)
    found = json.loads(cli(f"predict {path} {others} {options} --format json").stdout)
    return {each["spec"]: each for each in found["predictions"]} | found


def advised(*cases, framework="ddp", **more):
    cluster = Cluster.parse("8mbit", transport="ring").to_json()
    advice = {"world_size": 2, "cluster": cluster, "framework": framework, "model": "mlp"}
    advice |= {"model_bytes": 400_000, "passes_s": 0.1, "matters": True, "untried": []}
    cases = [case | {"hosts": 1} for case in cases]
    return document(*cases, kind="train", target_loss=2, advice=advice | more)


def test_the_time_is_the_steps_times_the_step_and_the_quickest_step_can_lose(cli):
    found = predicted(cli, LINK, EXACT, HALF, SPARSE, trained("sign", 1e4, None))
    expected = {"allreduce": 100 * 0.5, "fp16": 100 * 0.3, "topk": 400 * 0.104, "sign": None}
    assert {spec: found[spec]["time_to_target_s"] for spec in expected} == pytest.approx(expected)
    assert [each["spec"] for each in found["predictions"]] == ["fp16", "topk", "allreduce", "sign"]
    assert found["recommendations"][0]["strategy"] == "fp16"
    assert found["fp16"]["time_to_target_low_s"] < 30 < found["fp16"]["time_to_target_high_s"]
    assert (found["sign"]["steps"], found["sign"]["step_s"]) == (None, pytest.approx(0.11))


def test_an_all_reduce_at_the_start_counts_once(cli):
    once = trained("diloco", 4e3, 100, startup_all_reduces=1)
    once["aggregation"]["elements"] = once["elements"] = 100_000
    found = predicted(cli, LINK, EXACT, once)["diloco"]
    assert (found["step_s"], found["time_to_target_s"]) == pytest.approx((0.104, 10.4 + 0.4))


def test_other_clusters_step_times_and_targets(cli):
    found = predicted(cli, f"{LINK} --world-size 8 --step-time 1s --target-loss 2.5", EXACT)
    assert found["allreduce"]["time_to_target_s"] == pytest.approx(50 * (1 + 0.4 * 2 * 7 / 8))
    assert "8 ranks need as many steps as 2 did" in " ".join(found["assumptions"])
    fast = predicted(cli, "--link 100gbit", EXACT, HALF, SPARSE)
    assert fast["recommendations"][0]["text"].startswith("Change nothing")


def test_a_run_of_a_large_model_gives_the_cost_and_the_stand_in_the_steps(cli):
    large = [counted(s, 0, ("all_reduce", n), model="big") for s, n in [("allreduce", 4e6)]]
    run = save("run.json", *large, counted("topk", 0, ("all_reduce", 4e4), model="big"))
    found = predicted(cli, f"{LINK} --step-time 0.1", EXACT, HALF, SPARSE, others=run)
    assert found["topk"]["time_to_target_s"] == pytest.approx(400 * 0.14)
    assert found["allreduce"]["time_to_target_s"] == pytest.approx(100 * 4.1)
    assert (found["fp16"]["steps"], found["fp16"]["time_to_target_s"]) == (100, None)
    assert "--step-time" in cli(f"predict train.json {run}", 2).stderr


def test_steps_on_a_small_graph_are_not_taken_for_a_large_one(cli):
    gossip = trained("gossip", 1e3, 100, kind="send", target="weights")
    assert predicted(cli, LINK, EXACT, gossip)["recommendations"][0]["strategy"] == "gossip"
    there = predicted(cli, f"{LINK} --world-size 16", EXACT, gossip)
    assert there["gossip"]["time_to_target_s"] is None
    assert "graph of neighbours" in there["gossip"]["reason"]


def test_an_earlier_releases_file_says_what_it_lacks(cli):
    old = Path(__file__).parent / "files/train-1.json"
    assert "give predict both files" in cli(f"predict {old}", 2).stderr


@pytest.mark.parametrize(
    ("half_steps", "bold_steps", "expected"),
    [
        ([100], [97], "fp16"),
        ([100], [90], "topk"),
        ([90, 110], [100, 80], "fp16"),
        ([90, 110], [80, 100], "topk"),
        ([155], [155], "allreduce"),
        ([100, None], [140], "topk"),
    ],
)
def test_a_tie_goes_to_the_simpler_strategy(half_steps, bold_steps, expected):
    plain = [EXACT | {"seed": seed} for seed in range(2)]
    rivals = [
        trained(spec, 2e5, steps, seed)
        for spec, by_seed in (("topk", bold_steps), ("fp16", half_steps))
        for seed, steps in enumerate(by_seed)
    ]
    assert Advice(advised(*plain, *rivals)).recommended == expected


def test_each_strategy_has_its_soonest_rate_and_each_seed_its_own_length():
    runs = [trained("topk", 4e3, 300, lr=0.2), trained("topk", 4e3, 200)]
    runs += [trained("topk", 4e3, None, seed=1), trained("topk", 4e3, 220, seed=1, length=1500)]
    best = Advice(advised(EXACT, EXACT | {"seed": 1}, *runs)).records()[0]
    assert [best[key] for key in ("lr", "steps", "seeds", "schedule_steps")] == [0.1, 210, 2, 1500]


def test_a_strategy_that_was_spared_a_hard_seed_does_not_overtake():
    hard = trained("allreduce", 4e5, 200, seed=1), trained("qsgd", 1e5, 200, seed=1)
    advice = Advice(advised(EXACT, trained("qsgd", 1e5, 100), trained("sign", 1e5, 120), *hard))
    found = {row["spec"]: (row["steps"], row["steps_scale"]) for row in advice.records()}
    assert found == {"qsgd": (150, 1), "sign": (180, 1.5), "allreduce": (150, 1)}
    assert advice.recommended == "qsgd"
    assert re.search(r"^sign .* ~180 ", advice.render("table"), re.MULTILINE)


@pytest.mark.parametrize(("steps", "lr"), [(95, 0.1), (50, 0.2)])
def test_a_rate_with_fewer_seeds_must_be_clearly_sooner(steps, lr):
    runs = [trained(s, 4e3, 100, seed) for s in ("allreduce", "topk") for seed in (0, 1)]
    rows = Advice(advised(*runs, trained("topk", 4e3, steps, lr=0.2))).records()
    assert {row["spec"]: row["lr"] for row in rows} == {"allreduce": 0.1, "topk": lr}


def test_the_bound_of_a_row_that_fell_short_counts_the_seeds_that_arrived():
    runs = trained("topk", 4e3, 100), trained("topk", 4e3, None, seed=1, length=300)
    table = Advice(advised(EXACT, EXACT | {"seed": 1}, *runs)).render("table")
    assert re.search(r"^topk .* > 200 .* > 20.8 s", table, re.MULTILINE)


def test_a_searchs_runs_do_not_show_a_lower_loss(cli):
    Path("advice.json").write_text(json.dumps(advised(EXACT, HALF)))
    assert "run advise with this one" in cli("predict advice.json --target-loss 1.9", 2).stderr
    assert "Use fp16" in cli("predict advice.json --target-loss 2.1").stdout


def test_a_search_that_was_cut_off_does_not_advise_to_change_nothing():
    assert Advice(advised(EXACT)).recommended == "allreduce"
    for untried in (["topk"], None):
        advice = Advice(advised(EXACT, untried=untried))
        assert (advice.recommended, advice.line, advice.verdict[:9]) == (None, None, "No advice")
        assert not any(row["recommended"] for row in advice.records())
        assert Advice(advised(EXACT, HALF, untried=untried)).recommended == "fp16"


def test_a_stand_ins_bytes_are_never_the_large_models():
    (row,) = Advice(advised(EXACT, model="big", step_time_s=1, untried=["fp16"])).records()
    assert (row["steps"], row["step_s"]) == (100, None)


@pytest.mark.parametrize("framework", LINES)
def test_the_line_holds_the_spec_as_text(framework):
    spec = "it's.py:Odd"
    odd = trained(spec, 4e3, 100, target="weights")
    code, _ = Advice(advised(EXACT, odd, framework=framework)).line
    assert spec in compile(code, "", "exec").co_consts
    assert ("AggregatingOptimizer" in code) == (framework in ("ddp", "fsdp", "optimizer"))


def test_the_page_leads_with_the_advice_and_labels_leave_the_line_alone(cli):
    Path("advice.json").write_text(json.dumps(advised(EXACT, HALF, SPARSE)))
    cli("report advice.json --label '<b>Half=fp16'")
    page = Path("report.html").read_text()
    assert "<h1>Use &lt;b&gt;Half: it is predicted to reach loss 2 in 30.0 s" in page
    assert "<pre>aggbench.training.attach(ddp_model, 'fp16')</pre>" in html.unescape(page)
    assert re.findall(r'<section id="(.*?)"', page) == ["winner", "loss-steps"]
    assert ">target, 2<" in page
    assert "one label" in cli("report advice.json --label topk=fp16", 2).stderr


def points(cli, chart, *cases):
    path = save("train.json", *cases, kind="train", target_loss=2)
    cli(f"report {path} --chart {chart} --output points.csv")
    return list(csv.DictReader(Path("points.csv").read_text().splitlines()))


def test_the_map_agrees_with_predict(cli):
    cases = trained("allreduce", 4e6, 100), trained("fp16", 2e6, 110), trained("topk", 4e4, 200)
    cells = {(float(p["x"]), int(p["y"])): p["series"] for p in points(cli, "winner", *cases)}
    assert {*cells.values()} == {"allreduce", "fp16", "topk"}
    options = "--world-size 2 --world-size 64 --link 100mbit --link 1gbit --link 100gbit"
    said = predicted(cli, options, *cases)["recommendations"]
    assert [each["strategy"] for each in said] == [
        cells[rate, hosts] for hosts in (2, 64) for rate in (1e8, 1e9, 1e11)
    ]


def test_a_swept_option_is_drawn_at_each_values_best_rate(cli):
    def ending_at(loss, ratio, lr):
        case = trained(f"topk:ratio={ratio}", 4e3, 100, lr=lr, options={"ratio": ratio})
        case["curve"][-1]["loss"] = loss
        return case

    runs = [ending_at(*each) for each in [(1.5, 0.01, 1), (1.7, 0.01, 2), (1.2, 0.1, 2)]]
    found = points(cli, "sweep", EXACT, *runs)
    by_ratio = [(p["series"], p["x"], p["y"]) for p in found if p["x_is"] == "ratio"]
    assert by_ratio[:2] == [("topk", "0.01", "1.5"), ("topk", "0.1", "1.2")]
    assert {(series, float(y)) for series, _, y in by_ratio[2:]} == {("allreduce", 1)}


def recording(name, spec, size, fall):
    """Its loss falls in a line, except for one lucky batch."""
    history = [{"step": s, "seconds": s, "loss": 3 - fall * s} for s in range(1, 201)]
    history[30]["loss"] = 1.5
    case = counted(spec, 100, ("all_reduce", size), history=history, recorded_steps=200)
    return save(name, case | {"encoding_s": 0, "waiting_s": 0.001}, kind="record")


def test_recordings_give_a_time_to_their_training_loss(cli):
    plain, half = (
        recording("a.json", "allreduce", 4e5, 0.01),
        recording("b.json", "fp16", 2e5, 0.008),
    )
    options = f"{LINK} --target-loss 2 --format json"
    (alone,) = json.loads(cli(f"predict {plain} {options}").stdout)["predictions"]
    assert (alone["step_s"], alone["time_to_target_s"]) == pytest.approx((0.4, 100 * 0.5))
    both = json.loads(cli(f"predict {plain} {half} {options}").stdout)["predictions"]
    times = {each["spec"]: each["time_to_target_s"] for each in both}
    assert times == pytest.approx({"fp16": 125 * 0.3, "allreduce": 50})
    assert "Predicted time to loss 1.066" in cli(f"predict {plain} {LINK}").stdout


def test_only_the_last_of_several_backward_passes_hides_traffic(cli):
    """All of the 0.4 s but the last bucket could hide behind two thirds of 0.9 s."""
    large = EXACT | {"aggregation": EXACT["aggregation"] | {"elements": 10**9}}
    for passes, step_s in ((1, 0.9), (6, 0.9 + 0.4 - 0.1)):
        found = predicted(cli, f"{LINK} --step-time 0.9", large | {"accumulation_steps": passes})
        assert found["allreduce"]["step_s"] == pytest.approx(step_s, rel=0.01)
    asked = {"model_bytes": 4 * 10**9, "passes_s": 7000}
    gains = [Advice(advised(**asked, accumulation_steps=n)).could_gain for n in (1, 8)]
    assert gains == [False, True]


def test_other_commands_repeat_the_advice(cli):
    Path("a.json").write_text(json.dumps(advised(EXACT, HALF, SPARSE, step_time_s=1e-3)))
    cli("report a.json --strategy fp16")
    said = [cli(line).stdout for line in ("predict a.json", "compare a.json")]
    for text in [*said, Path("report.html").read_text()]:
        assert "Use topk: it is predicted to reach loss 2 in 2.00 s" in text


def test_a_stand_ins_rate_and_length_are_given_as_ratios():
    timed = [
        counted(s, 0, ("all_reduce", n), model="big")
        for s, n in [("allreduce", 4e6), ("topk", 4e3)]
    ]
    sparse = trained("topk", 4e3, 400, lr=0.2, length=1500)
    saved = advised(EXACT, sparse, model="big", step_time_s=0.1) | {"aggregation": timed}
    assert (
        "2× your learning rate, on a schedule of 1.5× your steps (allreduce: 1× and 1×)"
        in Advice(saved).line[1]
    )


def test_allreduce_does_not_win_for_want_of_its_rivals_times(cli):
    for rival in (trained("topk", 4e3, None, length=100), trained("gossip", 1e3, 100, kind="send")):
        (said,) = predicted(cli, f"{LINK} --world-size 16", EXACT, rival)["recommendations"]
        assert (said["strategy"], said["text"][:9]) == (None, "No advice")


@pytest.mark.parametrize(
    ("options", "cluster"),
    [
        ("--stragglers 10%", "8 Mbit/s, 4 ranks on a host, stragglers of 10%"),
        ("--ranks-per-host 1 --link 1gbit", "1 Gbit/s, stragglers of 30%"),
        ("--stragglers 0", "8 Mbit/s, 4 ranks on a host"),
    ],
)
def test_predict_changes_only_what_it_is_given_in_the_cluster_of_the_advice(cli, options, cluster):
    own = Cluster.parse("8mbit", 4, stragglers="30%").to_json()
    Path("a.json").write_text(json.dumps(advised(EXACT, cluster=own, world_size=8)))
    (found,) = json.loads(cli(f"predict a.json {options} --format json").stdout)["predictions"]
    assert (found["cluster"], found["world_size"]) == (cluster, 8)


def test_charts_join_the_seeds_of_a_task_that_draws_its_data_by_seed(cli):
    def file(name, data, spec):
        runs = [
            trained(spec, 4e5, 100 + 100 * n, seed=n, data_sha256=data + str(n)) for n in (0, 1)
        ]
        return save(name, *runs, kind="train", target_loss=2)

    files = (
        file("a.json", "x", "allreduce"),
        file("b.json", "x", "fp16"),
        file("c.json", "y", "topk"),
    )
    cli(f"report {' '.join(map(str, files))} --chart loss-steps --output points.csv")
    points = csv.DictReader(Path("points.csv").read_text().splitlines())
    at_target = [(p["series"], float(p["x"])) for p in points if float(p["y"]) == 2]
    assert [each for each in at_target if not each[0].startswith("target")] == [
        ("allreduce", 150),
        ("fp16", 150),
        ("topk", 150),
    ]
    assert sum(name.startswith("target") for name, _ in at_target) == 2 * 2  # Two panels.
