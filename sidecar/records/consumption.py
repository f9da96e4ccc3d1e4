"""Writes, folds and reads the consumption in etcd. `mesh.consumption` has the rules.

    cursor/<outbox>                the last batch that has been written from an outbox
    batch/<day>/<outbox>/<number>  figures that may not be in the totals yet
    total/<day or month>/<shard>   the mesh's sums
    aside/<key>/<revision>         a batch or a total that a fold could not read

No node watches these keys or keeps them. Every method may raise `EtcdError` or `CorruptRecord`.
"""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import date
from functools import partial
from typing import TypeVar

from mesh.consumption import periods, totals
from mesh.consumption.lines import Amounts, Line, Sheet
from mesh.consumption.outbox import Batch
from mesh.consumption.totals import Folding, Place
from sidecar.base.concurrency import in_slices, in_steps
from sidecar.base.log import log
from sidecar.protocols.etcd.client import MAX_OPERATIONS, Etcd
from sidecar.protocols.pb.consumption_pb2 import BatchCursor, UnwrittenBatches
from sidecar.protocols.pb.etcd_pb2 import KeyValue
from sidecar.records import sheets
from sidecar.records.codec import CorruptRecord
from sidecar.records.keys import Keys

T = TypeVar("T")

_TRANSACTION_BYTES = 512 * 1024  # One more total still fits in etcd's limit of 1.5 MiB.


class ConsumptionStore:
    def __init__(self, etcd: Etcd, keys: Keys) -> None:
        self._etcd, self._root = etcd, keys.consumption
        self._cursors, self._batches, self._totals, self._aside = (
            self._root + name for name in (b"cursor/", b"batch/", b"total/", b"aside/")
        )

    async def write(self, outbox: str, batch: Batch) -> None:
        """Writes the batch, unless an earlier try has."""
        key = self._cursors + outbox.encode()
        writes = {
            key: BatchCursor(number=batch.number, day=batch.day).SerializeToString(),
            self._batches + f"{batch.day}/{outbox}/{batch.number}".encode(): sheets.encoded(
                batch.sheet
            ),
        }
        while _cursor_in(stored := await self._etcd.get(key)).number < batch.number:
            if await self._etcd.commit(writes, [(key, stored.mod_revision if stored else 0)]):
                return

    async def fold(self, least: int = 1) -> None:
        """Adds the batches to the totals and deletes them, if there are at `least` so many. It
        gives way to another node's fold."""
        revision, batches = await self._list(self._batches, keys_only=True)
        if len(batches) < least:
            return
        days = set(await in_slices(batches, self._period_of))
        wanted = days | set(map(periods.month_of, days))
        stored, marks = await self._read_totals(wanted), {}
        for place, entry in list(stored.items()):
            if (mark := await self._or_set_aside(sheets.mark_of, entry)) is None:
                del stored[place]
            else:
                marks[place] = mark
        folding, last = Folding(marks), KeyValue()
        async for _, page in self._etcd.pages(self._batches, b"", revision):
            for batch in page:
                if sheet := await self._or_set_aside(sheets.decoded, batch):
                    folding.take(self._period_of(batch), batch.mod_revision, sheet)
                    last = max(last, batch, key=lambda each: each.mod_revision)
                    await asyncio.sleep(0)
        if await self._add(await in_steps(folding.lacking(wanted)), stored, last):
            await self._delete([batch.key for batch in batches])

    async def _add(
        self, lacking: dict[Place, Sheet], stored: dict[Place, KeyValue], last: KeyValue
    ) -> bool:
        """Writes the totals in few transactions. Returns False if another fold has come first."""
        writes: dict[bytes, bytes] = {}
        unchanged: list[tuple[bytes, int]] = []
        while lacking:
            place, more = lacking.popitem()
            key, before = self._totals + "{}/{}".format(*place).encode(), stored.get(place)
            total = await self._or_set_aside(sheets.decoded, before) if before else None
            unchanged.append((key, before.mod_revision if before and total else 0))
            writes[key] = sheets.encoded(await _grown(total or {}, more), last.mod_revision)
            await asyncio.sleep(0)
            is_large = sum(map(len, writes.values())) > _TRANSACTION_BYTES
            if is_large or len(writes) == MAX_OPERATIONS - 1 or not lacking:
                # The last comparison fails in a store that has been wiped or restored meanwhile.
                if not await self._etcd.commit(writes, [*unchanged, (last.key, last.mod_revision)]):
                    return False
                writes, unchanged = {}, []
        return True

    async def _or_set_aside(self, read: Callable[[KeyValue], T], entry: KeyValue) -> T | None:
        """A key that stayed in place would stop every fold, while the batches went on piling up."""
        try:
            return read(entry)
        except CorruptRecord as error:
            key = self._aside + entry.key.removeprefix(self._root) + b"/%d" % entry.mod_revision
            moved = {key: entry.value, entry.key: None}
            if await self._etcd.commit(moved, [(entry.key, entry.mod_revision)]):
                log.error("figures of usage have been set aside", cause=str(error))
            return None

    async def sweep(self, today: date) -> None:
        """Deletes the totals that are too old, and the cursors of runs that ended before them."""
        _, entries = await self._list(self._totals, keys_only=True)
        stored = {entry.key: self._period_of(entry) for entry in entries}
        kept = periods.kept(set(stored.values()), today)
        await self._delete([key for key, period in stored.items() if period not in kept])
        first_day = periods.first_day_kept(kept, today)
        async for _, cursors in self._etcd.pages(self._cursors):
            for cursor in cursors:
                with suppress(CorruptRecord):
                    if _cursor_in(cursor).day < first_day:
                        unchanged = [(cursor.key, cursor.mod_revision)]
                        await self._etcd.commit({cursor.key: None}, unchanged)

    async def read(
        self,
        wanted: Collection[str],
        outboxes: Iterable[UnwrittenBatches],
        take: Callable[[Line, Amounts], None],
    ) -> None:
        """Gives `take` all figures of these periods, and holds one period at a time. The outboxes
        must have been read first."""
        revision, aside = await self._list(self._aside, keys_only=True)
        for entry in aside:
            period = self._period_of(entry)
            is_batch = entry.key.startswith(self._aside + b"batch/")
            if period in wanted or (is_batch and periods.month_of(period) in wanted):
                key = entry.key.decode(errors="replace")
                raise CorruptRecord(f"etcd's key {key} has figures that could not be read")
        unwritten = await self._past_their_cursors(outboxes, revision)
        for period in wanted:
            stored = await self._read_totals([period], revision)
            folding = Folding({place: sheets.mark_of(entry) for place, entry in stored.items()})
            async for _, page in self._etcd.pages(self._batches + period.encode(), b"", revision):
                await in_slices(page, partial(self._take, folding))
            for batch in (each for each in unwritten if each.day.startswith(period)):
                folding.take(batch.day, math.inf, sheets.decoded(KeyValue(value=batch.sheet)))
                await asyncio.sleep(0)
            for sheet in (await in_steps(folding.lacking([period]))).values():
                await in_slices(sheet.items(), lambda item: take(*item))
            for entry in stored.values():
                await in_slices(sheets.decoded(entry).items(), lambda item: take(*item))
                await asyncio.sleep(0)

    def _take(self, folding: Folding, batch: KeyValue) -> None:
        folding.take(self._period_of(batch), batch.mod_revision, sheets.decoded(batch))

    async def _past_their_cursors(
        self, outboxes: Iterable[UnwrittenBatches], revision: int
    ) -> list[UnwrittenBatches.Batch]:
        batches, written = [batch for each in outboxes for batch in each.batches], {}
        for name in {batch.outbox for batch in batches}:
            cursor = await self._etcd.get(self._cursors + name.encode(), revision)
            written[name] = _cursor_in(cursor).number
        return [batch for batch in batches if batch.number > written[batch.outbox]]

    async def _read_totals(self, wanted: Iterable[str], revision: int = 0) -> dict[Place, KeyValue]:
        stored: dict[Place, KeyValue] = {}
        for period in sorted(wanted):
            prefix = self._totals + f"{period}/".encode()
            for entry in (await self._list(prefix, revision))[1]:
                if (shard := entry.key.removeprefix(prefix)).isdigit():
                    stored[period, int(shard)] = entry
        return stored

    async def _list(
        self, prefix: bytes, revision: int = 0, keys_only: bool = False
    ) -> tuple[int, list[KeyValue]]:
        pages = [each async for each in self._etcd.pages(prefix, b"", revision, keys_only)]
        return pages[0][0], [entry for _, page in pages for entry in page]

    async def _delete(self, keys: Sequence[bytes]) -> None:
        for start in range(0, len(keys), MAX_OPERATIONS):
            await self._etcd.commit(dict.fromkeys(keys[start : start + MAX_OPERATIONS]))

    def _period_of(self, entry: KeyValue) -> str:
        key = entry.key.removeprefix(self._aside).removeprefix(self._root)
        return key.decode(errors="replace").partition("/")[2].partition("/")[0]


async def _grown(total: Sheet, more: Sheet) -> Sheet:
    await in_slices(more.items(), lambda item: totals.add_to(total, *item))
    return total


def _cursor_in(entry: KeyValue | None) -> BatchCursor:
    if entry is None:
        return BatchCursor()
    with sheets.reading(entry):
        return BatchCursor.FromString(entry.value)
