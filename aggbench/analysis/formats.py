"""A result of any kind in any format."""

from typing import Any

from aggbench.analysis import tables, text, training
from aggbench.analysis.advice import Advice
from aggbench.analysis.results import to_json

FORMATS = ("table", "markdown", "latex", "csv", "json")


def render(document: dict[str, Any], style: str) -> str:
    """The text ends in a newline."""
    if "advice" in document:
        return Advice(document).render(style)
    kind = training if document["kind"] == "train" else tables
    if style == "json":
        return to_json(document)
    if style == "csv":
        return text.comma_separated(kind.records(document))
    return text.lay_out(kind.blocks(document) if document["cases"] else [], style)
