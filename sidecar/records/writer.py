"""Writes specs and statuses, on the condition that what the view showed still holds."""

import time
from collections.abc import Awaitable, Callable, Mapping

from mesh.fleet import Key, Kind, Record
from mesh.spec import Deletion, Spec
from sidecar.protocols.etcd.client import MAX_OPERATIONS, Etcd
from sidecar.records.keys import Keys
from sidecar.records.view import View

SPECS_AT_ONCE = (MAX_OPERATIONS - 1) // 2  # A deletion takes two operations, and the count one.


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
        """Writes a user's specs, or deletes those that are None, and records the time."""
        stored, path = self._view.stored, self._keys.path
        known, now = self._view.lasting_records(), time.time()
        encoded: dict[bytes, bytes | None] = {self._keys.changes: b""} if specs else {}
        for model, spec in specs.items():
            key, at = Key(Kind.SPEC, model), known.next_time(model, now)
            encoded[path(key)] = stored.encode(key, spec, at) if spec else None
            if spec is None:
                key = Key(Kind.DELETION, model)
                encoded[path(key)] = stored.encode(key, Deletion(model, at))
        written = await self._commit(encoded, seen, fence=0)
        if written and specs and self._saved:
            await self._saved()
        return written

    async def commit(
        self, writes: Mapping[Key, Record | None], seen: Mapping[Key, int], fence: int = 0
    ) -> bool:
        """Writes records if those in `seen` still have these versions, and the election key has the
        revision `fence`, if given. On success it waits until the view shows them or is stale."""
        stored, path = self._view.stored, self._keys.path
        encoded = {path(k): stored.encode(k, r) if r else None for k, r in writes.items()}
        return await self._commit(encoded, seen, fence)

    async def _commit(
        self, encoded: Mapping[bytes, bytes | None], seen: Mapping[Key, int], fence: int
    ) -> bool:
        view = self._view
        unchanged = [(self._keys.path(key), version) for key, version in seen.items()]
        if fence:
            unchanged.append((self._keys.election, fence))
        before = view.revision
        revision = await self._etcd.commit(encoded, unchanged)
        if revision is None:
            await view.changed.until(lambda: view.revision > before, timeout_s=0.5)
        elif encoded:
            await view.changed.until(
                lambda: view.revision >= revision or (not view.current and view.freshness.stale)
            )
        return revision is not None
