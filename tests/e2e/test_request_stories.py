"""What is left of one request: its trace, its line in the access log, and its model's errors."""

import json
import re
import secrets
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from tritonclient.utils import InferenceServerException

from mesh.spec import RetryPolicy
from tests.support.harness import metric
from triton_mesh.commands.local.process import HOST, wait_until

CALLER = bytes(range(1, 9))


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        export = ExportTraceServiceRequest()
        if "json" in self.headers["Content-Type"]:  # Triton's, in which ids are in hex.
            ids = re.compile(r'(?<=Id":")[0-9a-f]+')
            text = ids.sub(lambda id_: b64encode(bytes.fromhex(id_[0])).decode(), body.decode())
            json_format.Parse(text, export, ignore_unknown_fields=True)
        else:
            export.ParseFromString(body)
        for resource in export.resource_spans:
            self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def mesh(launch_shared):
    with (
        ThreadingHTTPServer((HOST, 0), Collector) as collector,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")  # By default, spans wait 5 s to be sent.
        collector.spans, url = [], f"http://{HOST}:{collector.server_port}"
        Thread(target=collector.serve_forever, daemon=True).start()
        mesh = launch_shared(0, f"--otlp-endpoint={url}", "--trace-ratio=0", "--slow-request=300ms")
        settings = "mode=opentelemetry", f"opentelemetry,url={url}/v1/traces", "level=TIMESTAMPS"
        mesh.tell_tritons(*(f"--trace-config={setting}" for setting in (*settings, "rate=0")))
        mesh.entry, mesh.holder = mesh.add(), mesh.add("--label=holds=yes")
        mesh.spans = collector.spans
        yield mesh
        collector.shutdown()


def request_lines(node, model):
    lines = map(json.loads, node.sidecar.log.read_text().splitlines())
    return [line for line in lines if (line["event"], line.get("model")) == ("request", model)]


def traced(trace):
    return {"traceparent": f"00-{trace.hex()}-{CALLER.hex()}-01"}


def spans_of(mesh, trace):
    return {span.name: span for span in mesh.spans if span.trace_id == trace}


def test_a_request_that_waits_and_is_forwarded_is_one_trace_with_the_callers_and_tritons(mesh):
    model, traces = mesh.controlled("traced"), [secrets.token_bytes(16)]
    mesh.deploy(model.spec(copies=0, node_labels=("holds=yes",)))
    mesh.deploy(mesh.controlled("untraced").spec(node_labels=("holds=yes",)))
    mesh.ask("untraced", mesh.entry)  # With no trace of its own, and a ratio of 0.
    model.switch_on("hold-loads")
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(mesh.ask, "traced", mesh.entry, headers=traced(traces[0]))
        model.await_event("loads", 1)
        assert metric(mesh.entry, "triton_mesh_waiting_requests") == 1
        model.switch_off("hold-loads")
        asking.result()

    parents = {"wait": "ModelInfer", "offer": "ModelInfer", "hop": "offer"}
    wait_until(lambda: {"ModelInfer", *parents} <= spans_of(mesh, traces[0]).keys())
    spans = spans_of(mesh, traces[0])
    assert spans["ModelInfer"].parent_span_id == CALLER
    for name, parent in parents.items():
        assert spans[name].parent_span_id == spans[parent].span_id
    offer = {each.key: each.value.string_value for each in spans["offer"].attributes}
    assert (offer["triton_mesh.node"], offer["triton_mesh.model"]) == (mesh.holder.name, "traced")

    # On a busy machine, Triton 2.51 sends no spans for a few requests in a hundred, mesh or none.
    def traced_by_triton():
        traces.append(secrets.token_bytes(16))
        mesh.ask("traced", mesh.entry, headers=traced(traces[-1]))
        found = (spans_of(mesh, trace) for trace in traces)
        return [spans for spans in found if {"hop", "InferRequest"} <= spans.keys()]

    for spans in wait_until(traced_by_triton, every_s=0.1):
        assert spans["InferRequest"].parent_span_id == spans["hop"].span_id
    assert {span.trace_id for span in mesh.spans} <= {*traces}


def test_slow_and_failed_requests_are_logged_at_their_entry_node(mesh):
    mesh.deploy(mesh.controlled("logged").spec(node_labels=("holds=yes",)))
    mesh.ask("logged", mesh.entry, parameters={"work_ms": 350})
    with pytest.raises(InferenceServerException):
        mesh.ask("logged", mesh.entry, parameters={"raise": "no such tenant"})
    slow, failed = request_lines(mesh.entry, "logged")
    assert (slow["code"], slow["holder"]) == ("OK", mesh.holder.name) and slow["seconds"] > 0.35
    assert failed["code"] == "INTERNAL" and failed["error"].endswith("no such tenant")
    assert failed["revision"] == mesh.status("logged").serving_revision
    assert request_lines(mesh.holder, "logged") == []


def test_logs_has_a_models_errors_and_output_from_another_node_with_true_paths(mesh):
    model = mesh.controlled("noisy")
    mesh.deploy(model.spec(node_labels=("holds=yes",)))
    for _ in range(3):
        with pytest.raises(InferenceServerException):
            mesh.ask("noisy", parameters={"raise": "bad input", "print": "about to fail"})
    model.write("v2", broken=True)
    mesh.apply(model.spec("v2", node_labels=("holds=yes",), retry=RetryPolicy(attempts=1)))
    mesh.await_state("noisy", "failed")

    found = json.loads(mesh.cli("logs", "noisy", "--json").stdout)
    request, load = found["errors"]
    assert (request["node"], request["during"], request["count"]) == (
        mesh.holder.name,
        "request",
        3,
    )
    assert f"{model.source()}/1/model.py(" in request["text"] and "bad input" in request["text"]
    assert load["during"] == "load" and f"{model.source('v2')}/1/model.py(" in load["text"]
    [output] = found["output"]
    assert output["lines"].count("about to fail") == 3
    assert not any("traced" in line or "logged" in line for line in output["lines"])
    printed = mesh.cli("logs", "noisy").stdout
    assert "request, 3 times" in printed and str(mesh.holder.triton.models) not in printed
