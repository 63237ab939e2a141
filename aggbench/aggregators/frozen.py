"""Frozen weights that all ranks share keep their values, which an exchange would only disturb.

Whether ranks communicate never depends on what one rank has frozen or changed. So if some weights
are frozen from the first exchange on, the ranks agree before each later one on which to leave out.
Neighbour-only strategies cannot, and other runs do not: there a frozen weight is sent, and its
rank ignores the result.
"""

from typing import TYPE_CHECKING

from aggbench.aggregators import children, schedule
from aggbench.aggregators.agreement import checksum, signature
from aggbench.aggregators.state import State
from aggbench.backend import routes
from aggbench.packing.model import DENSE, FROZEN, MISSING, Weights

if TYPE_CHECKING:
    from aggbench.aggregators.base import Aggregation
    from aggbench.aggregators.driver import Call


class FrozenWeights:
    """A model's frozen weights during one exchange. It puts `FROZEN` in `presence` if need be."""

    def __init__(
        self, strategy: "Aggregation", weights: Weights, state: State, presence: list[int]
    ) -> None:
        self._strategy, self._weights, self._state = strategy, weights, state
        self._names = {i: weights.names[i] for i in weights.frozen() if presence[i]}
        self._is_first = not state.steps
        self._unchanged = {
            index
            for index, name in self._names.items()
            if self._is_first
            or (name in state.frozen and state.frozen[name] == signature(weights.members[index]))
        }
        for index in self._unchanged if self._is_first or state.leaves_out_frozen else ():
            presence[index] = FROZEN

    def protect(self, agreed: list[int]) -> list[int]:
        """Keep the shared ones from changing, and return the presence of what is to be sent."""
        everywhere = [index for index, code in enumerate(agreed) if code == FROZEN]
        if self._is_first:
            # The first exchange has them all, so that they have a state if they are unfrozen.
            mine = [checksum([self._weights.members[index]]) for index in everywhere]
            theirs = routes.gather_objects(mine, self._strategy.group) if mine else []
            rows = zip(everywhere, *theirs, strict=True)
            self._unchanged = {index for index, *sums in rows if len({*sums}) == 1}
            self._state.leaves_out_frozen = bool(mine) and not self._strategy.neighbors_only
        elif self._state.leaves_out_frozen:
            self._unchanged = {*everywhere}
        self._weights.read_only = self._unchanged
        instead = DENSE if self._is_first else MISSING
        return [instead if code == FROZEN else code for code in agreed]

    def record(self, call: "Call") -> None:
        """After the exchange, which may have made all ranks' weights equal."""
        strategy, members, known = self._strategy, self._weights.members, self._state.frozen
        family = children.family(strategy) if "agrees" in (strategy.claims or ()) else []

        def has_turn(each: "Aggregation", name: str) -> bool:
            if schedule.streams(each):
                return call.due_in(each, name) == 0
            return call.index % each.period == 0

        self._state.frozen = {
            name: known[name]
            if index in self._unchanged and name in known
            else signature(members[index])
            for index, name in self._names.items()
            if index in self._unchanged or (family and all(has_turn(s, name) for s in family))
        }
