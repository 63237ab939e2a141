"""The fixture `aggbench_benchmark`, in a suite of its own."""

import json
import subprocess
import sys

SUITE = """
import sys, time, pytest

def test_a_suite_that_does_not_use_it_pays_nothing():
    assert "aggbench._pytest_plugin" in sys.modules and "torch" not in sys.modules

@pytest.mark.benchmark(group="mine")
def test_class(aggbench_benchmark):
    from aggbench import AllReduceAggregation

    class Slow(AllReduceAggregation):
        def _agg(self, data, op, denom=None):
            time.sleep(0.002)
            return super()._agg(data, op)

    assert aggbench_benchmark(Slow, size="4KiB", iters=5)["relative_error"] < 1e-6
"""


def test_step_times_reach_pytest_benchmark(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # It would turn benchmarks off.
    (tmp_path / "test_mine.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "--benchmark-json=out.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    (found,) = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    assert (found["group"], found["stats"]["rounds"]) == ("mine", 5)
    assert abs(found["stats"]["median"] - found["extra_info"]["median_s"]) < 1e-9
    assert found["stats"]["min"] > 0.002
