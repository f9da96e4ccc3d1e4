"""Keeps a `Fleet` in step with etcd, from one paged list and one watch."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing
from itertools import groupby
from typing import NamedTuple

from mesh.fleet import Change, Fleet, Key, Kind, Record, Touched, key_of
from sidecar.base.concurrency import Pulse, in_slices
from sidecar.base.log import ThrottledLog, log
from sidecar.base.runtime import Freezer
from sidecar.etcd.client import Compacted, Etcd, EtcdError
from sidecar.pb import etcd_pb2 as pb
from sidecar.records import codec, identity
from sidecar.records.identity import Landmark, Verdict
from sidecar.records.keys import Keys

_CHANGES_PER_TURN = 50
_UNLEASED = (Kind.SPEC, Kind.STATUS)


class Election(NamedTuple):
    node: str
    lease: int
    revision: int


class Loss(NamedTuple):
    """etcd no longer has the specs and statuses that the view had at this revision."""

    revision: int
    wiped: bool  # Or else restored from a snapshot.


class View:
    def __init__(self, etcd: Etcd, keys: Keys) -> None:
        self.fleet = Fleet()
        self.revision = 0
        self.synced = False  # It has been whole at least once. While etcd is away it goes stale.
        self.current = False  # It is whole, and the watch stands.
        self.election: Election | None = None
        self.corrupt: set[Key] = set()  # Left alone; the fleet has their last readable form.
        self.mesh_id = b""  # Of the store that the specs and statuses are from.
        self.stored_id = b""
        self.loss: Loss | None = None
        self.on_new_store: list[Callable[[], None]] = []
        self.changed = Pulse()
        self.trouble = ThrottledLog("etcd")
        self.listeners: list[Callable[[Touched], None]] = []
        self._etcd, self._keys = etcd, keys
        self._versions: dict[Key, int] = {}
        self._with_unknown_fields: dict[Key, bytes] = {}
        self._freezer = Freezer()
        self._listed = False
        self._landmark: Landmark | None = None
        self._verifying = asyncio.Lock()

    async def run(self) -> None:
        while True:
            try:
                await self.verify()
                if self.loss:
                    self._distrust()  # With no id to go by, it may be yet another store by now.
                if not self._listed:
                    await self._list()
                await self._watch()
            except Compacted as error:
                log.info("listing the mesh again", cause=str(error))
                self._listed = False
            except EtcdError as error:
                self.trouble.report(error)
            self.current = False
            self.changed.fire()
            await asyncio.sleep(0.2)

    async def verify(self) -> None:
        """Check that etcd still holds what this view was built from."""
        async with self._verifying:
            known = self.mesh_id
            verdict = await identity.examine(self._etcd, self._keys.identity, known, self._landmark)
            if verdict is Verdict.HEIR:
                self.mesh_id = b""
                self._start_over(None)
            elif verdict is not Verdict.SAME and not self.loss:
                log.error(f"etcd has been {verdict.name.lower()}; serving from the last view")
                self._start_over(Loss(self.revision, wiped=verdict is Verdict.WIPED))

    def stored(self) -> Mapping[Key, int]:
        return self._versions

    def _start_over(self, loss: Loss | None) -> None:
        self.loss, self._landmark = loss, None
        self._distrust()
        for listener in self.on_new_store:
            listener()

    def _distrust(self) -> None:
        """Have the next list read every record again, whatever its revision."""
        remembered = [Key(Kind.SPEC, model) for model in self.fleet.specs]
        remembered += [Key(Kind.STATUS, model) for model in self.fleet.statuses]
        self._versions = dict.fromkeys((*self._versions, *remembered), -1)
        self._listed = False

    async def expire_lapsed(self) -> None:
        while True:
            await asyncio.sleep(10)
            self._announce(self.fleet.forget_lapsed(time.time()))

    async def commit(
        self, writes: Mapping[Key, Record | None], seen: Mapping[Key, int], fence: int = 0
    ) -> bool:
        """Write records if those in `seen` still have these versions, and the election key has
        the revision `fence`, if given. On success the view shows them, unless it is cut off."""
        unchanged = [(self._keys.path(key), version) for key, version in seen.items()]
        if fence:
            unchanged.append((self._keys.election, fence))
        encoded: dict[bytes, bytes | None] = {}
        for key, record in writes.items():
            over = self._with_unknown_fields.get(key, b"")
            encoded[self._keys.path(key)] = codec.encode(record, over) if record else None
        before = self.revision
        revision = await self._etcd.commit(encoded, unchanged)
        if revision is None:
            await self.changed.until(lambda: self.revision > before, timeout_s=0.5)
        elif writes:
            await self.changed.until(lambda: self.revision >= revision or not self.current)
        return revision is not None

    def versions(self, keys: Iterable[Key]) -> dict[Key, int]:
        return {key: self._versions.get(key, 0) for key in keys}

    def readable(self, model: str) -> bool:
        return not self.corrupt & {Key(Kind.SPEC, model), Key(Kind.STATUS, model)}

    async def _list(self) -> None:
        gone = set(self._versions)
        revision, election, stored_id, versions = 0, None, b"", self._versions
        async for revision, page in self._etcd.pages(self._keys.prefix):  # noqa: B007
            changes: list[Change] = []
            for kv in page:
                self._note_landmark(kv)
                if kv.key == self._keys.election:
                    election = _election(kv)
                elif kv.key == self._keys.identity:
                    stored_id = kv.value
                elif key := self._keys.parse(kv.key):
                    gone.discard(key)
                    if self._versions.get(key) != kv.mod_revision:
                        changes += self._read(key, kv)
            self._apply(changes)
        verdict = identity.compare(self.mesh_id, stored_id)
        unverified = verdict is Verdict.HEIR or (verdict is not Verdict.SAME and not self.loss)
        if unverified or versions is not self._versions:
            raise Compacted("the store changed while it was being listed")
        # Nodes first, so that each is seen to lapse while its copies are still known.
        nodes = [key for key in gone if key.kind is Kind.NODE]
        await in_slices(
            (*nodes, *gone.difference(nodes)), lambda key: self._apply([self._forget(key)])
        )
        self.stored_id = stored_id
        self.mesh_id = self.mesh_id or stored_id
        self.revision, self.election = revision, election
        self.fleet.since = time.time()
        self.synced = self._listed = True

    async def _watch(self) -> None:
        async with aclosing(self._etcd.watch(self._keys.prefix, self.revision)) as batches:
            async for events in batches:
                if not self._listed:
                    raise Compacted("etcd is not the store that it was")
                self.current = True
                self.trouble.clear()
                since_yield = 0
                for revision, together in groupby(events, lambda event: event.kv.mod_revision):
                    # The id first: deleting the whole prefix must not be taken for deleting models.
                    ordered = sorted(
                        together, key=lambda event: event.kv.key != self._keys.identity
                    )
                    changes = [change for event in ordered for change in self._take(event)]
                    self.revision = revision
                    self._apply(changes)
                    since_yield += len(changes)
                    if since_yield >= _CHANGES_PER_TURN:
                        since_yield = 0
                        await asyncio.sleep(0)
                self.changed.fire()

    def _take(self, event: pb.Event) -> list[Change]:
        deleted = event.type == pb.Event.DELETE
        if not deleted:
            self._note_landmark(event.kv)
        if event.kv.key == self._keys.identity:
            self.stored_id = event.kv.value
            self.mesh_id = self.mesh_id or self.stored_id
            if self.mesh_id != self.stored_id:
                raise Compacted("the mesh's id has changed")
        elif event.kv.key == self._keys.election:
            self.election = None if deleted else _election(event.kv)
        elif key := self._keys.parse(event.kv.key):
            return [self._forget(key)] if deleted else self._read(key, event.kv)
        return []

    def _note_landmark(self, kv: pb.KeyValue) -> None:
        if not self.loss and (not self._landmark or kv.mod_revision > self._landmark.revision):
            self._landmark = Landmark(kv.key, kv.mod_revision)

    def _read(self, key: Key, kv: pb.KeyValue) -> list[Change]:
        self._forget(key)
        self._versions[key] = kv.mod_revision
        try:
            record, unknown_fields = codec.decode(kv.value)
            if key_of(record) != key:
                raise codec.CorruptRecord("it belongs under another key")
        except codec.CorruptRecord as error:
            log.error("cannot read a record", key=kv.key.decode(errors="replace"), cause=str(error))
            self.corrupt.add(key)
            return []
        if unknown_fields and not self.loss:
            self._with_unknown_fields[key] = kv.value
        return [(key, record)]

    def _forget(self, key: Key) -> Change:
        self._versions.pop(key, None)
        if not self.loss:
            self._with_unknown_fields.pop(key, None)
        self.corrupt.discard(key)
        return key, None

    def _apply(self, changes: list[Change]) -> None:
        if self.loss:
            changes = [change for change in changes if change[0].kind not in _UNLEASED]
        self._announce(self.fleet.apply(changes, time.time()))
        self._freezer.note(key for key, _ in changes)

    def _announce(self, touched: Touched) -> None:
        for listener in self.listeners:
            listener(touched)
        self.changed.fire()


def _election(kv: pb.KeyValue) -> Election:
    return Election(kv.value.decode(errors="replace"), kv.lease, kv.mod_revision)
