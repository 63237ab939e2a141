import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

import aggbench
from aggbench.launcher.pool import Pool


def add_up(rank, offset):
    tensor = torch.tensor([rank + offset])
    dist.all_reduce(tensor)
    return rank, tensor


def test_results_come_back_in_rank_order():
    assert aggbench.launch(add_up, 3, 10) == [(0, 33), (1, 33), (2, 33)]


def test_two_launches_at_once():
    with ThreadPoolExecutor(2) as threads:
        runs = list(threads.map(lambda offset: aggbench.launch(add_up, 2, offset), [0, 100]))
    assert [run[0][1].item() for run in runs] == [1, 201]


def test_ranks_get_the_present_environment_and_their_own_random_numbers(monkeypatch, capfd):
    def work(rank):
        print(f"hello from {rank}")
        return os.environ["AGGBENCH_TEST"], os.environ["LOCAL_RANK"], torch.rand(1).item()

    monkeypatch.setenv("AGGBENCH_TEST", "set late")
    first, second = aggbench.launch(work, 2)
    assert (first[:2], second[:2]) == (("set late", "0"), ("set late", "1"))
    assert first[2] != second[2]
    assert "hello from 1" in capfd.readouterr().out


@pytest.mark.parametrize("backend", ["shm", "gloo"])
@pytest.mark.parametrize(
    ("fate", "kind", "message"),
    [
        ("raise", KeyError, r"(?s)rank 1 failed: KeyError: 'lost'.*Traceback.*in work"),
        ("kill", RuntimeError, "rank 1 was killed by SIGKILL"),
        ("exit", RuntimeError, "rank 1 exited with status 3"),
    ],
)
def test_one_failure_ends_all_ranks_and_is_named(backend, fate, kind, message, tmp_path):
    def work(rank):
        (tmp_path / str(os.getpid())).touch()
        dist.barrier()
        if rank == 1:
            time.sleep(0.1)
            (tmp_path / str(os.getpid())).write_text(str(time.monotonic()))
            if fate == "raise":
                raise KeyError("lost")
            os.kill(os.getpid(), signal.SIGKILL) if fate == "kill" else os._exit(3)
        dist.barrier()

    with pytest.raises(kind, match=message):
        aggbench.launch(work, 3, backend=backend)
    assert time.monotonic() - float("".join(path.read_text() for path in tmp_path.iterdir())) < 5
    assert not any(psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir())


def test_a_hang_outside_any_collective_runs_out_of_patience():
    with pytest.raises(RuntimeError, match=r"no progress for 1.5 s on rank 1$"), Pool(2) as pool:
        pool.run(lambda rank: time.sleep(60 * rank), patience_s=1.5)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((0,), {}, "world_size must be a whole number of at least 1"),
        ((2,), {"backend": "glo"}, "Did you mean 'gloo'"),
        ((2,), {"timeout": -1}, "timeout must be a number above 0"),
        ((2,), {"timeout": 1e300}, "timeout must be a number above 0 and at most 1e"),
        ((10**9,), {}, "at most 1,024 ranks"),
        ((1, threading.Lock()), {}, "cannot send the function and its arguments"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        aggbench.launch(add_up, *arguments, **options)


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    (tmp_path / "script.py").write_text("import aggbench\naggbench.launch(print, 1)\n")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert 'call launch under `if __name__ == "__main__":`' in done.stderr.splitlines()[-1]


def test_a_script_that_is_piped_in_needs_no_guard():
    script = "import aggbench\nprint(aggbench.launch(lambda rank: rank + 7, 1))"
    done = subprocess.run([sys.executable], input=script, capture_output=True, text=True)
    assert done.stdout == "[7]\n", done.stderr
