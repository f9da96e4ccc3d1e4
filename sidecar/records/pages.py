"""Converts the pages of events and of audit records to and from etcd's keys and values."""

import hashlib
import math
from collections.abc import Iterable

from google.protobuf.message import DecodeError

from mesh.events.audit import AuditRecord
from mesh.events.audit_log import AuditLog, AuditPage
from mesh.events.log import EventLog
from mesh.events.retention import Page
from mesh.state import Event
from sidecar.protocols.pb import etcd_pb2, records_pb2
from sidecar.records import codec
from sidecar.records.keys import Keys


def encoded(keys: Keys, pages: Iterable[Page]) -> dict[bytes, bytes]:
    writes = {}
    for page in pages:
        events = [codec.fill(records_pb2.Event(), event) for event in page]
        value = records_pb2.EventPage(events=events).SerializeToString()
        name = f"{page[0].act}/{hashlib.sha256(value).hexdigest()[:16]}"
        writes[keys.events + name.encode()] = value
    return writes


def take(log: EventLog, entry: etcd_pb2.KeyValue) -> None:
    """Gives the log a page, or its deletion. One that cannot be read is left alone in etcd."""
    try:
        page = tuple(
            codec.read(Event, e) for e in records_pb2.EventPage.FromString(entry.value).events
        )
    except DecodeError:
        page = ()
    if page and all(math.isfinite(event.at) for event in page):
        log.put(entry.key, page)
    else:
        log.drop(entry.key)


def encoded_audit(keys: Keys, pages: Iterable[AuditPage]) -> dict[bytes, bytes]:
    writes = {}
    for page in pages:
        records = [codec.fill(records_pb2.AuditRecord(), record) for record in page]
        value = records_pb2.AuditPage(records=records).SerializeToString()
        writes[keys.audit + hashlib.sha256(value).hexdigest()[:16].encode()] = value
    return writes


def take_audit(log: AuditLog, entry: etcd_pb2.KeyValue) -> None:
    """Does for audit records what `take` does for events."""
    try:
        records = records_pb2.AuditPage.FromString(entry.value).records
        page = tuple(codec.read(AuditRecord, record) for record in records)
    except DecodeError:
        page = ()
    if page and all(math.isfinite(record.at) for record in page):
        log.put(entry.key, page, len(entry.key) + len(entry.value))
    else:
        log.drop(entry.key)
