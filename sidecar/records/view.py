"""This node's picture of the mesh, how far it can be trusted, and who is told when it changes.

`follower` keeps it in step with etcd, and `writer` writes against it.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from mesh import freshness, notices
from mesh.events.audit_log import AuditLog
from mesh.events.log import EventLog
from mesh.fleet import Change, Fleet
from mesh.freshness import Contact, Freshness
from mesh.lineage import Bookmark
from mesh.notices import CopyChanged
from mesh.recovery import Records
from mesh.state import FleetSize, Status
from sidecar.base.concurrency import Pulse
from sidecar.base.log import ThrottledLog
from sidecar.records.stored import StoredRecords

N = TypeVar("N")


class Election(NamedTuple):
    node: str
    lease: int
    revision: int


@dataclass(frozen=True, slots=True)
class StoreReplaced:
    """A notice: etcd was wiped or restored, or has been rebuilt after that."""

    loss: Bookmark | None


@dataclass(frozen=True, slots=True)
class WritesRefused:
    """A notice: etcd does not take this node's records, so its requests for loads go unheard. A
    notice with an empty cause ends that."""

    cause: str


@dataclass(frozen=True, slots=True)
class LoadsCutOff:
    """A notice: etcd or the planner has been away for so long that callers should not wait for a
    load. A notice with an empty cause ends that."""

    cause: str


class View:
    def __init__(self) -> None:
        self.fleet = Fleet()
        self.events, self.audit = EventLog(), AuditLog()
        self.stored = StoredRecords()
        self.revision = 0
        self.synced = False  # The first list is done. The view goes stale while etcd is away.
        self.current = False  # The list is done and the watch is running.
        self.election: Election | None = None
        self.mesh_id = b""  # The id of the store that the specs and statuses came from.
        self.stored_id = b""  # The id of the store that etcd holds now.
        self.bookmark: Bookmark | None = None  # How far the specs and statuses have been followed.
        self.loss: Bookmark | None = None  # The bookmark, while etcd lacks what the view holds.
        self.listed = False  # The store that etcd holds now has been listed in full.
        self.confirmed_at = time.monotonic()  # When etcd last showed the view to be up to date.
        self.without_planner_s = 0.0
        self.trouble = ThrottledLog("etcd")
        self.changed = Pulse()
        self._listeners: defaultdict[type, list[Callable[[Any], None]]] = defaultdict(list)

    @property
    def contact(self) -> Contact:
        age_s, lost = max(time.monotonic() - self.confirmed_at, 0.0), self.loss is not None
        return Contact(age_s, self.synced, self.trouble.cause, lost, self.without_planner_s)

    @property
    def freshness(self) -> Freshness:
        """The view's age at this moment, whether that makes it stale, and the cause."""
        return freshness.judge(self.contact)

    @property
    def whole(self) -> bool:
        """Whether the specs and statuses are those of one moment, and not half of a list."""
        return self.listed or self.loss is not None

    @property
    def fleet_size(self) -> FleetSize | None:
        planner = self.election and self.fleet.nodes.get(self.election.node)
        return planner.fleet_size if planner else None

    def lasting_records(self) -> Records:
        return self.stored.lasting_records(self.fleet)

    def subscribe(self, kind: type[N], listener: Callable[[N], None]) -> Callable[[], None]:
        """Calls `listener` with each notice of this type, until the returned function is called.

        The types are those of `mesh.notices` and of this module, and the planner's `Touched`.
        """
        self._listeners[kind].append(listener)
        return lambda: self._listeners[kind].remove(listener)

    def publish(self, *published: object) -> None:
        for notice in published:
            for listener in self._listeners[type(notice)]:
                listener(notice)
        self.changed.fire()

    def apply(self, changes: list[Change], now: float) -> None:
        for _, record in changes:
            if isinstance(record, Status):
                self.events.overhear(record.events)
        touched = self.fleet.apply(changes, now)
        self.publish(touched, *notices.of(key for key, _ in changes))

    def forget_lapsed(self, now: float) -> None:
        touched = self.fleet.forget_lapsed(now)
        self.publish(touched, *map(CopyChanged, touched.models))
