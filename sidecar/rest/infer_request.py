"""Turns the body of an inference request into a ModelInferRequest."""

import math
from dataclasses import dataclass, field
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from sidecar.calls import wire
from sidecar.rest import large_arrays, tensors
from sidecar.rest.documents import Document, checked, member, unsigned
from sidecar.rest.errors import BadJson, HttpError

_RAW_INPUT = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_MAX_RANK = 256
_SOURCES = (
    "Input must set only one of the following fields: 'data', 'binary_data_size' in "
    "'parameters', 'shared_memory_region' in 'parameters'. But "
)


@dataclass(slots=True)
class OutputFormats:
    """Which outputs the client wants as binary data. gRPC has no place for this."""

    default: bool = False
    named: dict[str, bool] = field(default_factory=dict)

    def binary(self, output: str) -> bool:
        return self.named.get(output, self.default)


def from_json(name: str, version: str, body: bytes, json_bytes: int) -> tuple[bytes, OutputFormats]:
    """The body is `json_bytes` of JSON, then the binary inputs in their order."""
    document, binary = large_arrays.parse(body, json_bytes), memoryview(body)[json_bytes:]
    message = pb.ModelInferRequest(
        model_name=name, model_version=version, id=member(document, "id", str, "")
    )
    parameters = member(document, "parameters", dict, {})
    formats = OutputFormats(member(parameters, "binary_data_output", bool, False))
    for key, value in parameters.items():
        if key != "binary_data_output":
            set_parameter(message, key, value)

    contents: list[bytes] = []
    for entry in member(document, "inputs", list):
        raw, binary = _add_input(message, entry, binary)
        if raw is not None:
            contents.append(wire.field(_RAW_INPUT, raw))
    if binary:
        raise HttpError(f"unexpected additional input data for model '{name}'")

    for entry in member(document, "outputs", list, []):
        _add_output(message, checked(entry, dict, "an output"), formats)
    return b"".join((message.SerializeToString(), *contents)), formats


def from_raw(config: Any, version: str, body: bytes) -> tuple[bytes, OutputFormats]:
    """The whole body is the model's only input, and its size decides the shape."""
    if len(config.input) != 1:
        raise HttpError(
            f"a body without JSON needs a model with one input; '{config.name}' has "
            f"{len(config.input)}"
        )
    [declared] = config.input
    datatype, shape = tensors.described(config, declared, batch=1)
    if shape.count(-1) > 1:
        raise HttpError(
            f"a body without JSON cannot give the shape of input '{declared.name}', "
            "which varies in more than one dimension"
        )
    if datatype == "BYTES":
        body, count = tensors.string(body), 1
    else:
        count = len(body) // tensors.item_bytes(datatype)
    if -1 in shape:
        shape[shape.index(-1)] = count // (-math.prod(shape) or 1)
    message = pb.ModelInferRequest(model_name=config.name, model_version=version)
    message.inputs.add(name=declared.name, datatype=datatype, shape=shape)
    return message.SerializeToString() + wire.field(_RAW_INPUT, body), OutputFormats(default=True)


def set_parameter(message: Any, key: str, value: object) -> None:
    _set(message.parameters, key, _reserved(key, value))


def _add_input(message: Any, entry: object, binary: memoryview) -> tuple[bytes | None, memoryview]:
    """Returns the input's raw contents, and what it leaves of the binary data."""
    entry = entry if isinstance(entry, dict) else {}
    parameters = member(entry, "parameters", dict, {})
    sources = ("data" in entry) + len(
        parameters.keys() & {"binary_data_size", "shared_memory_region"}
    )
    if sources != 1:
        raise HttpError(_SOURCES + ("set more than one" if sources else "no field is set"))
    name, datatype = member(entry, "name", str), member(entry, "datatype", str)
    shape = member(entry, "shape", list)
    if len(shape) > _MAX_RANK:
        raise HttpError(f"input '{name}' has more than {_MAX_RANK} dimensions")
    count = math.prod(unsigned(size, "shape") for size in shape)
    if datatype not in tensors.DATATYPES:
        raise HttpError(f"invalid datatype for input {name}")
    tensor = message.inputs.add(name=name, datatype=datatype, shape=shape)
    if "data" in entry:
        return tensors.from_json(name, datatype, count, entry["data"]), binary
    if "shared_memory_region" in parameters:
        _set_shared_memory(tensor, parameters)
        return None, binary
    size = unsigned(parameters["binary_data_size"], "binary_data_size")
    if size > len(binary):
        raise HttpError(
            f"unexpected size for input '{name}', expecting {size - len(binary)} additional "
            f"bytes for model '{message.model_name}'"
        )
    return bytes(binary[:size]), binary[size:]


def _add_output(message: Any, entry: Document, formats: OutputFormats) -> None:
    tensor = message.outputs.add(name=member(entry, "name", str))
    parameters = member(entry, "parameters", dict, {})
    # Triton applies `binary_data_output` only to outputs that the request does not name.
    formats.named[tensor.name] = member(parameters, "binary_data", bool, False)
    if classes := unsigned(parameters.get("classification", 0), "classification"):
        _set(tensor.parameters, "classification", classes)
    _set_shared_memory(tensor, parameters)


def _set_shared_memory(tensor: Any, parameters: Document) -> None:
    for key, value in parameters.items():
        if key.startswith("shared_memory_"):
            _set(tensor.parameters, key, value)


def _reserved(key: str, value: object) -> object:
    """Checks a parameter that Triton acts on, and gives it as gRPC carries it."""
    match key:
        case "sequence_id" if not isinstance(value, str):
            number = unsigned(value, key, bits=64)
            return number - 2**64 * (number >= 2**63)  # Triton reads the int64 as unsigned.
        case "sequence_start" | "sequence_end":
            return checked(value, bool, f"'{key}'")
        case "priority":
            return pb.InferParameter(uint64_param=unsigned(value, key, bits=64))
        case "timeout":
            return min(unsigned(value, key, bits=64), 2**63 - 1)
    return value


def _set(parameters: Any, key: str, value: object) -> None:
    parameter = parameters[key]
    match value:
        case bool():
            parameter.bool_param = value
        case int() if -(2**63) <= value < 2**63:
            parameter.int64_param = value
        case int() | float():
            try:
                parameter.double_param = float(value)
            except OverflowError:
                raise BadJson(f"Unable to parse '{key}': the number is too large") from None
        case str():
            parameter.string_param = value
        case pb.InferParameter():
            parameter.CopyFrom(value)
        case _:
            raise HttpError(
                f"parameter '{key}' has invalid type. "
                "It should be either 'int', 'bool', or 'string'."
            )
