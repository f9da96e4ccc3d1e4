"""Writes this node's consumption to etcd, and takes its turns at folding everybody's."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from mesh.consumption import periods, totals
from mesh.consumption.outbox import Batch, Outboxes
from sidecar.base.concurrency import in_slices
from sidecar.base.log import ThrottledLog, log
from sidecar.protocols.etcd.client import EtcdError
from sidecar.protocols.pb.consumption_pb2 import UnwrittenBatches
from sidecar.records import sheets
from sidecar.records.codec import CorruptRecord
from sidecar.records.consumption import ConsumptionStore
from sidecar.records.membership import Membership
from sidecar.records.view import View

_LOOK_EVERY_S = 1.0
_LAST_WRITE_S = 2.0
_LAST_TRIES = 3  # Each goes to another of etcd's endpoints.


class Accountant:
    def __init__(
        self,
        view: View,
        membership: Membership,
        store: ConsumptionStore,
        outboxes: Outboxes,
        settle: Callable[[], Awaitable[None]],
    ) -> None:
        """`settle` brings the outboxes up to date."""
        self._store, self._outboxes, self._settle = store, outboxes, settle
        self._view, self._membership = view, membership
        self._run = secrets.token_hex(8)

    async def keep_writing(self) -> None:
        """It also writes at each phase of a drain, as a drained node may simply be killed."""
        trouble, membership = ThrottledLog("a write of usage"), self._membership
        phase, is_all_due = membership.node.phase, False

        def has_moved_on() -> bool:
            return membership.node.phase is not phase

        while True:
            is_all_due |= await membership.changed.until(has_moved_on, _LOOK_EVERY_S)
            phase = membership.node.phase
            if is_all_due:
                await self._settle()
            try:
                if self._can_write:
                    await self.write(None if is_all_due else self._outboxes.due(time.monotonic()))
                    is_all_due = False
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
                await self._store.fold(totals.FOLD_FROM)
                if swept_on != periods.day_at(now):
                    await self._store.sweep(periods.day_at(now))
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
        batches = self._outboxes.by_kind["calls"].batches
        if requests := sum(amounts[0] for batch in batches for amounts in batch.sheet.values()):
            log.warning("etcd has not confirmed this node's last usage", requests=requests)

    async def unwritten(self) -> UnwrittenBatches:
        await self._settle()
        reply, outboxes = UnwrittenBatches(), self._outboxes.by_kind.items()

        def add(kind: str, batch: Batch) -> None:
            name, sheet = f"{self._run}-{kind}", sheets.encoded(batch.sheet)
            reply.batches.add(number=batch.number, day=batch.day, sheet=sheet, outbox=name)

        batches = [(kind, batch) for kind, outbox in outboxes for batch in outbox.batches]
        await in_slices(batches, lambda each: add(*each))
        return reply

    @property
    def _can_write(self) -> bool:
        """A store that is being repaired gets nothing until it has its id."""
        return bool(self._view.mesh_id and not self._view.loss)

    async def write(self, kinds: Iterable[str] | None = None) -> None:
        """Writes the batches that those outboxes, or both, have now."""
        for kind in self._outboxes.by_kind if kinds is None else kinds:
            outbox, lines = self._outboxes.by_kind[kind], 0
            for _ in range(len(outbox.batches)):
                await self._store.write(f"{self._run}-{kind}", batch := outbox.seal())
                outbox.written()
                lines += len(batch.sheet)
            if lines:
                self._outboxes.wrote(kind, lines, len(self._view.fleet.nodes), time.monotonic())
