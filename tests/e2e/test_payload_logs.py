"""Requests and their replies reach a real HTTP sink as KServe's CloudEvents, by every way in."""

import base64
import queue
import signal
from dataclasses import replace
from datetime import datetime

import numpy as np
import openai
import pytest
import requests
import tritonclient.grpc as grpc_client
import tritonclient.http as http_client
from tritonclient.utils import InferenceServerException

from tests.support import language_models
from tests.support.harness import metric
from tests.support.payload_sink import PayloadSink
from tests.support.stateful import spec
from triton_mesh.commands.local import traffic
from triton_mesh.commands.local.process import HOST, free_port, wait_until

SENT, DROPPED = (f"triton_mesh_payload_events_{what}_total" for what in ("sent", "dropped"))


@pytest.fixture(scope="module")
def mesh(launch_shared):
    """Both nodes have the sink, and calls enter by the one that holds no model."""
    mesh, port = launch_shared(0), free_port()
    mesh.sink = sink = mesh.cleanups.enter_context(PayloadSink().running())
    flag = f"--payload-sink=http://me:hunter2@{sink.address}/in?key=hunter3"
    mesh.entry = mesh.prepare(flag, f"--rest-listen={HOST}:{port}")
    mesh.start_nodes(mesh.entry, mesh.prepare(flag, "--label=holds=models"))
    talker = spec("talker", language_models.write(mesh.folder / "sources" / "talker"), 1)
    specs = (talker, mesh.controlled("echo").spec(owner="ads"))
    placed = {"node_labels": ("holds=models",), "payload_percent": 100}
    mesh.deploy(*(replace(each, **placed) for each in specs))
    mesh.rest = f"{HOST}:{port}"
    return mesh


@pytest.fixture
def sink(mesh):
    wait_until(lambda: not metric(mesh.entry, "triton_mesh_payload_queue_bytes"))
    mesh.sink.events.clear()
    return mesh.sink


def tensor(module, values, **options):
    made = module.InferInput("IN", [len(values)], "INT64")
    return made.set_data_from_numpy(np.array(values, dtype=np.int64), **options)


def over_grpc(mesh, values):
    with traffic.client(mesh.entry.address) as client:
        client.infer("echo", [tensor(grpc_client, values)], headers={"authorization": "Bearer t0k"})


def on_a_stream(mesh, values):
    errors = queue.Queue()
    with traffic.client(mesh.entry.address) as client:
        client.start_stream(lambda result, error: errors.put(error))
        client.async_stream_infer("echo", [tensor(grpc_client, values)])
        assert errors.get(timeout=60) is None


def over_rest(mesh, values, binary_data):
    with http_client.InferenceServerClient(mesh.rest) as client:
        inputs = [tensor(http_client, values, binary_data=binary_data)]
        client.infer("echo", inputs, response_compression_algorithm="gzip")


@pytest.mark.parametrize(
    ("call", "count"),
    [
        (over_grpc, 3),
        (over_grpc, 100_000),  # It flows through as it arrives.
        (on_a_stream, 3),
        (lambda *given: over_rest(*given, binary_data=True), 3),
        (lambda *given: over_rest(*given, binary_data=False), 3),
    ],
)
def test_tensors_arrive_once_as_json_with_kserves_attributes(mesh, sink, call, count):
    call(mesh, values := list(range(count)))
    request, response = sink.await_events("echo", 2)
    assert (request.kind, response.kind) == ("request", "response")
    given = {"name": "IN", "datatype": "INT64", "shape": [count], "data": values}
    outputs = {each["name"]: each["data"] for each in response.json["outputs"]}
    assert request.json["inputs"] == [given]
    assert (response.json["model_name"], outputs["OUT"]) == ("echo", values)
    for event in (request, response):
        attributes = {n[3:].lower(): text for n, text in event.headers.items() if n[:3] == "Ce-"}
        at, recorded = (datetime.fromisoformat(attributes.pop(n)) for n in ("time", "recordedtime"))
        assert at <= recorded
        assert attributes == {
            "specversion": "1.0",
            "id": request.headers["Ce-Id"],
            "type": f"org.kubeflow.serving.inference.{event.kind}",
            "source": mesh.entry.name,
            "inferenceservicename": "echo",
            "namespace": "default",
            "component": "predictor",
            "endpoint": "default",
            "metadata": "{}",
            "revision": mesh.status("echo").serving_revision,
            "owner": "ads",
        }
        assert (event.path, event.headers["Content-Type"]) == (
            "/in?key=hunter3",
            "application/json",
        )
        login = base64.b64encode(b"me:hunter2").decode()
        assert event.headers.get_all("Authorization") == [f"Basic {login}"]
    assert metric(mesh.nodes[1], SENT) == 0


def test_a_call_that_fails_has_only_its_request_logged_under_the_callers_id(mesh, sink):
    with traffic.client(mesh.entry.address) as client, pytest.raises(InferenceServerException):
        traffic.ask(client, "echo", parameters={"raise": "no"}, headers={"ce-id": "mine"})
    [request] = sink.await_events("echo", 1)
    assert (request.headers["Ce-Id"], request.json["parameters"]) == ("mine", {"raise": "no"})
    wait_until(lambda: not metric(mesh.entry, "triton_mesh_payload_queue_bytes"))
    assert sink.of("echo") == [request]


def test_generations_are_logged_in_their_own_words(mesh, sink):
    asked = {"model": "talker", "messages": [{"role": "user", "content": "hello"}]}
    with openai.OpenAI(base_url=f"http://{mesh.rest}/v1", api_key="-", max_retries=0) as client:
        reply = client.chat.completions.create(**asked)
    request, response = sink.await_events("talker", 2)
    assert (request.json, response.json["id"]) == (asked, reply.id)
    url = f"http://{mesh.rest}/v2/models/talker/generate_stream"
    streamed = requests.post(url, json={"text_input": "hello", "stream": True}, timeout=60)
    request, response = sink.await_events("talker", 4)[2:]
    assert (request.json["text_input"], response.body) == ("hello", streamed.content)
    assert response.headers["Content-Type"] == "text/event-stream"


def test_a_sink_that_hangs_holds_up_no_request_and_an_exit_sends_what_is_left(mesh, sink):
    sink.gate.clear()
    for _ in range(10):
        mesh.ask("echo", via=mesh.entry)
    assert {event.kind for event in sink.await_events("echo", 4)} == {"request"}
    mesh.entry.sidecar.signal(signal.SIGTERM)
    wait_until(lambda: '"exiting"' in mesh.entry.sidecar.log.read_text())
    sink.gate.set()
    assert mesh.entry.sidecar.wait() == 0
    assert len(sink.of("echo")) == 20 or "has not taken" in mesh.entry.sidecar.log.read_text()


def restart_entry(mesh, sink_url):
    """With the flag given again, the later one counts."""
    node = mesh.entry
    if node.sidecar.running:
        node.sidecar.signal(signal.SIGTERM)
        node.sidecar.wait()
    node.flags.append(f"--payload-sink={sink_url}")
    node.start_sidecar()
    node.await_ready()
    return node


def test_a_dead_sink_is_counted_and_reported_without_its_password(mesh):
    node = restart_entry(mesh, f"http://me:hunter2@{HOST}:{free_port()}/in?key=hunter3")
    assert mesh.ask("echo", via=node)
    wait_until(lambda: metric(node, DROPPED, reason="unreachable") == 2)
    [check] = [check for check in mesh.admin("doctor") if check.name == "payload sink"]
    assert not check.ok and "cannot be reached" in check.finding
    assert "hunter" not in check.finding + node.sidecar.log.read_text()


def test_apply_warns_of_a_node_with_no_sink_and_makes_no_new_revision(mesh):
    node, before = restart_entry(mesh, ""), mesh.admin("describe", "echo")
    wait_until(lambda: mesh.phase(node) == "serving")
    [change] = mesh.admin("apply", before.spec | {"log_payloads": "0.5%"}, wait=True)
    assert change.fields == ("log_payloads",) and f"{node.name} (no --pay" in change.warning
    assert mesh.status("echo").serving_revision == before.status.serving_revision
