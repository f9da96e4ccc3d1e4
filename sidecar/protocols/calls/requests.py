"""What the mesh reads from an inference request, short of its tensors."""

from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError
from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh.traffic.limits import SMALL_BYTES
from mesh.traffic.request import Head
from mesh.traffic.sequences import Step
from sidecar.protocols.calls import passed_http, wire
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.envelope import Metadata
from sidecar.protocols.calls.errors import CallError

ID = 3
PARAMETERS = 4
RAW_INPUTS = 7
EMPTY_FINAL = "triton_enable_empty_final_response"
TEXT_INPUT = "text_input"
_PARSED_BYTES = 4 * 2**20  # A larger request would take too long to parse.
INFERENCE = ("ModelInfer", "ModelStreamInfer", passed_http.INFER)
# How clients written for ModelMesh name the model.
_NAMING_HEADERS = ("mm-vmodel-id", "mm-vmodel-id-bin", "mm-model-id", "mm-model-id-bin")
_read_name = pb.SystemSharedMemoryStatusRequest.FromString  # Its only field is a name.


def model_in(payload: bytes) -> str:
    """The model's name in a request. The tensors of a large one are skipped over."""
    try:
        if len(payload) > SMALL_BYTES:
            return wire.text(payload, wire.NAME)
        model: str = _read_name(payload).name  # protobuf's parser is quicker, but copies tensors.
        return model
    except (wire.Malformed, DecodeError) as error:
        raise malformed(error) from None


def model_in_headers(metadata: Metadata) -> str:
    headers = dict(metadata)
    named = next((headers[key] for key in _NAMING_HEADERS if key in headers), "")
    return named.decode(errors="replace") if isinstance(named, bytes) else named


def head(payload: bytes) -> Any:
    """Parse only the request's model name, version, id and parameters."""
    try:
        fields = [(n, payload[a:b]) for n, a, b in wire.delimited(payload, PARAMETERS)]
        return pb.ModelInferRequest.FromString(b"".join(wire.field(*each) for each in fields))
    except (wire.Malformed, DecodeError) as error:
        raise malformed(error) from None


def as_unary(payload: bytes) -> bytes:
    """Returns a stream's request without `EMPTY_FINAL`, which a model could take for its own."""
    named = wire.name_field(EMPTY_FINAL)  # A map's entry begins with its key.
    return b"".join(
        piece
        for number, start, end in wire.delimited(payload)
        if not (number == PARAMETERS and payload.startswith(named, start))
        for piece in (wire.prefix(number, end - start), memoryview(payload)[start:end])
    )


def parse(message_type: Any, payload: bytes) -> Any:
    try:
        return message_type.FromString(payload)
    except DecodeError as error:
        raise malformed(error) from None


def step_of(call: Call) -> Step | None:
    return step_in(head(call.payload)) if call.method in INFERENCE else None


def step_in(message: Any) -> Step | None:
    parameters = message.parameters
    named = parameters["sequence_id"]
    if not (sequence := named.int64_param or named.string_param):
        return None
    return Step(
        sequence, parameters["sequence_start"].bool_param, parameters["sequence_end"].bool_param
    )


def prompt_of(payload: bytes) -> bytes:
    """The first string of `text_input`, or nothing."""
    with suppress(DecodeError, IndexError):
        message = pb.ModelInferRequest.FromString(payload if len(payload) <= _PARSED_BYTES else b"")
        for place, tensor in enumerate(message.inputs):
            if tensor.name == TEXT_INPUT:
                raw = message.raw_input_contents
                return bytes(raw[place][4:] if raw else tensor.contents.bytes_contents[0])
    return b""


def is_stop(payload: bytes) -> bool:
    """Whether it is TensorRT-LLM's request to end the generation that has its id."""
    with suppress(DecodeError):
        message = pb.ModelInferRequest.FromString(payload if len(payload) <= _PARSED_BYTES else b"")
        return any(tensor.name == "stop" for tensor in message.inputs)
    return False


def version_in(text: str) -> int | None:
    """Returns None if the version is empty or not a number. Triton then gives its own answer."""
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 20 else None


def read_inference(payload: bytes) -> Head:
    message = head(payload)
    return Head(version_in(message.model_version), step_in(message))


def read_query(payload: bytes) -> Head:
    """Read the head of a call that asks about a model. All of these begin with a name and a
    version."""
    return Head(version_in(parse(pb.ModelReadyRequest, payload).version))


READERS = dict.fromkeys(INFERENCE, read_inference) | dict.fromkeys(
    ("ModelConfig", "ModelMetadata", "ModelReady", "ModelStatistics", passed_http.METADATA),
    read_query,
)


def malformed(cause: Exception) -> CallError:
    return CallError(StatusCode.INVALID_ARGUMENT, f"malformed request: {cause}")
