"""Tracks what etcd holds beside each record's content: its version, the time of a user's write,
and any fields that this release does not know."""

import time
from collections.abc import Iterable

from mesh import owners
from mesh.fleet import Change, Fleet, Key, Kind, Record, key_of
from mesh.recovery import OwnerRecords, Records
from sidecar.base.log import log
from sidecar.protocols.pb import etcd_pb2 as pb
from sidecar.records import codec


class StoredRecords:
    def __init__(self) -> None:
        self.versions: dict[Key, int] = {}
        self.written_at: dict[str, float] = {}  # When a user wrote each model's spec.
        self._times = {Kind.SPEC: self.written_at, Kind.OWNER: {}}
        # These are left alone. The fleet has their last readable form, or an owner's stand-in.
        self.corrupt: set[Key] = set()
        self._unreadable_owners: dict[Key, bytes] = {}
        self._with_unknown_fields: dict[Key, bytes] = {}

    def versions_of(self, keys: Iterable[Key]) -> dict[Key, int]:
        return {key: self.versions.get(key, 0) for key in keys}

    def readable(self, model: str) -> bool:
        return not self.corrupt & {Key(Kind.SPEC, model), Key(Kind.STATUS, model)}

    def is_unreadable(self, owner: str) -> bool:
        return Key(Kind.OWNER, owner=owner) in self.corrupt

    def lasting_records(self, fleet: Fleet) -> Records:
        of_owners = OwnerRecords(fleet.owners, fleet.owner_deletions, self._times[Kind.OWNER])
        return Records(fleet.specs, fleet.statuses, fleet.deletions, self.written_at, of_owners)

    def time_of(self, key: Key) -> float:
        """Returns when a user wrote a spec or an owner's record, and 0 for any other record."""
        return self._times[key.kind].get(key.name, 0.0) if key.kind in self._times else 0.0

    def encode(self, key: Key, record: Record, written_at: float = 0.0) -> bytes:
        """Serializes a record, keeping its unknown fields and, by default, its stored time. With no
        new time, the stand-in for an owner's record gives the bytes that could not be read."""
        if not written_at and self._is_stand_in(key, record):
            return self._unreadable_owners[key]
        over = self._with_unknown_fields.get(key, b"")
        return codec.encode(record, over, written_at or self.time_of(key))

    def for_disk(self, key: Key, record: Record, written_at: float) -> bytes:
        """Does what `encode` does, and also keeps the time of a record that could not be read."""
        if self._is_stand_in(key, record):
            return codec.dated(self._unreadable_owners[key], written_at)
        return self.encode(key, record, written_at)

    def _is_stand_in(self, key: Key, record: Record) -> bool:
        return key in self._unreadable_owners and record == owners.unreadable(key.owner)

    def read(self, key: Key, kv: pb.KeyValue, lost: bool) -> list[Change]:
        """Decodes a record. While etcd has `lost` records, remembered times and fields are kept."""
        known, known_at = self._unreadable_owners.get(key), self.time_of(key)
        self.forget(key, lost)
        self.versions[key] = kv.mod_revision
        try:
            record, unknown_fields = codec.decode(kv.value)
            if key_of(record) != key:
                raise codec.CorruptRecord("it belongs under another key")
        except codec.CorruptRecord as error:
            log.error("cannot read a record", key=kv.key.decode(errors="replace"), cause=str(error))
            self.corrupt.add(key)
            if key.kind is not Kind.OWNER or lost:
                return []
            # It may have made the owner private, so no older record may win over it in a repair.
            # A later one must, so it keeps the time at which this node first saw it.
            data, saved_at = codec.undated(kv.value or b"\0")
            seen_at = known_at if data == known else time.time()
            self._times[key.kind][key.owner] = saved_at or seen_at
            self._unreadable_owners[key] = data
            return [(key, owners.unreadable(key.owner))]
        if unknown_fields and not lost:
            self._with_unknown_fields[key] = kv.value
        if key.kind in self._times and not lost:
            self._times[key.kind][key.name] = codec.written_at(kv.value)
        return [(key, record)]

    def forget(self, key: Key, lost: bool) -> Change:
        self.versions.pop(key, None)
        if not lost:
            self._with_unknown_fields.pop(key, None)
            self._unreadable_owners.pop(key, None)
            if key.kind in self._times:
                self._times[key.kind].pop(key.name, None)
        self.corrupt.discard(key)
        return key, None

    def distrust(self, remembered: Iterable[Key]) -> None:
        """Makes the next list read every record again, whatever its version."""
        self.versions = dict.fromkeys((*self.versions, *remembered), -1)
