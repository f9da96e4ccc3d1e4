"""Lists the latest events for the page. All open pages share one reading of the log a second."""

import time
from itertools import islice

from mesh import privacy
from mesh.events.log import EventLog
from mesh.fleet import Fleet
from mesh.state import Event
from sidecar.base.concurrency import in_slices
from sidecar.ports.page.models import Json, clipped
from sidecar.ports.page.query import Query

_SHOWN = 40
_SEARCHED = 1000
_FRESH_S = 0.9


class LatestEvents:
    def __init__(self, log: EventLog, fleet: Fleet) -> None:
        self._log, self._fleet, self._stale_at = log, fleet, 0.0
        self._latest: list[Event] = []

    async def matching(self, query: Query) -> list[Json]:
        """Both searches apply, so that the story of a model or of a node can be read by itself."""
        if time.monotonic() >= self._stale_at:
            self._latest = self._log.select(limit=_SEARCHED)[::-1]
            self._stale_at = time.monotonic() + _FRESH_S
        words = (*query.search.words, *query.node_words)

        def if_found(whole: Event) -> Event | None:
            if (event := privacy.shown(self._fleet, query.caller, whole)) is None:
                return None
            text = f"{event.model} {event.node} {event.act} {event.reason}".lower()
            return event if all(word in text for word in words) else None

        found = await in_slices(self._latest, if_found) if words else map(if_found, self._latest)
        return [
            {
                "at": event.at,
                "model": event.model,
                "act": event.act,
                "reason": event.reason
                if query.whole == event.model != ""
                else clipped(event.reason),
            }
            for event in islice(filter(None, found), _SHOWN)
        ]
