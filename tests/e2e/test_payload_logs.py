"""Requests and their replies reach a real HTTP sink as KServe's CloudEvents, by every way in."""

import base64
import queue
import signal
from dataclasses import replace
from datetime import datetime
from functools import partial

import numpy as np
import openai
import pytest
import requests
import tritonclient.grpc as grpc_client
import tritonclient.http as http_client
from tritonclient.utils import InferenceServerException

from sidecar.protocols.pb.records_pb2 import Record
from tests.support import language_models
from tests.support.harness import etcd_call, metric
from tests.support.payload_sink import PayloadSink
from tests.support.stateful import spec
from triton_mesh.commands.local import traffic
from triton_mesh.commands.local.process import HOST, free_port, wait_until

ECHO, TALKER = "logged-echo", "logged-talker"
SENT, DROPPED = (f"triton_mesh_payload_events_{what}_total" for what in ("sent", "dropped"))


def test_payloads_reach_the_sink_and_no_request_depends_on_it(take):
    mesh = started(take)
    for call, count in (
        (over_grpc, 3),
        (over_grpc, 100_000),  # It flows through as it arrives.
        (on_a_stream, 3),
        (partial(over_rest, binary_data=True), 3),
        (partial(over_rest, binary_data=False), 3),
    ):
        check_tensors_arrive_once_as_json_with_kserves_attributes(mesh, call, count)
    check_a_call_that_fails_has_only_its_request_logged_under_the_callers_id(mesh)
    check_generations_are_logged_in_their_own_words(mesh)
    check_a_sink_that_hangs_holds_up_no_request_and_an_exit_sends_what_is_left(mesh)
    check_a_dead_sink_is_counted_and_reported_without_its_password(mesh)
    check_apply_warns_of_a_node_with_no_sink_and_makes_no_new_revision(mesh)


def started(take):
    """Both nodes have the sink, and calls enter by the one that holds no model."""
    mesh, port = take(0), free_port()
    mesh.sink = sink = mesh.cleanups.enter_context(PayloadSink().running())
    flag = f"--payload-sink=http://me:hunter2@{sink.address}/in?key=hunter3"
    mesh.entry = mesh.prepare(flag, f"--rest-listen={HOST}:{port}")
    mesh.start_nodes(mesh.entry, mesh.prepare(flag, "--label=holds=models"))
    talker = spec(TALKER, language_models.write(mesh.folder / "sources" / TALKER), 1)
    specs = (talker, mesh.controlled(ECHO).spec(owner="logged"))
    placed = {"node_labels": ("holds=models",), "payload_percent": 100}
    mesh.deploy(*(replace(each, **placed) for each in specs))
    mesh.rest = f"{HOST}:{port}"
    return mesh


def emptied_sink(mesh):
    wait_until(lambda: not metric(mesh.entry, "triton_mesh_payload_queue_bytes"))
    mesh.sink.events.clear()
    return mesh.sink


def tensor(module, values, **options):
    made = module.InferInput("IN", [len(values)], "INT64")
    return made.set_data_from_numpy(np.array(values, dtype=np.int64), **options)


def over_grpc(mesh, values):
    with traffic.client(mesh.entry.address) as client:
        client.infer(ECHO, [tensor(grpc_client, values)], headers={"authorization": "Bearer t0k"})


def on_a_stream(mesh, values):
    errors = queue.Queue()
    with traffic.client(mesh.entry.address) as client:
        client.start_stream(lambda result, error: errors.put(error))
        client.async_stream_infer(ECHO, [tensor(grpc_client, values)])
        assert errors.get(timeout=60) is None


def over_rest(mesh, values, binary_data):
    with http_client.InferenceServerClient(mesh.rest) as client:
        inputs = [tensor(http_client, values, binary_data=binary_data)]
        client.infer(ECHO, inputs, response_compression_algorithm="gzip")


def check_tensors_arrive_once_as_json_with_kserves_attributes(mesh, call, count):
    sink = emptied_sink(mesh)
    call(mesh, values := list(range(count)))
    request, response = sink.await_events(ECHO, 2)
    assert (request.kind, response.kind) == ("request", "response")
    given = {"name": "IN", "datatype": "INT64", "shape": [count], "data": values}
    outputs = {each["name"]: each["data"] for each in response.json["outputs"]}
    assert request.json["inputs"] == [given]
    assert (response.json["model_name"], outputs["OUT"]) == (ECHO, values)
    for event in (request, response):
        attributes = {n[3:].lower(): text for n, text in event.headers.items() if n[:3] == "Ce-"}
        at, recorded = (datetime.fromisoformat(attributes.pop(n)) for n in ("time", "recordedtime"))
        assert at <= recorded
        assert attributes == {
            "specversion": "1.0",
            "id": request.headers["Ce-Id"],
            "type": f"org.kubeflow.serving.inference.{event.kind}",
            "source": mesh.entry.name,
            "inferenceservicename": ECHO,
            "namespace": "default",
            "component": "predictor",
            "endpoint": "default",
            "metadata": "{}",
            "revision": mesh.status(ECHO).serving_revision,
            "owner": "logged",
        }
        assert (event.path, event.headers["Content-Type"]) == (
            "/in?key=hunter3",
            "application/json",
        )
        login = base64.b64encode(b"me:hunter2").decode()
        assert event.headers.get_all("Authorization") == [f"Basic {login}"]
    assert metric(mesh.nodes[1], SENT) == 0


def check_a_call_that_fails_has_only_its_request_logged_under_the_callers_id(mesh):
    sink = emptied_sink(mesh)
    with traffic.client(mesh.entry.address) as client, pytest.raises(InferenceServerException):
        traffic.ask(client, ECHO, parameters={"raise": "no"}, headers={"ce-id": "mine"})
    [request] = sink.await_events(ECHO, 1)
    assert (request.headers["Ce-Id"], request.json["parameters"]) == ("mine", {"raise": "no"})
    wait_until(lambda: not metric(mesh.entry, "triton_mesh_payload_queue_bytes"))
    assert sink.of(ECHO) == [request]


def check_generations_are_logged_in_their_own_words(mesh):
    sink = emptied_sink(mesh)
    asked = {"model": TALKER, "messages": [{"role": "user", "content": "hello"}]}
    with openai.OpenAI(base_url=f"http://{mesh.rest}/v1", api_key="-", max_retries=0) as client:
        reply = client.chat.completions.create(**asked)
    request, response = sink.await_events(TALKER, 2)
    assert (request.json, response.json["id"]) == (asked, reply.id)
    url = f"http://{mesh.rest}/v2/models/{TALKER}/generate_stream"
    streamed = requests.post(url, json={"text_input": "hello", "stream": True}, timeout=60)
    request, response = sink.await_events(TALKER, 4)[2:]
    assert (request.json["text_input"], response.body) == ("hello", streamed.content)
    assert response.headers["Content-Type"] == "text/event-stream"


def check_a_sink_that_hangs_holds_up_no_request_and_an_exit_sends_what_is_left(mesh):
    sink = emptied_sink(mesh)
    sink.gate.clear()
    for _ in range(10):
        mesh.ask(ECHO, via=mesh.entry)
    assert {event.kind for event in sink.await_events(ECHO, 4)} == {"request"}
    mesh.entry.sidecar.signal(signal.SIGTERM)
    wait_until(lambda: '"exiting"' in mesh.entry.sidecar.log.read_text())
    sink.gate.set()
    assert mesh.entry.sidecar.wait() == 0
    assert len(sink.of(ECHO)) == 20 or "has not taken" in mesh.entry.sidecar.log.read_text()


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


def check_a_dead_sink_is_counted_and_reported_without_its_password(mesh):
    node = restart_entry(mesh, f"http://me:hunter2@{HOST}:{free_port()}/in?key=hunter3")
    assert mesh.ask(ECHO, via=node)
    wait_until(lambda: metric(node, DROPPED, reason="unreachable") == 2)
    [check] = [check for check in mesh.admin("doctor") if check.name == "payload sink"]
    assert not check.ok and "cannot be reached" in check.finding
    assert "hunter" not in check.finding + node.sidecar.log.read_text()


def says_it_has_a_sink(mesh, node):
    key = base64.b64encode(f"/triton-mesh/default/node/{node.name}".encode()).decode()
    [entry] = etcd_call(mesh.etcd, "kv/range", {"key": key})["kvs"]
    return Record.FromString(base64.b64decode(entry["value"])).node.logs_payloads


def check_apply_warns_of_a_node_with_no_sink_and_makes_no_new_revision(mesh):
    node, before = restart_entry(mesh, ""), mesh.admin("describe", ECHO)
    wait_until(lambda: mesh.phase(node) == "serving")
    [change] = mesh.admin("apply", before.spec | {"log_payloads": "0.5%"}, wait=True)
    assert change.fields == ("log_payloads",) and "(no --payload-sink)" in change.warning
    # The warning names only the first such node, which is the pool's own.
    assert [says_it_has_a_sink(mesh, each) for each in mesh.nodes] == [False, True]
    assert mesh.status(ECHO).serving_revision == before.status.serving_revision
