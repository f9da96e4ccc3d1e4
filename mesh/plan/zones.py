"""Says which zone should get a model's next copy, and which should lose one.

A model that wants two or more copies keeps their numbers even across zones. This only ranks the
nodes that could take a copy anyway, so no model is ever blocked for it. Nodes with no zone count
as one more zone, which loses a tie, since they may really be in any. Nothing here has an effect
until two zones have names. `mesh.plan.spreading` moves the copies that have ended up uneven.
"""

from collections import Counter
from collections.abc import Iterable

from mesh.fleet import Fleet
from mesh.plan.draft import Draft
from mesh.state import Assignment, Intent, Status

Crowding = tuple[int, bool]  # A zone's copies, and whether it is that of the nodes with none.


def apply_to(fleet: Fleet, status: Status) -> bool:
    return status.wanted > 1 and fleet.has_zones


class Spread:
    """Counts copies by zone. It counts none for a model that zones do not apply to."""

    def __init__(self, fleet: Fleet, status: Status, orders: Iterable[Assignment]) -> None:
        self.applies = apply_to(fleet, status)
        self._fleet = fleet
        self.counts = Counter(fleet.zone_of(order.node) for order in orders if self.applies)

    @classmethod
    def of(cls, draft: Draft, revision: str = "") -> "Spread":
        return cls(draft.fleet, draft.status, draft.staying(revision))

    def crowding(self, zone: str) -> Crowding:
        """The next copy is best in the zone where this is lowest."""
        return (self.counts[zone], not zone) if self.applies else (0, False)

    def better_than(self, crowding: Crowding) -> list[str]:
        """Lists the zones that are less crowded, the best first."""
        zones = (zone for zone in self._fleet.zones if self.crowding(zone) < crowding)
        return sorted(zones, key=lambda zone: (self.crowding(zone), zone))


def _without(fleet: Fleet, status: Status, order: Assignment, revision: str = "") -> Spread:
    others = (a for a in status.assignments if a.intent is Intent.KEEP and a.ticket != order.ticket)
    return Spread(fleet, status, (a for a in others if revision in ("", a.revision)))


def is_missed(fleet: Fleet, status: Status, order: Assignment, regrown: bool = False) -> bool:
    """Whether the copy's zone, without it, would have at least two copies fewer than another.
    With `regrown`, its model is taken to load it again in the most crowded zone."""
    if not apply_to(fleet, status):
        return False
    counts = _without(fleet, status, order).counts
    return max(counts.values(), default=0) + regrown >= counts[fleet.zone_of(order.node)] + 2


def may_move(fleet: Fleet, status: Status, order: Assignment, zone: str) -> bool:
    """Whether the model is spread no worse if this copy goes to that zone."""
    spread = _without(fleet, status, order, order.revision)
    return spread.crowding(zone) <= spread.crowding(fleet.zone_of(order.node))


def in_turns(draft: Draft, orders: list[Assignment]) -> dict[int, Crowding]:
    """Gives each ticket its zone's crowding by the copies before it. Sorted by that, any number of
    the first copies are spread as well as they can be."""
    spread, found = Spread(draft.fleet, draft.status, ()), {}
    for order in orders:
        found[order.ticket] = spread.crowding(zone := draft.fleet.zone_of(order.node))
        spread.counts[zone] += 1
    return found
