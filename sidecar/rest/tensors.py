"""A tensor's values, between JSON arrays and the raw form that Triton's messages carry.

Work is done in slices, between which the event loop's thread can take the interpreter's lock.
"""

import struct
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import orjson
from tritonclient.grpc import model_config_pb2

from sidecar.rest import documents
from sidecar.rest.errors import BadJson, HttpError

_SLICE = 8192
_LENGTH = struct.Struct("<I")
_LAYOUTS = {
    "BOOL": "?",
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    "FP32": "<f4",
    "FP64": "<f8",
}
_BINARY_ONLY = ("FP16", "BF16")
DATATYPES = (*_LAYOUTS, *_BINARY_ONLY, "BYTES")

# By numpy's kind: the types that JSON may give, what they are read as, and a word for them.
_READ_AS: dict[str, tuple[set[type], str, str]] = {
    "b": ({bool}, "?", "true or false"),
    "i": ({int}, "<i8", "64-bit integers"),
    "u": ({int}, "<u8", "64-bit integers that are not negative"),
    "f": ({int, float}, "<f8", "numbers"),
}


def described(config: Any, declared: Any, batch: int = -1) -> tuple[str, list[int]]:
    """The datatype and the shape of one of a config's inputs."""
    datatype = model_config_pb2.DataType.Name(declared.data_type).removeprefix("TYPE_")
    shape = [batch] * (config.max_batch_size > 0) + list(declared.dims)
    return datatype.replace("STRING", "BYTES"), shape


def item_bytes(datatype: str) -> int:
    return 2 if datatype in _BINARY_ONLY else np.dtype(_LAYOUTS[datatype]).itemsize


def string(value: bytes) -> bytes:
    return _LENGTH.pack(len(value)) + value


def from_json(name: str, datatype: str, count: int, data: object) -> bytes:
    if datatype in _BINARY_ONLY:
        raise HttpError(
            f"receiving {datatype} data via JSON is not supported. "
            f"Please use the binary data format for input {name}"
        )
    parts, found = [], 0
    for values in _flat_slices(data):
        parts.append(_pack(name, datatype, values))
        found += len(values)
    if found != count and datatype != "BYTES":  # Triton counts strings, and has its words for it.
        raise BadJson("Unable to parse 'data': Shape does not match true shape of 'data' field")
    return b"".join(parts)


def to_json(datatype: str, raw: bytes) -> bytes:
    """A flat array."""
    if datatype in _BINARY_ONLY:
        raise HttpError(
            f"sending {datatype} data via JSON is not supported. "
            "Please use the binary data format for output"
        )
    dump = documents.dump if datatype == "BYTES" else _dump_numbers
    return b"[%b]" % b",".join(dump(values)[1:-1] for values in _slices(datatype, raw))


def first_value(datatype: str, raw: bytes) -> Any:
    """None if there is none that JSON could hold."""
    return None if datatype in _BINARY_ONLY else next(_slices(datatype, raw), [None])[0]


def _dump_numbers(values: list[Any]) -> bytes:
    text = orjson.dumps(values)
    return documents.dump(values) if b"null" in text else text  # Its word for NaN and Infinity.


def _slices(datatype: str, raw: bytes) -> Iterator[list[Any]]:
    if datatype == "BYTES":
        strings = _strings(raw)
        return iter(lambda: list(islice(strings, _SLICE)), [])
    array = np.frombuffer(raw, _LAYOUTS[datatype])
    return (array[at : at + _SLICE].tolist() for at in range(0, len(array), _SLICE))


def _flat_slices(data: object) -> Iterator[list[Any]]:
    """Arrays may nest in any way: only the order of the values counts."""
    flat: list[Any] = []
    pending = [[data]]
    while pending:
        values = pending.pop()
        if len(values) > _SLICE:
            pending += [values[at : at + _SLICE] for at in reversed(range(0, len(values), _SLICE))]
        elif list in set(map(type, values)):
            pending += [item if type(item) is list else [item] for item in reversed(values)]
        else:
            flat += values
            if len(flat) >= _SLICE:
                yield flat
                flat = []
    yield flat


def _pack(name: str, datatype: str, values: list[Any]) -> bytes:
    types = set(map(type, values))
    if datatype == "BYTES":
        if types <= {str}:
            return b"".join(string(value.encode(errors="surrogateescape")) for value in values)
        raise BadJson(f"Unable to parse 'data': input '{name}' takes strings")
    layout = np.dtype(_LAYOUTS[datatype])
    allowed, widest, expected = _READ_AS[layout.kind]
    wrong = BadJson(f"Unable to parse 'data': input '{name}' takes {expected}")
    if not types <= allowed or (layout.kind == "u" and min(values, default=0) < 0):
        raise wrong
    try:
        wide = np.array(values, widest)
    except OverflowError:
        raise wrong from None
    with np.errstate(over="ignore"):  # As in Triton, narrow integers wrap and floats overflow.
        return wide.astype(layout).tobytes()


def _strings(raw: bytes) -> Iterator[str]:
    at = 0
    while at < len(raw):
        start = at + _LENGTH.size
        at = start + int.from_bytes(raw[at:start], "little")
        if at > len(raw):
            raise BadJson("the model returned a BYTES tensor that is cut short")
        yield raw[start:at].decode(errors="surrogateescape")
