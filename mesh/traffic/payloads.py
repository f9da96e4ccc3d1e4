"""Decides which logged payloads wait for the sink, and whose turn it is to be sent."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import Generic, TypeVar

from mesh.fleet import Fleet

T = TypeVar("T")

LARGEST_BYTES = 8 * 2**20  # Of a request or a reply, as it travelled.
QUEUE_BYTES = 64 * 2**20
LEAST_BYTES = 16 * 1024  # What even the smallest counts as, which bounds their number at 4,096.
SENDERS = 8


class PayloadQueue(Generic[T]):
    """A model may hold no more room than it leaves free, and half of the senders. Models take
    turns. So however many payloads one model has, those of another are taken in and sent."""

    def __init__(self, limit_bytes: int = QUEUE_BYTES) -> None:
        self.held_bytes, self._limit_bytes = 0, limit_bytes
        self._waiting: dict[str, deque[tuple[T, int]]] = {}  # In the order of their turns.
        self._held: Counter[str] = Counter()
        self._sending: Counter[str] = Counter()

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values())) + self._sending.total()

    def add(self, model: str, item: T, size_bytes: int) -> bool:
        size_bytes = max(size_bytes, LEAST_BYTES)
        if self._held[model] + size_bytes > self._limit_bytes - self.held_bytes:
            return False
        self._waiting.setdefault(model, deque()).append((item, size_bytes))
        self._held[model] += size_bytes
        self.held_bytes += size_bytes
        return True

    def take(self) -> tuple[str, T, int] | None:
        """Returns a model, its oldest item and that item's room, which stays held until `done`."""
        model = next((each for each in self._waiting if self._sending[each] < SENDERS // 2), None)
        if model is None:
            return None
        items = self._waiting.pop(model)
        item, size_bytes = items.popleft()
        if items:
            self._waiting[model] = items
        self._sending[model] += 1
        return model, item, size_bytes

    def done(self, model: str, size_bytes: int) -> None:
        self.held_bytes -= size_bytes
        self._held[model] -= size_bytes
        self._sending[model] -= 1
        if not self._held[model]:
            del self._held[model], self._sending[model]


def unlogged(fleet: Fleet) -> str:
    """Returns the warning for a model with `log_payloads` if some nodes log nothing, or ""."""
    nodes = [node for node in fleet.nodes.values() if not node.logs_payloads]
    causes = {
        "no --payload-sink": [node.id for node in nodes if not node.is_outdated],
        "a release without payload logs": [node.id for node in nodes if node.is_outdated],
    }
    said = [f"{_listed(names)} ({cause})" for cause, names in causes.items() if names]
    return f"log_payloads has no effect on requests sent to {' or '.join(said)}" if said else ""


def _listed(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first
