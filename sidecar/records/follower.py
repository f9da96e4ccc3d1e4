"""Keeps a `View` in step with etcd, from one paged list and one watch. Usage is left out."""

import asyncio
import time
from contextlib import aclosing
from itertools import groupby

from mesh.fleet import Change, Key, Kind
from sidecar.base.concurrency import in_slices
from sidecar.base.log import log
from sidecar.base.runtime import Freezer
from sidecar.etcd.client import Compacted, Etcd, EtcdError
from sidecar.pb import etcd_pb2 as pb
from sidecar.records import identity
from sidecar.records.identity import Landmark, Verdict
from sidecar.records.keys import Keys
from sidecar.records.view import Election, Loss, StoreReplaced, View

_CHANGES_PER_TURN = 50
_UNLEASED = (Kind.SPEC, Kind.STATUS)


class Follower:
    def __init__(self, etcd: Etcd, keys: Keys, view: View) -> None:
        self.view = view
        self._etcd, self._keys = etcd, keys
        self._freezer = Freezer()
        self._listed = False
        self._landmark: Landmark | None = None
        self._verifying = asyncio.Lock()

    async def run(self) -> None:
        view = self.view
        while True:
            try:
                await self.verify()
                if view.loss:
                    self._distrust()  # With no id to go by, it may be yet another store by now.
                if not self._listed:
                    await self._list()
                await self._watch()
            except Compacted as error:
                log.info("listing the mesh again", cause=str(error))
                self._listed = False
            except EtcdError as error:
                view.trouble.report(error)
            view.current = False
            view.changed.fire()
            await asyncio.sleep(0.2)

    async def expire_lapsed(self) -> None:
        while True:
            await asyncio.sleep(10)
            self.view.forget_lapsed(time.time())

    async def verify(self) -> None:
        """Check that etcd still holds what the view was built from."""
        view = self.view
        async with self._verifying:
            known = view.mesh_id
            verdict = await identity.examine(self._etcd, self._keys.identity, known, self._landmark)
            if verdict is Verdict.HEIR:
                view.mesh_id = b""
                self._start_over(None)
            elif verdict is not Verdict.SAME and not view.loss:
                log.error(f"etcd has been {verdict.name.lower()}; serving from the last view")
                self._start_over(Loss(view.revision, wiped=verdict is Verdict.WIPED))

    def _start_over(self, loss: Loss | None) -> None:
        self.view.loss, self._landmark = loss, None
        self._distrust()
        self.view.publish(StoreReplaced(loss))

    def _distrust(self) -> None:
        fleet = self.view.fleet
        remembered = [Key(Kind.SPEC, model) for model in fleet.specs]
        remembered += [Key(Kind.STATUS, model) for model in fleet.statuses]
        self.view.stored.distrust(remembered)
        self._listed = False

    async def _list(self) -> None:
        view, stored = self.view, self.view.stored
        gone = set(stored.versions)
        revision, election, stored_id, versions = 0, None, b"", stored.versions
        async for revision, page in self._etcd.pages(self._keys.prefix, self._keys.usage):  # noqa: B007
            changes: list[Change] = []
            for kv in page:
                self._note_landmark(kv)
                if kv.key == self._keys.election:
                    election = _election(kv)
                elif kv.key == self._keys.identity:
                    stored_id = kv.value
                elif key := self._keys.parse(kv.key):
                    gone.discard(key)
                    if stored.versions.get(key) != kv.mod_revision:
                        changes += stored.read(key, kv, bool(view.loss))
            self._apply(changes)
        verdict = identity.compare(view.mesh_id, stored_id)
        unverified = verdict is Verdict.HEIR or (verdict is not Verdict.SAME and not view.loss)
        if unverified or versions is not stored.versions:
            raise Compacted("the store changed while it was being listed")
        # Nodes first, so that each is seen to lapse while its copies are still known.
        nodes = [key for key in gone if key.kind is Kind.NODE]
        await in_slices(
            (*nodes, *gone.difference(nodes)),
            lambda key: self._apply([stored.forget(key, bool(view.loss))]),
        )
        view.stored_id = stored_id
        view.mesh_id = view.mesh_id or stored_id
        view.revision, view.election = revision, election
        view.fleet.since = time.time()
        view.synced = self._listed = True

    async def _watch(self) -> None:
        view = self.view
        async with aclosing(
            self._etcd.watch(self._keys.prefix, view.revision, self._keys.usage)
        ) as batches:
            async for events in batches:
                if not self._listed:
                    raise Compacted("etcd is not the store that it was")
                view.current = True
                view.trouble.clear()
                since_yield = 0
                for revision, together in groupby(events, lambda event: event.kv.mod_revision):
                    # The id first: deleting the whole prefix must not be taken for deleting models.
                    ordered = sorted(
                        together, key=lambda event: event.kv.key != self._keys.identity
                    )
                    changes = [change for event in ordered for change in self._take(event)]
                    view.revision = revision
                    self._apply(changes)
                    since_yield += len(changes)
                    if since_yield >= _CHANGES_PER_TURN:
                        since_yield = 0
                        await asyncio.sleep(0)
                view.changed.fire()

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
        elif key := self._keys.parse(event.kv.key):
            lost = bool(view.loss)
            if deleted:
                return [view.stored.forget(key, lost)]
            return view.stored.read(key, event.kv, lost)
        return []

    def _note_landmark(self, kv: pb.KeyValue) -> None:
        if not self.view.loss and (not self._landmark or kv.mod_revision > self._landmark.revision):
            self._landmark = Landmark(kv.key, kv.mod_revision)

    def _apply(self, changes: list[Change]) -> None:
        if self.view.loss:
            changes = [change for change in changes if change[0].kind not in _UNLEASED]
        self.view.apply(changes, time.time())
        self._freezer.note(key for key, _ in changes)


def _election(kv: pb.KeyValue) -> Election:
    return Election(kv.value.decode(errors="replace"), kv.lease, kv.mod_revision)
