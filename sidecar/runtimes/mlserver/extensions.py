"""Triton's extensions that MLServer lacks. Two are answered here, and one is refused."""

from contextlib import suppress

import orjson
from google.protobuf.message import DecodeError
from grpc import StatusCode
from tritonclient.grpc import model_config_pb2 as config_pb
from tritonclient.grpc import service_pb2 as pb

from sidecar.protocols.calls import wire
from sidecar.protocols.calls.errors import CallError
from sidecar.runtimes.mlserver.checks import Counts

_CLASSES = "classification"
_OUTPUTS = pb.ModelInferRequest.OUTPUTS_FIELD_NUMBER
_PARSED_BYTES = 4 * 2**20  # Parsing more JSON would hold up other callers.


def config_of(metadata_reply: bytes, backend: str) -> bytes:
    metadata = pb.ModelMetadataResponse.FromString(metadata_reply)
    config = config_pb.ModelConfig(platform=metadata.platform, backend=backend)
    for tensors, declared in ((config.input, metadata.inputs), (config.output, metadata.outputs)):
        for tensor in declared:
            kind = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
            tensors.add(name=tensor.name, data_type=f"TYPE_{kind}", dims=tensor.shape)
    return bytes(pb.ModelConfigResponse(config=config).SerializeToString())


def statistics_of(counts: Counts, name: str, version: str) -> bytes:
    entry = pb.ModelStatistics(
        name=name,
        version=version,
        last_inference=round(counts.last_at * 1000),
        inference_count=counts.answered,
        execution_count=counts.answered,
        inference_stats={
            "success": {"count": counts.answered, "ns": counts.answered_ns},
            "fail": {"count": counts.failed, "ns": counts.failed_ns},
            "compute_infer": {"count": counts.answered, "ns": counts.answered_ns},
        },
    )
    return bytes(pb.ModelStatisticsResponse(model_stats=[entry]).SerializeToString())


def check_message(payload: bytes) -> None:
    """Refuses a request for classes. MLServer would return the plain tensor in their place."""
    if _CLASSES.encode() in payload:
        with suppress(wire.Malformed, DecodeError):  # MLServer has its own words for those.
            read = pb.ModelInferRequest.InferRequestedOutputTensor.FromString
            outputs = [read(payload[a:b]) for n, a, b in wire.delimited(payload) if n == _OUTPUTS]
            if any(output.parameters[_CLASSES].int64_param for output in outputs):
                raise _no_classes()


def check_json(body: bytes) -> None:
    """Does the same for the body of an HTTP request."""
    if len(body) <= _PARSED_BYTES and _CLASSES.encode() in body:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            outputs = orjson.loads(body)["outputs"]
            if any((output.get("parameters") or {}).get(_CLASSES) for output in outputs):
                raise _no_classes()


def _no_classes() -> CallError:
    details = f"{_CLASSES} is refused: MLServer runs this model, and lacks that extension."
    return CallError(StatusCode.UNIMPLEMENTED, f"{details} Ask for the scores, and rank them.")
