"""What a fair queue and `usage` read from a request and its replies. Tokens are estimated where the
model does not report them, as no tokenizer may run on the request path."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as pb

from mesh.traffic.limits import SMALL_BYTES
from sidecar.protocols.calls import requests, wire
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.replies import Reply

_TOKEN_BYTES = 4
_LENGTH_BYTES = 4  # Before each string of a tensor.
_INPUTS, _SHAPE = 5, 3
_MOST_CHOICES = 1024
_WHOLE_NUMBERS = {"INT32": 4, "UINT32": 4, "INT64": 8, "UINT64": 8}


class Reported(NamedTuple):
    """What one reply has in the outputs of vLLM's backend. A count that it lacks is None."""

    input_tokens: int | None  # Each reply repeats it.
    output_tokens: int | None  # Those of this reply, in all of its choices.
    texts: list[bytes]  # One for each choice.


def number_in(head: Any, parameter: str) -> int:
    """The value of a request's whole-number parameter, or 0."""
    if head is None:
        return 0
    given = head.parameters[parameter]
    return int(given.int64_param or given.uint64_param)


def rows_in(payload: bytes, most: int) -> int:
    """The first dimension of a request's first input, from 1 to `most`."""
    with suppress(wire.Malformed, DecodeError, IndexError):
        for number, start, end in wire.delimited(payload, _INPUTS) if most > 1 else ():
            if number == _INPUTS:
                tensor = payload[start : min(end, start + SMALL_BYTES)]
                described = tensor[: wire.leading(tensor, _SHAPE)]
                shape = pb.ModelInferRequest.InferInputTensor.FromString(described).shape
                return min(max(int(shape[0]), 1), most)
    return 1


def input_tokens_in(call: Call) -> int:
    """A large request is not parsed, and counts whole."""
    size_bytes = sum(map(len, call.pieces))
    if size_bytes <= SMALL_BYTES:
        size_bytes = len(requests.prompt_of(call.payload)) or size_bytes
    return size_bytes // _TOKEN_BYTES


def output_tokens_in(reply: Reply) -> int:
    with suppress(DecodeError):
        _, counted, texts = reported_in(pb.ModelInferResponse.FromString(reply.tensors))
        size_bytes = sum(map(len, texts)) if texts else len(reply.tensors)
        return estimate(size_bytes) if counted is None else counted
    return 0


def estimate(size_bytes: int) -> int:
    return math.ceil(size_bytes / _TOKEN_BYTES)


def reported_in(response: Any) -> Reported:
    counts, texts = {}, []
    for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=False):
        if tensor.name == "text_output":
            texts = _strings(raw)
        elif tensor.name.endswith("put_tokens") and (size := _WHOLE_NUMBERS.get(tensor.datatype)):
            places = range(0, min(len(raw), size * _MOST_CHOICES), size)
            each = (int.from_bytes(raw[at : at + size], "little", signed=True) for at in places)
            counts[tensor.name] = max(sum(each), 0)
    return Reported(counts.get("num_input_tokens"), counts.get("num_output_tokens"), texts)


def _strings(raw: bytes) -> list[bytes]:
    found: list[bytes] = []
    end = 0
    while end < len(raw) and len(found) < _MOST_CHOICES:
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(raw[end:start], "little")
        found.append(raw[start:end])
    return found
