import csv
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from aggbench.aggregators.registry import BUILT_IN
from aggbench.analysis.report import charts, makers
from aggbench.analysis.report.palette import palette_for
from aggbench.analysis.rows import Row
from tests.analysis.cases import counted, save

FILES = Path(__file__).parent / "files"
HOSTILE = "</svg><script>document.title='owned'</script>$\\frac$_=1+1[red]"

# Sorts the table by time both ways, and leaves what it saw in the page.
PROBE = """<script>
const header = [...document.querySelectorAll("th")].find((th) => th.textContent === "step time");
const names = () => [...header.closest("table").tBodies[0].rows].map((r) => r.cells[0].textContent);
const orders = [0, 1].map(() => (header.click(), names()));
const page = document.documentElement;
const figures = [...document.querySelectorAll("svg")].map((s) => s.getBoundingClientRect().width);
document.body.dataset.seen = JSON.stringify({
  orders, figures, title: document.title, overflow: page.scrollWidth - page.clientWidth,
  fetched: performance.getEntriesByType("resource").length,
});
</script>"""


def points(cli, chart, *files):
    cli(f"report {' '.join(map(str, files))} --chart {chart} --output out/points.csv")
    return list(csv.DictReader(Path("out/points.csv").read_text().splitlines()))


def test_a_sweep_is_one_curve_and_the_front_leaves_out_what_is_beaten(cli):
    sweep = [
        counted(
            f"topk:ratio={n}",
            1,
            ("all_gather", n),
            strategy="topk",
            options={"ratio": n},
            relative_error=1 / n,
        )
        for n in (100, 10)
    ]
    beaten = counted("sign", 1, ("all_gather", 200), relative_error=0.5)
    found = points(cli, "error", save("in.json", *sweep, beaten))
    assert [(p["series"], p["x"]) for p in found] == [
        *[(name, size) for name in ("Pareto front", "topk") for size in ("10", "100")],
        ("sign", "200"),
    ]


def test_two_strategies_between_hosts_are_two_curves():
    rows = [
        Row(
            counted(f"hierarchical:between=({inner})", 1, ("all_reduce", size))
            | {"strategy": "hierarchical", "options": {"between": inner}}
        )
        for inner, size in (("qsgd:bits=2", 1e4), ("topk", 2e4), ("qsgd:bits=4", 3e4))
    ]
    (panel,) = charts.errors(rows)
    assert {each.label: len(each.points) for each in panel.series[1:]} == {
        "hierarchical:between=qsgd": 2,
        "hierarchical:between=(topk)": 1,
    }


def test_measured_and_predicted_points_are_told_apart(cli):
    exact, half = (
        counted("allreduce", 2, ("all_reduce", 4e6)),
        counted("fp16", 6, ("all_reduce", 2e6)),
    )
    found = points(cli, "bandwidth", save("in.json", exact, half, half | {"link": "1gbit"}))
    others = {p["kind"]: float(p["x"]) for p in found if p["kind"] != "predicted"}
    assert others == {"emulated": 1e9, "break-even": pytest.approx(4e9)}


@pytest.mark.parametrize(
    ("suffix", "start"), [("pdf", b"%PDF"), ("svg", b"<?xml"), ("PNG", b"\x89PNG")]
)
def test_one_chart_for_a_paper(cli, suffix, start):
    cli(f"report {FILES}/train-1.json --chart loss-time --output chart.{suffix}")
    assert Path(f"chart.{suffix}").read_bytes().startswith(start)


def test_each_strategy_has_a_look_of_its_own_in_every_report():
    def palette_of(*specs):
        return palette_for(
            Row({"spec": s, "strategy": s.split(":")[0], "options": {}}) for s in specs
        )

    palette = palette_of("mine", *BUILT_IN, "topk:ratio=0.1")
    colours, markers = zip(*palette.values(), strict=True)
    assert len({*colours}) == len({*markers}) == len(BUILT_IN) + 3
    assert palette_of("sign")["sign"] == palette["sign"]
    assert len({*palette_of(*(f"topk:{n}" for n in range(100))).values()}) == 101


def test_bad_usage(cli):
    assert (
        "support: loss-steps"
        in cli(f"report {FILES}/train-1.json --chart size --output a.svg", 2).stderr
    )
    assert ".html" in cli(f"report {FILES} --output a.pdf", 2).stderr
    assert "cannot write" in cli(f"report {FILES} --chart time --output mine.py/a.csv", 2).stderr


def test_the_page_in_a_browser(cli, tmp_path):
    flat = [
        counted(name, ms, ("all_reduce", size), model=f"{size}B", size_bytes=size, world_size=n)
        for name, ms, size, n in [("fp16", 0.001, 8, 2), ("fp16", 9e6, 64, 2), ("fp16", 3, 64, 4)]
    ]
    failed = counted(HOSTILE, 1, status="failed", error=HOSTILE)
    more = save(
        "more.json",
        *flat,
        counted(HOSTILE, 2, ("all_reduce", 8)),
        failed | {"op": "sum"},
        command=HOSTILE,
    )
    cli(f"report {FILES} {more}")
    page = Path("report.html").read_text()
    of_runs = [
        name for name in makers.MAKERS if not name.startswith(("recorded-", "winner", "sweep"))
    ]
    assert re.findall(r'<section id="(.*?)"', page) == of_runs
    assert re.search(
        r"<h1>For .* reached the target first.*<li>For .*emulated.* faster than", page, re.DOTALL
    )
    assert "http" not in page.replace("http-equiv", "")
    assert HOSTILE not in page
    assert f">{HOSTILE}</td>" in html.unescape(page)
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("the rest needs Chromium")
    Path("probed.html").write_text(page.replace("</body>", PROBE + "</body>"))
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{each}" for each in quiet)]
    flags += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path}/profile"]
    command = [
        browser,
        *flags,
        "--window-size=500,800",
        "--dump-dom",
        f"file://{tmp_path}/probed.html",
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    seen = json.loads(html.unescape(re.search(r'data-seen="(.*?)"', dom)[1]))
    assert (seen["title"][:9], seen["overflow"], seen["fetched"]) == ("aggbench:", 0, 0)
    assert all(300 < width <= 500 for width in seen["figures"])
    assert [(order[0], order[-1]) for order in seen["orders"]][1] == ("fp16", HOSTILE)
    assert seen["orders"][0][-2:] == ["fp16", HOSTILE]
