import csv
import io
import json
from pathlib import Path

import pytest

from aggbench.analysis import formats, results
from tests.analysis.cases import case, document


def flowing(*cases):
    return " ".join(formats.render(document(*cases), "table").split())


def test_more_ranks_than_cores_are_pointed_out():
    shown = [flowing(case("allreduce", [1], oversubscribed=each)) for each in (True, False)]
    assert ["Oversubscribed" in text for text in shown] == [True, False]


def test_figures_and_the_closing_sentence():
    exact = case("allreduce", [30, 31, 32], wire_bytes=6e6, relative_error=0)
    lossy = case("topk", [9, 10, 11], wire_bytes=6e4, relative_error=0.8, accumulated_error=0.25)
    text = flowing(exact, lossy)
    assert "topk 10.0 ms ±5% 3.1× ? ? 60.0 kB 0.8 0.25 ?" in text
    assert text.endswith(
        "topk aggregated fastest, 3.1× faster than allreduce, at an accumulated error of 0.25. "
        "topk sent the fewest bytes, 100× fewer than allreduce, at an accumulated error of 0.25. "
        "This ranks the time to aggregate, not to learn: a lossy strategy may need more steps, or "
        "never arrive. aggbench advise measures which one reaches your loss soonest."
    )


@pytest.mark.parametrize("samples_ms", [[9.7, 9.8, 9.9], [4, 8, 14]])
def test_a_lead_that_is_small_or_within_the_noise_is_no_win(samples_ms):
    assert "about as fast" in flowing(case("allreduce", [10, 10, 10]), case("fp16", samples_ms))


def test_bus_bandwidth():
    sweep = [
        case("allreduce", [1], model=f"{n}MB", size_bytes=n * 10**6, elements=n * 250_000)
        for n in (4, 8)
    ]
    assert "8MB 1.00 ms 1.0× 8.00 12.0 " in flowing(*sweep).replace("1.00×", "1.0×")


@pytest.mark.parametrize("name", ["<script>", "=1+1", "[red]", "a|b*c", "\x1b[2J", "模型" * 40])
def test_names_stay_text(name):
    saved = document(case("allreduce", [1]), case(name, [2]))
    table, markdown, commas = (
        formats.render(saved, style) for style in ("table", "markdown", "csv")
    )
    assert "\x1b" not in table + markdown + commas
    assert name.replace("\x1b", r"\x1b") in table
    assert max(map(len, table.splitlines())) <= 100
    assert "<script>" not in markdown
    assert len({line.replace(r"\|", "").count("|") for line in markdown.splitlines()} - {0}) == 1
    cell = list(csv.DictReader(io.StringIO(commas)))[1]["strategy"]
    assert cell == ("'" if name[0] == "=" else "") + name.replace("\x1b", r"\x1b")
    assert json.loads(formats.render(saved, "json")) == saved


def test_new_files_never_replace_each_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({results.ResultFile(None, document()).path for _ in range(3)}) == 3


def test_an_old_file_stays_until_there_is_a_case(tmp_path):
    (tmp_path / "old.json").write_text("precious")
    file = results.ResultFile(tmp_path / "old.json", document())
    assert file.path.read_text() == "precious"
    file.put(0, case("allreduce", [1]))
    assert len(json.loads(file.path.read_text())["cases"]) == 1
    assert list(tmp_path.iterdir()) == [file.path]


def test_results_go_elsewhere_if_their_folder_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    file = results.ResultFile(tmp_path / "gone/out.json", document())
    Path(tmp_path / "gone").rename(tmp_path / "moved")
    assert "The results go to" in file.put(0, case("allreduce", [1]))
    assert len(json.loads(file.path.read_text())["cases"]) == file.saved == 1
