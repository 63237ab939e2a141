"""What is public stays. A line of `public.txt` may be added, and never changed or removed."""

import inspect
from pathlib import Path

import aggbench
from aggbench.aggregators import registry
from aggbench_cli import main


def parameters(name, function):
    """A line for each, with its place if it can be positional, and its default."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = (
            ""
            if each.default is each.empty
            else f"={getattr(each.default, '__name__', each.default)!r}"
        )
        yield f"{name}({'*' if each.kind == each.KEYWORD_ONLY else place}: {each.name}{default})"


def surface():
    for module in (aggbench, *(getattr(aggbench, name) for name in aggbench._MODULES)):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path
            if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
                yield from parameters(path, value)
            for key, method in (
                inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ()
            ):
                inherited = key in vars(aggbench.Aggregation) and value is not aggbench.Aggregation
                if method.__module__.startswith("aggbench") and key[0] != "_" and not inherited:
                    yield from parameters(f"{path}.{key}", method)
    for name in [*registry.BUILT_IN, *registry.ALIASES]:
        yield f"--strategy {name}"
        yield from (
            f"--strategy {name}:{k}={v}" for k, v in registry.Recipe.of(name).defaults().items()
        )
    for name, command in main.commands.items():
        yield from (f"aggbench {name} {flag}" for each in command.params for flag in each.opts)


def test_names_arguments_and_flags_are_those_that_are_pinned():
    pinned = (Path(__file__).parent / "public.txt").read_text().splitlines()
    assert sorted(surface()) == sorted(pinned)
