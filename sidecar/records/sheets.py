"""Converts sheets of consumption to and from the bytes that etcd holds."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from google.protobuf.message import DecodeError

from mesh.consumption.lines import AMOUNTS, Sheet
from sidecar.protocols.pb import consumption_pb2 as pb
from sidecar.protocols.pb.etcd_pb2 import KeyValue
from sidecar.records.codec import CorruptRecord

_FORMAT = 1


def encoded(sheet: Sheet, mark: int = 0) -> bytes:
    """The lines go in columns, in the order of their names, which compresses best."""
    lines = sorted(sheet)
    callers, models, owners, private = zip(*lines, strict=True)
    columns = pb.SheetColumns(
        callers=callers, models=models, owners=owners, private_callers=private
    )
    for column in zip(*map(sheet.__getitem__, lines), strict=True):
        columns.amounts.extend(column)
    packed = zlib.compress(columns.SerializeToString(), level=3)
    return pb.StoredSheet(format=_FORMAT, columns=packed, mark=mark).SerializeToString()


def decoded(entry: KeyValue) -> Sheet:
    """Raises `CorruptRecord`."""
    with reading(entry):
        read = pb.SheetColumns.FromString(zlib.decompress(_opened(entry).columns))
        lines = zip(read.callers, read.models, read.owners, read.private_callers, strict=True)
        amounts, count = list(read.amounts), len(read.models)
        amounts += [0] * (AMOUNTS * count - len(amounts))  # Columns at the end may be left out.
        columns = (amounts[place * count : (place + 1) * count] for place in range(AMOUNTS))
        return dict(zip(lines, zip(*columns, strict=True), strict=True))


def mark_of(entry: KeyValue) -> int:
    """Raises `CorruptRecord`. Keys that were copied into a new etcd have lower revisions there, and
    a mark from the old one would hide the batches to come."""
    with reading(entry):
        return min(_opened(entry).mark, entry.mod_revision)


@contextmanager
def reading(entry: KeyValue) -> Iterator[None]:
    try:
        yield
    except (DecodeError, ValueError, zlib.error) as error:
        key = entry.key.decode(errors="replace")
        raise CorruptRecord(f"etcd's key {key} cannot be read: {error}") from None


def _opened(entry: KeyValue) -> pb.StoredSheet:
    stored = pb.StoredSheet.FromString(entry.value)
    if stored.format != _FORMAT:
        raise ValueError(f"it has format {stored.format}, and this release reads {_FORMAT}")
    return stored
