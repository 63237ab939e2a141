"""The strategies by name, and making one from a spec."""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, TypeVar

import torch.distributed as dist

from aggbench import files, specs
from aggbench.aggregators import children, ops, overrides, schedule
from aggbench.aggregators.base import Aggregation
from aggbench.aggregators.compression.compressed import CompressedAggregation
from aggbench.aggregators.driver import TARGETS
from aggbench.backend import default_group
from aggbench.codecs.base import Codec
from aggbench.codecs.quantized import Quantizer
from aggbench.errors import InputError, choose, fold, whole_number
from aggbench.exchanges import MajorityVote
from aggbench.feedback import MomentumCorrection

C = TypeVar("C", bound=type)

BUILT_IN = {
    "allreduce": "aggregators.allreduce:AllReduceAggregation",
    "fp16": "aggregators.compression.half:FP16Aggregation",
    "bf16": "aggregators.compression.half:BF16Aggregation",
    "topk": "aggregators.compression.topk:SparsifiedAggregation",
    "randomk": "aggregators.compression.randomk:RandomKAggregation",
    "threshold": "aggregators.compression.threshold:ThresholdAggregation",
    "qsgd": "aggregators.compression.qsgd:QSGDAggregation",
    "sign": "aggregators.compression.sign:SignAggregation",
    "powersgd": "aggregators.compression.powersgd:PowerAggregation",
    "fp8": "aggregators.compression.fp8:FP8Aggregation",
    "eden": "aggregators.compression.eden:EDENAggregation",
    "demo": "aggregators.compression.demo:DeMoAggregation",
    "gossip": "aggregators.decentralized.gossip:DecentralizedAggregation",
    "pushsum": "aggregators.decentralized.pushsum:PushSumAggregation",
    "choco": "aggregators.decentralized.choco:ChocoAggregation",
    "localsgd": "aggregators.periodic.localsgd:LocalSGDAggregation",
    "diloco": "aggregators.periodic.diloco:DiLoCoAggregation",
    "sparseloco": "aggregators.periodic.sparseloco:SparseLoCoAggregation",
    "noloco": "aggregators.periodic.noloco:NoLoCoAggregation",
    "partition": "aggregators.partition:PartitionAggregation",
    "hierarchical": "aggregators.hierarchical:HierarchicalAggregation",
}
#: Codecs that have a name, for chains and for `choco`. Alone, each gets the usual strategy.
CODECS = {
    "blocktopk": "codecs:BlockTopK",
    "codebook": "codecs:Codebook",
    "dct": "codecs:DCT",
    "dcttopk": "codecs:DCTTopK",
    "hadamard": "codecs:Hadamard",
}
ALIASES = {"sparsified": "topk", "decentralized": "gossip"}
CLAIMS = ("exact", "unbiased", "tracks_mean", "agrees", "consensus", "agrees_eventually")

_PLACES = BUILT_IN | CODECS
# The first release left these names to its users, so theirs go first.
_YIELDING = {*CODECS, "fp8", "eden", "demo", "sparseloco", "noloco", "partition", "hierarchical"}
_RESERVED = [name for name in [*BUILT_IN, *ALIASES] if name not in _YIELDING]

# Arguments that describe where a strategy runs, rather than what it does.
_CONTEXT = ("model", "world_size", "group", "use_cuda")
# The options that a codec's spec has for the strategy around it.
_AROUND_CODEC = {"error_feedback": True, "decay": 1.0, "then": None}
_STREAMING = {"fragments": 1, "delay": 0, "alpha": 0, "offload": False}

_registered: dict[str, type] = {}


def register(name: str) -> Callable[[C], C]:
    """A class decorator that lets specs call an `Aggregation` or a `Codec` by a name.

    The name holds within this program. For the command line, a package lists its class under the
    entry-point group `aggbench.strategies` instead.

    Args:
        name: letters, digits, `_` and `-`. Case, `_` and `-` do not tell names apart.

    Returns:
        The decorator, which returns the class unchanged.

    Raises:
        ValueError: if the name is taken.

    Examples:
        >>> import aggbench
        >>> @aggbench.register("top-tenth")
        ... class TopTenth(aggbench.codecs.TopK):
        ...     def __init__(self):
        ...         super().__init__(ratio=0.1)
        >>> aggbench.create("top-tenth").codec.ratio
        0.1
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        raise InputError(f'{name!r} is not a name: write @aggbench.register("my-name")')

    def add(cls: C) -> C:
        _require_strategy(cls, name)
        for taken in [*_RESERVED, *_registered]:
            # A file that is imported again, as a script is by its ranks, defines the class again.
            again = taken in _registered and _registered[taken].__qualname__ == cls.__qualname__
            if fold(taken) == fold(name) and not again:
                raise InputError(f"the name {name!r} is taken by {taken}: choose another")
        _registered[name] = cls
        return cls

    return add


def _plugins() -> dict[str, str]:
    taken = {fold(name) for name in [*_RESERVED, *_registered]}
    found = entry_points(group="aggbench.strategies")
    return {point.name: point.value for point in found if fold(point.name) not in taken}


def names() -> list[str]:
    """The built-in names, those registered, and those of installed packages."""
    return [*dict.fromkeys([*_PLACES, *_registered, *_plugins()])]


def _require_strategy(cls: Any, name: str) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Aggregation | Codec)):
        raise InputError(f"{name} must be a subclass of aggbench.Aggregation or aggbench.Codec")


def _find(name: str) -> tuple[str, type]:
    if name.endswith(".py"):
        raise InputError(f"say which class in {name} to use: {name}:ClassName")
    if ":" in name:
        cls = files.load(name)
    else:
        plugins = {} if fold(name) in map(fold, [*_RESERVED, *_registered]) else _plugins()
        name = choose("strategy", name, [*_PLACES, *ALIASES, *_registered, *plugins])
        name = ALIASES.get(name, name)
        cls = _registered.get(name) or files.load(plugins.get(name) or f"aggbench.{_PLACES[name]}")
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


def as_json(value: Any) -> Any:
    """An option's value as JSON can hold it."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return getattr(value, "__name__", None) or str(value)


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
            if fold(parsed.name.partition(":")[0]) in map(fold, _PLACES):
                raise InputError(f"cannot read the spec {spec!r}: options are key=value") from None
            raise
        bare, (parameters, open_ended) = cls(name, found, {}), _parameters(found)
        valid = list(bare.defaults())
        given = {}
        for key, text in parsed.options.items():
            if key not in parameters and not (open_ended and fold(key) not in map(fold, valid)):
                if fold(key) == "then" and "then" not in valid and bare.is_built_in:
                    raise InputError(
                        f"then cannot follow {name}, which sends no values to encode again: put it "
                        "on a sparse codec such as topk, a transform, or a codec of your own"
                    )
                key = choose(f"option of {name}", key, valid)
            if key in given:
                raise InputError(f"the spec {spec!r} sets {key!r} twice: keep one")
            # A pattern such as `[0-3]` or `10` is text, and not a list or a number.
            is_pattern = key in parameters and "Pattern" in str(parameters[key].annotation)
            given[key] = text if is_pattern else specs.literal(text)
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
        around = _AROUND_CODEC if issubclass(self.cls, Codec) else {}
        has = {*found, *(["then"] if issubclass(self.cls, Quantizer) and self.is_built_in else [])}
        return found | {key: value for key, value in around.items() if key not in has}

    def recorded(self) -> dict[str, Any]:
        """The options that identify a case. Unused, those that came later are left out."""
        options = {k: v for k, v in self.defaults().items() if v is not inspect.Parameter.empty}
        own = () if self.is_built_in else _parameters(self.cls)[0]
        unused = [(key, _AROUND_CODEC[key]) for key in ("decay", "then") if key not in own]
        unused += _STREAMING.items() if self.is_built_in else ()
        return {k: v for k, v in (options | self.given).items() if (k, v) not in unused}

    def recorded_as_json(self) -> dict[str, Any]:
        return {key: as_json(value) for key, value in self.recorded().items()}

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
            # An option that the codec takes is its own. `error_feedback` goes to both.
            named, open_ended = _parameters(self.cls)
            around = {"error_feedback": options.get("error_feedback", True)}
            for key in options.keys() & _AROUND_CODEC.keys() - named.keys():
                if key == "error_feedback" or not open_ended:
                    around[key] = options.pop(key)
            return CompressedAggregation(self.cls(**options), **around, group=group)
        takes_group = "group" in _parameters(self.cls)[0]
        strategy: Aggregation = self.cls(**options, **({"group": group} if takes_group else {}))
        if group is not None:
            strategy.group = group
        if self.needs("world_size") and "world_size" not in self.given:
            strategy._agg_driver.assumed_world_size = options["world_size"]
        children.pass_group_down(strategy)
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
    gap, left = divmod(strategy.period, whole_number("fragments", strategy._agg_fragments, 1))
    if left or whole_number("delay", strategy._agg_delay, 0) >= gap:
        raise InputError(
            f"{name}._agg_fragments must divide its period, and _agg_delay be below their quotient"
        )
    if strategy.target not in (None, *TARGETS):
        raise InputError(
            f"{name}.target must be 'grads', 'weights' or None, not {strategy.target!r}"
        )


def create(
    spec: str | type | Aggregation, *, group: dist.ProcessGroup | None = None
) -> Aggregation:
    """Make the strategy that a spec describes.

    A spec is `name`, `file.py:Class` or `package.module:Class`, optionally followed by
    `:key=value,…`. Values are numbers, `true`, `false`, `none` or text, and a nested spec goes in
    parentheses. A codec gets a `CompressedAggregation` around it, and takes `error_feedback`,
    `decay` and `then` beside its own options.

    Args:
        spec: a spec, a class or a `Codec`. A strategy is returned as it is.
        group: the process group; by default all ranks.

    Returns:
        The strategy.

    Raises:
        ValueError: for an unknown name or option, or a bad value.

    Examples:
        >>> import aggbench
        >>> strategy = aggbench.create("diloco:inner=(qsgd:bits=4),period=16")
        >>> strategy.period, strategy.inner.codec.bits
        (16, 4)
    """
    if isinstance(spec, Aggregation):
        return spec
    if isinstance(spec, Codec):
        return CompressedAggregation(spec, group=group)
    size = dist.get_world_size(group) if default_group.exists() else 1
    strategy = (recipe := Recipe.of(spec)).build(group, world_size=size)
    strategy._agg_driver.recipe = recipe
    return strategy


@contextmanager
def _naming(option: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"in {option}, {error}") from None


def create_child(option: str, spec: Any, *, synchronous: bool = False) -> Aggregation:
    """Make a strategy for use inside another, from the value of one of that one's options.

    Args:
        option: the option's name, which an error then gives.
        spec: anything that `create` accepts.
        synchronous: require one that gives all ranks the same gradient in every call.

    Returns:
        The strategy. Keep it in an attribute, which makes it a child.

    Raises:
        ValueError: as `create` does, and for a class that works on whole models only.

    Examples:
        >>> import aggbench
        >>> aggbench.create_child("inner", "qsgd:bits=4", synchronous=True).codec.bits
        4
    """
    with _naming(option):
        child = create(spec)
    name = type(child).__name__
    if method := overrides.written_by_user(child, overrides.ON_MODELS):
        raise InputError(
            f"{option} gets buckets and no model, so {name}.{method} would never run: move its "
            "work to _agg"
        )
    if overrides.nearest(child, "_agg", "_agg_bucket")[0] is Aggregation:
        raise InputError(f"{option} needs an _agg, which {name} does not define: write one")
    if synchronous and not (schedule.is_synchronous(child) and "avg" in ops.listed(child.ops)):
        raise InputError(
            f"{option} must aggregate gradients over all ranks in every call, and {name} does not: "
            "use one such as qsgd or topk"
        )
    return child


def create_codec(option: str, spec: Any) -> Codec:
    """Make the codec of a compressor, from the value of a strategy's option.

    Args:
        option: the option's name, which an error then gives.
        spec: the spec of a compressor, or a `Codec`.

    Returns:
        The codec alone, with no feedback and no exchange.

    Raises:
        ValueError: if the spec is no compressor, or sets `momentum`, `decay` or `vote`.

    Examples:
        >>> import aggbench
        >>> codec = aggbench.create_codec("codec", "topk:ratio=0.1")
        >>> type(codec).__name__, codec.ratio
        ('TopK', 0.1)
    """
    if isinstance(spec, Codec):
        return spec
    with _naming(option):
        strategy = create(spec)
        if not isinstance(strategy, CompressedAggregation):
            raise InputError(f"{spec!r} is not a compressor: use one such as topk, qsgd or sign")
        feedback = strategy._agg_feedback
        if getattr(strategy._agg_exchange, "average", "all") != "all":
            raise InputError(f"{spec!r} is more than a codec: use one such as dcttopk or blocktopk")
        is_vote = isinstance(strategy._agg_exchange, MajorityVote)
        if (
            is_vote
            or isinstance(feedback, MomentumCorrection)
            or getattr(feedback, "decay", 1) != 1
        ):
            raise InputError(
                f"momentum, decay and vote in {spec!r} are not part of the codec: leave them out"
            )
    return strategy.codec
