"""HTTP requests as anyone might write them, right and wrong."""

import gzip
import http.client
import json
import struct
import zlib
from contextlib import closing
from dataclasses import dataclass, field

from tests.e2e.differential.models import INTEGERS

JSON_LENGTH = "Inference-Header-Content-Length"
MIRROR = "/v2/models/mirror/infer"


@dataclass(frozen=True)
class Answer:
    status: int
    content_type: str | None
    encoding: str | None
    document: object
    binary: bytes


@dataclass(frozen=True)
class Exchange:
    path: str
    body: bytes | None = None
    headers: dict = field(default_factory=dict)

    def send(self, address):
        with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
            method = "GET" if self.body is None else "POST"
            connection.request(method, self.path, self.body, self.headers)
            reply = connection.getresponse()
            body, header = reply.read(), reply.getheader
        if header("Content-Encoding"):
            body = zlib.decompress(body, 15 if header("Content-Encoding") == "deflate" else 31)
        length = int(header(JSON_LENGTH, len(body)))
        content_type = header("Content-Type") if body else None
        text = body[:length].decode(errors="surrogateescape")
        if text.startswith("data: "):
            document = [json.loads(event[6:]) for event in text.split("\n\n")[:-1]]
        else:
            document = json.loads(text) if body else None
        return Answer(
            reply.status, content_type, header("Content-Encoding"), document, body[length:]
        )


def tensor(datatype, data, shape=None, **fields):
    shape = [1, len(data)] if shape is None else shape
    return {"name": datatype, "datatype": datatype, "shape": shape, "data": data, **fields}


def binary(datatype, shape, size):
    parameters = {"binary_data_size": size}
    return {"name": datatype, "datatype": datatype, "shape": shape, "parameters": parameters}


def output(name, **parameters):
    return {"name": name, "parameters": parameters}


def infer(*inputs, path=MIRROR, tail=None, headers=None, **fields):
    body = json.dumps({"inputs": inputs, **fields}).encode()
    lengths = {} if tail is None else {JSON_LENGTH: str(len(body))}
    return Exchange(path, body + (tail or b""), lengths | (headers or {}))


def scores(rows, version="", **fields):
    path = f"/v2/models/scores{version and '/versions/'}{version}/infer"
    return infer(tensor("FP32", rows, [len(rows), 3]), path=path, **fields)


def extremes(datatype):
    bits = int(datatype.partition("INT")[2])
    return [0, 2**bits - 1] if datatype[0] == "U" else [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1]


ONE = tensor("INT32", [1])
ROW = [0.1, 0.7, 0.2]
_BODY = infer(ONE).body
_HALVES = struct.pack("<2e", 1.5, -65504)

ANSWERED = {
    "live": Exchange("/v2/health/live"),
    "ready": Exchange("/v2/health/ready"),
    "model ready": Exchange("/v2/models/scores/ready"),
    "version ready": Exchange("/v2/models/scores/versions/1/ready"),
    "metadata": Exchange("/v2/models/mirror"),
    "metadata of a version": Exchange("/v2/models/scores/versions/1"),
    **{f"extremes of {kind}": infer(tensor(kind, extremes(kind))) for kind in INTEGERS},
    "INT64 past 2**53": infer(tensor("INT64", [2**53 + 1])),
    "INT8 past its range": infer(tensor("INT8", [300, -129])),
    "BOOL": infer(tensor("BOOL", [True, False])),
    "FP32": infer(tensor("FP32", [0.1, 1, -3.4e38, 1e-45])),
    "FP32 past its range": infer(tensor("FP32", [1e39, -1e39])),
    "FP64": infer(tensor("FP64", [0.1, 1, 2**70, 1e308])),
    "infinity": infer(tensor("FP64", [float("inf"), float("-inf")])),
    "BYTES": infer(tensor("BYTES", ["", "naïve ☃ 𝄞", 'a\0"\n'])),
    "BYTES that are not UTF-8": infer(binary("BYTES", [1, 1], 6), tail=b"\2\0\0\0\xff\xfe"),
    "nested": infer(tensor("INT32", [[1, 2], [3, 4]], [2, 2])),
    "nested unevenly": infer(tensor("INT32", [[1, [2]], 3, [4]], [2, 2])),
    "empty": infer(tensor("INT32", [], [0, 2]), tensor("BYTES", [], [2, 0])),
    "empty and binary": infer(
        binary("INT32", [0, 2], 0), tail=b"", outputs=[output("INT32", binary_data=True)]
    ),
    "id": infer(ONE, id="r-1"),
    "unknown fields": infer(ONE | {"colour": "red"}, colour="red"),
    "binary in": infer(binary("INT32", [1, 1], 4), tail=b"\7\0\0\0"),
    "binary out": infer(ONE, parameters={"binary_data_output": True}),
    "binary out but for one": infer(
        ONE,
        parameters={"binary_data_output": True},
        outputs=[output("INT32", binary_data=False), {"name": "SEEN"}],
    ),
    "binary and JSON mixed": infer(
        binary("FP16", [1, 2], 4),
        ONE,
        binary("UINT8", [1, 1], 1),
        tail=_HALVES + b"\7",
        outputs=[output("UINT8", binary_data=True), output("FP16", binary_data=True)],
    ),
    "BF16": infer(binary("BF16", [1, 2], 4), tail=_HALVES, parameters={"binary_data_output": True}),
    "no outputs named": infer(ONE, outputs=[]),
    "parameters": infer(ONE, parameters={"a": "☃", "b": -(2**63), "c": True, "d": 0.25}),
    "timeout": infer(ONE, parameters={"timeout": 10**7}),
    "priority": scores([ROW], parameters={"priority": 1}),
    "largest priority": scores([ROW], parameters={"priority": 2**64 - 1}),
    "batch": scores([ROW] * 4),
    "version": scores([ROW], "1"),
    "classes": scores([ROW, ROW[::-1]], outputs=[output("FP32", classification=2)]),
    "classes, binary": scores([ROW], outputs=[output("FP32", classification=9, binary_data=True)]),
    "no classes": scores([ROW], outputs=[output("FP32", classification=0)]),
    "gzip in": Exchange(MIRROR, gzip.compress(_BODY), {"Content-Encoding": "gzip"}),
    "deflate in": Exchange(MIRROR, zlib.compress(_BODY), {"Content-Encoding": "deflate"}),
    "identity in": infer(ONE, headers={"Content-Encoding": "identity"}),
    **{
        f"accepting {accepted}": infer(ONE, headers={"Accept-Encoding": accepted})
        for accepted in ("gzip", "deflate", "br", "deflate, gzip", "gzip;q=0.2, deflate;q=0.5")
    },
    "raw body": Exchange("/v2/models/scores/infer", struct.pack("<3f", *ROW), {JSON_LENGTH: "0"}),
}

REFUSED = {
    "unknown path": Exchange("/v3"),
    "GET for POST": Exchange(MIRROR),
    "POST for GET": Exchange("/v2/models/mirror/config", b""),
    "unknown model": infer(ONE, path="/v2/models/nope/infer"),
    "unknown model, ready": Exchange("/v2/models/nope/ready"),
    "unknown model, metadata": Exchange("/v2/models/nope"),
    "unknown model, config": Exchange("/v2/models/nope/config"),
    "unknown version": scores([ROW], "9"),
    "unknown version, ready": Exchange("/v2/models/scores/versions/9/ready"),
    "unknown version, metadata": Exchange("/v2/models/scores/versions/9"),
    "unknown version, stats": Exchange("/v2/models/scores/versions/9/stats"),
    "version not a number": scores([ROW], "x"),
    "unknown input": infer(ONE | {"name": "nope"}),
    "unknown output": infer(ONE, outputs=[{"name": "nope"}]),
    "input twice": infer(ONE, ONE),
    "wrong datatype": infer(ONE | {"datatype": "INT8"}),
    "wrong rank": infer(tensor("INT32", [1], [1])),
    "batch too large": scores([ROW] * 5),
    "wrong binary size": infer(binary("INT32", [1, 2], 4), tail=b"\0" * 4),
    "unknown region": infer(
        binary("INT32", [1, 1], 4)
        | {"parameters": {"shared_memory_region": "nope", "shared_memory_byte_size": 4}}
    ),
    **{
        f"the model says {code}": infer(ONE, parameters={"fail": code})
        for code in (
            *("UNKNOWN", "INTERNAL", "NOT_FOUND", "INVALID_ARG"),
            *("UNAVAILABLE", "UNSUPPORTED", "ALREADY_EXISTS", "CANCELLED"),
        )
    },
    "FP16 as JSON, in": infer(tensor("FP16", [1.5])),
    "FP16 as JSON, out": infer(binary("FP16", [1, 2], 4), tail=_HALVES),
    "BF16 as JSON, in": infer(tensor("BF16", [1.5])),
    "BF16 as JSON, out": infer(binary("BF16", [1, 2], 4), tail=_HALVES),
}

# What is wrong with these is found by the mesh or by Triton's gRPC port, in their own words.
MALFORMED = {
    "no body": Exchange(MIRROR, b""),
    "not JSON": Exchange(MIRROR, b"{"),
    "not an object": Exchange(MIRROR, b"[]"),
    "no inputs": Exchange(MIRROR, b"{}"),
    "input not an object": infer(1),
    **{f"no {key}": infer({k: v for k, v in ONE.items() if k != key}) for key in ONE},
    "id a number": infer(ONE, id=1),
    "unknown datatype": infer(ONE | {"datatype": "INT3"}),
    "negative dimension": infer(tensor("INT32", [1], [-1, 1])),
    "too few values": infer(tensor("INT32", [1], [1, 2])),
    "too many values": infer(tensor("INT32", [1, 2], [1, 1])),
    "too few strings": infer(tensor("BYTES", ["a"], [1, 2])),
    "fraction for an integer": infer(tensor("INT32", [1.5])),
    "boolean for an integer": infer(tensor("INT32", [True])),
    "number for a boolean": infer(tensor("BOOL", [1])),
    "string for a number": infer(tensor("FP32", ["1"])),
    "number for a string": infer(tensor("BYTES", [1])),
    "null for a number": infer(tensor("FP32", [None])),
    "negative for unsigned": infer(tensor("UINT8", [-1])),
    "past INT64": infer(tensor("INT64", [2**63])),
    "reserved parameter": infer(ONE, parameters={"triton_x": 1}),
    "list for a parameter": infer(ONE, parameters={"a": [1]}),
    "negative priority": infer(ONE, parameters={"priority": -1}),
    "string for a timeout": infer(ONE, parameters={"timeout": "1"}),
    "fraction for a sequence": infer(ONE, parameters={"sequence_id": 1.5}),
    "number for a flag": infer(ONE, parameters={"sequence_start": 1}),
    "string for classes": infer(ONE, outputs=[output("INT32", classification="1")]),
    "binary cut short": infer(binary("INT32", [1, 1], 4), tail=b"\0"),
    "binary left over": infer(binary("INT32", [1, 1], 4), tail=b"\0" * 5),
    "binary without its header": infer(binary("INT32", [1, 1], 4)),
    "header length past the body": infer(ONE, headers={JSON_LENGTH: "9999"}),
    "header length not a number": infer(ONE, headers={JSON_LENGTH: "x"}),
    "unknown encoding": infer(ONE, headers={"Content-Encoding": "br"}),
    "not gzip": infer(ONE, headers={"Content-Encoding": "gzip"}),
    "raw body for many inputs": Exchange(MIRROR, b"\0" * 4, {JSON_LENGTH: "0"}),
}
