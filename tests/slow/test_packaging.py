"""What a user installs is whole, and works away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import aggbench

ROOT = Path(__file__).parents[2]

# The ranks import this file too.
STRATEGY = """
import aggbench
import aggbench_cli

assert aggbench.__file__.startswith({folder!r}), aggbench.__file__
assert aggbench_cli.__file__.startswith({folder!r}), aggbench_cli.__file__


class Installed(aggbench.AllReduceAggregation):
    pass
"""


def run(*command, cwd):
    clean = {
        key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "GIT_"))
    }
    done = subprocess.run(command, cwd=cwd, env=clean, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree as it is, with the leavings of an earlier build."""
    folder = tmp_path_factory.mktemp("source")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", "--all", cwd=folder)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    run("git", *author, "commit", "--no-gpg-sign", "--message=Copy", cwd=folder)
    (folder / "build/lib/aggbench").mkdir(parents=True)
    (folder / "build/lib/aggbench/stale.py").touch()
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", ".", cwd=source)
    return next(source.glob(f"dist/aggbench-{aggbench.__version__}-*.whl"))


def test_the_wheel_has_the_files_of_both_packages_and_no_others(source, wheel):
    tracked = run("git", "ls-files", "aggbench", "cli", cwd=source).split()
    packed = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert sorted(name.replace("aggbench_cli/", "cli/") for name in packed) == sorted(tracked)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_measures_and_reports(way, source, wheel, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    pip = sys.executable, "-m", "pip", "--python", venv / "bin/python"
    what = wheel if way == "wheel" else f"git+{source.as_uri()}"
    run(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", what, cwd=tmp_path)

    (tmp_path / "mine.py").write_text(STRATEGY.format(folder=str(venv)))
    options = "--model=mlp", "--strategy=mine.py:Installed", "--strategy=fp16", "--output=run.json"
    run(venv / "bin/aggbench", "run", *options, cwd=tmp_path)
    run(venv / "bin/aggbench", "report", "run.json", "--output=report.html", cwd=tmp_path)

    result = json.loads((tmp_path / "run.json").read_text())
    assert result["machine_info"]["aggbench"] == aggbench.__version__
    assert {case["status"] for case in result["cases"]} == {"ok"}
    assert "Installed" in (tmp_path / "report.html").read_text()
    shutil.rmtree(venv)  # pytest would keep its gigabyte.
