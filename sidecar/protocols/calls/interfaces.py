"""Reads Triton's messages into what `mesh.interface` compares: a request, and a model's config."""

import math
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc import model_config_pb2 as config_pb
from tritonclient.grpc import service_pb2 as pb

from mesh.interface import ANY_SIZE, Asked, Interface, Listing, Tensor, needs_sequence
from mesh.state import Part
from sidecar.protocols.calls import passed_http, requests, wire
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.requests import RAW_INPUTS
from sidecar.protocols.pb.peer_pb2 import HttpRequest

_MOST_FIELDS = 4096  # Far more tensors and parameters than any model takes.
_PARSED_BYTES = 4 * 2**20  # Parsing more typed contents would hold up other callers.
_WALKED_STRINGS = 4096
_ELEMENT_BYTES = {"BOOL": 1, "BF16": 2} | {
    f"{kind}{bits}": bits // 8 for kind in ("INT", "UINT", "FP") for bits in (8, 16, 32, 64)
}
# The field of an input's `contents` for each datatype.
_CONTENTS = {
    datatype: f"{field}_contents"
    for field, datatypes in {
        "bool": "BOOL",
        "int": "INT8 INT16 INT32",
        "int64": "INT64",
        "uint": "UINT8 UINT16 UINT32",
        "uint64": "UINT64",
        "fp32": "FP32",
        "fp64": "FP64",
        "bytes": "BYTES",
    }.items()
    for datatype in datatypes.split()
}
# The parameters that Triton acts on, and the types that it takes for each.
_PARAMETER_TYPES = {
    "sequence_id": ("int64_param", "string_param"),
    "sequence_start": ("bool_param",),
    "sequence_end": ("bool_param",),
    "priority": ("int64_param", "uint64_param"),
    "timeout": ("int64_param",),
    requests.EMPTY_FINAL: ("bool_param",),
}
_MALFORMED = Asked(malformed=True)


def interface_of(config: Any, versions: tuple[int, ...], parts: Sequence[Part]) -> Interface:
    """`config` is a ModelConfig message, as Triton has loaded it."""
    return Interface(
        {each.name: Tensor(each.name, _datatype(each), tuple(each.dims)) for each in config.input},
        frozenset(each.name for each in config.output),
        optional=frozenset(each.name for each in config.input if each.optional),
        unbatched=frozenset(each.name for each in config.input if each.is_shape_tensor),
        max_batch=config.max_batch_size,
        versions=versions,
        needs_sequence=needs_sequence(parts),
        decoupled=config.model_transaction_policy.decoupled,
    )


def listing_of(config: config_pb.ModelConfig) -> Listing:
    batch = [ANY_SIZE] if config.max_batch_size else []

    def described(tensor: Any) -> str:
        optional = ", optional" if getattr(tensor, "optional", False) else ""
        return f"{_datatype(tensor)} {[*batch, *tensor.dims]}{optional}"

    return Listing(
        *({t.name: described(t) for t in each} for each in (config.input, config.output))
    )


def asked_by(call: Call) -> Asked | None:
    """Returns what the request asks of its model, or None if it is too large to look into."""
    # The raw tensors of a request that flowed through are not in its payload.
    whole, has_data = call.payload, call.tensors is None
    try:
        if call.method == passed_http.INFER:
            whole, has_data = HttpRequest.FromString(whole).outline, False
            if not whole:  # It could not be translated.
                return _MALFORMED
        payload, fields = memoryview(whole), wire.delimited(whole, RAW_INPUTS)
        if len(fields) > _MOST_FIELDS:
            return _MALFORMED
        parts = [(n, payload[start:end]) for n, start, end in fields if n != RAW_INPUTS]
        if sum(len(value) for _, value in parts) > _PARSED_BYTES:
            return None
        encoded = b"".join(wire.field(number, bytes(value)) for number, value in parts)
        message = pb.ModelInferRequest.FromString(encoded)
    except (wire.Malformed, DecodeError):
        return _MALFORMED
    raw = [payload[start:end] for number, start, end in fields if number == RAW_INPUTS]
    if any(len(each.shape) > _MOST_FIELDS for each in message.inputs):
        return _MALFORMED
    inputs = tuple(Tensor(each.name, each.datatype, tuple(each.shape)) for each in message.inputs)
    version = requests.version_in(message.model_version)
    sound = (
        (version is not None or not message.model_version)
        and len({each.name for each in inputs}) == len(inputs)
        and all(_is_allowed(name, value) for name, value in message.parameters.items())
        and (not has_data or _has_its_data(message.inputs, raw))
    )
    if not sound:
        return _MALFORMED
    return Asked(
        inputs,
        tuple(each.name for each in message.outputs),
        tuple(sorted(message.parameters)),
        version,
        streamed=call.method == "ModelStreamInfer",
        queue_timeout_s=message.parameters["timeout"].int64_param / 1e6,
        in_sequence=requests.step_in(message) is not None,
    )


def _datatype(tensor: Any) -> str:
    name: str = config_pb.DataType.Name(tensor.data_type).removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def _is_allowed(name: str, value: Any) -> bool:
    kind = value.WhichOneof("parameter_choice")
    if name in _PARAMETER_TYPES:
        return kind in _PARAMETER_TYPES[name] and not (name == "priority" and value.int64_param < 0)
    return kind is not None and not name.startswith("triton_")


def _has_its_data(inputs: Any, raw: list[memoryview]) -> bool:
    if raw and (len(raw) < len(inputs) or any(each.HasField("contents") for each in inputs)):
        return False
    for place, tensor in enumerate(inputs):
        if min(tensor.shape, default=0) < 0:
            return False
        count, datatype = math.prod(tensor.shape), tensor.datatype
        if not raw:
            whole = datatype in _CONTENTS
            whole = whole and len(getattr(tensor.contents, _CONTENTS[datatype])) == count
        elif datatype == "BYTES":
            whole = _holds_strings(raw[place], count)
        else:
            whole = len(raw[place]) == count * _ELEMENT_BYTES.get(datatype, 0)
        if not whole:
            return False
    return True


def _holds_strings(data: memoryview, count: int) -> bool:
    """Each string follows its length in four bytes. Only the first of very many are checked."""
    at = 0
    for _ in range(min(count, _WALKED_STRINGS)):
        at += 4 + int.from_bytes(data[at : at + 4], "little")
        if at > len(data):
            return False
    return at == len(data) or count > _WALKED_STRINGS
