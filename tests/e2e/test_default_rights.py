"""With no tokens set, an address gives no right to run code, and a web page gives none at all."""

import http.client
import json
import os
import sys
from contextlib import closing
from pathlib import Path

import grpc
import pytest

from sidecar.protocols.pb import admin_pb2
from tests.support import browser, nginx, stateful
from tests.support.harness import metric
from tests.support.processes import running
from triton_mesh import Mesh
from triton_mesh.commands.local import echo, traffic
from triton_mesh.commands.local.process import HOST, free_port, python_module

ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"]
READING = (
    "Export",
    "GetStatus",
    "WatchStatus",
    "WatchModels",
    "ListNodes",
    "ListOwners",
    "ListEvents",
    "Explain",
)
GUARDED = [method.name for method in ADMIN.methods if method.name not in READING]
INFER = json.dumps({"inputs": [{"name": "IN", "datatype": "INT64", "shape": [1], "data": [7]}]})

# A model runs this as it loads. It becomes the user `nobody` once Python has what it needs.
INTRUDER = """\
import json, os, sys
from triton_mesh import Mesh, MeshError

server, report = sys.argv[1], open(sys.argv[2], "w")
with Mesh(server) as mesh:
    mesh.apply({"name": "mine", "source": "/nowhere"}, dry_run=True)
os.setgid(65534)
os.setuid(65534)
codes = {}
try:
    open(os.environ["XDG_STATE_HOME"] + "/triton-mesh/admin-token")
except OSError as error:
    codes["read the token"] = type(error).__name__
with Mesh(server) as mesh:
    for name, call in {
        "apply": lambda: mesh.apply({"name": "mine", "source": "/nowhere"}),
        "logs": lambda: mesh.logs("m"),
        "delete": lambda: mesh.delete("cold"),
        "drain": mesh.drain,
    }.items():
        try:
            call()
        except MeshError as error:
            codes[name] = error.code.name
json.dump(codes, report)
"""


@pytest.fixture(scope="module")
def mesh(launch_shared):
    mesh = launch_shared(0)
    mesh.rest_port = free_port()
    mesh.node = mesh.add(f"--rest-listen={HOST}:{mesh.rest_port}")
    mesh.deploy(mesh.controlled("m").spec(), mesh.controlled("cold").spec(copies=0))
    return mesh


def http_call(port, path, headers, body=None):
    with closing(http.client.HTTPConnection(HOST, port, timeout=30)) as connection:
        connection.request("POST" if body else "GET", path, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def refusals(address):
    """The code that each guarded call gets when it comes with no secret."""
    codes = {}
    with grpc.insecure_channel(address, [("grpc.enable_retries", 0)]) as channel:
        for name in sorted(GUARDED, key="Drain".__eq__):
            try:
                list(channel.unary_stream(f"/{ADMIN.full_name}/{name}")(b"", timeout=30))
            except grpc.RpcError as error:
                codes[name] = error.code().name
    return codes


def test_an_admin_call_from_loopback_with_no_secret_is_refused(mesh):
    assert {"Apply", "Delete", "Drain", "GetLogs"} < set(GUARDED)
    assert refusals(mesh.node.address) == dict.fromkeys(GUARDED, "PERMISSION_DENIED")


def test_behind_nginx_on_the_same_host_a_caller_can_infer_and_nothing_more(mesh, tmp_path):
    with nginx.in_front_of(mesh.node.address, tmp_path) as address:
        with traffic.client(address) as client:
            assert traffic.ask(client, "m") == "node-1 v1"
        assert refusals(address) == dict.fromkeys(GUARDED, "PERMISSION_DENIED")
    assert mesh.phase(mesh.node) == "serving"


def test_the_sidecars_user_needs_no_setting_and_others_are_told_what_to_do(mesh, tmp_path):
    assert mesh.cli("logs", "m").returncode == 0
    with Mesh(mesh.node.address) as api:
        assert "fresh budget" in api.retry("m")
    with traffic.client(mesh.node.address) as client:
        client.load_model("m")

    elsewhere = {"XDG_STATE_HOME": str(tmp_path)}
    refused = mesh.cli("retry", "m", env=elsewhere)
    assert (refused.returncode, "triton-mesh/admin-token" in refused.stderr) == (1, True)
    token = Path(os.environ["XDG_STATE_HOME"], "triton-mesh", "admin-token").read_text()
    told = elsewhere | {"TRITON_MESH_ADMIN_TOKEN": token}
    assert mesh.cli("retry", "m", env=told).returncode == 0
    assert token.strip() not in mesh.node.sidecar.log.read_text()


def test_a_models_code_that_runs_as_another_user_can_change_nothing(mesh, tmp_path):
    assert os.geteuid() == 0, "this test needs root, to run code as another user"
    Path(os.environ["XDG_STATE_HOME"]).chmod(0o755)  # As a home folder may be.
    report, source = tmp_path / "report.json", echo.write(tmp_path / "intruder")
    command = [sys.executable, "-c", INTRUDER, mesh.node.address, str(report)]
    code = source / "1" / "model.py"
    environment = {"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]}
    intrusion = f"import subprocess\nsubprocess.run({command!r}, env={environment!r}, check=True)\n"
    code.write_text(intrusion + code.read_text())
    mesh.deploy(stateful.spec("intruder", source))
    refused = dict.fromkeys(("apply", "logs", "delete", "drain"), "PERMISSION_DENIED")
    assert json.loads(report.read_text()) == {"read the token": "PermissionError", **refused}


def test_the_pages_data_is_refused_under_a_foreign_name_until_that_is_allowed(mesh):
    foreign = {"Host": "evil.example"}
    status, text = http_call(mesh.node.http_port, "/page/state", foreign)
    assert (status, "--allow-host=evil.example" in text) == (403, True)
    told = mesh.add("--allow-host=*.example", "--memory=1Ki")
    assert http_call(told.http_port, "/page/state", foreign)[0] == 200
    assert told.stop() == 0


@pytest.mark.parametrize(
    "client",
    [{}, {"Accept-Language": "*", "Sec-Fetch-Mode": "cors", "User-Agent": "node"}],
    ids=["curl", "node"],
)
def test_programs_may_use_any_name(mesh, client):
    headers = {"Host": "triton-mesh.serving.svc", **client}
    assert http_call(mesh.node.http_port, "/metrics", headers)[0] == 200
    assert http_call(mesh.rest_port, "/v2/models/m", headers)[0] == 200
    assert http_call(mesh.rest_port, "/v2/models/m/infer", headers, INFER)[0] == 200


def test_a_site_that_rebinds_its_name_reads_nothing_through_a_browser(mesh):
    fetch = "async ([path, body]) => (await fetch(path, body && {method: 'POST', body})).status"
    asked = {
        mesh.node.http_port: [["/page/state"], ["/metrics"], ["/ready"]],
        mesh.rest_port: [["/v2/models/m"], ["/v1/models"], ["/v2/models/m/infer", INFER]],
    }
    with browser.launched() as chromium:
        tab = chromium.new_page()
        for port, requests in asked.items():
            tab.goto(f"http://rebound.test:{port}/site")  # Any document has the site's origin.
            assert [tab.evaluate(fetch, request) for request in requests] == [403] * 3


def test_another_sites_forms_and_images_run_and_load_nothing(mesh, tmp_path):
    def runs():
        return metric(mesh.node, "triton_mesh_revision_requests_total")

    post = "(url, body) => fetch(url, {method: 'POST', mode: 'no-cors', body})"
    image = "url => new Promise(end => Object.assign(new Image(), {onerror: end, src: url}))"
    page = "<meta name=referrer content=no-referrer>"
    (tmp_path / "index.html").write_text(page)
    port, before = free_port(), runs()
    site = python_module("http.server", str(port), f"--bind={HOST}", f"--directory={tmp_path}")
    with running("a site", site, tmp_path / "site.log", port), browser.launched() as chromium:
        tab = chromium.new_page()
        tab.goto(f"http://other.test:{port}/")
        models = f"http://{HOST}:{mesh.rest_port}/v2/models"
        tab.evaluate(f"([url, body]) => ({post})(url, body)", [f"{models}/m/infer", INFER])
        tab.evaluate(image, f"{models}/cold/config")
        assert (runs(), mesh.status("cold").state) == (before, "idle")
        assert tab.goto(f"{models}/m").status == 200, "an address that the user types still works"
