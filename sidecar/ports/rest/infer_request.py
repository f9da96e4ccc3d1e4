"""Turns the body of an inference request into a ModelInferRequest."""

import math
from dataclasses import dataclass, field
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from sidecar.ports.rest import documents, limits, messages, tensors
from sidecar.ports.rest.documents import Document, member, members_of, unsigned
from sidecar.ports.rest.errors import BadJson, HttpError
from sidecar.ports.rest.messages import Expect
from sidecar.ports.rest.reader import LazyArray
from sidecar.ports.rest.tensors import Contents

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


def from_json(
    name: str, version: str, body: bytes, json_bytes: int, expect: Expect
) -> tuple[bytes, OutputFormats]:
    """The body is `json_bytes` of JSON, then the binary inputs in their order."""
    document = documents.parse(body, json_bytes, lambda key: key == "data")
    message = pb.ModelInferRequest(
        model_name=name, model_version=version, id=member(document, "id", str, "")
    )
    formats = OutputFormats()
    if "parameters" in document:
        _set_parameters(message, document["parameters"], formats)

    contents: list[Contents] = []
    binary = memoryview(body)[json_bytes:]
    for entry in _entries(document, "inputs"):
        raw, binary = _add_input(message, members_of(entry), binary)
        if raw is not None:
            contents.append(raw)
    if binary:
        raise HttpError(f"unexpected additional input data for model '{name}'")

    for entry in _entries(document, "outputs", []):
        _add_output(message, members_of(entry), formats)
    return messages.joined(messages.pieces(message, contents, expect)), formats


def from_raw(config: Any, version: str, body: bytes, expect: Expect) -> tuple[bytes, OutputFormats]:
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
        raw, count = tensors.string(body), 1
    else:
        raw, count = Contents.of(body), len(body) // tensors.item_bytes(datatype)
    if -1 in shape:
        shape[shape.index(-1)] = count // (-math.prod(shape) or 1)
    message = pb.ModelInferRequest(model_name=config.name, model_version=version)
    message.inputs.add(name=declared.name, datatype=datatype, shape=shape)
    return messages.joined(messages.pieces(message, [raw], expect)), OutputFormats(default=True)


def _entries(document: Document, key: str, default: list[Any] | None = None) -> list[Any]:
    if len(entries := member(document, key, list, default)) > limits.ENTRIES:
        raise limits.exceeded(key, limits.ENTRIES)
    return entries


def _set_parameters(message: Any, parameters: object, formats: OutputFormats) -> None:
    if not isinstance(parameters, dict):
        raise BadJson("failed to get request params.: attempt to get members for non-object")
    messages.check_parameters(parameters.values())
    for key, value in parameters.items():
        if key == "binary_data_output":
            formats.default = documents.checked(value, bool, key)
        else:
            messages.set_parameter(message, key, value)


def _add_input(
    message: Any, entry: Document, binary: memoryview
) -> tuple[Contents | None, memoryview]:
    """Returns the input's raw contents, and what it leaves of the binary data."""
    parameters = members_of(entry.get("parameters"))
    sources = ["data"] if "data" in entry else []
    if parameters:
        sources += (k for k in ("binary_data_size", "shared_memory_region") if k in parameters)
    if len(sources) != 1:
        named = " ".join(f"'{source}'" for source in sources)
        raise HttpError(_SOURCES + (f"set {named}" if sources else "no field is set"))
    name, datatype = member(entry, "name", str), member(entry, "datatype", str)
    shape = member(entry, "shape", list)
    if len(shape) > limits.RANK:
        raise limits.exceeded(f"dimensions in input '{name}'", limits.RANK)
    count = math.prod(unsigned(size, "shape") for size in shape)
    if datatype not in tensors.DATATYPES:
        raise HttpError(f"invalid datatype for input {name}")
    tensor = message.inputs.add(name=name, datatype=datatype, shape=shape)
    if isinstance(content_type := parameters.get("content_type"), str):
        # Triton ignores it. Another server decodes the tensor by it, as into strings.
        messages.set_value(tensor.parameters, "content_type", content_type)
    if "data" in entry:
        return _data_of(entry, name, datatype, count), binary
    if "shared_memory_region" in parameters:
        _set_shared_memory(tensor, parameters)
        return None, binary
    size = unsigned(parameters["binary_data_size"], "binary_data_size")
    if size > len(binary):
        raise HttpError(
            f"unexpected size for input '{name}', expecting {size - len(binary)} additional "
            f"bytes for model '{message.model_name}'"
        )
    return Contents.of(binary[:size]), binary[size:]


def _data_of(entry: Document, name: str, datatype: str, count: int) -> Contents:
    if count == 0:  # Triton does not look at it, and Go writes an empty slice as null.
        return Contents.of()
    if not isinstance(data := entry["data"], list | LazyArray):
        raise documents.wrong_kind("array", "Unable to parse 'data'")
    return tensors.from_json(name, datatype, count, data)


def _add_output(message: Any, entry: Document, formats: OutputFormats) -> None:
    tensor = message.outputs.add(name=member(entry, "name", str))
    parameters = members_of(entry.get("parameters"))
    classes = parameters.get("classification", 0)
    if type(classes) is not int or not 0 <= classes < 2**63:
        raise documents.wrong_kind("unsigned-integer", "Unable to set 'classification'")
    if classes:
        messages.set_value(tensor.parameters, "classification", classes)
    # Triton applies `binary_data_output` only to outputs that the request does not name. Of an
    # output that is named twice, the first entry counts.
    formats.named.setdefault(tensor.name, member(parameters, "binary_data", bool, False))
    _set_shared_memory(tensor, parameters)


def _set_shared_memory(tensor: Any, parameters: Document) -> None:
    """Without a region, Triton's HTTP port ignores the size and the offset."""
    if "shared_memory_region" in parameters:
        region = member(parameters, "shared_memory_region", str)
        messages.set_value(tensor.parameters, "shared_memory_region", region)
        for key in ("shared_memory_offset", "shared_memory_byte_size"):
            messages.set_value(tensor.parameters, key, unsigned(parameters.get(key, 0), key))
