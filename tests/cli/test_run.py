import contextlib
import csv
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from aggbench.analysis.results import MEASURED_KEYS

QUICK = "--iters 3 --warmup 1"
TINY = f"--model mine.py:tiny {QUICK}"


def test_a_run_measures_prints_and_saves(cli):
    result = cli(f"run --model mlp {QUICK} --strategy 'Top-K:ratio=[0.01,0.1]' --strategy gossip")
    exact, harsh, mild, weights, gossip = result.cases
    assert {"schema_version": 1, "kind": "run"}.items() <= result.document.items()
    assert {"datetime", "machine_info", "commit_info", "command"} <= set(result.document)
    assert harsh["options"] == {"ratio": 0.01, "momentum": 0, "warmup": 0, "error_feedback": True}
    assert (harsh["strategy"], harsh["backend"], harsh["link"]) == ("topk", "shm", "local")
    assert (harsh["tensors"], harsh["elements"], len(harsh["samples_s"])) == (6, 1_863_690, 3)
    assert exact["payload_bytes"] == exact["wire_bytes"] == 4 * 1_863_690 + 22
    assert {"kind": "all_reduce", "bytes": 4 * 1_863_690, "peers": 1, "count": 1} in exact[
        "operations"
    ]
    assert exact["relative_error"] < 1e-7 < mild["relative_error"] < harsh["relative_error"] < 1
    assert harsh["accumulated_error"] < harsh["relative_error"]
    assert harsh["disagreement"] == 0
    assert 1 < harsh["peak_memory_bytes"] / exact["payload_bytes"] < 1.3
    assert (weights["strategy"], gossip["target"], gossip["accumulated_error"]) == (
        "allreduce",
        "weights",
        None,
    )
    assert "topk:ratio=0.1 " in result.stdout
    assert "break-even" in result.stdout.splitlines()[3]
    assert "complete graph" in result.stdout
    assert "fewer than allreduce" in " ".join(result.stdout.split())
    assert max(map(len, result.stdout.splitlines())) <= 100
    assert "[5/5] gossip" in result.stderr


def test_a_users_subclass_gets_every_column_on_both_backends(cli):
    result = cli(
        f"run {TINY} --strategy mine.py:Slow --strategy mine.py:Needy --no-baseline --backend shm "
        "--backend gloo --world-size 3 --format json"
    )
    assert json.loads(result.stdout) == result.document
    assert [case["backend"] for case in result.cases] == ["shm", "shm", "gloo", "gloo"]
    for case in result.cases:
        assert [key for key in MEASURED_KEYS if case[key] is None] == [
            "host_link_bytes",
            "unseen",
            "peak_device_memory_bytes",
            "deferred_bytes",
            "deferred_steps",
            "warning",
            "consensus",
        ]
        assert case["wire_bytes"] == pytest.approx((4 * 1020 + 20) * 4 / 3)
        assert case["relative_error"] < 1e-6
        assert 0 < case["comm_s"] < case["median_s"]
    slow = result.cases[0]
    assert slow["compute_s"] >= 0.1, "the slowest rank counts, and the wait for it is compute"
    assert slow["peak_memory_bytes"] > 5 * 4 * 1020


def test_cases_that_fail_or_hang_are_recorded_and_the_rest_go_on(cli):
    names = ["Raises", "Dies", "Hangs", "Liar", "NonFinite", "Bypass"]
    strategies = " ".join(f"--strategy mine.py:{name}" for name in names)
    result = cli(f"run {TINY} {strategies} --timeout 4 --no-baseline", status=1)
    *failed, bypass = result.cases
    causes = [
        "rank 1 failed: KeyError",
        "rank 1 exited with status 9",
        "waiting for rank 1",
        "claims to be exact",
        "not finite",
    ]
    for case, cause in zip(failed, causes, strict=True):
        assert case["status"] == "failed"
        assert cause in case["error"]
    assert failed[0]["median_s"] is None
    line = int(re.search(r" \(at mine.py:(\d+)\)$", failed[0]["error"])[1])
    assert "raise KeyError" in Path("mine.py").read_text().splitlines()[line - 1]
    assert (bypass["status"], bypass["wire_bytes"], bypass["comm_s"]) == ("ok", None, None)
    assert "some traffic was not seen" in result.stdout
    assert "[red]" in result.stdout
    assert "Traceback" not in result.output


def test_layouts_dtypes_ops_and_skips(cli):
    result = cli(
        f"run {TINY} --strategy topk --strategy gossip --op max --target grads --layout layer "
        "--layout bucketed --dtype bf16 --dtype float64 --format csv"
    )
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [row["status"] for row in rows] == (["ok"] * 2 + ["skipped"] * 2 + ["ok"] * 2) * 2
    assert {row["relative_error"] for row in rows} == {"0.0", ""}
    assert "cannot do the op 'max'" in rows[2]["error"]
    assert [int(rows[i]["payload_bytes"]) for i in (0, 6)] == [2 * 1020 + 20, 8 * 1020 + 20]


def test_a_size_sweep_shows_bus_bandwidth(cli):
    result = cli(f"run --size 4k..64KiB --strategy qsgd --kernels torch --op custom_avg {QUICK}")
    assert [case["model"] for case in result.cases[::2]] == ["4KiB", "16KiB", "64KiB"]
    assert all(0 < case["relative_error"] < 0.03 for case in result.cases[1::2])
    assert all(words in result.stdout for words in ("bus GB/s", "synthetic", "torch kernels"))


def test_periodic_and_gossip_strategies_are_measured_fairly(cli):
    result = cli(
        f"run {TINY} --world-size 5 --strategy localsgd:period=4 --strategy "
        "'diloco:period=2,inner=qsgd' --strategy gossip"
    )
    exact, local, diloco, gossip = result.cases
    assert local["payload_bytes"] == (exact["payload_bytes"] - 20) / 4
    assert local["operations"][0]["count"] == 0.25
    assert local["relative_error"] < 1e-6 < diloco["relative_error"]
    # A ring of five has the gap 0.46, which takes 11.2 rounds to cut a thousandfold.
    assert gossip["consensus"]["steps_to_cut"] in (11, 12)
    assert gossip["consensus"]["disagreement"][1] == pytest.approx(gossip["disagreement"])
    assert gossip["oversubscribed"] == (result.document["machine_info"]["cores"] < 5)
    assert all(
        words in " ".join(result.stdout.split()) for words in ("1,000-fold", "whole periods")
    )
    assert "complete graph" not in result.stdout


def test_an_exact_result_of_zero_has_no_relative_error(cli):
    result = cli(
        "run --model mine.py:still --model mine.py:bare --strategy allreduce --world-size 1 "
        f"{QUICK}"
    )
    assert [(case["relative_error"], case["synthetic"]) for case in result.cases] == [
        (None, False),
        (0, True),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--strategy tpok", "Did you mean 'topk'?"),
        ("--strategy topk:ratoi=0.1", "Did you mean 'ratio'?"),
        ("--strategy topk:ratio=[0.1,2]", "topk:ratio=2: ratio must be a number above 0"),
        ("--strategy topk --target weights", "aggregates only grads"),
        ("--strategy gossip:topology=lost.csv", "cannot read lost.csv"),
        ("--strategy topk:warmup=1000000000", "takes 1,000,000,001 steps to end its warm-up"),
        ("--strategy diloco:period=1000000000", "lower warmup or period"),
        ("--iters 99999999999999999999", "1<=x<=1000000000"),
        ("--strategy qsgd:bits=[2,4,8]" + " --size 1..1TB" * 200, "16,800 cases"),
        ("--wrold-size 2", "--world-size"),
        ("--world-size 0", "1<=x<=1024"),
        ("--layout layers", "Did you mean 'layer'?"),
        ("--timeout nan", "must be a number above 0"),
        ("--model resnet5", "Did you mean 'resnet50'?"),
        ("--model mine.py", "write file.py:factory"),
        ("--model mine.py:wrong", "must return a torch.nn.Module"),
        ("--model mine.py:criterion", "loss(module, seed)"),
        ("--model mine.py:tiny:width=3", "a model takes no options"),
        ("--model lost.pt", "there is no checkpoint lost.pt"),
        ("--model mine.py:huge", "needs about 88.0 TB of memory"),
        ("--size 4TB", "of memory"),
        ("--size 2", "less than one element"),
        ("--size lots", "cannot read the size"),
        ("--link 100mb", "100mbit, or 100MB/s"),
        ("--link 1gbit --backend nccl", "cannot be emulated on NCCL"),
        ("--link 1gbit --sample 0.1", "give the network to aggbench predict"),
        ("--backend nccl", "add --device cuda"),
        ("--output mine.py", "add --force"),
        ("--output .", "not a regular file"),
        ("--output mine.py/out.json", "cannot write to"),
    ],
)
def test_bad_input_is_refused_before_any_process_starts(cli, monkeypatch, options, message):
    monkeypatch.setattr("aggbench.bench.site.Pool", None)
    result = cli(f"run {options}", status=2)
    assert message in result.stderr
    assert not result.stdout
    assert not Path("results").exists()


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_ending_leaves_the_finished_cases_and_no_process(cli, ending):
    program = "import signal as s, aggbench_cli as c; s.signal(2, s.default_int_handler); c.main()"
    command = f"run {TINY} --strategy mine.py:Hangs --output out/file.json".split()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    run = subprocess.Popen(
        [sys.executable, "-c", program, *command], start_new_session=True, **pipes
    )
    try:
        while "[2/2]" not in run.stderr.readline():
            assert run.poll() is None
        time.sleep(0.3)
        family = psutil.Process(run.pid).children(recursive=True)
        for rank in (each for each in family if each.ppid() != run.pid):
            rank.suspend()  # So that it cannot end itself.
        # A terminal sends Ctrl-C to the ranks too.
        (os.killpg if ending == signal.SIGINT else os.kill)(run.pid, ending)
        table, errors = run.communicate(timeout=20)
    finally:
        run.kill()
    if ending != signal.SIGKILL:
        assert run.returncode == 128 + ending
        assert ("allreduce" in table, "importing" in table) == (True, False)
    assert "Traceback" not in errors
    assert len(json.loads(Path("out/file.json").read_text())["cases"]) == 1
    assert len(family) >= 2
    deadline = time.monotonic() + 5
    while any(map(is_running, family)):
        if time.monotonic() > deadline:
            os.killpg(run.pid, signal.SIGKILL)
            pytest.fail("a process is left")
        time.sleep(0.05)


def test_a_cached_group_of_ones_own_never_passes_for_silence(cli):
    result = cli(
        f"run {TINY} --strategy mine.py:Bypass --strategy fp16 --no-baseline --layout layer "
        "--layout packed"
    )
    assert [case["wire_bytes"] is None for case in result.cases] == [True, True, False, False]


def test_idleness_does_not_pass_for_exactness_in_16_bits(cli):
    result = cli(f"run {TINY} --strategy mine.py:Idle --target weights --dtype bfloat16", status=1)
    assert [case["status"] for case in result.cases] == ["ok", "failed"]


def test_only_what_is_aggregated_counts_and_never_the_first_call(cli):
    result = cli(
        "run --model mine.py:tiny --warmup 0 --iters 1 --strategy allreduce --strategy gossip"
    )
    assert [case["elements"] for case in result.cases] == [1020, 1026, 1026]
    assert result.cases[0]["payload_bytes"] == 4 * 1020 + 20


def test_a_full_disk_loses_no_measurement(cli, monkeypatch):
    def write_only_an_empty_result(path, content):
        if b"samples_s" in content:
            raise OSError(28, "No space left on device")
        path.write_bytes(content)

    monkeypatch.setattr("aggbench.analysis.results.replace_whole", write_only_an_empty_result)
    monkeypatch.setattr("tempfile.tempdir", str(Path.cwd()))
    result = cli(f"run {TINY} --strategy allreduce --world-size 1", status=1)
    assert "No space left on device" in result.stderr
    (case,) = json.loads(result.stderr.partition("could not be saved:")[2])["cases"]
    assert len(case["samples_s"]) == 3
    assert [path.name for path in Path().glob("*.json")] == []
