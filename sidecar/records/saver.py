"""Keeps the node's `SavedFile` in step with its view, so that the specs outlive etcd."""

import asyncio
from functools import partial

from mesh.fleet import OF_OWNERS, Key, Kind, Record
from mesh.lineage import Bookmark
from mesh.notices import OwnerChanged, SpecChanged, StatusChanged
from sidecar.base.concurrency import Pulse, in_slices
from sidecar.base.log import ThrottledLog
from sidecar.records.keys import Keys
from sidecar.records.saved import SavedError, SavedFile
from sidecar.records.view import View

_STATUSES_EVERY_S = 1.0  # Statuses change often. A user's change is saved at once.
_RETRY_S = 5.0
_PATIENCE_S = 10.0


class Saver:
    def __init__(self, keys: Keys, view: View, file: SavedFile) -> None:
        self.trouble = ThrottledLog("a disk on which to save the specs")
        self._keys, self._view, self._file = keys, view, file
        self._unsaved: set[Key] = set()
        self._change_is_unsaved = False
        self._saving = False
        self._saved: Bookmark | None = None  # The file's bookmark. None rewrites the whole file.
        self._tried = Pulse()
        view.subscribe(SpecChanged, self._note_spec)
        view.subscribe(OwnerChanged, self._note_owner)
        view.subscribe(StatusChanged, self._note_status)

    async def run(self) -> None:
        changed = self._view.changed
        while True:
            await changed.until(self._is_due)
            await self._save()
            if self.trouble.cause:
                await asyncio.sleep(_RETRY_S)
            else:
                await changed.until(lambda: self._change_is_unsaved, _STATUSES_EVERY_S)

    async def specs_saved(self) -> None:
        """Waits until the view's specs and owners are on the disk, or the disk has failed."""
        # They are saved under the mesh's id, which a new mesh gets once a node has joined it.
        if self._view.bookmark or self._view.fleet.nodes:
            await self._tried.until(
                lambda: self.trouble.cause or not (self._change_is_unsaved or self._saving),
                _PATIENCE_S,
            )

    def _note_spec(self, notice: SpecChanged) -> None:
        self._unsaved |= {Key(Kind.SPEC, notice.model), Key(Kind.DELETION, notice.model)}
        self._change_is_unsaved = True

    def _note_owner(self, notice: OwnerChanged) -> None:
        self._unsaved |= {Key(kind, owner=notice.owner) for kind in OF_OWNERS}
        self._change_is_unsaved = True

    def _note_status(self, notice: StatusChanged) -> None:
        self._unsaved.add(Key(Kind.STATUS, notice.model))

    def _is_due(self) -> bool:
        bookmark = self._view.bookmark
        if not (bookmark and self._view.whole):
            return False
        return bool(self._unsaved) or not self._saved or self._saved.mesh_id != bookmark.mesh_id

    async def _save(self) -> None:
        """Saves the bookmark and the records. It takes both without yielding, so they match."""
        fleet, bookmark, before = self._view.fleet, self._view.bookmark, self._saved
        assert bookmark
        stored = self._view.stored
        keys = self._unsaved if before else fleet.lasting_keys()
        records = [(key, fleet.lasting(key.kind).get(key.name)) for key in keys]
        times = {key: stored.time_of(key) for key in keys}

        def row(entry: tuple[Key, Record | None]) -> tuple[bytes, bytes | None]:
            key, record = entry
            value = stored.for_disk(key, record, times[key]) if record else None
            return self._keys.path(key), value

        self._unsaved, self._change_is_unsaved = set(), False
        self._saving, self._saved = True, None
        try:
            rows = dict(await in_slices(records, row))
            write = partial(self._file.update, before) if before else self._file.replace
            await asyncio.to_thread(write, bookmark, rows)
            self._saved = bookmark
            self.trouble.clear()
        except SavedError as error:
            self.trouble.report(error)
        self._saving = False
        self._tried.fire()
