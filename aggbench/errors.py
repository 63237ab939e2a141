"""The error for bad input, and the checks of options that raise it."""

import difflib
import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real

__all__ = ["InputError", "flag", "number_in", "whole_number"]


class InputError(ValueError):
    """Something that the user typed or supplied is wrong; the message says how to mend it.

    It is a `ValueError` that the commands show without a traceback.

    Examples:
        >>> import aggbench
        >>> try:
        ...     aggbench.create("qsgd:bits=3")
        ... except aggbench.errors.InputError as error:
        ...     print(error)
        bits must be 2, 4 or 8, not 3; for one bit use sign
    """


class LostError(RuntimeError):
    """A host of the group has stopped answering."""


def fold(name: str) -> str:
    """A name without the differences that carry no meaning: `Top-K` is `topk`."""
    return name.strip().lower().replace("-", "").replace("_", "")


def choose(kind: str, given: str, choices: Iterable[str]) -> str:
    """The choice that `given` spells, or an error that names the nearest one."""
    folded = {fold(choice): choice for choice in choices}
    if fold(given) in folded:
        return folded[fold(given)]
    nearest = difflib.get_close_matches(fold(given), folded, n=1, cutoff=0.5)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    valid = f"Choose from: {', '.join(folded.values())}." if folded else "There are none to choose."
    raise InputError(f"unknown {kind} {given!r}.{hint} {valid}")


def whole_number(name: str, value: object, least: int) -> int:
    """Check that an option is an integer, and not too small.

    Args:
        name: the option's name, for the message.
        value: what was given.
        least: the smallest value that is allowed.

    Returns:
        The value as an `int`.

    Raises:
        InputError: for anything else, a bool included.

    Examples:
        >>> from aggbench.errors import whole_number
        >>> whole_number("period", 0, 1)
        Traceback (most recent call last):
        aggbench.errors.InputError: period must be a whole number of at least 1, not 0
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def number_in(name: str, value: object, interval: str) -> float:
    """Check that an option is a number in an interval.

    Args:
        name: the option's name, for the message.
        value: what was given.
        interval: written as in mathematics, such as `(0, 1]` or `[0, inf)`.

    Returns:
        The value as a `float`.

    Raises:
        InputError: for anything else, NaN and bools included.

    Examples:
        >>> from aggbench.errors import number_in
        >>> number_in("ratio", 2, "(0, 1]")
        Traceback (most recent call last):
        aggbench.errors.InputError: ratio must be a number above 0 and at most 1, not 2
    """
    low, high = map(float, interval[1:-1].split(","))
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    above = number >= low if interval[0] == "[" else number > low
    below = number <= high if interval[-1] == "]" else number < high
    if above and below:
        return number
    bounds = [f"{'at least' if interval[0] == '[' else 'above'} {low:g}"]
    if high < math.inf:
        bounds.append(f"{'at most' if interval[-1] == ']' else 'below'} {high:g}")
    raise InputError(f"{name} must be a number {' and '.join(bounds)}, not {value!r}")


def summarize(error: BaseException) -> str:
    """An exception as text, with its type unless it is already written for the user."""
    if isinstance(error, InputError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def flag(name: str, value: object) -> bool:
    """Check that an option is true or false, since any other text would count as true.

    Args:
        name: the option's name, for the message.
        value: what was given.

    Returns:
        The value as a `bool`.

    Raises:
        InputError: for anything else.

    Examples:
        >>> from aggbench.errors import flag
        >>> flag("vote", "no")
        Traceback (most recent call last):
        aggbench.errors.InputError: vote must be true or false, not 'no'
    """
    if value not in (True, False):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def require_state(state: object, version: int, kind: object) -> None:
    """Refuse a `state_dict` that is newer than `version`, or was saved by another `kind`."""
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise InputError("this is not a saved state: pass what state_dict() returned")
    if state["version"] > version:
        raise InputError(f"this state has the newer format {state['version']}: upgrade aggbench")
    if state.get("kind") != kind:
        raise InputError(
            f"this state was saved with {state.get('kind')}, not with {kind}: load it into an "
            "object like the one that saved it"
        )
