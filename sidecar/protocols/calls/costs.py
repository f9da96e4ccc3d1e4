"""What a fair queue reads from a request and its replies. Tokens are estimated where the model does
not report them, as no tokenizer may run on the request path."""

import math
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as pb

from mesh.traffic.limits import SMALL_BYTES
from sidecar.protocols.calls import requests, wire
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.replies import Reply

_TOKEN_BYTES = 4
_LENGTH_BYTES = 4  # Before each string of a tensor.
_INPUTS, _SHAPE = 5, 3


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
        response = pb.ModelInferResponse.FromString(reply.tensors)
        names = (tensor.name for tensor in response.outputs)
        raw = dict(zip(names, response.raw_output_contents, strict=False))
        if counted := raw.get("num_output_tokens"):
            return int.from_bytes(counted[:4], "little")
        text_bytes = len(raw.get("text_output", reply.tensors)) - _LENGTH_BYTES
        return max(math.ceil(text_bytes / _TOKEN_BYTES), 0)
    return 0
