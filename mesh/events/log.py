"""One node's copy of the event log, with the events that have yet to reach etcd."""

from collections.abc import Callable, Iterable, Iterator

from mesh.events import retention
from mesh.events.retention import Page
from mesh.state import Event


class Unwritten:
    """A set of events that forgets the oldest of an act, rather than grow without bound."""

    def __init__(self) -> None:
        self._by_act: dict[str, set[Event]] = {}

    def __iter__(self) -> Iterator[Event]:
        return iter([event for events in self._by_act.values() for event in events])

    def add(self, event: Event) -> None:
        events = self._by_act.setdefault(event.act, set())
        events.add(event)
        if len(events) > 2 * retention.KEPT:
            events.difference_update(retention.in_order(events)[: -retention.KEPT])

    def discard(self, events: Iterable[Event]) -> None:
        for event in events:
            if event.act in self._by_act:
                self._by_act[event.act].discard(event)


class EventLog:
    def __init__(self) -> None:
        self.own = Unwritten()  # This node writes these,
        self.shared = Unwritten()  # and the planner these, which every node knows.
        self._pages: dict[str, dict[bytes, Page]] = {}  # By act, and then by name.
        self._acts: dict[bytes, str] = {}  # By the page's name.
        self._stored: set[Event] = set()
        self._horizons: dict[str, float] = {}  # A cache.
        self._grown: set[str] = set()  # The acts that may be past their budget.

    def page_names(self) -> set[bytes]:
        return set(self._acts)

    def put(self, name: bytes, page: Page) -> None:
        """Takes a page that etcd holds."""
        self.drop(name)
        act = self._acts[name] = page[0].act
        self._pages.setdefault(act, {})[name] = page
        self._stored.update(page)
        self._horizons.pop(act, None)
        self._grown.add(act)
        self.own.discard(page)
        self.shared.discard(page)

    def drop(self, name: bytes) -> None:
        if (act := self._acts.pop(name, None)) is not None:
            self._stored.difference_update(self._pages[act].pop(name))
            self._horizons.pop(act, None)

    def distrust(self) -> None:
        """etcd has lost records. The planner writes back the events that it turns out to lack."""
        for event in self._stored:
            self.shared.add(event)
        for name in self.page_names():
            self.drop(name)

    def tell(self, *events: Event) -> None:
        """Adds events that only this node knows."""
        for event in events:
            self.own.add(retention.storable(event))

    def overhear(self, events: Iterable[Event]) -> None:
        """Adds the events of a status. They may have been heard before, or be stored already."""
        for event in map(retention.storable, events):
            if event not in self._stored:
                self.shared.add(event)

    def settle(self, now: float) -> None:
        """Forgets the overheard events that etcd's log has had, and has dropped for their age."""
        self.shared.discard(e for e in self.shared if e.at <= self._horizon(e.act) <= now)

    def surplus(self, now: float) -> list[bytes]:
        """Names the pages that are past their act's budget."""
        found = {act: retention.surplus(self._pages[act], now) for act in self._grown}
        self._grown = {act for act, names in found.items() if names}
        return [name for names in found.values() for name in names]

    def stored(self, act: str) -> list[Event]:
        return [event for page in self._pages.get(act, {}).values() for event in page]

    def select(
        self,
        model: str = "",
        node: str = "",
        since: float = 0.0,
        limit: int = 0,
        also: Iterable[Event] = (),
        shown: Callable[[Event], Event | None] | None = None,
    ) -> list[Event]:
        """Lists the events that match, oldest first, and only the latest `limit` if that is set.
        Those in `also` may be in the log or not. `shown` amends an event, or leaves it out."""
        found = [
            event
            for event in self._stored.union(self.own, self.shared, also)
            if model in ("", event.model) and node in ("", event.node) and event.at >= since
        ]
        if shown:
            found = list(filter(None, map(shown, found)))
        if 0 < limit < len(found):  # Times are far faster to sort than events.
            since = sorted(event.at for event in found)[-limit]
        return retention.in_order(event for event in found if event.at >= since)[-limit:]

    def _horizon(self, act: str) -> float:
        if act not in self._horizons:
            self._horizons[act] = retention.horizon(self._pages.get(act, {}).values())
        return self._horizons[act]
