"""This node's own records, kept in etcd under one lease.

They are set here without waiting and written in the background. A lost lease only means that
all of them are written again.
"""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from mesh import lineage
from mesh.events import nodes
from mesh.fleet import Key, Record, key_of
from mesh.freshness import GIVE_UP_AFTER_S
from mesh.state import Node, Phase
from sidecar.base.concurrency import Pulse
from sidecar.base.log import ThrottledLog, log
from sidecar.protocols.etcd.client import MAX_OPERATIONS, Etcd, EtcdError, LeaseGone, NoSpace
from sidecar.records import codec
from sidecar.records.follower import Follower
from sidecar.records.keys import Keys
from sidecar.records.view import StoreReplaced, WritesRefused


class _IdTaken(Exception):
    pass


class Membership:
    def __init__(
        self, etcd: Etcd, keys: Keys, follower: Follower, node: Node, ttl_s: float
    ) -> None:
        self.node = node
        self.lease = 0  # 0 while not registered.
        self.has_registered = False
        self.id_taken = self.etcd_full = False
        self.changed = Pulse()
        self.trouble = ThrottledLog("registration in etcd")
        self._etcd, self._keys, self._ttl_s = etcd, keys, ttl_s
        self._records: dict[Key, Record] = {}
        self._dirty: dict[Key, None] = {}
        self._marked = self._written = 0
        self._failing_since, self._refusal = math.inf, ""
        self._follower, self._rewrite = follower, False
        follower.view.subscribe(StoreReplaced, self._on_new_store)

    def describe(self, node: Node) -> None:
        if node != self.node:
            if self.has_registered:
                view = self._follower.view
                view.events.tell(*nodes.of_record(view.fleet, self.node, node, time.time()))
            self.node = node
            self._mark(key_of(node))

    def put(self, record: Record) -> None:
        key = key_of(record)
        if self._records.get(key) != record:
            self._records[key] = record
            self._mark(key)

    def delete(self, key: Key) -> None:
        if self._records.pop(key, None):
            self._mark(key)

    async def flushed(self, timeout_s: float) -> None:
        marked = self._marked
        await self.changed.until(lambda: self._written >= marked, timeout_s)

    async def leave(self) -> None:
        """Deregisters the node. `run` must have been cancelled."""
        if self.lease:
            gone = replace(self.node, phase=Phase.GONE)
            with suppress(EtcdError, TimeoutError):
                async with asyncio.timeout(2):
                    await self._write({key_of(gone): gone}, self.lease)
                    await self._etcd.revoke(self.lease)

    async def run(self) -> None:
        while True:
            try:
                # First: no planner may see this node's copies without knowing what it remembers.
                await self._follower.verify()
                self._rewrite = False
                lease = await self._etcd.grant(math.ceil(self._ttl_s))
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._renew(lease))
                    tasks.create_task(self._publish(lease))
            except* LeaseGone:
                log.warning("the lease has lapsed; registering again")
            except* EtcdError as errors:
                self._note(errors.exceptions[0])
                await asyncio.sleep(0.3)
            self.lease = 0
            self.changed.fire()

    async def _renew(self, lease: int) -> None:
        pause_s = period_s = self._ttl_s / 4
        while True:
            await asyncio.sleep(pause_s)
            try:
                await self._etcd.renew(lease, timeout_s=period_s)
                pause_s = period_s
            except LeaseGone:
                raise
            except EtcdError:
                pause_s = 0.2  # The lease may yet outlive the trouble.

    async def _publish(self, lease: int) -> None:
        while True:
            try:
                await self.changed.until(lambda: self._dirty or self._rewrite or not self.lease)
                if self._rewrite:
                    # A restored store may have this lease, with records that are out of date.
                    await self._etcd.revoke(lease)
                    raise LeaseGone
                await (self._flush(lease) if self.lease else self._register(lease))
            except LeaseGone:
                raise
            except (EtcdError, _IdTaken) as error:
                self._note(error)
                await asyncio.sleep(0.3)

    async def _register(self, lease: int) -> None:
        node_key, began_at = key_of(self.node), time.time()
        earlier = await self._etcd.get(self._keys.path(node_key))
        if earlier and earlier.lease != lease:
            with suppress(codec.CorruptRecord):
                other, _ = codec.decode(earlier.value)
                # We hold the port, so whoever registered this address before us is dead.
                if isinstance(other, Node) and other.address != self.node.address:
                    raise _IdTaken(
                        f"the node at {other.address} is also called {other.id}. "
                        "Its lease will end if it is dead; otherwise set --node-id."
                    )
        # The node comes last, so that the planner never sees it without its copies.
        self._dirty = {key: None for key in (*self._dirty, *self._records) if key != node_key}
        self._dirty[node_key] = None
        await self._flush(lease)
        if earlier and earlier.lease != lease:
            with suppress(LeaseGone):
                await self._etcd.revoke(earlier.lease)
        if not self.has_registered:
            self._follower.view.events.tell(nodes.joined(self.node, began_at))
        self.lease, self.has_registered = lease, True
        self._note(None)
        self.changed.fire()
        log.info("registered", address=self.node.address)

    async def _flush(self, lease: int) -> None:
        node_key = key_of(self.node)
        while self._dirty:
            marked = self._marked
            batch = list(islice(self._dirty, MAX_OPERATIONS // 2))
            for key in batch:
                del self._dirty[key]
            last = not self._dirty
            records = {k: self.node if k == node_key else self._records.get(k) for k in batch}
            try:
                await self._write(records, lease)
            except EtcdError:
                self._dirty = dict.fromkeys((*batch, *self._dirty))
                raise
            if self.lease:
                self._note(None)  # A busy node may never get to the end of this loop.
            if last:
                self._written = marked
                self.changed.fire()

    async def _write(self, records: dict[Key, Record | None], lease: int) -> None:
        writes = {
            self._keys.path(key): codec.encode(r) if r else None for key, r in records.items()
        }
        await self._etcd.commit(writes, lease=lease)

    def _note(self, error: BaseException | None) -> None:
        """Records how the latest write ended, and publishes a refusal when one begins or ends."""
        cause, now = self._refusal, time.monotonic()
        if error:
            self.trouble.report(error)
        else:
            self.trouble.clear()
        self._failing_since = min(self._failing_since, now) if error else math.inf
        found = isinstance(error, _IdTaken), isinstance(error, NoSpace)
        if any(found) or not error:
            self.id_taken, self.etcd_full = found
            cause = f"etcd is at its quota: {error}" if self.etcd_full else str(error or "")
        elif not cause and now > self._failing_since + GIVE_UP_AFTER_S:
            cause = f"etcd takes no writes ({error})"  # Its disk may hang while its watches work.
        if cause != self._refusal:
            self._refusal = cause
            self._follower.view.publish(WritesRefused(cause))

    def _on_new_store(self, notice: StoreReplaced) -> None:
        loss = notice.loss
        self._rewrite |= loss is not None
        self.describe(replace(self.node, remembers=lineage.recency(loss) if loss else 0))

    def _mark(self, key: Key) -> None:
        self._dirty[key] = None
        self._marked += 1
        self.changed.fire()
