"""Decides which logged payloads wait for the sink, and whose turn it is to be sent."""

from collections import Counter, deque
from typing import Generic, NamedTuple, TypeVar

from mesh import humanize
from mesh.fleet import Fleet

T = TypeVar("T")

LARGEST_BYTES = 8 * 2**20  # Of a request or a reply, as it travelled.
QUEUE_BYTES = 64 * 2**20
LEAST_BYTES = 16 * 1024  # What even the smallest counts as, which bounds their number at 4,096.
SENDERS = 8


class Origin(NamedTuple):
    """Whose payloads they are."""

    model: str
    owner: str = ""

    @property
    def team(self) -> "Origin":
        """All of an owner's models are one team, and a model with no owner is one by itself."""
        return Origin("", self.owner) if self.owner else self


class PayloadQueue(Generic[T]):
    """A team may hold no more room than it leaves free, and half of the senders. Teams take turns.
    So however many payloads one has, those of another are taken in and sent. An owner's models
    share its room and its turns in the same way."""

    def __init__(self, limit_bytes: int = QUEUE_BYTES) -> None:
        self.held_bytes, self._limit_bytes = 0, limit_bytes
        # By team and then by model, both in the order of their turns.
        self._waiting: dict[Origin, dict[Origin, deque[tuple[T, int]]]] = {}
        self._held: Counter[Origin] = Counter()  # By models, and by teams.
        self._sending: Counter[Origin] = Counter()  # By teams.
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def hold(self, origin: Origin, size_bytes: int) -> bool:
        """Takes room until `release`, if there is that much."""
        held_bytes = self._held[origin] + (self._held[origin.team] if origin.owner else 0)
        if fits := held_bytes + size_bytes <= self._limit_bytes - self.held_bytes:
            self._charge(origin, size_bytes)
        return fits

    def hold_body(self, origin: Origin, size_bytes: int) -> bool:
        """Does the same for what is made of a taken item. That may exceed its team's share, or a
        team with a backlog could send nothing. It leaves a quarter of the free room."""
        if fits := size_bytes <= (self._limit_bytes - self.held_bytes) * 3 // 4:
            self._charge(origin, size_bytes)
        return fits

    def release(self, origin: Origin, size_bytes: int) -> None:
        self._charge(origin, -size_bytes)

    def add(self, origin: Origin, item: T, size_bytes: int) -> bool:
        if fits := self.hold(origin, size_bytes := max(size_bytes, LEAST_BYTES)):
            models = self._waiting.setdefault(origin.team, {})
            models.setdefault(origin, deque()).append((item, size_bytes))
            self._count += 1
        return fits

    def take(self) -> tuple[Origin, T, int] | None:
        """Returns a model, its oldest item and that item's room, which stays held until `done`."""
        team = next((each for each in self._waiting if self._sending[each] < SENDERS // 2), None)
        if team is None:
            return None
        models = self._waiting.pop(team)
        items = models.pop(origin := next(iter(models)))
        item, size_bytes = items.popleft()
        if items:
            models[origin] = items
        if models:
            self._waiting[team] = models
        self._sending[team] += 1
        return origin, item, size_bytes

    def done(self, origin: Origin, size_bytes: int) -> None:
        self.release(origin, size_bytes)
        self._sending -= Counter([origin.team])
        self._count -= 1

    def _charge(self, origin: Origin, size_bytes: int) -> None:
        self.held_bytes += size_bytes
        for holder in {origin, origin.team}:
            self._held[holder] += size_bytes
            if not self._held[holder]:
                del self._held[holder]


def unlogged(fleet: Fleet) -> str:
    """Returns the warning for a model with `log_payloads` if some nodes log nothing, or ""."""
    nodes = [node for node in fleet.nodes.values() if not node.logs_payloads]
    causes = {
        "no --payload-sink": [node.id for node in nodes if not node.is_outdated],
        "a release without payload logs": [node.id for node in nodes if node.is_outdated],
    }
    said = [f"{humanize.listed(sorted(ids), 1)} ({cause})" for cause, ids in causes.items() if ids]
    return f"log_payloads has no effect on requests sent to {' or '.join(said)}" if said else ""
