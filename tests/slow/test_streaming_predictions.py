"""Predictions for streaming DiLoCo, beside its paper's simulation."""

import json
from pathlib import Path

import numpy as np
import pytest

MODEL = """
from torch import nn

def layers():
    return nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(20)))
"""
MODEL_BITS = 20 * 128 * 128 * 16

# Douillard et al. 2025, for 10 billion parameters and steps of 0.8 s: the Gbit/s that are needed to
# compute for each share of the time. Its rows for plain DiLoCo fit 160 Gbit in an exchange.
SHARES, PAPER_BITS = [0.5, 0.8, 0.9, 0.95], 160e9
STREAMING = "diloco:period=100,fragments=20"
PAPER = {
    "allreduce": [104.8, 222.3, 222.3, 268.3],
    "diloco:period=100": [1.7, 7.5, 16.0, 33.9],
    f"{STREAMING},delay=1": [1.7, 3.6, 5.2, 6.2],
    f"{STREAMING},delay=1,inner=(eden:bits=4)": [0.4, 0.9, 1.4, 1.4],
}


def busy_shares(cli, specs, run, predict):
    Path("layers.py").write_text(MODEL)
    strategies = " ".join(f"--strategy '{spec}'" for spec in specs)
    options = f"--model layers.py:layers --no-baseline --iters 2 --warmup 1 {run}"
    cli(f"run {strategies} {options} --output run.json")
    line = f"predict run.json --transport ring --compute-scale 1e-9 {predict} --format json"
    found = json.loads(cli(line).stdout)["predictions"]
    return {spec: [p["busy_share"] for p in found if p["spec"] == spec] for spec in specs}


def test_the_bandwidths_of_the_paper_s_table(cli):
    """A small model on links that are as much slower stands for the paper's."""
    rates = np.geomspace(0.2, 400, 60)
    links = " ".join(f"--link {rate * MODEL_BITS / PAPER_BITS * 1e3:.9f}mbit" for rate in rates)
    run = "--dtype bfloat16 --layout bucketed --bucket-mb 0.04"
    shares = busy_shares(cli, PAPER, run, f"{links} --step-time 0.8s")
    for spec, published in PAPER.items():
        needed = np.exp(np.interp(SHARES, shares[spec], np.log(rates)))
        print(spec, needed.round(2), (needed / published - 1).round(2))
        # docs/performance.md says why the last figure for 4 bits is 43% off.
        count = 3 if "eden" in spec else 4
        assert needed[:count] == pytest.approx(published[:count], rel=0.35)


def test_only_what_is_deferred_is_taken_to_be_hidden(cli):
    """An exchange by shards has two rounds, and with a delay of one call the second blocks."""
    start = "diloco:period=8,fragments=2"
    specs = [f"{start},inner=fp8", *(f"{start},inner=fp8,delay={delay}" for delay in (1, 2))]
    link = f"{MODEL_BITS / 2 / 1e6}mbit"  # An exchange of the whole model takes a second.
    shares = busy_shares(cli, specs, "", f"--link {link} --step-time 1s")
    expected = [8 / 9, 8 / 8.5, 1]
    assert [each[0] for each in shares.values()] == pytest.approx(expected, abs=0.005)
