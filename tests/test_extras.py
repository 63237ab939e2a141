"""The frameworks are optional. tests/slow/integrations has the tests that need them."""

import subprocess
import sys
import tomllib
from pathlib import Path

PROGRAM = """
import sys, aggbench
from aggbench.integrations import *
names = ["accelerate", "lightning", "transformers"]
assert not {*names, "torch"} & sys.modules.keys()
sys.modules.update(dict.fromkeys(names))  # As if they were not installed.
for name in names:
    try:
        getattr(aggbench.integrations, name)
    except ImportError as error:
        print(error)
"""


def test_no_framework_is_imported_unasked_and_a_missing_one_names_its_extra():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = ["accelerate", "lightning", "transformers"]
    for extra, message in zip(extras, done.stdout.splitlines(), strict=True):
        assert message.endswith(f'pip install ".[{extra}]"')
        assert extra in project["optional-dependencies"]
