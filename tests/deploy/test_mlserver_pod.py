"""The chart's pod for MLServer, and the recipe of its image."""

import re
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.deploy.chart import DEPLOY, NAME, containers, find, render
from triton_mesh.commands.local import tools
from triton_mesh.commands.local.process import HOST, free_port


@pytest.fixture(scope="module")
def deployment():
    own = {"parallelWorkers": 3, "env": [{"name": "MLSERVER_DEBUG", "value": "true"}]}
    return find(render({"runtime": "mlserver", "mlserver": own}), "Deployment", NAME)


def test_a_fleet_may_have_no_triton(deployment):
    assert list(containers(deployment)) == ["mlserver", "sidecar"]
    flags = containers(deployment)["sidecar"]["args"]
    assert "--mlserver=127.0.0.1:8081" in flags
    assert not [flag for flag in flags if flag.startswith(("--triton=", "--triton-metrics"))]


def test_each_of_mlservers_processes_comes_off_the_memory_for_models(deployment):
    assert f"--memory={(4096 - 4 * 256) * 85 // 100}Mi" in containers(deployment)["sidecar"]["args"]


def test_a_variable_that_the_user_gives_replaces_the_charts(deployment):
    variables = containers(deployment)["mlserver"]["env"]
    assert [each["value"] for each in variables if each["name"] == "MLSERVER_DEBUG"] == ["true"]


def test_a_models_code_shares_only_the_model_folder_and_its_output_with_the_sidecar(deployment):
    one, other = ({m["name"] for m in c["volumeMounts"]} for c in containers(deployment).values())
    assert one & other == {"models", "server-output"}


@contextmanager
def answering(status):
    """Yields a port on which every request gets this status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("mlserver", "sidecar", "passes"),
    [(200, 200, True), (200, None, True), (200, 503, False), (400, 200, False), (None, 200, False)],
)
def test_the_liveness_probe_fails_for_mlserver_or_on_the_sidecars_request(
    deployment, mlserver, sidecar, passes
):
    _, *arguments = containers(deployment)["mlserver"]["livenessProbe"]["exec"]["command"]
    with ExitStack() as servers:
        ports = {
            usual: str(servers.enter_context(answering(status)) if status else free_port())
            for usual, status in (("8080", mlserver), ("8090", sidecar))
        }
        arguments = [re.sub("8080|8090", lambda usual: ports[usual[0]], a) for a in arguments]
        assert (subprocess.run([sys.executable, *arguments]).returncode == 0) is passes


def test_the_images_have_the_mlserver_that_the_tests_run(deployment):
    recipe = (DEPLOY / "mlserver.Dockerfile").read_text()
    assert set(tools.MLSERVER_PACKAGES) <= set(recipe.split())
    assert f'FORMATS="{" ".join(tools.MLSERVER_RUNTIMES)}"' in recipe
    version = containers(deployment)["mlserver"]["image"].rpartition(":")[2]
    assert f"mlserver=={version}" in tools.MLSERVER_PACKAGES
    assert f"mlserver-$format=={version}" in recipe
