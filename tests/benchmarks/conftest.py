"""Hands times from the ranks to pytest-benchmark, and lists each figure beside its target.

A missed target is reported and fails nothing: time depends on the machine.
"""

import statistics

import pytest

from aggbench._pytest_plugin import Replay
from aggbench.analysis.text import Table, plain
from aggbench.units import format_seconds, three_digits

_rows = []


def pytest_collection_modifyitems(items):
    for item in items:
        if "versus" in item.fixturenames:
            Replay.install(item)


@pytest.fixture
def figure():
    """`figure(work, ours, baseline, ratio, least=… or most=…)` adds a row to the summary."""

    def add(work, ours, baseline, ratio, least=None, most=None):
        target = f"≥ {least:g}" if least else f"≤ {most:g}"
        met = ratio >= least if least else ratio <= most
        _rows.append(
            [work, ours, baseline, three_digits(ratio), target, "met" if met else "MISSED"]
        )

    return add


@pytest.fixture
def versus(benchmark, figure):
    """Records two sets of times, which should differ by `times_faster` or `times_slower`."""

    def record(work, samples, baseline_samples, times_faster=None, times_slower=None):
        Replay.play(benchmark, samples)
        ours, theirs = statistics.median(samples), statistics.median(baseline_samples)
        benchmark.extra_info.update(work=work, baseline_median_s=theirs, speedup=theirs / ours)
        ratio = theirs / ours if times_faster else ours / theirs
        figure(
            work, format_seconds(ours), format_seconds(theirs), ratio, times_faster, times_slower
        )

    return record


def pytest_terminal_summary(terminalreporter):
    header = ["work and baseline", "aggbench", "baseline", "ratio", "target", ""]
    if _rows:
        terminalreporter.write_line(plain(Table("", header, _rows)))
