"""Which failures count against a canary: its own do, and its callers' mistakes do not."""

import json
import urllib.error
import urllib.request
from contextlib import suppress

import grpc
import pytest
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import InferenceServerException

from mesh.spec import Recipe, RolloutLimits, Spec
from tests.support import language_models
from triton_mesh.commands.local.process import HOST, free_port

TARGET, SERVING = ({"triton-mesh-revision": role} for role in ("target", "serving"))
LIMITS = RolloutLimits(error_percent=5, min_requests=20)


@pytest.fixture(scope="module")
def mesh(launch_shared):
    mesh = launch_shared(1)
    mesh.rest = f"{HOST}:{free_port()}"
    mesh.add(f"--rest-listen={mesh.rest}")
    return mesh


@pytest.fixture(scope="module")
def stub(mesh):
    with grpc.insecure_channel(mesh.nodes[0].address) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def hold_canary(mesh, model, limits=LIMITS):
    mesh.apply(model.spec("v2", canary_percent=50, limits=limits))
    mesh.await_status(model.name, lambda report: report.canary_held)


def request(model, name="IN", datatype="INT64", shape=(1,), size_bytes=8, **more):
    tensor = {"name": name, "datatype": datatype, "shape": shape}
    raw = [bytes(size_bytes)]
    return pb.ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=raw, **more)


def refuse(stub, message, times=1, **options):
    for _ in range(times):
        with pytest.raises(grpc.RpcError):
            stub.ModelInfer(message, metadata=TARGET.items(), **options)


def post(mesh, path, body):
    """To the canary. Returns the status."""
    sent = urllib.request.Request(f"http://{mesh.rest}{path}", json.dumps(body).encode(), TARGET)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sent) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def verdict(mesh, name):
    return mesh.await_status(
        name, lambda report: report.failure and report.failure.rolled_back, timeout_s=15
    ).reason


@pytest.mark.side_by_side
def test_a_canary_that_fails_everything_is_not_excused_by_two_old_requests(mesh):
    model = mesh.controlled("hopeless")
    mesh.deploy(model.spec())
    model.write("v2", fails_in_ten=10)
    hold_canary(mesh, model)
    mesh.ask("hopeless", headers=SERVING)
    with pytest.raises(InferenceServerException):
        mesh.ask("hopeless", headers=SERVING, parameters={"raise": "by chance"})
    for _ in range(20):
        with suppress(InferenceServerException):
            mesh.ask("hopeless", headers=TARGET)
    assert "100% of its 20 requests failed" in verdict(mesh, "hopeless")


@pytest.mark.side_by_side
def test_a_good_canary_stays_through_its_callers_mistakes(mesh, stub):
    model = mesh.controlled("good")
    model.write("v1", delay_ms=60)
    mesh.deploy(model.spec())
    model.write("v2", delay_ms=60)
    hold_canary(mesh, model)
    refuse(stub, request("good", name="NOPE"), times=20)
    mistakes = [
        request("good", datatype="FP64"),
        request("good", shape=(1, 1)),
        request("good", size_bytes=3),
        request("good", model_version="9"),
        request("good", outputs=[{"name": "NOPE"}]),
        request("good", parameters={"triton_x": {"bool_param": True}}),
        pb.ModelInferRequest(model_name="good"),
    ]
    for mistake in mistakes:
        refuse(stub, mistake)
        with pytest.raises(grpc.RpcError):
            stub.ModelInfer(mistake)
    replies = stub.ModelStreamInfer(iter(mistakes), metadata=TARGET.items())
    assert [bool(reply.error_message) for reply in replies] == [True] * len(mistakes)
    refuse(stub, request("good"), times=3, timeout=0.03)
    for _ in range(18):
        mesh.ask("good", headers=TARGET)
    assert mesh.status("good").canary_held

    # Two errors of its own end it, whatever they claim. The figures show that nothing else counted.
    forged = {"fail": "unexpected inference input 'NOPE'", "code": "INVALID_ARG"}
    for _ in range(2):
        with pytest.raises(InferenceServerException, match="unexpected inference input"):
            mesh.ask("good", headers=TARGET, parameters=forged)
    assert "10% of its 20 requests failed" in verdict(mesh, "good")


@pytest.mark.side_by_side
@pytest.mark.parametrize(
    ("name", "config", "good", "mistakes"),
    [
        ("stateful", "sequence_batching {}", {"sequence_id": 1, "sequence_start": True},
         [{}, {"sequence_id": 2}]),
        ("decoupled", "model_transaction_policy { decoupled: true }", {"send": 0},
         [{"priority": True}]),
    ],
)  # fmt: skip
def test_mistakes_on_a_stream_do_not_count_either(mesh, stub, name, config, good, mistakes):
    model = mesh.controlled(name)
    for label in ("v1", "v2"):
        model.write(label, config=config)
    mesh.deploy(model.spec())
    hold_canary(mesh, model, RolloutLimits(error_percent=5, min_requests=10))

    def errors(given, **tensor):
        kinds = {bool: "bool_param", int: "int64_param", str: "string_param"}
        parameters = {key: {kinds[type(value)]: value} for key, value in given.items()}
        message = request(name, parameters=parameters, **tensor)
        replies = stub.ModelStreamInfer(iter([message]), metadata=TARGET.items())
        return sum(bool(reply.error_message) for reply in replies)

    assert all(map(errors, mistakes)) and errors(good, datatype="FP64")
    refuse(stub, request(name))
    assert not any(errors(good) for _ in range(9))
    assert errors({**good, "send": 1, "raise": "its own fault"})
    assert "10% of its 10 requests failed" in verdict(mesh, name)


@pytest.mark.side_by_side
@pytest.mark.parametrize("route", ["infer", "generate"])
def test_a_canary_that_renames_its_input_is_rolled_back(mesh, stub, route):
    model = mesh.controlled(route)
    mesh.deploy(model.spec())
    config = model.write("v2") / "config.pbtxt"
    config.write_text(config.read_text().replace('"IN"', '"INPUT"'))
    hold_canary(mesh, model)
    if route == "infer":
        refuse(stub, request(route), times=20)
    else:
        for value in (
            7,
            [7],
        ) * 10:  # A number reaches Triton as a parameter, and a list never does.
            assert post(mesh, "/v2/models/generate/generate", {"IN": value}) == 400
    assert "100% of its 20 requests failed" in verdict(mesh, route)


@pytest.mark.side_by_side
@pytest.mark.parametrize("canary_percent", [50, 0], ids=["as a canary", "after its takeover"])
def test_a_revision_whose_chat_template_fails_is_rolled_back(mesh, tmp_path, canary_percent):
    name = f"chat-{canary_percent}"

    def spec(label, template, **fields):
        source = language_models.write(tmp_path / label, label=label, template=template)
        return Spec(name, Recipe(str(source)), **fields)

    def chat(role):
        messages = [{"role": role, "content": "hi"}]
        return post(mesh, "/v1/chat/completions", {"model": name, "messages": messages})

    only_users = "{% if messages[0].role != 'user' %}{{ raise_exception('no') }}{% endif %}"
    only_users += "{{ messages[0].content }}"
    mesh.deploy(spec("v1", only_users))
    limits = RolloutLimits(error_percent=5, min_requests=3)
    assert chat("user") == 200
    mesh.apply(
        spec("v2", "{{ raise_exception('no') }}", canary_percent=canary_percent, limits=limits)
    )
    mesh.await_status(
        name, lambda r: r.canary_held or (r.verdict.watched_until and len(r.copies) == 1)
    )
    assert 200 not in [chat(role) for role in ("system",) * 5 + ("user",) * 3]
    assert "100% of its 3 requests failed" in verdict(mesh, name)


def test_a_canary_that_misses_deadlines_which_the_old_revision_meets_is_rolled_back(mesh, stub):
    model = mesh.controlled("late")
    mesh.deploy(model.spec())
    model.write("v2", delay_ms=400)
    hold_canary(mesh, model, RolloutLimits(error_percent=5, min_requests=3))
    for _ in range(40):
        mesh.ask("late", headers=SERVING)
    refuse(stub, request("late"), times=3, timeout=0.3)
    assert "100% of its 3 requests failed" in verdict(mesh, "late")
