"""gRPC messages that tritonclient never builds, and other clients do."""

import grpc
import pytest
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.e2e.differential.exchanges import extremes
from tests.e2e.differential.models import INTEGERS

TYPED = {
    "BOOL": ("bool", [True, False]),
    **{
        kind: (kind.lower() if "64" in kind else kind.lower().rstrip("0123456789"), extremes(kind))
        for kind in INTEGERS
    },
    "FP32": ("fp32", [0.1, float("inf")]),
    "FP64": ("fp64", [0.1, -1e308]),
    "BYTES": ("bytes", [b"", b"\xff\0"]),
}


def typed(datatype, field, values, shape=(1, 2), **fields):
    contents = {f"{field}_contents": values}
    tensor = {"name": datatype, "datatype": datatype, "shape": shape, "contents": contents}
    return pb.ModelInferRequest(model_name="mirror", inputs=[tensor], **fields)


def agreed(sides, request):
    triton, mesh = (_infer(side.grpc, request) for side in sides)
    assert mesh == triton
    return mesh


def _infer(address, request):
    with grpc.insecure_channel(address) as channel:
        try:
            return GRPCInferenceServiceStub(channel).ModelInfer(request, timeout=30)
        except grpc.RpcError as error:
            return error.code(), error.details()


@pytest.mark.parametrize("datatype", TYPED)
def test_typed_contents_are_answered(sides, datatype):
    assert agreed(sides, typed(datatype, *TYPED[datatype])).outputs[0].datatype == datatype


WRONG = {
    "too few values": typed("INT32", "int", [1]),
    "the field of another type": typed("INT32", "fp32", [1, 2]),
    "FP16": typed("FP16", "fp32", [1, 2]),
    "typed and raw": typed("INT32", "int", [1, 2], raw_input_contents=[bytes(8)]),
    "negative dimension": typed("INT32", "int", [1, 2], (-1, 2)),
    "version not a number": typed("INT32", "int", [1, 2], model_version="x"),
    "text for a flag": typed(
        "INT32", "int", [1, 2], parameters={"sequence_start": {"string_param": "yes"}}
    ),
    "no model": pb.ModelInferRequest(),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_message_fails_with_the_same_code_and_words(sides, name):
    code, _ = agreed(sides, WRONG[name])
    assert code is not grpc.StatusCode.OK
