"""The built-in strategies that `advise` considers, each at a few values of its main option."""

from dataclasses import dataclass

from aggbench import specs

#: From one value of an option to the next, the extra steps are expected to grow so many times.
GROWTH = 3

HALF = "fp16"

# The values go from mild to bold. The share is a guess at the extra steps that the first needs.
# It only orders the search and sets the length of a first run: no result depends on it.
_METHODS: dict[str, tuple[float, tuple[object, ...]]] = {
    "allreduce": (0, ("",)),
    HALF: (0, ("",)),
    "fp8": (0.03, ("",)),
    "qsgd:bits={}": (0.02, (8, 4, "2,error_feedback=true")),
    "eden:bits={}": (0.03, (4, 2, 1)),
    "sign": (0.5, ("",)),
    "powersgd:rank={}": (0.1, (16, 4, 1)),
    "topk:ratio={}": (0.2, (0.1, 0.01, 0.001)),
    "demo:k={}": (0.3, (128, 16)),
    "localsgd:period={}": (0.15, (4, 16, 64)),
    "localsgd:inner=(qsgd:bits=4),period={}": (0.2, (4, 16, 64)),
    "diloco:fragments=2,delay=1,alpha=0.5,period={}": (0.4, (8, 32)),
    "sparseloco:period={}": (0.5, (4, 16)),
    "noloco:period={}": (0.5, (8, 32)),
    "gossip:topology=one-peer": (0.1, ("",)),
}


@dataclass(frozen=True)
class Candidate:
    """A strategy to consider.

    Attributes:
        method: what it shares with those that differ only in their main option.
        level: the place of that option's value, from the mildest.
        extra_steps: a guess at the share of steps that it needs beyond all-reduce's.
        is_required: whether it is trained even if it cannot win, as the baselines are.
    """

    spec: str
    method: str
    level: int = 0
    extra_steps: float = 0
    is_required: bool = False


def hierarchical(spec: str) -> str:
    return specs.compose("hierarchical", {"between": spec})


def built_in(is_16_bit: bool) -> list[Candidate]:
    """Those that are expected to need the fewest steps come first."""
    found = [
        Candidate(method.format(value), method, level, extra * GROWTH**level, not extra)
        for method, (extra, values) in _METHODS.items()
        for level, value in enumerate(values)
        if not (is_16_bit and method == HALF)
    ]
    return sorted(found, key=lambda each: each.extra_steps)
