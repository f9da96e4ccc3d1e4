"""Keeps a `Fleet` in step with etcd, from one paged list and one watch."""

import asyncio
import gc
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing
from itertools import groupby
from typing import NamedTuple

from mesh.fleet import Change, Fleet, Key, Kind, Record, Touched, key_of
from sidecar.etcd.client import Compacted, Etcd, EtcdError
from sidecar.log import Complaint, log
from sidecar.pb import etcd_pb2 as pb
from sidecar.signals import Pulse
from sidecar.store import codec
from sidecar.store.keys import Keys

_CHANGES_PER_TURN = 50
_FREEZE_EVERY = 1000


class Election(NamedTuple):
    node: str
    lease: int
    revision: int


class View:
    def __init__(self, etcd: Etcd, keys: Keys) -> None:
        self.fleet = Fleet()
        self.revision = 0
        self.synced = False  # It has been whole at least once. While etcd is away it goes stale.
        self.current = False  # It is whole, and the watch stands.
        self.election: Election | None = None
        self.illegible: set[Key] = set()  # Left alone; the fleet has their last legible form.
        self.changed = Pulse()
        self.trouble = Complaint("etcd")
        self.listeners: list[Callable[[Touched], None]] = []
        self._etcd, self._keys = etcd, keys
        self._versions: dict[Key, int] = {}
        self._with_unknown_fields: dict[Key, bytes] = {}
        self._frozen_at = 0

    async def run(self) -> None:
        listed = False
        while True:
            try:
                if not listed:
                    await self._list()
                    listed = True
                await self._watch()
            except Compacted as error:
                log.info("listing the mesh again", cause=str(error))
                listed = False
            except EtcdError as error:
                self.trouble.raise_(error)
            self.current = False
            self.changed.fire()
            await asyncio.sleep(0.2)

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

    def legible(self, model: str) -> bool:
        return not self.illegible & {Key(Kind.SPEC, model), Key(Kind.STATUS, model)}

    async def _list(self) -> None:
        gone = set(self._versions)
        revision, election = 0, None
        async for revision, page in self._etcd.pages(self._keys.prefix):
            changes: list[Change] = []
            for kv in page:
                if kv.key == self._keys.election:
                    election = _election(kv)
                elif key := self._keys.parse(kv.key):
                    gone.discard(key)
                    if self._versions.get(key) != kv.mod_revision or revision < self.revision:
                        changes += self._read(key, kv)
            self._apply(changes)
        self._apply([self._forget(key) for key in gone])
        self.revision, self.election = revision, election
        self.fleet.since = time.time()
        self.synced = True

    async def _watch(self) -> None:
        async with aclosing(self._etcd.watch(self._keys.prefix, self.revision)) as batches:
            async for events in batches:
                self.current = True
                self.trouble.clear()
                since_yield = 0
                for revision, together in groupby(events, lambda event: event.kv.mod_revision):
                    changes = [change for event in together for change in self._take(event)]
                    self.revision = revision
                    self._apply(changes)
                    since_yield += len(changes)
                    if since_yield >= _CHANGES_PER_TURN:
                        since_yield = 0
                        await asyncio.sleep(0)
                self.changed.fire()

    def _take(self, event: pb.Event) -> list[Change]:
        deleted = event.type == pb.Event.DELETE
        if event.kv.key == self._keys.election:
            self.election = None if deleted else _election(event.kv)
        elif key := self._keys.parse(event.kv.key):
            return [self._forget(key)] if deleted else self._read(key, event.kv)
        return []

    def _read(self, key: Key, kv: pb.KeyValue) -> list[Change]:
        self._forget(key)
        self._versions[key] = kv.mod_revision
        try:
            record, unknown_fields = codec.decode(kv.value)
            if key_of(record) != key:
                raise codec.Illegible("it belongs under another key")
        except codec.Illegible as error:
            log.error("cannot read a record", key=kv.key.decode(errors="replace"), cause=str(error))
            self.illegible.add(key)
            return []
        if unknown_fields:
            self._with_unknown_fields[key] = kv.value
        return [(key, record)]

    def _forget(self, key: Key) -> Change:
        self._versions.pop(key, None)
        self._with_unknown_fields.pop(key, None)
        self.illegible.discard(key)
        return key, None

    def _apply(self, changes: list[Change]) -> None:
        self._announce(self.fleet.apply(changes, time.time()))
        if len(self._versions) >= self._frozen_at + _FREEZE_EVERY:
            # A full collection over a large fleet would stall inference for tens of
            # milliseconds. Records hold no cycles, so they need not be looked at again.
            self._frozen_at = len(self._versions)
            gc.collect()
            gc.freeze()

    def _announce(self, touched: Touched) -> None:
        for listener in self.listeners:
            listener(touched)
        self.changed.fire()


def _election(kv: pb.KeyValue) -> Election:
    return Election(kv.value.decode(errors="replace"), kv.lease, kv.mod_revision)
