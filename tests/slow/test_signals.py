"""Suspending and interrupting the real command."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.cli.conftest import USER_CODE

PROGRAM = "import signal as s, aggbench_cli as c; s.signal(2, s.default_int_handler); c.main()"

# Until `go` exists, rank 1 keeps rank 0 waiting in a collective, in a step that is timed.
LATE = """
class Late(Mean):
    calls = 0
    def _agg(self, data, op, denom=None):
        self.calls += 1
        while self.calls == 5 and dist.get_rank() and not os.path.exists("go"):
            open("waiting", "w").close()
            time.sleep(0.3)
        return super()._agg(data, op)
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "mine.py").write_text(USER_CODE + LATE)
    started = []

    def command(line, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        place = {"cwd": tmp_path, "env": os.environ | variables, "start_new_session": True}
        arguments = [sys.executable, "-c", PROGRAM, *line.split()]
        started.append(subprocess.Popen(arguments, **pipes, **place))
        return started[-1]

    yield command
    for each in started:
        with suppress(ProcessLookupError):
            os.killpg(each.pid, signal.SIGKILL)
        each.wait()


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


def suspend_in_a_step(commands, folder, seconds):
    wait_for((folder / "waiting").exists, commands[0])
    for each in commands:
        os.killpg(each.pid, signal.SIGSTOP)
    time.sleep(seconds)
    (folder / "go").touch()
    for each in commands:
        os.killpg(each.pid, signal.SIGCONT)
        time.sleep(0.5)
    outputs = [each.communicate(timeout=120) for each in commands]
    assert [each.returncode for each in commands] == [0] * len(commands), outputs
    assert "Warning: the job was suspended" in outputs[0][1]
    (case,) = json.loads((folder / "out.json").read_text())["cases"]
    return case


def test_a_suspension_is_no_part_of_the_time_to_train(start, tmp_path):
    train = start(
        "train --task mine.py:task --strategy mine.py:Late --no-baseline --output out.json"
    )
    assert suspend_in_a_step([train], tmp_path, 8)["curve"][-1]["seconds"] < 8


def test_a_job_that_is_suspended_past_every_timeout_goes_on(start, tmp_path):
    line = "run --model mine.py:tiny --strategy mine.py:Late --no-baseline --timeout 5 --iters 3"
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(holder.getsockname()[1])}
        ranks = [start(f"{line} --output out.json", RANK=r, WORLD_SIZE="2", **job) for r in "01"]
        assert suspend_in_a_step(ranks, tmp_path, 11)["status"] == "ok"


def has_loaded(process, library):
    return any(library in each.path for each in process.memory_maps())


MOMENTS = {
    "torch imports numpy": lambda run: has_loaded(run, "_multiarray_umath"),
    "the ranks' server starts": lambda run: len(run.children()) > 1,
    "it imports torch": lambda run: any(
        "forkserver" in each.cmdline()[-1] and has_loaded(each, "libtorch_python")
        for each in run.children()
    ),
    "a rank starts": lambda run: any(each.children() for each in run.children()),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c_before_the_first_case_leaves_no_traceback_and_no_file(start, tmp_path, moment):
    def has_come():
        with suppress(psutil.NoSuchProcess, IndexError):
            return MOMENTS[moment](psutil.Process(run.pid))

    run = start("run --model mine.py:tiny --iters 1000000")
    wait_for(has_come, run)
    os.killpg(run.pid, signal.SIGINT)
    errors = run.communicate(timeout=60)[1]
    assert (run.returncode, "Traceback" in errors) == (130, False), errors
    assert not list(tmp_path.glob("results/*"))
