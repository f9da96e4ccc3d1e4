"""Converts the frozen records of `mesh` to and from protobuf messages, matching fields by name."""

import dataclasses
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import cache
from types import UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from google.protobuf.message import DecodeError, Message

from mesh.fleet import Record, key_of
from mesh.state import Node
from sidecar.protocols.pb import records_pb2

FORMAT = 1
_CLASSES = {cls.__name__.lower(): cls for cls in get_args(Record)}  # By `Kind`, less any _.

T = TypeVar("T")
M = TypeVar("M", bound=Message)


class CorruptRecord(ValueError):
    """A record that is corrupt, or of a later format."""


def encode(record: Record, over: bytes = b"", written_at: float = 0.0) -> bytes:
    """Serializes a record, keeping any unknown fields of `over`, its stored bytes."""
    message = records_pb2.Record.FromString(over)
    message.format, message.written_at = FORMAT, written_at
    fill(getattr(message, key_of(record).kind), record)
    if isinstance(record, Node):
        # Without this, release 0.1.0 gives the node no model with `gpus` and asks it for no logs.
        message.node.upgraded = True
    return message.SerializeToString()


def decode(data: bytes) -> tuple[Record, bool]:
    """Returns the record, and whether it has fields that this release does not know."""
    try:
        message = records_pb2.Record.FromString(data)
    except DecodeError:
        raise CorruptRecord("it is corrupt") from None
    kind = message.WhichOneof("body")
    if message.format != FORMAT or kind is None:
        raise CorruptRecord(f"it has format {message.format}, and this release reads {FORMAT}")
    record = read(_CLASSES[kind.replace("_", "")], getattr(message, kind))
    message.DiscardUnknownFields()
    return record, message.ByteSize() != len(data)


def dated(unreadable: bytes, at: float) -> bytes:
    """Wraps bytes that cannot be decoded with a time. The result cannot be decoded either."""
    return records_pb2.Record(unreadable=unreadable, written_at=at).SerializeToString()


def undated(data: bytes) -> tuple[bytes, float]:
    """Reverses `dated`. Other bytes come back as they are, with the time 0."""
    with suppress(DecodeError):
        message = records_pb2.Record.FromString(data)
        if message.unreadable and not message.format:
            return message.unreadable, message.written_at
    return data, 0.0


def written_at(data: bytes) -> float:
    return records_pb2.Record.FromString(data).written_at


def read(cls: type[T], message: Message) -> T:
    try:
        record: T = _reader(cast(Any, cls))(message)
    except ValueError as error:
        raise CorruptRecord(str(error)) from None
    return record


def fill(message: M, record: Any) -> M:
    message.SetInParent()
    for name in record.__slots__:
        value = getattr(record, name)
        if value is None:
            message.ClearField(name)
        elif isinstance(value, tuple):
            _fill_repeated(getattr(message, name), value)
        elif isinstance(value, str | int | float):
            setattr(message, name, value)
        else:
            fill(getattr(message, name), value)
    return message


def _fill_repeated(field: Any, values: tuple[Any, ...]) -> None:
    if not values or not dataclasses.is_dataclass(values[0]):
        del field[:]
        field.extend(values)
        return
    # An element is the same one as before if its first field is.
    first = field[0].DESCRIPTOR.fields_by_number[1].name if field else ""
    before = {getattr(old, first): old.SerializeToString() for old in field}
    del field[:]
    for value in values:
        element = field.add()
        if before:
            element.MergeFromString(before.get(getattr(value, first), b""))
        fill(element, value)


@cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    if get_origin(hint) is tuple:
        element = _reader(get_args(hint)[0])
        return lambda values: tuple(map(element, values)) if values else ()
    if get_origin(hint) is dict:
        return lambda entries: dict(sorted(entries.items()))
    if hint is str:
        return sys.intern  # Node ids, digests and sources repeat across thousands of records.
    if hint in (int, float, bool) or issubclass(hint, Enum):
        return hint  # type: ignore[no-any-return]
    fields = []
    for name, field_hint in get_type_hints(hint).items():
        optional = isinstance(field_hint, UnionType)
        fields.append(
            (name, optional, _reader(get_args(field_hint)[0] if optional else field_hint))
        )
    return lambda message: hint(
        *[
            None if optional and not message.HasField(name) else convert(getattr(message, name))
            for name, optional, convert in fields
        ]
    )
