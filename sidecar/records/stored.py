"""What etcd holds of each record besides its content: its version, and what this release cannot
read of it."""

from collections.abc import Iterable

from mesh.fleet import Change, Key, Kind, Record, key_of
from sidecar.base.log import log
from sidecar.pb import etcd_pb2 as pb
from sidecar.records import codec


class StoredRecords:
    def __init__(self) -> None:
        self.versions: dict[Key, int] = {}
        self.corrupt: set[Key] = set()  # Left alone; the fleet has their last readable form.
        self._with_unknown_fields: dict[Key, bytes] = {}

    def versions_of(self, keys: Iterable[Key]) -> dict[Key, int]:
        return {key: self.versions.get(key, 0) for key in keys}

    def readable(self, model: str) -> bool:
        return not self.corrupt & {Key(Kind.SPEC, model), Key(Kind.STATUS, model)}

    def encode(self, key: Key, record: Record) -> bytes:
        """With the fields of later releases that the stored record has."""
        return codec.encode(record, self._with_unknown_fields.get(key, b""))

    def read(self, key: Key, kv: pb.KeyValue, lost: bool) -> list[Change]:
        """While records are `lost`, the unknown fields kept are those to be written back."""
        self.forget(key, lost)
        self.versions[key] = kv.mod_revision
        try:
            record, unknown_fields = codec.decode(kv.value)
            if key_of(record) != key:
                raise codec.CorruptRecord("it belongs under another key")
        except codec.CorruptRecord as error:
            log.error("cannot read a record", key=kv.key.decode(errors="replace"), cause=str(error))
            self.corrupt.add(key)
            return []
        if unknown_fields and not lost:
            self._with_unknown_fields[key] = kv.value
        return [(key, record)]

    def forget(self, key: Key, lost: bool) -> Change:
        self.versions.pop(key, None)
        if not lost:
            self._with_unknown_fields.pop(key, None)
        self.corrupt.discard(key)
        return key, None

    def distrust(self, remembered: Iterable[Key]) -> None:
        """Have the next list read every record again, whatever its version."""
        self.versions = dict.fromkeys((*self.versions, *remembered), -1)
