"""Writes this node's consumption to etcd, and takes its turns at folding everybody's."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from mesh.consumption import periods, totals
from mesh.consumption.outbox import WRITE_EVERY_S, Batch, Outbox, pause_after_s
from sidecar.base.concurrency import in_slices
from sidecar.base.log import ThrottledLog, log
from sidecar.protocols.etcd.client import EtcdError
from sidecar.protocols.pb.consumption_pb2 import UnwrittenBatches
from sidecar.records import sheets
from sidecar.records.codec import CorruptRecord
from sidecar.records.consumption import ConsumptionStore
from sidecar.records.membership import Membership
from sidecar.records.view import View

_LAST_WRITE_S = 2.0
_LAST_TRIES = 3  # Each goes to another of etcd's endpoints.


class Accountant:
    def __init__(
        self,
        view: View,
        membership: Membership,
        store: ConsumptionStore,
        outbox: Outbox,
        settle: Callable[[], Awaitable[None]],
    ) -> None:
        """`settle` brings the outbox up to date."""
        self._store, self._outbox, self._settle = store, outbox, settle
        self._view, self._membership = view, membership
        self._run = secrets.token_hex(8)

    async def keep_writing(self) -> None:
        """It also writes at each phase of a drain, as a drained node may simply be killed."""
        trouble, membership = ThrottledLog("a write of usage"), self._membership
        pause_s, phase = WRITE_EVERY_S, membership.node.phase

        def has_moved_on() -> bool:
            return membership.node.phase is not phase

        while True:
            await membership.changed.until(has_moved_on, pause_s)
            pause_s, phase = WRITE_EVERY_S, membership.node.phase
            await self._settle()
            try:
                if self._can_write:
                    pause_s = pause_after_s(await self.write(), len(self._view.fleet.nodes))
                    trouble.clear()
            except (EtcdError, CorruptRecord) as error:
                trouble.report(error)

    async def keep_folding(self) -> None:
        trouble, swept_on = ThrottledLog("a fold of usage"), None
        while True:
            await asyncio.sleep(totals.FOLD_EVERY_S)
            now, node = time.time(), self._membership.node.id
            if not self._can_write or totals.whose_turn(self._view.fleet.node_ids, now) != node:
                continue
            try:
                await self._store.fold()
                if swept_on != periods.day_at(now):
                    await self._store.sweep()
                    swept_on = periods.day_at(now)
                trouble.clear()
            except (EtcdError, CorruptRecord) as error:
                trouble.report(error)

    async def leave(self) -> None:
        """Writes the last figures. `keep_writing` must have been cancelled."""
        await self._settle()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WRITE_S):
                for _ in range(_LAST_TRIES * self._can_write):
                    with suppress(EtcdError, CorruptRecord):
                        await self.write()
        if batches := self._outbox.batches:
            requests = sum(amounts[0] for batch in batches for amounts in batch.sheet.values())
            log.warning("etcd has not confirmed this node's last usage", requests=requests)

    async def unwritten(self) -> UnwrittenBatches:
        await self._settle()
        reply = UnwrittenBatches(run=self._run)

        def add(batch: Batch) -> None:
            reply.batches.add(number=batch.number, day=batch.day, sheet=sheets.encoded(batch.sheet))

        await in_slices(list(self._outbox.batches), add)
        return reply

    @property
    def _can_write(self) -> bool:
        """A store that is being repaired gets nothing until it has its id."""
        return bool(self._view.mesh_id and not self._view.loss)

    async def write(self) -> int:
        """Writes the batches that there are now, and returns how many lines they had."""
        lines = 0
        for _ in range(len(self._outbox.batches)):
            await self._store.write(self._run, batch := self._outbox.seal())
            self._outbox.written()
            lines += len(batch.sheet)
        return lines
