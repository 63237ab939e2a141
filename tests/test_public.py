"""What is public stays. A line of `public.txt` may be added, and never changed or removed."""

import inspect
from pathlib import Path

import torch

import aggbench
from aggbench import exchanges, feedback
from aggbench.aggregators import registry
from aggbench.bench.single import measure_one
from aggbench.codecs.base import CodecState
from aggbench.training.range_test import Curve
from aggbench_cli import main

TO_OVERRIDE = [
    *("_agg", "_agg_bucket", "_agg_async", "_agg_partition", "_agg_check", "_agg_expect"),
    *("_agg_wait", "_agg_options"),
    *(f"_agg_{what}_by_{how}" for what in ("gradients", "weights") for how in ("layer", "model")),
]


def parameters(name, function):
    """A line for each, with its place if it can be positional, and its default."""
    listed = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ]
    for place, each in enumerate(listed):
        default = (
            ""
            if each.default is each.empty
            else f"={getattr(each.default, '__name__', each.default)!r}"
        )
        yield f"{name}({'*' if each.kind == each.KEYWORD_ONLY else place}: {each.name}{default})"


def methods(path, cls):
    """A strategy's class, or a part's, adds none to those of its base class."""
    bases = aggbench.Aggregation, aggbench.Codec, exchanges.Exchange, feedback.Feedback
    bases += tuple(base for base in cls.__mro__ if base.__module__.startswith("lightning."))
    inherited = {key for base in bases if base in cls.__mro__[1:] for key in dir(base)}
    for key, method in inspect.getmembers(cls, inspect.isfunction):
        is_ours = method.__module__.startswith("aggbench") and (key[0] != "_" or key in TO_OVERRIDE)
        if is_ours and key not in inherited:
            yield f"{path}.{key}"
            yield from parameters(f"{path}.{key}", method)


def handed_out():
    """The objects that users are given rather than make."""
    strategy, buckets = aggbench.Aggregation(), []
    strategy._agg_bucket = lambda bucket, op: buckets.append(bucket)
    strategy.agg_model()(torch.nn.Linear(1, 1))
    yield "Aggregation", aggbench.Aggregation()
    yield "bucket", buckets[0]
    yield "factors", aggbench.codecs.LowRank().factors(torch.ones(1), [torch.Size([1])])
    yield "Codec", aggbench.Codec()
    yield "feedback", aggbench.feedback.Feedback()
    yield "state", CodecState({}, True, [])
    yield "hosts", aggbench.Hosts()
    yield "topology", aggbench.topology.create("ring", 2)
    yield "curve", Curve([], [], None)


def exported_by(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        yield path
        if inspect.isclass(value) and not issubclass(value, Exception):
            if value.__init__ is not object.__init__ and value is not aggbench.Bucket:
                yield from parameters(path, value.__init__)
            yield from methods(path, value)
        elif inspect.isfunction(value):
            yield from parameters(path, value)


def surface():
    for module in (aggbench, *(getattr(aggbench, name) for name in aggbench._MODULES)):
        yield from exported_by(module)
    for name, value in handed_out():
        yield from (f"{name}.{key}" for key in dir(value) if key[0] != "_" and key not in dir(dict))
    declarations = "elementwise buffers_apart ignores_shapes hosts fragments delay"
    for name in (f"_agg_{each}" for each in [*declarations.split(), "needs_plain_sgd"]):
        yield f"Aggregation.{name}={getattr(aggbench.Aggregation, name)}"
    compressed = aggbench.CompressedAggregation(aggbench.Codec())
    parts = "codec", "_agg_feedback", "_agg_exchange"
    yield from (f"CompressedAggregation.{name}" for name in parts if hasattr(compressed, name))
    yield from parameters("aggbench_benchmark", measure_one)
    for name in [*registry.BUILT_IN, *registry.CODECS, *registry.ALIASES]:
        yield f"--strategy {name}"
        yield from (
            f"--strategy {name}:{k}={v}" for k, v in registry.Recipe.of(name).defaults().items()
        )
    for name, command in main.commands.items():
        yield from (f"aggbench {name} {flag}" for each in command.params for flag in each.opts)
        for each in command.params:
            choices = getattr(each.type, "_names", ())
            yield from (f"aggbench {name} {each.opts[0]} {choice}" for choice in choices)


def test_names_arguments_and_flags_are_those_that_are_pinned():
    pinned = (Path(__file__).parent / "public.txt").read_text().splitlines()
    # Those need their libraries, so tests/slow/integrations checks them.
    pinned = [line for line in pinned if not line.startswith("aggbench.integrations.")]
    assert sorted(surface()) == sorted(pinned)
