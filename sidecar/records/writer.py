"""Writes specs, statuses and events, on the condition that what the view showed still holds."""

import time
from collections.abc import Awaitable, Callable, Iterable, Mapping

from mesh import privacy
from mesh.events import audit, audit_log, changes, retention
from mesh.events.audit_log import AuditPage
from mesh.events.retention import Page
from mesh.fleet import Key, Kind, Record
from mesh.owners import Owner, OwnerDeletion
from mesh.spec import Spec
from mesh.state import Event
from sidecar.protocols.etcd.client import MAX_OPERATIONS, Etcd
from sidecar.records import auditing, pages
from sidecar.records.keys import Keys
from sidecar.records.view import View

# A change takes two operations: for the spec, and for its deletion or its owner's audit page. The
# count takes one, and so does each page of events. The deletions of one call have one audit page.
SPECS_AT_ONCE = (MAX_OPERATIONS - 16) // 2
OWNERS_AT_ONCE = (MAX_OPERATIONS - 16) // 3  # Each deletion of an owner has an audit page too.


class Writer:
    def __init__(
        self,
        etcd: Etcd,
        keys: Keys,
        view: View,
        saved: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """A user's change is not done until `saved` says that it is on this node's disk too."""
        self._etcd, self._keys, self._view, self._saved = etcd, keys, view, saved

    async def change(self, specs: Mapping[str, Spec | None], seen: Mapping[Key, int]) -> bool:
        """Writes a user's specs, or deletes those that are None, with the time and the events."""
        stored, path = self._view.stored, self._keys.path
        fleet, known, now = self._view.fleet, self._view.lasting_records(), time.time()
        encoded: dict[bytes, bytes | None] = {}
        events = []
        for model, spec in specs.items():
            key, at = Key(Kind.SPEC, model), known.next_time(model, now)
            before = known.specs.get(model)
            event = changes.event_of(model, before, spec, at)
            events.append(privacy.stamped_change(fleet, event, spec))
            encoded[path(key)] = stored.encode(key, spec, at) if spec else None
            if spec is None:
                key = Key(Kind.DELETION, model)
                encoded[path(key)] = stored.encode(
                    key, privacy.deletion_of(fleet, model, before, at)
                )
        return await self._change(encoded, events, seen, specs)

    async def change_owners(
        self, owners: Mapping[str, Owner | None], seen: Mapping[Key, int]
    ) -> bool:
        """Does for owners' records what `change` does for specs."""
        stored, path = self._view.stored, self._keys.path
        known, now = self._view.lasting_records().of_owners, time.time()
        encoded: dict[bytes, bytes | None] = {}
        events = []
        for name, owner in owners.items():
            key, at = Key(Kind.OWNER, owner=name), known.next_time(name, now)
            events.append(changes.owner_event(name, known.owners.get(name), owner, at))
            encoded[path(key)] = stored.encode(key, owner, at) if owner else None
            if owner is None:
                key = Key(Kind.OWNER_DELETION, owner=name)
                encoded[path(key)] = stored.encode(key, OwnerDeletion(name, at))
        return await self._change(encoded, events, seen, {})

    async def commit(
        self, writes: Mapping[Key, Record | None], seen: Mapping[Key, int], fence: int = 0
    ) -> bool:
        """Writes records if those in `seen` still have these versions, and the election key has the
        revision `fence`, if given. On success it waits until the view shows them or is stale."""
        stored, path = self._view.stored, self._keys.path
        encoded = {path(k): stored.encode(k, r) if r else None for k, r in writes.items()}
        return await self._commit(encoded, seen, fence)

    async def record(self, new: Iterable[Page], fence: int, watched: bool = True) -> bool:
        """Adds pages to the event log. `watched` is false once the view has stopped following."""
        return await self._commit(pages.encoded(self._keys, new), {}, fence, watched)

    async def erase(self, page_names: Iterable[bytes], fence: int) -> None:
        """It does not wait for the view, which would show nothing of a page that was gone."""
        await self._commit(dict.fromkeys(page_names), {}, fence, watched=False)

    async def record_audit(
        self, new: Iterable[AuditPage], gone: Iterable[bytes] = (), watched: bool = True
    ) -> None:
        """Adds pages of audit records, and deletes those that are `gone`."""
        encoded = dict.fromkeys(gone) | pages.encoded_audit(self._keys, new)
        await self._commit(encoded, {}, 0, watched)

    async def _change(
        self,
        encoded: dict[bytes, bytes | None],
        events: list[Event],
        seen: Mapping[Key, int],
        specs: Mapping[str, Spec | None],
    ) -> bool:
        if encoded:
            encoded[self._keys.changes] = b""
        call = auditing.CALL.get()
        kept = retention.worth_writing(events, call.changes) if call else events
        encoded |= pages.encoded(self._keys, retention.paged(kept))
        records = audit.of_changes(call, events, self._view.fleet, specs) if call else []
        encoded |= pages.encoded_audit(self._keys, audit_log.paged(records))

        def answered(is_written: bool) -> None:
            if call:
                call.is_in_doubt = False
                if is_written:
                    call.changes.update(event.act for event in events)
                    auditing.log_each(records)

        if call:
            call.is_in_doubt = bool(encoded)
        written = await self._commit(encoded, seen, fence=0, answered=answered)
        if written and encoded and self._saved:
            await self._saved()
        return written

    async def _commit(
        self,
        encoded: Mapping[bytes, bytes | None],
        seen: Mapping[Key, int],
        fence: int,
        watched: bool = True,
        answered: Callable[[bool], None] = lambda _: None,
    ) -> bool:
        """`answered` learns the outcome before the wait for the view, which a cancel can end."""
        view = self._view
        unchanged = [(self._keys.path(key), version) for key, version in seen.items()]
        if fence:
            unchanged.append((self._keys.election, fence))
        before = view.revision
        revision = await self._etcd.commit(encoded, unchanged)
        answered(revision is not None)
        if revision is None:
            await view.changed.until(lambda: view.revision > before, timeout_s=0.5)
        elif encoded and watched:
            await view.changed.until(
                lambda: view.revision >= revision or (not view.current and view.freshness.stale)
            )
        return revision is not None
