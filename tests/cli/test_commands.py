import re
import subprocess
import sys
from pathlib import Path

import pytest

import aggbench
from aggbench.aggregators.registry import BUILT_IN


def test_commands_that_measure_nothing_do_not_import_torch(tmp_path):
    saved = Path(__file__).parents[1] / "analysis/files/run-1.json"
    lines = ["--help", "run --help", "--version", "list topologies"]
    lines += [
        f"compare {saved}",
        f"predict {saved}",
        f"report {saved} --chart time --output {tmp_path}/a.csv",
    ]
    program = (
        "import sys, aggbench_cli\n"
        f"for line in {lines}:\n"
        "    aggbench_cli.main(line.split(), standalone_mode=False)\n"
        "assert not {'torch', 'matplotlib'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert aggbench.__version__ in done.stdout


def test_list_shows_options_and_the_models_sizes(cli):
    output = cli("list").stdout
    assert all(re.search(rf"^{name} ", output, re.MULTILINE) for name in BUILT_IN)
    assert "ratio=0.01" in output
    for size in (r"62 +11,689,512", r"161 +25,557,032", r"148 +124,439,808"):
        assert re.search(size, output)


def test_list_topologies(cli):
    assert re.search(r"torus .* 4 +0\.4\n", cli("list topologies --world-size 16").stdout)


@pytest.mark.parametrize(("name", "status"), [("Needy", 0), ("Liar", 1), ("Lost", 2)])
def test_check_exit_status(cli, name, status):
    result = cli(f"check --strategy mine.py:{name} --world-size 2", status)
    assert ("FAILED          claim exact" in result.stdout) == (status == 1)
    assert ("it uses the default group" in " ".join(result.stdout.split())) == (status < 2)
    assert max(map(len, result.stdout.splitlines()), default=0) <= 100


def test_check_says_once_that_nothing_works(cli):
    output = " ".join(cli("check --strategy mine.py:Raises", 1).stdout.split())
    assert output.count("which fails in the same way") == 2
    assert re.search(
        r"3 failed, 0 not applicable, \d+ not run, since it works in no layout.$", output
    )
