"""A new revision that fails 30% of its calls and is 50 ms slower: seen, rolled back, shadowed."""

import json
import re
import urllib.request

import grpc
import pytest
from playwright.sync_api import expect
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

from mesh.spec import RolloutLimits
from tests.support import browser
from tests.support.harness import metric
from triton_mesh import Mesh
from triton_mesh.commands.local.process import HOST, free_port, wait_until
from triton_mesh.commands.local.traffic import client

REVISION = "triton-mesh-revision"


@pytest.fixture(scope="module")
def mesh(launch_shared):
    mesh = launch_shared(0)
    mesh.rest = f"{HOST}:{free_port()}"
    mesh.add(f"--rest-listen={mesh.rest}")
    mesh.add()
    return mesh


def begin(mesh, name, **rollout):
    model = mesh.controlled(name)
    mesh.deploy(model.spec())
    model.write("v2", fails_in_ten=3, delay_ms=50)
    mesh.apply(model.spec("v2", **rollout))
    return model, mesh.await_status(name, lambda report: report.canary_held)


def revisions(mesh, model):
    with Mesh(mesh.nodes[0].address) as api:
        return api.status(model).revisions


def request_for(model):
    tensor = {"name": "IN", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [7]}}
    return pb.ModelInferRequest(model_name=model, inputs=[tensor])


def test_a_bad_canary_shows_in_describe_the_metrics_and_the_page(mesh):
    _, report = begin(mesh, "seen", canary_percent=50)
    with mesh.traffic("seen") as traffic:
        wait_until(lambda: revisions(mesh, "seen")[1].requests >= 50, every_s=0.2)
    old, new = revisions(mesh, "seen")
    assert (old.role, new.role) == ("serving", "canary")
    assert (old.requests + new.requests, old.errors) == (traffic.requests, 0)
    assert new.errors == len(traffic.failures)
    assert 29 < new.error_percent < 35 and new.p50_s > 0.05

    described = mesh.cli("describe", "seen").stdout
    assert re.search(rf"{new.id} +canary +1 +{new.requests} +3[\d.]+% +[\d.]+ms", described)
    assert re.search(rf"{old.id} +serving +1 +{old.requests} +0% ", described)
    assert f"{old.requests}->{new.requests}" in mesh.cli("status", "see*", "--wide").stdout

    def total(name, **labels):
        labels |= {"model": "seen", "revision": report.target_revision}
        return sum(metric(node, name, **labels) for node in mesh.nodes)

    assert total("triton_mesh_revision_requests_total", outcome="error") == new.errors
    assert total("triton_mesh_revision_request_seconds_bucket", le="0.05") == 0
    assert total("triton_mesh_revision_request_seconds_count") == new.requests
    assert total("nv_inference_request_success_total") == new.requests - new.errors
    assert "seen__" not in mesh.nodes[0].get("/metrics")[1] + mesh.nodes[1].get("/metrics")[1]

    with browser.opened(mesh.nodes[1].http_port) as tab:
        figures = rf"{new.id} canary{new.requests} calls · 3[\d.]+% errors · p95 \d\d"
        expect(tab.locator("#work [data-key=seen]")).to_contain_text(re.compile(figures))


@pytest.mark.side_by_side
@pytest.mark.parametrize(
    ("name", "limits", "why"),
    [
        ("failing", RolloutLimits(error_percent=5, min_requests=20), "rollout.max_errors is 5%"),
        ("slow", RolloutLimits(latency_s=0.04, min_requests=20), "took more than 40 ms"),
    ],
)
def test_past_a_limit_it_is_rolled_back_and_stays_so(mesh, name, limits, why):
    model, held = begin(mesh, name, canary_percent=50, limits=limits)
    with mesh.traffic(name, callers=1) as traffic:
        report = mesh.await_status(name, lambda r: r.state == "failed" and len(r.copies) == 1)
        traffic.await_more(2)
        failures = len(traffic.failures)
        traffic.await_more(30)
    assert len(traffic.failures) == failures
    assert why in report.reason and report.failure.rolled_back
    assert report.serving_revision == report.copies[0].revision == held.serving_revision
    [change] = mesh.apply(model.spec("v2", canary_percent=50, limits=limits))
    assert (change.outcome, mesh.status(name).state) == ("unchanged", "failed")
    with client(mesh.nodes[0].address) as triton:
        triton.load_model(name)
    assert mesh.status(name).failure.rolled_back

    mesh.admin("retry", name)  # The earlier try's figures are not held against it.
    mesh.await_status(name, lambda report: report.canary_held)


@pytest.mark.side_by_side
def test_no_caller_sees_a_shadow(mesh):
    model, _ = begin(mesh, "shadowed", shadow_percent=100)
    with mesh.traffic("shadowed") as traffic:
        wait_until(lambda: revisions(mesh, "shadowed")[1].requests >= 30, every_s=0.2)
    assert traffic.failures == [] and all(who.endswith("v1") for who in traffic.answers)
    old, new = revisions(mesh, "shadowed")
    assert (old.errors, new.role) == (0, "shadow")
    assert 25 < new.error_percent < 40 and new.p50_s > 0.05
    assert mesh.status("shadowed").wanted_copies == 1

    mesh.apply(model.spec("v2", shadow_percent=100, limits=RolloutLimits(5, min_requests=20)))
    with mesh.traffic("shadowed") as traffic:
        mesh.await_status("shadowed", lambda report: report.failure and report.failure.rolled_back)
    assert traffic.failures == []


def test_a_stream_is_shadowed_and_a_hung_shadow_is_shed(mesh):
    model = mesh.controlled("streamed")
    mesh.deploy(model.spec())
    mesh.apply(model.spec("v2", shadow_percent=100))
    mesh.await_status("streamed", lambda report: report.canary_held)
    with grpc.insecure_channel(mesh.nodes[0].address) as channel:
        stream = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer
        replies = list(stream(iter([request_for("streamed")] * 5)))
    assert [reply.error_message for reply in replies] == [""] * 5
    wait_until(lambda: [each.requests for each in revisions(mesh, "streamed")] == [5, 5])

    shed = metric(mesh.nodes[0], "triton_mesh_shadow_requests_total", outcome="shed")
    mesh.apply(model.spec("v3", source=model.write("v3", delay_ms=60_000), shadow_percent=100))
    mesh.await_status("streamed", lambda r: r.canary_held and r.source.endswith("v3/streamed"))
    assert all(mesh.ask("streamed", timeout_s=30).endswith("v1") for _ in range(40))
    assert metric(mesh.nodes[0], "triton_mesh_shadow_requests_total", outcome="shed") == shed + 8


@pytest.mark.side_by_side
@pytest.mark.parametrize("rollout", ["canary_percent", "shadow_percent"])
def test_the_header_chooses_a_revision_and_replies_name_theirs(mesh, rollout):
    name, model = rollout, mesh.controlled(rollout)
    mesh.deploy(model.spec())
    mesh.apply(model.spec("v2", **{rollout: 1}))
    report = mesh.await_status(name, lambda report: report.canary_held)
    old, new = report.serving_revision, report.target_revision
    for node in mesh.nodes:
        with grpc.insecure_channel(node.address) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            for asked, revision, label in (
                ("target", new, b"v2"),
                (new, new, b"v2"),
                ("serving", old, b"v1"),
            ):
                metadata = [(REVISION, asked)]
                reply, call = stub.ModelInfer.with_call(request_for(name), metadata=metadata)
                assert reply.raw_output_contents[1].endswith(label)
                assert dict(call.initial_metadata())[REVISION] == revision
                [reply] = stub.ModelStreamInfer(iter([request_for(name)]), metadata=metadata)
                assert reply.infer_response.parameters[REVISION].string_param == revision
            with pytest.raises(
                grpc.RpcError, match=f"has no revision 'nope'. It has {old} and {new}"
            ):
                stub.ModelInfer(request_for(name), metadata=[(REVISION, "nope")])

    body = {"inputs": [{"name": "IN", "datatype": "INT64", "shape": [1], "data": [7]}]}
    url = f"http://{mesh.rest}/v2/models/{name}/infer"
    request = urllib.request.Request(url, json.dumps(body).encode(), {REVISION: "target"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        assert reply.headers[REVISION] == new
