"""The integrations' docstrings, which `tests/test_docstrings.py` leaves out."""

from importlib import import_module

import pytest

from tests import test_docstrings

MODULES = [f"aggbench.integrations.{name}" for name in ("accelerate", "lightning", "transformers")]


def test_the_examples_run(tmp_path):
    for name in test_docstrings.WITH_EXAMPLES:
        if ".integrations." in name:
            test_docstrings.run_examples(name, tmp_path)


@pytest.mark.parametrize("name", MODULES)
def test_public_names_have_their_arguments_their_result_and_an_example(name):
    assert not (found := [*test_docstrings.omissions_in(import_module(name))]), "\n".join(found)
