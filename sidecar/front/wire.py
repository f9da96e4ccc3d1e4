"""Reads and sets top-level fields of a serialized protobuf message. Tensors are skipped over."""

from collections.abc import Iterator

NAME = 1  # The model's name, in every request and reply that has one.
VERSION = 2

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_FIELDS = 100_000  # Far more than any real request; walking more would stall the loop.


class Malformed(ValueError):
    pass


def delimited(message: bytes) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each string, bytes or message field."""
    at, size = 0, len(message)
    for _ in range(_MAX_FIELDS):
        if at == size:
            return
        tag, at = _varint(message, at)
        number, kind = tag >> 3, tag & 7
        if kind == _DELIMITED:
            length, start = _varint(message, at)
            at = start + length
        elif kind == _VARINT:
            _, at = _varint(message, at)
        elif kind in (_FIXED64, _FIXED32):
            at += 8 if kind == _FIXED64 else 4
        else:
            raise Malformed(f"field {number} has wire type {kind}")
        if not 0 < number < 2**29:
            raise Malformed(f"{number} is not a field number")
        if at > size:
            raise Malformed(f"field {number} is cut short")
        if kind == _DELIMITED:
            yield number, start, at
    raise Malformed(f"it has more than {_MAX_FIELDS} fields")


def text(message: bytes, wanted: int) -> str:
    """A string field. As in protobuf's own parser, the last occurrence wins."""
    found = b""
    for number, start, end in delimited(message):
        if number == wanted:
            found = message[start:end]
    try:
        return found.decode()
    except UnicodeDecodeError:
        raise Malformed(f"field {wanted} is not UTF-8") from None


def field(number: int, value: bytes) -> bytes:
    """One encoded field. Appended to a message, it overrides an earlier one."""
    return _encode(number << 3 | _DELIMITED) + _encode(len(value)) + value


def renamed(message: bytes, old: str, new: str) -> bytes:
    """A reply from Triton, under another model name."""
    head = field(NAME, old.encode())
    if message.startswith(head):
        return b"".join((field(NAME, new.encode()), memoryview(message)[len(head) :]))
    return message + field(NAME, new.encode())


def _varint(message: bytes, at: int) -> tuple[int, int]:
    try:
        value = message[at]
        if value < 0x80:
            return value, at + 1
        value &= 0x7F
        for step in range(1, 10):
            byte = message[at + step]
            value |= (byte & 0x7F) << 7 * step
            if byte < 0x80:
                return value, at + step + 1
    except IndexError:
        raise Malformed("it ends in the middle of a field") from None
    raise Malformed("a number is longer than ten bytes")


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
