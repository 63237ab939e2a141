"""The scripts in `examples/`, as their readers start them."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["explicit_call", "ddp_hook", "optimizer_wrapper", "muloco"])
def test_the_examples_learn_under_torchrun(torchrun, name):
    output = torchrun(Path(__file__).parents[2] / f"examples/{name}.py")
    assert float(re.fullmatch(r"final loss (.*)\n", output)[1]) < 1e-3
