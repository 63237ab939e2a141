import csv
import io
import json
import math
import random
from pathlib import Path

import pytest
from scipy import stats

from aggbench.analysis.compare import change
from tests.analysis.cases import case, counted, save

FILES = Path(__file__).parent / "files"


def steady(spec, ms, **more):
    return case(spec, [ms * (1 + i / 1000) for i in range(-5, 6)], **more)


def launched(spec, medians_ms, calibration_s=1):
    return case(
        spec, medians_ms, launches=[{"samples": 1, "yardstick_s": calibration_s}] * len(medians_ms)
    )


def compared(cli, options, status=0):
    return json.loads(cli(f"compare {options} --format json", status).stdout)["comparisons"]


def test_one_file_is_ranked_for_each_workload(cli):
    models = [
        steady(s, ms, model=m) for m in "ab" for s, ms in (("allreduce", 10), ("x", 30), ("y", 5))
    ]
    save("in.json", *models, steady("z", 1, model="b", status="failed", error="it broke"))
    rows = compared(cli, "in.json")
    assert [row["model"] + row["spec"][0] for row in rows] == [
        "ay",
        "aa",
        "ax",
        "by",
        "ba",
        "bx",
        "bz",
    ]
    assert [row["verdict"] for row in rows[3:]] == ["faster", "baseline", "slower", "failed"]
    (only,) = compared(cli, "in.json --baseline X --strategy y --model a")
    assert (only["ratio"], only["reference"]) == (pytest.approx(1 / 6), "x")
    assert [row["spec"] for row in compared(cli, "in.json --sort change --model a")][:2] == [
        "x",
        "y",
    ]
    assert "it broke" in cli("compare in.json").stdout


def test_files_are_matched_and_nothing_is_dropped(cli):
    Path("runs").mkdir()
    old = [steady(name, 10, seed=0) for name in ("same", "slow", "fast", "gone", "broken")]
    save("runs/z.json", *old, datetime="2020-01-01T00:00:00")
    new = [steady("new", 1), steady("fast", 5), steady("slow", 13), steady("same", 10.3)]
    save("runs/a.json", *new, steady("broken", 1, status="failed"), machine_info={"torch": "9"})
    verdicts = {row["spec"]: row["verdict"] for row in compared(cli, "runs")}
    assert list(verdicts.values()) == [
        "no change",
        "slower",
        "faster",
        "missing",
        "failed",
        "unmatched",
    ]
    output = " ".join(cli("compare runs").stdout.split())
    assert all(
        f"The {what} of z.json and a.json differ" in output
        for what in ("machines", "versions", "data")
    )
    tripped = compared(cli, "runs --fail-if median:10%", status=1)
    assert [row["spec"] for row in tripped if row["regression"]] == ["slow", "gone", "broken"]
    cli("compare runs --fail-if median:40% --strategy s* --strategy new")


def test_the_spread_between_launches_decides(cli):
    save("old.json", launched("steady", [10, 10.1, 9.9]), launched("noisy", [8, 10, 13]))
    save("new.json", launched("steady", [12, 12.1, 11.9]), launched("noisy", [9, 12, 15]))
    rows = compared(cli, "old.json new.json --fail-if median:10%", status=1)
    assert [(row["verdict"], bool(row["regression"])) for row in rows] == [
        ("slower", True),
        ("no change", False),
    ]


def test_few_launches_give_students_interval():
    old, new = [10, 10.4, 9.5], [12, 12.9]
    found = change.between(change.Times(10, old, old), change.Times(12.45, new, new))
    logs = [[*map(math.log, side)] for side in (new, old)]
    squares = sum(stats.tvar(side) * (len(side) - 1) for side in logs) + 2 * 0.03**2
    scale = math.sqrt(squares / 5 * (1 / 3 + 1 / 2))
    ends = stats.t.interval(0.95, 5, stats.tmean(logs[0]) - stats.tmean(logs[1]), scale)
    assert [found.low, found.high] == pytest.approx([*map(math.exp, ends)])


def test_the_interval_covers_the_truth_nineteen_times_in_twenty():
    generator = random.Random(0)

    def times(scale):
        launches = [scale * math.exp(generator.gauss(0, 0.1)) for _ in range(5)]
        return change.Times(sorted(launches)[2], launches, launches)

    changes = [change.between(times(1), times(1.3)) for _ in range(2000)]
    assert 0.93 < sum(each.low < 1.3 < each.high for each in changes) / 2000 < 0.985


@pytest.mark.parametrize(
    ("figure", "old", "new", "status"),
    [
        ("wire_bytes", 100, 111, 1),
        ("wire_bytes", 100, 109, 0),
        ("wire_bytes", 100, None, 1),
        ("wire_bytes", None, 100, 2),
        ("relative_error", 0, 3e-8, 0),
        ("relative_error", 0, 0.01, 1),
        ("peak_memory_bytes", 1e6, 2e6, 1),
    ],
)
def test_gates_on_other_figures(cli, figure, old, new, status):
    files = [
        save(f"{i}.json", steady("x", 1, **{figure: value})) for i, value in enumerate((old, new))
    ]
    cli(f"compare {' '.join(files)} --fail-if {figure}:10%", status)


def test_across_one_condition(cli):
    save("cpu.json", steady("x", 10), steady("x", 20, layout="bucketed", bucket_mb=25))
    save("gpu.json", steady("x", 1, device="cuda", backend="nccl"))
    assert "add --across device" in cli("compare cpu.json gpu.json", status=2).stderr
    rows = compared(cli, "cpu.json gpu.json --across device")
    assert [(row["ratio"], row["verdict"]) for row in rows] == [(0.1, "faster"), (None, "missing")]
    assert [row["ratio"] for row in compared(cli, "cpu.json --across layout")] == [2]


def test_training_runs_compare_too(cli):
    slower = json.loads((FILES / "train-1.json").read_text())
    for point in (point for each in slower["cases"] for point in each["curve"]):
        point.update(seconds=9 * point["seconds"], loss=2 * point["loss"])
    Path("slower.json").write_text(json.dumps(slower))
    rows = compared(cli, f"{FILES}/train-1.json slower.json --fail-if loss:5%", status=1)
    assert [row["ratio"] for row in rows] == pytest.approx([9, 9])
    assert "within 2% of topk's" in cli("compare slower.json --baseline topk").stdout


@pytest.mark.parametrize("name", ["<script>", "=1+1", "[red]", r"a_b&\input{x}%", "\x1b[2J\ud800"])
def test_names_stay_text_in_every_format(cli, name):
    files = f"{save('a.json', steady(name, 1))} {save('b.json', steady(name, 2))}"
    shown = {
        s: cli(f"compare {files} --format {s}").stdout
        for s in ("table", "markdown", "latex", "csv")
    }
    assert "\x1b" not in "".join(shown.values())
    assert name in shown["table"] or "\x1b" in name
    assert "<script>" not in shown["markdown"] + shown["latex"]
    assert r"\input" not in shown["latex"]
    assert shown["latex"].count(" & ") == 14
    assert next(csv.DictReader(io.StringIO(shown["csv"])))["spec"][0] != "="


@pytest.mark.parametrize("name", ["<script>x", "=1+1", "[red]"])
def test_names_stay_text_in_every_command(cli, name):
    save("run.json", counted("allreduce", 9, ("all_reduce", 800)), counted(name, 1, ("send", 8)))
    trained = json.loads((FILES / "train-1.json").read_text())
    trained["cases"][1] |= {"spec": name, "strategy": name, "options": {}}
    Path("train.json").write_text(json.dumps(trained))
    sheets = []
    for line in ("compare run.json", "compare train.json", "predict run.json"):
        assert name in cli(line).stdout
        sheets.append(cli(f"{line} --format csv").stdout)
    cli("report run.json --chart time --output time.csv")
    for sheet in (*sheets, Path("time.csv").read_text()):
        cells = {cell for row in csv.reader(io.StringIO(sheet)) for cell in row}
        assert "'" * name.startswith("=") + name in cells
        assert not [cell for cell in cells if cell.startswith("=")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("a.json b.json", "no case in common"),
        ("a.json --fail-if median:10%", "needs something to compare with"),
        ("a.json a.json --fail-if median:10", "a percentage"),
        ("a.json a.json --fail-if meidan:10%", "Did you mean 'median'?"),
        ("a.json a.json --baseline topk", "ranks one file"),
        ("a.json --strategy tpok", "Did you mean 'topk'?"),
        ("a.json --across dtype", "more than one --dtype"),
        ("empty", "holds no .json"),
    ],
)
def test_bad_usage(cli, options, message):
    save("a.json", steady("topk", 1))
    save("b.json", steady("sign", 1))
    Path("empty").mkdir()
    assert message in cli(f"compare {options}", status=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ([10], [500], 1),
        ([10], [20, 22], 1),
        ([10] * 5, [13.6, 13.7, 13.8, 14, 90], 1),
        ([10, 10], [10.9], 0),
    ],
)
def test_few_or_stalled_launches_neither_hide_nor_invent_a_regression(cli, old, new, status):
    files = [save(f"{i}.json", launched("x", each)) for i, each in enumerate((old, new))]
    cli(f"compare {' '.join(files)} --fail-if median:10%", status)


def test_a_new_option_does_not_make_a_case_missing(cli):
    save("a.json", steady("topk", 1, options={"momentum": 0}))
    save("b.json", steady("topk", 1, options={"momentum": 0.0, "new": 1}))
    assert (
        "options of a.json" in cli("compare a.json b.json --fail-if median:5% --format csv").stderr
    )


def test_a_slower_moment_of_the_same_machine_is_no_regression(cli):
    save("old.json", launched("x", [10, 10.1, 9.9, 10]))
    slow = launched("x", [13, 13.1, 12.9, 13], calibration_s=1.55)
    assert compared(cli, f"old.json {save('new.json', slow)}")[0]["ratio"] == pytest.approx(1, 0.01)
    other = save("other.json", slow, machine_info={"cpu": "another"})
    assert compared(cli, f"old.json {other}")[0]["ratio"] == pytest.approx(1.3)


@pytest.mark.parametrize(("spread", "status"), [(0.01, 1), (0.5, 0)])
def test_the_gate_on_several_launches_must_be_sure_of_half_its_limit(cli, spread, status):
    offsets = [-spread, -spread / 2, 0, spread / 2, spread]
    save("old.json", launched("x", [10 + each for each in offsets]))
    save("new.json", launched("x", [11.2 + each for each in offsets]))
    (row,) = compared(cli, "old.json new.json --fail-if time:10%", status)
    assert row["verdict"] == "slower"
