"""JSON as Triton reads and writes it: NaN and Infinity are numbers, and strings are any bytes."""

import json
from typing import Any, TypeVar

from google.protobuf.message import Message

from sidecar.rest.errors import BadJson

T = TypeVar("T")
Document = dict[str, Any]

_ONE_GO_BYTES = 256 * 1024
_KINDS = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}

_plain = json.JSONDecoder()
# The parser keeps the interpreter's lock until it is done, so a thread alone would not free the
# event loop. With a Python function to call for each number, the lock changes hands.
_yielding = json.JSONDecoder(parse_int=lambda text: int(text), parse_float=lambda text: float(text))
_encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def parse(text: bytes | memoryview) -> Document:
    decoder = _plain if len(text) <= _ONE_GO_BYTES else _yielding
    try:
        document = decoder.decode(str(text, errors="surrogateescape"))
    except (ValueError, RecursionError) as error:
        raise BadJson(f"failed to parse the request JSON buffer: {error}") from None
    return checked(document, dict, "the request")


def dump(value: object) -> bytes:
    return _encoder.encode(value).encode(errors="surrogateescape")


def checked(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise BadJson(f"Unable to parse {what}: it must be {_KINDS[kind]}")
    return value


def member(document: Document, key: str, kind: type[T], default: T | None = None) -> T:
    if default is None and key not in document:
        raise BadJson(f"Unable to parse '{key}': it is missing")
    return checked(document.get(key, default), kind, f"'{key}'")


def unsigned(value: object, key: str, bits: int = 63) -> int:
    if type(value) is not int or not 0 <= value < 2**bits:
        raise BadJson(f"Unable to parse '{key}': it takes integers from 0 to {2**bits - 1}")
    return value


def of_message(message: Message) -> Document:
    """Unlike protobuf's own JSON, this keeps defaults and writes 64-bit integers as numbers."""
    document: Document = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            entry = field.message_type.fields_by_name["value"]
            document[field.name] = {str(key): _of_value(entry, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            document[field.name] = [_of_value(field, item) for item in value]
        else:
            document[field.name] = _of_value(field, value)
    return document


def _of_value(field: Any, value: Any) -> object:
    if field.message_type:
        return of_message(value)
    if field.enum_type and (known := field.enum_type.values_by_number.get(value)):
        return known.name
    return value
