"""Converts the pages of the event log to and from etcd's keys and values."""

import hashlib
import math
from collections.abc import Iterable

from google.protobuf.message import DecodeError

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
