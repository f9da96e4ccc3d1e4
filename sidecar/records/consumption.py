"""Writes, folds and reads the consumption in etcd. `mesh.consumption` has the rules.

    cursor/<run>                  the last batch that a run of a sidecar has written
    batch/<day>/<run>/<number>    figures that may not be in the totals yet
    total/<day or month>/<shard>  the mesh's sums

No node watches these keys or keeps them. Every method may raise `EtcdError` or `CorruptRecord`.
"""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from mesh.consumption import periods, totals
from mesh.consumption.lines import Amounts, Line, Sheet
from mesh.consumption.outbox import Batch
from mesh.consumption.totals import Folding, Place
from sidecar.base.concurrency import in_slices, in_steps
from sidecar.protocols.etcd.client import MAX_OPERATIONS, Etcd
from sidecar.protocols.pb.consumption_pb2 import BatchCursor, UnwrittenBatches
from sidecar.protocols.pb.etcd_pb2 import KeyValue
from sidecar.records import sheets
from sidecar.records.keys import Keys


class ConsumptionStore:
    def __init__(self, etcd: Etcd, keys: Keys) -> None:
        self._etcd = etcd
        self._cursors, self._batches, self._totals = (
            keys.consumption + name for name in (b"cursor/", b"batch/", b"total/")
        )

    async def write(self, run: str, batch: Batch) -> None:
        """Writes the batch, unless an earlier try has."""
        key = self._cursors + run.encode()
        writes = {
            key: BatchCursor(number=batch.number, day=batch.day).SerializeToString(),
            self._batches + f"{batch.day}/{run}/{batch.number}".encode(): sheets.encoded(
                batch.sheet
            ),
        }
        while _cursor_in(stored := await self._etcd.get(key)).number < batch.number:
            if await self._etcd.commit(writes, [(key, stored.mod_revision if stored else 0)]):
                return

    async def fold(self) -> None:
        """Adds the batches to the totals, and deletes them. It gives way to another node's fold."""
        _, batches = await self._list(self._batches)
        if not batches:
            return
        days = {self._day_of(batch) for batch in batches}
        wanted = days | set(map(periods.month_of, days))
        stored = await self._read_totals(wanted)
        folding = await self._folding(stored, batches)
        last = max(batches, key=lambda batch: batch.mod_revision)
        for place, lacking in (await in_steps(folding.lacking(wanted))).items():
            key, before = self._totals + "{}/{}".format(*place).encode(), stored.get(place)
            total = await _grown(sheets.decoded(before) if before else {}, lacking)
            # The second comparison fails in a store that has been wiped or restored since the list.
            unchanged = (key, before.mod_revision if before else 0), (last.key, last.mod_revision)
            writes = {key: sheets.encoded(total, last.mod_revision)}
            if not await self._etcd.commit(writes, unchanged):
                return
        await self._delete([batch.key for batch in batches])

    async def sweep(self) -> None:
        """Deletes the totals that are too old, and the cursors of runs that ended before them."""
        _, entries = await self._list(self._totals, keys_only=True)
        stored = {entry.key: self._place_of(entry)[0] for entry in entries}
        kept = periods.kept(set(stored.values()))
        await self._delete([key for key, period in stored.items() if period not in kept])
        first_day = periods.first_day_kept(kept)
        _, cursors = await self._list(self._cursors)
        days = await in_slices(cursors, lambda cursor: _cursor_in(cursor).day)
        for cursor, day in zip(cursors, days, strict=True):
            if day < first_day:
                await self._etcd.commit({cursor.key: None}, [(cursor.key, cursor.mod_revision)])

    async def read(
        self,
        wanted: Collection[str],
        outboxes: Iterable[UnwrittenBatches],
        take: Callable[[Line, Amounts], None],
    ) -> None:
        """Gives `take` all figures of these periods. The outboxes must have been read first."""
        revision, batches = await self._list(self._batches)
        stored = await self._read_totals(wanted, revision)
        folding = await self._folding(stored, batches)
        for outbox in (each for each in outboxes if each.batches):
            cursor = _cursor_in(await self._etcd.get(self._cursors + outbox.run.encode(), revision))
            for batch in (each for each in outbox.batches if each.number > cursor.number):
                folding.take(batch.day, math.inf, sheets.decoded(KeyValue(value=batch.sheet)))
                await asyncio.sleep(0)
        for sheet in (await in_steps(folding.lacking(wanted))).values():
            await in_slices(sheet.items(), lambda item: take(*item))
        for entry in stored.values():
            await in_slices(sheets.decoded(entry).items(), lambda item: take(*item))
            await asyncio.sleep(0)

    async def _folding(self, stored: dict[Place, KeyValue], batches: list[KeyValue]) -> Folding:
        marks = await in_slices(stored.values(), sheets.mark_of)
        folding = Folding(dict(zip(stored, marks, strict=True)))
        await in_slices(
            batches, lambda b: folding.take(self._day_of(b), b.mod_revision, sheets.decoded(b))
        )
        return folding

    async def _read_totals(self, wanted: Iterable[str], revision: int = 0) -> dict[Place, KeyValue]:
        stored: dict[Place, KeyValue] = {}
        for period in sorted(wanted):
            _, entries = await self._list(self._totals + f"{period}/".encode(), revision)
            stored |= {self._place_of(entry): entry for entry in entries}
        return stored

    async def _list(
        self, prefix: bytes, revision: int = 0, keys_only: bool = False
    ) -> tuple[int, list[KeyValue]]:
        pages = [each async for each in self._etcd.pages(prefix, b"", revision, keys_only)]
        return pages[0][0], [entry for _, page in pages for entry in page]

    async def _delete(self, keys: Sequence[bytes]) -> None:
        for start in range(0, len(keys), MAX_OPERATIONS):
            await self._etcd.commit(dict.fromkeys(keys[start : start + MAX_OPERATIONS]))

    def _day_of(self, batch: KeyValue) -> str:
        with sheets.reading(batch):
            return batch.key.removeprefix(self._batches).decode().partition("/")[0]

    def _place_of(self, total: KeyValue) -> Place:
        with sheets.reading(total):
            period, shard = total.key.removeprefix(self._totals).decode().split("/")
            return period, int(shard)


async def _grown(total: Sheet, more: Sheet) -> Sheet:
    await in_slices(more.items(), lambda item: totals.add_to(total, *item))
    return total


def _cursor_in(entry: KeyValue | None) -> BatchCursor:
    if entry is None:
        return BatchCursor()
    with sheets.reading(entry):
        return BatchCursor.FromString(entry.value)
