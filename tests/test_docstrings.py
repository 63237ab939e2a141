"""Each public name has a complete docstring, and the examples in all docstrings run."""

import contextlib
import doctest
import inspect
import os
import re
from importlib import import_module
from pathlib import Path
from unittest import mock

import griffe
import pytest
import torch
import torch.distributed as dist

import aggbench
from aggbench.aggregators import registry
from tests import test_public

ROOT = Path(__file__).parents[1]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("aggbench/**/*.py"))
    if ">>>" in path.read_text()
]


def run_examples(module_name, folder):
    """Run each docstring in a folder of its own, and undo what it did to the process."""
    runner = doctest.DocTestRunner(False, False, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failures = []
    for docstring in doctest.DocTestFinder().find(import_module(module_name)):
        if not docstring.examples:
            continue
        (folder / docstring.name).mkdir()
        had_group = dist.is_initialized()
        with (
            contextlib.chdir(folder / docstring.name),
            mock.patch.dict(os.environ),
            mock.patch.dict(registry._registered, clear=True),
            torch.random.fork_rng(devices=[]),
        ):
            runner.run(docstring, out=failures.append)
        if dist.is_initialized() and not had_group:
            dist.destroy_process_group()
    assert not failures, "".join(failures)


def omissions_of(path, value, *, needs_example=True):
    """What the docstring of a class or a function leaves out, as the site's parser reads it."""
    is_class = inspect.isclass(value)
    text = inspect.cleandoc(value.__doc__ or "") if is_class else inspect.getdoc(value)
    if not text:
        yield f"{path} has no docstring"
        return
    sections = griffe.Docstring(text).parse("google", warnings=False)
    kinds = {section.kind.value for section in sections}
    if needs_example and not ("examples" in kinds and ">>>" in text):
        yield f"{path} has no example"

    function = value.__init__ if is_class else value
    if not inspect.isfunction(function) or value is aggbench.Bucket:  # The driver makes buckets.
        return
    described = {
        each.name.lstrip("*")
        for section in sections
        if section.kind.value in ("parameters", "other parameters", "attributes")
        for each in section.value
    }
    signature = inspect.signature(function)
    for name in signature.parameters.keys() - described - {"self"}:
        yield f"{path} does not describe its argument {name}"
    has_result = not is_class and signature.return_annotation not in (None, "None")
    if has_result and not kinds & {"returns", "yields"}:
        yield f"{path} does not describe its result"


def omissions_in(module):
    """A method may rely on its class's example, and on the docstring of one that it overrides."""
    for name in module.__all__:
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if not callable(value):
            source = (ROOT / f"aggbench/{aggbench._HOMES[name].replace('.', '/')}.py").read_text()
            if not re.search(rf'^{name}\b(.+\n)+?"""', source, re.MULTILINE):
                yield f"{path} has no docstring"
            continue
        yield from omissions_of(path, value)
        if inspect.isclass(value):
            for method in test_public.methods(path, value):
                if "(" not in method:
                    function = getattr(value, method.rpartition(".")[2])
                    yield from omissions_of(method, function, needs_example=False)


# The integrations need their libraries, so tests/slow/integrations checks them.
@pytest.mark.parametrize("name", [name for name in WITH_EXAMPLES if ".integrations." not in name])
def test_the_examples_run(name, tmp_path):
    run_examples(name, tmp_path)


@pytest.mark.parametrize("name", ["aggbench", *(f"aggbench.{name}" for name in aggbench._MODULES)])
def test_public_names_have_their_arguments_their_result_and_an_example(name):
    assert not (found := [*omissions_in(import_module(name))]), "\n".join(found)


@pytest.mark.parametrize("name", [*registry.BUILT_IN, *registry.CODECS])
def test_built_ins_have_their_options_and_an_example(name):
    assert not (found := [*omissions_of(name, registry.Recipe.of(name).cls)]), "\n".join(found)


def test_each_kind_of_omission_is_found():
    def scale(tensor, factor) -> torch.Tensor:
        """Multiply a tensor by a factor.

        Args:
            tensor: what to multiply.
        """

    assert [*omissions_of("f", lambda: None)] == ["f has no docstring"]
    assert [*omissions_of("f", scale)] == [
        "f has no example",
        "f does not describe its argument factor",
        "f does not describe its result",
    ]
