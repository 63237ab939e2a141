"""How a group's ranks lie on hosts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """A group of `ranks` on `hosts`, of which the fullest has `per_host`."""

    ranks: int
    hosts: int
    per_host: int

    @classmethod
    def of(cls, members: Sequence[int], ranks_per_host: int) -> "Layout":
        """The layout of some global ranks. A `range` takes a time that its length does not set."""
        count = len(members)
        if isinstance(members, range) and members.step >= ranks_per_host:
            return cls(count, count, 1)
        if isinstance(members, range) and members.step > 0 and count > 2 * ranks_per_host**2:
            hosts = members[-1] // ranks_per_host - members[0] // ranks_per_host + 1
            return cls(count, hosts, -(-ranks_per_host // members.step))
        on_host = Counter(rank // ranks_per_host for rank in members)
        return cls(count, len(on_host), max(on_host.values()))
