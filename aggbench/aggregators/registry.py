"""The strategies by name, and making one from a spec."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, TypeVar

import torch.distributed as dist

from aggbench import files, specs
from aggbench.aggregators.base import TARGETS, Aggregation
from aggbench.aggregators.compressed import CompressedAggregation
from aggbench.codecs.base import Codec
from aggbench.errors import InputError, choose, fold, whole_number

C = TypeVar("C", bound=type)

BUILT_IN = {
    "allreduce": "allreduce:AllReduceAggregation",
    "fp16": "half:FP16Aggregation",
    "bf16": "half:BF16Aggregation",
    "topk": "topk:SparsifiedAggregation",
    "randomk": "randomk:RandomKAggregation",
    "threshold": "threshold:ThresholdAggregation",
    "qsgd": "qsgd:QSGDAggregation",
    "sign": "sign:SignAggregation",
    "powersgd": "powersgd:PowerAggregation",
    "gossip": "gossip:DecentralizedAggregation",
    "pushsum": "pushsum:PushSumAggregation",
    "choco": "choco:ChocoAggregation",
    "localsgd": "localsgd:LocalSGDAggregation",
    "diloco": "diloco:DiLoCoAggregation",
}
ALIASES = {"sparsified": "topk", "decentralized": "gossip"}
CLAIMS = ("exact", "unbiased", "tracks_mean", "agrees", "consensus")

# Arguments that describe where a strategy runs, rather than what it does.
_CONTEXT = ("model", "world_size", "group", "use_cuda")

_registered: dict[str, type] = {}


def register(name: str) -> Callable[[C], C]:
    """A class decorator that lets specs call an `Aggregation` or a `Codec` by a name."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        raise InputError(f'{name!r} is not a name: write @aggbench.register("my-name")')

    def add(cls: C) -> C:
        _require_strategy(cls, name)
        for taken in [*BUILT_IN, *ALIASES, *_registered]:
            # A file that is imported again, as a script is by its ranks, defines the class again.
            again = taken in _registered and _registered[taken].__qualname__ == cls.__qualname__
            if fold(taken) == fold(name) and not again:
                raise InputError(f"the name {name!r} is taken by {taken}: choose another")
        _registered[name] = cls
        return cls

    return add


def _plugins() -> dict[str, str]:
    taken = {fold(name) for name in [*BUILT_IN, *ALIASES, *_registered]}
    found = entry_points(group="aggbench.strategies")
    return {point.name: point.value for point in found if fold(point.name) not in taken}


def names() -> list[str]:
    """The built-in names, those registered, and those of installed packages."""
    return [*BUILT_IN, *_registered, *_plugins()]


def _require_strategy(cls: Any, name: str) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Aggregation | Codec)):
        raise InputError(f"{name} must be a subclass of aggbench.Aggregation or aggbench.Codec")


def _find(name: str) -> tuple[str, type]:
    if name.endswith(".py"):
        raise InputError(f"say which class in {name} to use: {name}:ClassName")
    if ":" in name:
        cls = files.load(name)
    else:
        known = [*BUILT_IN, *ALIASES, *_registered]
        name = choose(
            "strategy", name, known if fold(name) in map(fold, known) else [*known, *_plugins()]
        )
        name = ALIASES.get(name, name)
        place = f"aggbench.aggregators.{BUILT_IN[name]}" if name in BUILT_IN else None
        cls = _registered.get(name) or files.load(place or _plugins()[name])
    _require_strategy(cls, name)
    return name, cls


def _parameters(cls: type) -> tuple[dict[str, inspect.Parameter], bool]:
    """The constructor's named parameters, and whether it takes others."""
    constructor = cls.__init__  # type: ignore[misc]
    if constructor is object.__init__:
        return {}, False
    listed = list(inspect.signature(constructor).parameters.values())[1:]
    named = {p.name: p for p in listed if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind == p.VAR_KEYWORD for p in listed)


@dataclass(frozen=True)
class Recipe:
    """A strategy's class, and the options that a spec gave it."""

    name: str
    cls: Any
    given: dict[str, Any]

    @classmethod
    def of(cls, spec: str | type) -> "Recipe":
        if isinstance(spec, type):
            _require_strategy(spec, spec.__name__)
            return cls(spec.__name__, spec, {})
        if not isinstance(spec, str):
            raise InputError(f"a spec is text such as 'topk:ratio=0.01', or a class; not {spec!r}")
        parsed = specs.parse(spec)
        try:
            name, found = _find(parsed.name)
        except InputError:
            # `topk:0.01` and `topk:ratio` look like a module and a class.
            if fold(parsed.name.partition(":")[0]) in map(fold, BUILT_IN):
                raise InputError(f"cannot read the spec {spec!r}: options are key=value") from None
            raise
        bare, (parameters, open_ended) = cls(name, found, {}), _parameters(found)
        valid = list(bare.defaults())
        given = {}
        for key, text in parsed.options.items():
            if key not in parameters and not (open_ended and fold(key) not in map(fold, valid)):
                key = choose(f"option of {name}", key, valid)
            if key in given:
                raise InputError(f"the spec {spec!r} sets {key!r} twice: keep one")
            given[key] = specs.literal(text)
        return cls(name, found, given)

    def __reduce__(self) -> tuple[Any, ...]:
        """A class from a file has no module that another process could import."""
        if ":" in self.name:
            return _from_place, (self.name, self.given)
        return Recipe, (self.name, self.cls, self.given)

    def __str__(self) -> str:
        return specs.compose(self.name, self.given)

    @property
    def is_built_in(self) -> bool:
        return bool(self.cls.__module__.startswith("aggbench."))

    def preview(self) -> Any:
        """The strategy if it can be built outside a rank, or else its class.

        Either has the declarations, and bad options are refused before any process starts.
        """
        fallback = CompressedAggregation if issubclass(self.cls, Codec) else self.cls
        if self.needs("model") or self.needs("world_size"):
            return fallback
        try:
            return self.build()
        except InputError as error:
            raise InputError(f"{self}: {error}") from None
        except Exception as error:
            if isinstance(error, ValueError) and "process group" not in str(error):
                raise InputError(f"{self}: {error}") from None
            return fallback

    def defaults(self) -> dict[str, Any]:
        """The options, each with its default or with `inspect.Parameter.empty`."""
        hidden = (*_CONTEXT, "rank", "neighbors") if self.name == "gossip" else _CONTEXT
        found = {k: p.default for k, p in _parameters(self.cls)[0].items() if k not in hidden}
        return found | {"error_feedback": True} if issubclass(self.cls, Codec) else found

    def needs(self, name: str) -> bool:
        parameter = _parameters(self.cls)[0].get(name)
        return parameter is not None and parameter.default is parameter.empty

    def build(self, group: dist.ProcessGroup | None = None, **context: Any) -> Aggregation:
        """`context` is offered to a constructor that has no default for it."""
        options = {key: value for key, value in context.items() if self.needs(key)} | self.given
        if missing := [
            key
            for key in _parameters(self.cls)[0]
            if self.needs(key) and key not in options and key != "group"
        ]:
            raise InputError(
                f"{self.name} needs the option {missing[0]}: add {missing[0]}=… to its spec"
            )
        if issubclass(self.cls, Codec):
            feedback = options.get("error_feedback", True)
            if "error_feedback" not in _parameters(self.cls)[0]:
                options.pop("error_feedback", None)
            return CompressedAggregation(self.cls(**options), feedback, group=group)
        takes_group = "group" in _parameters(self.cls)[0]
        strategy: Aggregation = self.cls(**options, **({"group": group} if takes_group else {}))
        if group is not None:
            strategy.group = group
        _check_declarations(strategy)
        return strategy


def _from_place(place: str, given: dict[str, Any]) -> Recipe:
    return Recipe(*_find(place), given)


def claims_of(strategy: Any) -> set[str]:
    declared = strategy.claims or ()
    found = set(declared) if isinstance(declared, set | frozenset | list | tuple) else {declared}
    if unknown := found.difference(CLAIMS):
        raise InputError(
            f"unknown claim {unknown.pop()!r}: claims is a set out of {', '.join(CLAIMS)}"
        )
    return found


def _check_declarations(strategy: Aggregation) -> None:
    claims_of(strategy)
    name = type(strategy).__name__
    whole_number(f"{name}.period", strategy.period, 1)
    if strategy.target not in (None, *TARGETS):
        raise InputError(
            f"{name}.target must be 'grads', 'weights' or None, not {strategy.target!r}"
        )


def create(
    spec: str | type | Aggregation, *, group: dist.ProcessGroup | None = None
) -> Aggregation:
    """The strategy that a spec describes.

    A spec is `name`, `file.py:Class` or `package.module:Class`, optionally followed by
    `:key=value,…`; a nested spec goes in parentheses. A class or a `Codec` is accepted too.

    Example:
        aggbench.create("diloco:inner=(qsgd:bits=4),period=8")
    """
    if isinstance(spec, Aggregation):
        return spec
    if isinstance(spec, Codec):
        return CompressedAggregation(spec, group=group)
    size = dist.get_world_size(group) if dist.is_initialized() else 1
    return Recipe.of(spec).build(group, world_size=size)


def create_codec(spec: Any) -> Codec:
    """The compressor of the strategy that a spec describes."""
    strategy = create(spec)
    if not isinstance(strategy, CompressedAggregation):
        raise InputError(f"{spec!r} is not a compressor: use one such as topk, qsgd or sign")
    if getattr(strategy, "momentum", 0) or getattr(strategy, "vote", False):
        raise InputError(f"momentum and vote in {spec!r} are not part of the codec: leave them out")
    return strategy.codec
