"""The tutorials work when a reader follows them from top to bottom, in an empty folder.

A block whose first line is a comment with a file's name is saved as that file. Any other `sh`
block is run.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def reader_environment(prefix):
    """This environment's commands, with a pip that installs under `prefix` and removes nothing."""
    packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    packages.mkdir(parents=True)
    # PYTHONPATH alone does not follow the .pth file of an editable install.
    (packages / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(packages)!r})")
    folders = [prefix / "bin", Path(sys.executable).parent, os.environ["PATH"]]
    return os.environ | {
        "PATH": os.pathsep.join(map(str, folders)),
        "PYTHONPATH": str(packages),
        "PIP_PREFIX": str(prefix),
        "PIP_IGNORE_INSTALLED": "1",
        "PIP_NO_DEPS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def run(script, folder, environment):
    with subprocess.Popen(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    ) as shell:
        try:
            assert shell.wait() == 0, script
        finally:  # After a timeout, its commands would run on.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)


def follow(text, tmp_path):
    folder, environment = tmp_path / "reader", reader_environment(tmp_path / "prefix")
    folder.mkdir()
    blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    assert "sh" in dict(blocks)
    for language, indented in blocks:
        code = textwrap.dedent(indented)
        if named := re.match(r"# ([\w/-]+\.\w+)\n", code):
            (folder / named[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / named[1]).write_text(code)
        elif language == "sh":
            run(code, folder, environment)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/tutorials/*.md")), ids=lambda p: p.stem)
def test_a_reader_can_follow(page, tmp_path):
    follow(page.read_text(), tmp_path)
