"""Carries out `mesh.recovery`: writes what a node remembers into an etcd that has lost it."""

from collections.abc import Iterable

from mesh import lineage, privacy, recovery
from mesh.fleet import LASTING, Fleet, Key, Kind
from mesh.lineage import Bookmark
from mesh.owners import ANYONE
from sidecar.base.concurrency import in_slices
from sidecar.base.log import log
from sidecar.protocols.etcd.client import Etcd
from sidecar.protocols.pb import etcd_pb2 as pb
from sidecar.records.keys import Keys
from sidecar.records.stored import StoredRecords
from sidecar.records.view import View
from sidecar.records.writer import Writer

_RECORDS_AT_ONCE = 64


async def write_back(etcd: Etcd, keys: Keys, view: View, lost: Bookmark, fence: int) -> bool:
    """Returns False if another writer got in the way. `fence` is the planner's election."""
    damage = lineage.damage(lost, view.stored_id)
    fleet, stored = await _read(etcd, keys, keys.prefix, keys.usage)
    if view.loss is not lost:  # Another node has made the repair meanwhile.
        return False
    repairs = recovery.repairs(view.lasting_records(), stored.lasting_records(fleet), damage)
    writes = [(key, record) for key, record in repairs.items() if _may_write(stored, key)]
    log.warning("writing back what etcd has lost", records=len(writes))
    writer = Writer(etcd, keys, view)
    for start in range(0, len(writes), _RECORDS_AT_ONCE):
        batch = dict(writes[start : start + _RECORDS_AT_ONCE])
        if not await writer.commit(batch, stored.versions_of(batch), fence):
            return False
    return True


async def lacks_owners(etcd: Etcd, keys: Keys, ours: recovery.OwnerRecords) -> bool:
    """Whether a repair has left owners out, as one by a node of release 0.1.0 does."""
    if not (ours.owners or ours.deletions):
        return False
    fleet, stored = await _read(etcd, keys, keys.owners, keys.specs)
    repairs = recovery.owner_repairs(ours, stored.lasting_records(fleet).of_owners)
    return any(key.kind is Kind.OWNER and _may_write(stored, key) for key in repairs)


def saved_owners(keys: Keys, records: Iterable[pb.KeyValue]) -> recovery.OwnerRecords:
    fleet, stored = Fleet(), StoredRecords()
    _take(keys, (kv for kv in records if kv.key.startswith(keys.owners)), fleet, stored)
    return stored.lasting_records(fleet).of_owners


async def saved_public(keys: Keys, records: Iterable[pb.KeyValue]) -> frozenset[str]:
    fleet, stored = Fleet(), StoredRecords()
    await in_slices(records, lambda kv: _take(keys, [kv], fleet, stored))
    return frozenset(privacy.visible(fleet, ANYONE, fleet.specs))


def _may_write(stored: StoredRecords, key: Key) -> bool:
    return stored.readable(key.model) and not stored.is_unreadable(key.owner)


async def _read(etcd: Etcd, keys: Keys, start: bytes, end: bytes) -> tuple[Fleet, StoredRecords]:
    """Lists the lasting records that etcd has now, which the view leaves out during a loss."""
    fleet, stored = Fleet(), StoredRecords()
    async for _, page in etcd.pages(start, end):
        _take(keys, page, fleet, stored)
    return fleet, stored


def _take(keys: Keys, records: Iterable[pb.KeyValue], fleet: Fleet, stored: StoredRecords) -> None:
    for kv in records:
        if (key := keys.parse(kv.key)) and key.kind in LASTING:
            fleet.apply(stored.read(key, kv, lost=False), now=0.0)


async def drop_old_deletions(writer: Writer, view: View, now: float, fence: int) -> None:
    expired = recovery.expired_deletions(view.fleet, now)[:_RECORDS_AT_ONCE]
    if expired:
        await writer.commit(dict.fromkeys(expired), view.stored.versions_of(expired), fence)
