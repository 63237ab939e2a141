"""The grammar of strategy specs: `name:key=value,…`, `file.py:Class` and `module:Class`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from aggbench.errors import InputError

_CLASS = re.compile(r"([^:]+\.py|[\w.]+):([^\W\d][\w.]*)(?::(.*))?", re.DOTALL)
_WORDS = {"true": True, "false": False, "none": None}
_CLOSERS = {"(": ")", "[": "]"}
_MAX_DEPTH = 16
_MAX_SWEEP = 1000


@dataclass(frozen=True)
class Spec:
    """A registered name or the place of a class, and the options as they were typed."""

    name: str
    options: dict[str, str]


def parse(text: str) -> Spec:
    """Split a spec into its name and options."""
    text = _unwrap(text.strip())
    if match := _CLASS.fullmatch(text):
        name, rest = f"{match[1]}:{match[2]}", match[3] or ""
    else:
        name, _, rest = text.partition(":")
    if not name.strip():
        raise InputError(f"the spec {text!r} names no strategy: write it like topk:ratio=0.01")
    options: dict[str, str] = {}
    for item in _split(rest):
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise InputError(
                f"cannot read {item!r} in the spec {text!r}: options are key=value, a list goes "
                "in brackets, and a nested spec in parentheses"
            )
        if key in options:
            raise InputError(f"the spec {text!r} sets {key!r} twice: keep one")
        options[key] = _unwrap(value)
    return Spec(name.strip(), options)


def expand(text: str) -> list[str]:
    """One spec for each combination of the lists in `text`, those of nested specs included."""
    done: list[str] = []
    waiting = [text]
    while waiting:
        spec = waiting.pop()
        match = re.search(r"=\s*\[", spec)
        if not match:
            done.append(spec)
            continue
        start = match.end() - 1
        end = start + next(i for i, depth in _depths(spec[start:]) if depth == 0)
        values = _split(spec[start + 1 : end])
        if not values:
            raise InputError(f"the spec {text!r} sweeps an empty list: give at least one value")
        waiting += [spec[:start] + value + spec[end + 1 :] for value in reversed(values)]
        if len(done) + len(waiting) > _MAX_SWEEP:
            raise InputError(f"the spec {text!r} sweeps over {_MAX_SWEEP} cases: shorten its lists")
    return done


def literal(text: str) -> Any:
    """The boolean, None, number or list that an option's text spells, or else the text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.startswith("[") and text.endswith("]"):
        return [literal(_unwrap(item)) for item in _split(text[1:-1])]
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text


def compose(name: str, options: Mapping[str, Any]) -> str:
    """The spec for a name and option values."""
    items = ",".join(f"{key}={spell(value)}" for key, value in options.items())
    return f"{name}:{items}" if items else name


def spell(value: Any) -> str:
    """An option's value as it is written in a spec."""
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    text = str(value)
    return f"({text})" if re.search(r"[:,=]|^[(\[]", text) else text


def _depths(text: str) -> Iterator[tuple[int, int]]:
    """Each position with the number of brackets that are open after it."""
    expected: list[str] = []
    for index, char in enumerate(text):
        if char in _CLOSERS:
            expected.append(_CLOSERS[char])
        elif char in ")]" and (not expected or expected.pop() != char):
            raise InputError(f"{text!r} has a {char!r} that closes nothing: remove it")
        if len(expected) > _MAX_DEPTH:
            raise InputError(f"{text[:40]!r}… is nested more than {_MAX_DEPTH} deep: flatten it")
        yield index, len(expected)
    if expected:
        raise InputError(f"{text!r} lacks a closing {expected[-1]!r}: add it")


def _split(text: str) -> list[str]:
    cuts = [i for i, depth in _depths(text) if depth == 0 and text[i] == ","]
    pieces = (text[a + 1 : b] for a, b in zip([-1, *cuts], [*cuts, len(text)], strict=True))
    return [piece.strip() for piece in pieces if piece.strip()]


def _unwrap(text: str) -> str:
    # `(?` opens a group of a regular expression.
    if (
        text.startswith("(")
        and text[1:2] != "?"
        and all(d for i, d in _depths(text) if i < len(text) - 1)
    ):
        return text[1:-1].strip()
    return text
