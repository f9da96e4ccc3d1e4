"""Keeps a `View` in step with etcd, from one paged list and one watch. Usage is left out."""

import asyncio
import time
from contextlib import aclosing, suppress
from itertools import groupby

from mesh import compaction, freshness
from mesh.fleet import LASTING, Change, Key, Kind
from mesh.lineage import Bookmark, Descent, Landmark
from mesh.recovery import OwnerRecords
from sidecar.base.concurrency import in_slices
from sidecar.base.log import log
from sidecar.base.runtime import Freezer
from sidecar.protocols.etcd.client import Compacted, Etcd, EtcdError
from sidecar.protocols.pb import etcd_pb2 as pb
from sidecar.records import identity, pages, repair
from sidecar.records.keys import Keys
from sidecar.records.saved import Saved, SavedError, SavedFile
from sidecar.records.view import Election, LoadsCutOff, StoreReplaced, View

_CHANGES_PER_TURN = 50
_LOSSES = {
    Descent.WIPED: "wiped",
    Descent.RESTORED: "restored",
    Descent.OUTDATED: "repaired by a node that remembered less",
}


class Follower:
    def __init__(self, etcd: Etcd, keys: Keys, view: View, file: SavedFile | None = None) -> None:
        """`file` has what an earlier run saw. It is used only if etcd turns out to lack that."""
        self.view = view
        self._etcd, self._keys, self._file = etcd, keys, file
        self._freezer = Freezer()
        self._landmark: Landmark | None = None
        self._changes = 0
        self._verified_id = b""  # The id of the store that `verify` checked last.
        self._verifying = asyncio.Lock()
        self._planner_seen_at = 0.0  # Or when the watch began, if that was later.
        self._cut_off = ""
        self._has_read_public = False
        view.fleet.known_public = frozenset()

    async def run(self) -> None:
        view = self.view
        while True:
            try:
                await self.verify()
                if view.loss:
                    self._distrust()  # With no id to go by, it may be yet another store by now.
                if not view.listed:
                    await self._list()
                await self._watch()
            except Compacted as error:
                log.info("listing the mesh again", cause=str(error))
                view.listed = False
            except EtcdError as error:
                view.trouble.report(error)
                await self._recall_public()
            view.current = False
            view.changed.fire()
            await asyncio.sleep(0.2)

    async def expire_lapsed(self) -> None:
        while True:
            await asyncio.sleep(10)
            self.view.forget_lapsed(time.time())

    async def watch_age(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            self._review()

    async def verify(self) -> None:
        """Checks that etcd still holds what the view was built from."""
        view = self.view
        async with self._verifying:
            bookmark = view.bookmark  # First, as the watch may learn of an id after the next line.
            stored = await self._etcd.get(self._keys.identity)
            stored_id = stored.value if stored else b""
            if self._file and not view.synced and not view.loss:
                await self._recall(self._file, stored_id)
            bookmark = view.loss or bookmark
            descent = await self._examine(stored_id, bookmark, view.lasting_records().of_owners)
            is_news, self._verified_id = stored_id != self._verified_id, stored_id
            if descent is Descent.HEIR and (is_news or view.loss):
                self._start_over(None)
            elif descent in _LOSSES and not view.loss:
                log.error(f"etcd has been {_LOSSES[descent]}; serving from the last view")
                self._start_over(view.bookmark)

    async def uncompacted(self) -> str:
        """Says how much history etcd has kept, if that suggests that nobody compacts it."""
        # The view's revision leaves out usage, and whatever else shares this etcd.
        latest = await self._etcd.commit({})
        if overdue := compaction.overdue(latest or 0):
            with suppress(Compacted):
                await self._etcd.get(self._keys.identity, overdue[0])
                return overdue[1]
        return ""

    async def _examine(
        self, stored_id: bytes, bookmark: Bookmark | None, owners: OwnerRecords
    ) -> Descent:
        descent = await identity.examine(self._etcd, self._keys, stored_id, bookmark)
        if descent is Descent.HEIR and await repair.lacks_owners(self._etcd, self._keys, owners):
            return Descent.OUTDATED
        return descent

    async def _recall(self, file: SavedFile, stored_id: bytes) -> None:
        """Fills the view from the saved records if etcd has lost them."""
        view = self.view
        saved = await self._read(file, stored_id)
        if saved is None:
            return
        bookmark, records = saved
        descent = await self._examine(stored_id, bookmark, repair.saved_owners(self._keys, records))
        if descent not in _LOSSES or view.synced:
            return
        self._distrust()  # A list that is under way must not finish.

        def take(kv: pb.KeyValue) -> None:
            if key := self._keys.parse(kv.key):
                self._apply(view.stored.read(key, kv, lost=False))

        await in_slices(records, take)
        log.error(f"etcd has been {_LOSSES[descent]}; serving from the specs saved on this node")
        view.mesh_id, view.bookmark = bookmark.mesh_id, bookmark
        self._start_over(bookmark)

    async def _recall_public(self) -> None:
        """While a node that has restarted waits for etcd, it serves its peers the copies that were
        public when it last knew. With etcd in reach it waits, as that may have changed."""
        if self.view.synced or self._has_read_public or not self._file:
            return
        self._has_read_public = True
        with suppress(SavedError):
            if saved := await asyncio.to_thread(self._file.read):
                public = await repair.saved_public(self._keys, saved.records)
                self.view.fleet.known_public = public

    async def _read(self, file: SavedFile, stored_id: bytes) -> Saved | None:
        """Returns the saved records, unless they are damaged or belong to another mesh."""
        try:
            saved = await asyncio.to_thread(file.read)
            if saved is None:
                return None
            if not await identity.is_another_mesh(
                self._etcd, self._keys, stored_id, saved.bookmark
            ):
                return saved
            cause = "they are of another mesh than the one in this etcd"
        except SavedError as error:
            cause = str(error)
        with suppress(SavedError):
            cause += f". They are kept as {file.set_aside()}"
        log.error("the specs saved on this node are not used", cause=cause)
        self._file = None
        return None

    def _start_over(self, loss: Bookmark | None) -> None:
        self.view.loss, self._landmark, self._changes = loss, None, 0
        self._distrust()
        self.view.events.distrust()
        self.view.audit.distrust()
        self.view.publish(StoreReplaced(loss))

    def _distrust(self) -> None:
        self.view.stored.distrust(self.view.fleet.lasting_keys())
        self.view.listed = False

    async def _list(self) -> None:
        view, stored = self.view, self.view.stored
        gone, pages_gone = set(stored.versions), view.events.page_names() | view.audit.page_names()
        revision, election, stored_id, versions = 0, None, b"", stored.versions
        began_at = time.monotonic()
        held_back: list[tuple[Key, pb.KeyValue]] = []
        async for revision, page in self._etcd.pages(self._keys.prefix, self._keys.usage):  # noqa: B007
            view.trouble.clear()
            changes: list[Change] = []
            for kv in page:
                self._note_landmark(kv)
                if kv.key == self._keys.election:
                    election = _election(kv)
                elif kv.key == self._keys.identity:
                    stored_id = kv.value
                elif kv.key.startswith(self._keys.events):
                    pages_gone.discard(kv.key)
                    pages.take(view.events, kv)
                elif kv.key.startswith(self._keys.audit):
                    pages_gone.discard(kv.key)
                    pages.take_audit(view.audit, kv)
                elif key := self._keys.parse(kv.key):
                    gone.discard(key)
                    if stored.versions.get(key) == kv.mod_revision:
                        continue
                    if key.kind is Kind.OWNER and view.fleet.owner(key.owner).private:
                        held_back.append((key, kv))
                    else:
                        changes += stored.read(key, kv, bool(view.loss))
            self._apply(changes)

        def require_same_store() -> None:
            if stored_id != self._verified_id or versions is not stored.versions:
                raise Compacted("the store changed while it was being listed")

        require_same_store()
        for name in pages_gone:
            view.events.drop(name)
            view.audit.drop(name)
        # Nodes first, so that each is seen to lapse while its copies are still known. Owners last,
        # so that none stops being private while its deleted models are still known.
        nodes = [key for key in gone if key.kind is Kind.NODE]
        owners = [key for key in gone if key.kind is Kind.OWNER]
        await in_slices(
            (*nodes, *gone.difference(nodes, owners), *owners),
            lambda key: self._apply([stored.forget(key, bool(view.loss))]),
        )
        require_same_store()
        self._apply(
            [change for each in held_back for change in stored.read(*each, bool(view.loss))]
        )
        view.stored_id = stored_id
        view.mesh_id = view.mesh_id if view.loss else stored_id
        view.election = election
        view.fleet.since, view.fleet.known_public = time.time(), None
        view.synced = view.listed = True
        view.confirmed_at = view.confirmed_at if view.loss else began_at
        self._advance(revision)

    async def _watch(self) -> None:
        view = self.view
        self._planner_seen_at, view.without_planner_s = time.monotonic(), 0.0
        async with aclosing(
            self._etcd.watch(self._keys.prefix, view.revision, self._keys.usage, self._confirm)
        ) as batches:
            async for events in batches:
                if not view.listed:
                    raise Compacted("etcd is not the store that it was")
                view.current = True
                view.trouble.clear()
                self._review()
                since_yield = 0
                for revision, together in groupby(events, lambda event: event.kv.mod_revision):
                    # The id first: deleting the whole prefix must not be taken for deleting models.
                    ordered = sorted(
                        together, key=lambda event: event.kv.key != self._keys.identity
                    )
                    changes = [change for event in ordered for change in self._take(event)]
                    self._advance(revision)
                    self._apply(changes)
                    since_yield += len(changes)
                    if since_yield >= _CHANGES_PER_TURN:
                        since_yield = 0
                        await asyncio.sleep(0)
                view.changed.fire()

    def _confirm(self) -> None:
        view, now = self.view, time.monotonic()
        if view.listed and not view.loss:
            view.confirmed_at = now
        if view.election:
            self._planner_seen_at = now
        view.without_planner_s = now - self._planner_seen_at
        self._review()

    def _review(self) -> None:
        if (cause := freshness.why_no_load(self.view.contact)) != self._cut_off:
            self._cut_off = cause
            self.view.publish(LoadsCutOff(cause))

    def _take(self, event: pb.Event) -> list[Change]:
        view, deleted = self.view, event.type == pb.Event.DELETE
        if not deleted:
            self._note_landmark(event.kv)
        if event.kv.key == self._keys.identity:
            view.stored_id = event.kv.value
            view.mesh_id = view.mesh_id or view.stored_id
            if view.mesh_id != view.stored_id:
                raise Compacted("the mesh's id has changed")
        elif event.kv.key == self._keys.election:
            view.election = None if deleted else _election(event.kv)
            self._planner_seen_at = time.monotonic()
        elif event.kv.key.startswith(self._keys.events):
            pages.take(view.events, event.kv)
        elif event.kv.key.startswith(self._keys.audit):
            pages.take_audit(view.audit, event.kv)
        elif key := self._keys.parse(event.kv.key):
            lost = bool(view.loss)
            if deleted:
                return [view.stored.forget(key, lost)]
            return view.stored.read(key, event.kv, lost)
        return []

    def _advance(self, revision: int) -> None:
        view = self.view
        view.revision = revision
        if view.listed and view.mesh_id and self._landmark and not view.loss:
            view.bookmark = Bookmark(
                view.mesh_id, revision, self._landmark, self._changes, time.time()
            )

    def _note_landmark(self, kv: pb.KeyValue) -> None:
        if kv.key == self._keys.changes:
            self._changes = kv.version
        if not self.view.loss and (not self._landmark or kv.mod_revision > self._landmark.revision):
            self._landmark = Landmark(kv.key, kv.mod_revision)

    def _apply(self, changes: list[Change]) -> None:
        if self.view.loss:
            changes = [change for change in changes if change[0].kind not in LASTING]
        self.view.apply(changes, time.time())
        self._freezer.note(key for key, _ in changes)


def _election(kv: pb.KeyValue) -> Election:
    return Election(kv.value.decode(errors="replace"), kv.lease, kv.mod_revision)
