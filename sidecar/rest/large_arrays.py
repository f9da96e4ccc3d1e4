"""Parses an inference request whose bulk is arrays of numbers, with orjson, a slice at a time.

orjson is several times quicker than the standard parser, but keeps the interpreter's lock until it
is done, and refuses some of what Triton takes, such as NaN. So it is given only those arrays, in
slices, and if it refuses one, the standard parser reads the whole body.
"""

import re
import secrets
from collections.abc import Iterator
from typing import Any

import orjson

from sidecar.rest import documents
from sidecar.rest.documents import Document
from sidecar.rest.errors import BadJson

_SLICE_BYTES = 64 * 1024
_LEAST_BYTES = 512
# A quote inside a string is escaped, so this bracket is outside any.
_DATA = re.compile(rb'"data"\s*:\s*\[')


def parse(body: bytes, size_bytes: int) -> Document:
    """An input's `data` has its values in their order, though perhaps not in their nesting."""
    mark, at = secrets.token_hex(8), 0
    outline: list[bytes] = []
    arrays: list[list[Any]] = []
    try:
        for start, end in _numeric_arrays(body, size_bytes):
            outline += body[at:start], b'["%b",%d]' % (mark.encode(), len(arrays))
            arrays.append(list(_slices(body, start, end)))
            at = end
        document = documents.parse(b"".join((*outline, body[at:size_bytes]))) if arrays else None
    except (ValueError, BadJson):
        document = None
    if document is None:
        return documents.parse(memoryview(body)[:size_bytes])
    inputs = document.get("inputs")
    for entry in inputs if isinstance(inputs, list) else ():
        match entry:
            case {"data": [marked, number]} if marked == mark:
                entry["data"] = arrays[number]
    return document


def _numeric_arrays(body: bytes, size_bytes: int) -> Iterator[tuple[int, int]]:
    at = 0
    while match := _DATA.search(body, at, size_bytes):
        start = match.end() - 1
        at = body.find(b'"', start, size_bytes)
        at = size_bytes if at < 0 else at
        if (brace := body.find(b"}", start, at)) >= 0:
            at = brace
        end = body.rfind(b"]", start, at) + 1
        if end - start >= _LEAST_BYTES and body.count(b"[", start, end) == body.count(
            b"]", start, end
        ):
            yield start, end


def _slices(body: bytes, start: int, end: int) -> Iterator[Any]:
    """Cut at commas. Each is closed with as many brackets as are open, and the next reopened."""
    depth = 0
    while start < end:
        cut = body.find(b",", start + _SLICE_BYTES, end)
        cut = end if cut < 0 else cut
        text, opened = body[start:cut].strip(b" \t\r\n"), depth
        depth += text.count(b"[") - text.count(b"]")
        if text[:1] in b"]" or text.endswith(b"[") or (cut < end and depth < 1):
            raise ValueError("a comma is out of place")
        yield orjson.loads(b"[" * opened + text + b"]" * depth)
        start = cut + 1
