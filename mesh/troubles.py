"""What alerts name: the models that wait for a person, and the nodes that have gone missing.

Both are kept up to date by notices, so that a scrape costs the same in a fleet of any size.
"""

from enum import StrEnum
from itertools import takewhile

from mesh.fleet import Fleet
from mesh.state import ModelState, Phase, Status

MISSING_FOR_S = 3600.0


class Trouble(StrEnum):
    FAILED = "failed"
    BLOCKED = "blocked"
    ROLLED_BACK = "rolled-back"


_BY_STATE = {ModelState.FAILED: Trouble.FAILED, ModelState.BLOCKED: Trouble.BLOCKED}


def trouble_of(status: Status | None) -> Trouble | None:
    if status is None:
        return None
    if status.rolled_back and not (status.serving_failure or status.is_falling_back):
        return Trouble.ROLLED_BACK
    return _BY_STATE.get(status.state)


class StuckModels:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.by_trouble: dict[Trouble, dict[str, None]] = {trouble: {} for trouble in Trouble}

    def note(self, model: str) -> None:
        found = trouble_of(self._fleet.status(model))
        for trouble, models in self.by_trouble.items():
            if trouble is found:
                models[model] = None
            else:
                models.pop(model, None)


class MissingNodes:
    """A node is missing if its lease has ended when it was not told to drain. It stays so until it
    returns, a new node joins its pool, or `MISSING_FOR_S` have passed. The new node may also have
    joined between the death and the end of the lease."""

    def __init__(self, fleet: Fleet, lease_ttl_s: float) -> None:
        self._fleet, self._unnoticed_s = fleet, 2 * lease_ttl_s  # etcd can be late to end a lease.
        self._present: dict[str, float] = {}  # When each was first seen.
        self._spare: dict[str, str] = {}  # The pool of each present node that has replaced none.
        self._missing: dict[str, tuple[str, float]] = {}  # Each one's pool, and when it went.

    def note(self, node_id: str, now: float) -> None:
        if node := self._fleet.nodes.get(node_id):
            if node_id not in self._present and self._missing.pop(node_id, None) is None:
                in_pool = (name for name, (pool, _) in self._missing.items() if pool == node.pool)
                if self._missing.pop(next(in_pool, ""), None) is None:
                    self._spare[node_id] = node.pool
            self._present.setdefault(node_id, now)
        elif node_id in self._present:
            seen_at = self._present.pop(node_id)
            self._spare.pop(node_id, None)
            if lapse := self._fleet.lapsed.get(node_id):
                last = lapse.node
                was_to_stay = last.phase is Phase.SERVING or last.restarting
                is_lost = was_to_stay and last.phase is not Phase.GONE
                if is_lost and not self._take_spare(last.pool, seen_at, now):
                    self._missing[node_id] = last.pool, lapse.at

    def _take_spare(self, pool: str, seen_at: float, now: float) -> bool:
        """Nodes that were first seen together, as at a sidecar's start, replace no one."""
        since = max(now - self._unnoticed_s, seen_at + self._unnoticed_s)
        recent = takewhile(lambda name: self._present[name] > since, reversed(self._spare))
        found = next((name for name in recent if self._spare[name] == pool), "")
        return self._spare.pop(found, None) is not None

    def names(self, now: float) -> list[str]:
        recent = self._missing.items()
        self._missing = {name: each for name, each in recent if now - each[1] < MISSING_FOR_S}
        return list(self._missing)
