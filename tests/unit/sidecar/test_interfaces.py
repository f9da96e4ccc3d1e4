"""Which failed requests are their callers' mistakes, given the configs of two revisions."""

import pytest
from google.protobuf import text_format
from tritonclient.grpc import service_pb2 as pb

from mesh.interface import Ruling, is_mistake, ruling
from mesh.spec import Recipe, RolloutLimits
from mesh.state import Part, Revision
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.interfaces import asked_by, interface_of

OLD = """max_batch_size: 4
input { name: "A" data_type: TYPE_FP32 dims: [2, -1] }
input { name: "TEXT" data_type: TYPE_STRING dims: [1] optional: true }
output { name: "OUT" }"""
A, TEXT = ("A", "FP32", (1, 2, 3), bytes(24)), ("TEXT", "BYTES", (1, 1), b"\2\0\0\0hi")


def interface(config, versions=(1,)):
    reply = text_format.Parse(f"config {{ {config} }}", pb.ModelConfigResponse())
    return interface_of(reply.config, versions, parts=())


def asked(*tensors, **more):
    inputs = [{"name": name, "datatype": kind, "shape": shape} for name, kind, shape, _ in tensors]
    message = pb.ModelInferRequest(
        inputs=inputs, raw_input_contents=[data for *_, data in tensors], **more
    )
    return asked_by(Call("ModelInfer", "m", message.SerializeToString()))


@pytest.mark.parametrize(
    ("request_", "mistake"),
    [
        pytest.param(asked(A), False, id="without the optional input"),
        pytest.param(asked(A, TEXT, model_version="1"), False, id="with it"),
        pytest.param(asked(TEXT), True, id="without the required one"),
        pytest.param(asked(A, A), True, id="an input twice"),
        pytest.param(asked(("A", "FP32", (5, 2, 1), bytes(40))), True, id="too large a batch"),
        pytest.param(asked(("A", "FP32", (2, 2, 1), bytes(16)), TEXT), True, id="uneven batches"),
        pytest.param(asked(("A", "FP32", (1, 3, 2), bytes(24))), True, id="a fixed dimension"),
        pytest.param(asked(("A", "FP32", (1, 2, -1), b"")), True, id="a negative one"),
        pytest.param(asked(A, (*TEXT[:3], b"\7\0\0\0hi")), True, id="a string cut short"),
        pytest.param(asked(A, model_version="latest"), True, id="a version that is no number"),
        pytest.param(asked(TEXT, parameters={"A": {"bool_param": 1}}), True, id="a parameter"),
    ],
)
def test_between_revisions_that_take_the_same(request_, mistake):
    assert is_mistake(request_, interface(OLD), interface(OLD)) is mistake


@pytest.mark.parametrize(
    "new",
    [
        pytest.param(interface(OLD.replace('"A"', '"B"')), id="renames an input"),
        pytest.param(interface(OLD.replace("FP32", "FP16")), id="changes a type"),
        pytest.param(interface(OLD.replace("optional: true", "")), id="requires another"),
        pytest.param(interface(OLD.replace('"OUT"', '"Y"')), id="renames an output"),
        pytest.param(interface(OLD, versions=(2,)), id="drops the version"),
        pytest.param(interface(OLD + "model_transaction_policy {decoupled: true}"), id="streams"),
    ],
)
def test_a_revision_is_blamed_for_what_the_old_one_takes_and_not_for_what_neither_does(new):
    ordinary = asked(A, outputs=[{"name": "OUT"}], model_version="1")
    assert not is_mistake(ordinary, new, interface(OLD))
    assert is_mistake(asked(("NOPE", *A[1:])), new, interface(OLD))


def test_typed_contents_must_fill_their_shape():
    for count, malformed in ((6, False), (5, True)):
        tensor = {"name": "A", "datatype": "FP32", "shape": A[2]}
        message = pb.ModelInferRequest(
            inputs=[{**tensor, "contents": {"fp32_contents": [0] * count}}]
        )
        assert asked_by(Call("ModelInfer", "m", message.SerializeToString())).malformed is malformed


def revision(revision_id, backend):
    part = Part("m", backend=backend, needs_format=backend)
    return Revision(revision_id, Recipe("/m"), revision_id, (part,))


@pytest.mark.parametrize(
    ("serving", "reached", "limits", "is_shadow", "expected"),
    [
        ("onnxruntime", "sklearn", RolloutLimits(5), False, Ruling.BY_CONFIG),
        ("sklearn", "onnxruntime", RolloutLimits(5), False, Ruling.BY_RETRIAL),
        ("sklearn", "xgboost", RolloutLimits(5), True, Ruling.BY_RETRIAL),
        ("sklearn", "xgboost", RolloutLimits(latency_s=1), False, Ruling.EXCUSED),
        ("sklearn", "xgboost", None, False, Ruling.EXCUSED),
        ("sklearn", None, RolloutLimits(5), False, Ruling.EXCUSED),
        ("model-settings", None, RolloutLimits(5), False, Ruling.COUNTS),
        ("model-settings", None, RolloutLimits(5), True, Ruling.EXCUSED),
    ],
)
def test_a_request_is_tried_again_only_where_no_config_can_judge_it(
    serving, reached, limits, is_shadow, expected
):
    old = revision("old", serving)
    new = revision("new", reached) if reached else old
    assert ruling(new, old, limits, is_shadow) is expected
