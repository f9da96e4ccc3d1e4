"""Orders the loads that wait for a node's slots, so that owners share them by the time they take.

Loads that callers wait for come first, then those of drains, and within each a higher `priority`.
Owners take turns only among loads that are equal in those, and a drain keeps its own order.
`mesh.plan.cold_starts` says whose load it is.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from mesh.fleet import Fleet
from mesh.plan.cold_starts import payers
from mesh.plan.supply import CALLER_WAITS, HAND_OFF
from mesh.state import Assignment, Copy, CopyState
from mesh.turns import Turns

_LEAST_S = 0.1  # A load pays this as it begins, so that slots which are free at once are shared.


class Place(NamedTuple):
    """Where a load stands in the queue. The lowest is first."""

    precedence: tuple[float, int]
    turn: float
    assigned_at: float
    model: str
    owner: str


class LoadShares:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._turns = fleet, Turns(lambda name: fleet.owner(name).share)
        self._paid_by: dict[tuple[str, str], str] = {}  # For each load that is under way.
        self._charged_at = 0.0

    def place(self, model: str, order: Assignment) -> Place:
        fleet, turns = self._fleet, self._turns
        priority = fleet.priority_of(spec) if (spec := fleet.specs.get(model)) else 0
        owner = min(payers(fleet, model, order.callers), key=turns.of)
        return Place((-order.priority, -priority), turns.of(owner), order.assigned_at, model, owner)

    def in_order(self, pending: Iterable[tuple[str, Assignment]]) -> list[tuple[Place, Assignment]]:
        """Each of an owner's loads stands as if those before it had begun."""
        before: Counter[str] = Counter()
        found = []
        placed = ((self.place(model, order), order) for model, order in pending)
        for place, order in sorted(placed, key=lambda each: each[0]):
            turn = self._turns.of(place.owner, after=before[place.owner] * _LEAST_S)
            before[place.owner] += 1
            is_hand_off = HAND_OFF <= order.priority < CALLER_WAITS
            found.append((place._replace(turn=0.0 if is_hand_off else turn), order))
        return sorted(found, key=lambda each: each[0])

    def owner_of(self, copy: Copy) -> str:
        paid_by = self._paid_by.get((copy.model, copy.revision))
        return payers(self._fleet, copy.model, ())[0] if paid_by is None else paid_by

    def turn_of(self, copy: Copy) -> float:
        return self._turns.of(self.owner_of(copy))

    def begin(self, copy: Copy, owner: str) -> None:
        self._paid_by[copy.model, copy.revision] = owner
        self._turns.take(owner, _LEAST_S)

    def advance(self, held: dict[tuple[str, str], Copy], now: float) -> None:
        """Charges the loads that are under way for the time since the last call."""
        elapsed_s, self._charged_at = now - self._charged_at, now
        for slot, owner in list(self._paid_by.items()):
            copy = held.get(slot)
            if copy is None or not (copy.state in _UNDER_WAY or copy.still_loading):
                del self._paid_by[slot]
            elif not copy.fetched:
                self._turns.charge(owner, elapsed_s)


_UNDER_WAY = CopyState.STAGING, CopyState.LOADING
