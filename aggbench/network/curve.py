"""A collective's measured times."""

from dataclasses import dataclass

from aggbench.network.layout import Layout


@dataclass(frozen=True)
class Curve:
    """The times of one kind of call on one group, for payloads of rising size.

    `source` is the name of the file that they came from.
    """

    kind: str
    layout: Layout
    transport: str
    payload_bytes: tuple[int, ...]
    seconds: tuple[float, ...]
    source: str = ""
