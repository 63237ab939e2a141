"""Runs that share an output file, or end before they have anything to put in it."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from aggbench.analysis import results
from aggbench.bench import runner

RUN = "run --model mine.py:tiny --iters 1 --strategy allreduce --world-size 1"
SAVED = Path(__file__).parents[1] / "analysis/files/run-1.json"


def test_a_name_that_another_run_takes_during_the_imports_is_refused(cli):
    rival = f"import shutil\nshutil.copy({str(SAVED)!r}, 'out.json')\n"
    Path("late.py").write_text(rival + Path("mine.py").read_text())
    result = cli(f"{RUN} --strategy late.py:Mean --output out.json", status=2)
    assert "out.json exists" in result.stderr
    assert Path("out.json").read_text() == SAVED.read_text()


@pytest.mark.parametrize("order", ["abab", "baab"])
def test_a_run_that_forces_its_way_in_costs_neither_its_cases(tmp_path, order):
    path = tmp_path / "out.json"
    files = {name: results.ResultFile(path, results.new_document("run", name)) for name in "ab"}
    warnings = [files[name].put(index // 2, {"of": name}) for index, name in enumerate(order)]
    for name, file in files.items():
        file.close()
        assert json.loads(file.path.read_text())["cases"] == [{"of": name}] * 2
    (warning,) = filter(None, warnings)
    assert f"something else has written {path}" in warning


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("output", ["", "--output results/new.json", "--output old.json --force"])
def test_an_ending_before_the_first_case_leaves_no_file(cli, monkeypatch, ending, output):
    monkeypatch.setattr(runner.Ranks, "attempt", lambda *_: signal.raise_signal(ending))
    Path("old.json").write_text("precious")
    usual = signal.default_int_handler if ending == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(ending, usual)  # A background job starts with some ignored.
    try:
        result = cli(f"{RUN} {output}", status=128 + ending)
    finally:
        signal.signal(ending, before)
    assert result.stderr.endswith("No case was saved.\nInterrupted.\n")
    assert (result.document, Path("old.json").read_text()) == (None, "precious")


@pytest.mark.parametrize("command", ["compare", "report --chart time --output a.csv"])
def test_a_run_that_has_no_case_yet_does_not_block_its_folder(cli, command):
    results.ResultFile(Path("all/begun.json"), json.loads(SAVED.read_text()) | {"cases": []})
    shutil.copy(SAVED, "all")
    assert "Warning: all/begun.json has no case yet" in cli(f"{command} all").stderr
