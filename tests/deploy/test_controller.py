"""The controller between a real API server, which can be killed, and a real mesh."""

import json
from contextlib import contextmanager
from dataclasses import replace

import pytest

from mesh.owners import Owner
from mesh.spec import Manager, Recipe
from tests.deploy.apiserver import ApiServer, collection
from tests.deploy.chart import NAME, NAMESPACE, render
from tests.support import kserve
from tests.support.teams import team_flags, token_of
from triton_mesh.commands.local.process import Process, python_module, wait_until


@pytest.fixture
def mesh(launch, tmp_path):
    mesh = launch(1, f"--pvc-dir={tmp_path}/claims")
    mesh.claim = tmp_path / "claims" / "models"
    return mesh


def prepare(folder):
    servers = [ApiServer(folder / name) for name in ("to-kill", "shared")]
    with servers[0].running(), servers[1].running():
        define_kinds(servers[1])
        yield servers


@pytest.fixture
def apiserver(prepared):
    return prepared[0]


@pytest.fixture
def shared_apiserver(prepared):
    """For the tests that leave it running."""
    return prepared[1]


@contextmanager
def controller(mesh, apiserver, folder, *flags, **variables):
    options = f"--server={mesh.nodes[0].address}", f"--namespace={NAMESPACE}"
    environment = {"KUBECONFIG": str(apiserver.kubeconfig), **variables}
    command = python_module("triton_mesh", "controller", *options, *flags)
    process = Process("controller", command, folder / "controller.log", environment)
    try:
        yield process
        assert process.running
    finally:
        process.kill()
        print(process.log.read_text())


class Object:
    def __init__(self, apiserver, manifest):
        self._server = apiserver
        self._path = f"{collection(manifest)}/{manifest['metadata']['name']}"
        apiserver.create(manifest)

    def read(self):
        return json.loads(self._server.call("GET", self._path)[1])

    def await_status(self, text):
        wait_until(lambda: text in json.dumps(self.read().get("status")), every_s=0.1)
        return self.read()["status"]

    def annotate(self, key, value):
        """A patch cannot conflict with a status that the controller writes meanwhile."""
        patch = {"metadata": {"annotations": {key: value}}}
        assert self._server.call("PATCH", self._path, patch)[0] == 200

    def delete(self):
        assert self._server.call("DELETE", self._path)[0] == 200


def define_kinds(apiserver):
    for manifest in render({"controller": {"installDefinitions": True}}):
        if manifest["kind"] == "CustomResourceDefinition":
            apiserver.create(manifest)


def names(mesh):
    return [report.name for report in mesh.admin("reports")]


def test_only_an_object_that_the_api_server_says_is_gone_loses_its_model(mesh, apiserver, tmp_path):
    for name in ("kept", "dropped"):
        mesh.controlled(name).write(at=mesh.claim / name)
    orphan = Manager(f"Predictor {NAMESPACE}/orphan")
    mesh.apply(mesh.controlled("orphan").spec(copies=0, manager=orphan))
    mesh.apply(mesh.controlled("by-hand").spec(copies=0))

    with controller(mesh, apiserver, tmp_path) as process:
        wait_until(lambda: process.log.read_text().count("no such kind is defined") == 2)
        assert names(mesh) == ["by-hand", "orphan"]
    define_kinds(apiserver)
    kept = Object(apiserver, kserve.predictor("kept", "models", "kept"))
    dropped = Object(apiserver, kserve.inference_service("dropped", "pvc://models/dropped"))
    with controller(mesh, apiserver, tmp_path):
        assert kept.await_status('"Loaded"')["available"] is True
        dropped.await_status('"Loaded"')
        wait_until(lambda: names(mesh) == ["by-hand", "dropped", "kept"])

    apiserver.kill()
    process.log.unlink()
    with controller(mesh, apiserver, tmp_path) as process:
        wait_until(lambda: process.log.read_text().count("the list of") >= 2)
        assert names(mesh) == ["by-hand", "dropped", "kept"]
        apiserver.start()
        Object(apiserver, kserve.inference_service("new", "pvc://models/kept", 0)).await_status(
            "Standby"
        )
        apiserver.kill()  # Now under its watches.
        apiserver.start()
        dropped.delete()
        wait_until(lambda: names(mesh) == ["by-hand", "kept", "new"])


def test_an_object_keeps_other_writers_out_and_is_retried_by_an_annotation(
    mesh, shared_apiserver, tmp_path
):
    apiserver = shared_apiserver
    model = mesh.controlled("flaky")
    model.write(at=mesh.claim / "flaky")
    model.switch_on("broken")
    once = {"triton-mesh/retry.attempts": "1"}
    flaky = Object(
        apiserver, kserve.inference_service("flaky", "pvc://models/flaky", annotations=once)
    )
    with controller(mesh, apiserver, tmp_path):
        flaky.await_status("the weights are corrupt")
        mesh.await_state("flaky", "failed")
        model.switch_off("broken")
        flaky.annotate("triton-mesh/retry", "1")
        flaky.await_status('"Loaded"')

        refused = mesh.cli("delete", "flaky")
        assert refused.returncode == 1
        assert f"managed by InferenceService {NAMESPACE}/flaky" in refused.stderr

        flaky.annotate("triton-mesh/memroy", "1Gi")
        status = flaky.await_status("Did you mean memory?")["modelStatus"]
        assert status["transitionStatus"] == "InvalidSpec"
        assert status["states"]["activeModelState"] == "Loaded"
        assert mesh.ask("flaky")


def test_with_an_owners_token_it_adopts_its_models_and_shows_that_owners_limits(
    launch, shared_apiserver, tmp_path
):
    apiserver = shared_apiserver
    mesh = launch(1, f"--pvc-dir={tmp_path}/claims", *team_flags(tmp_path, NAMESPACE))
    model, source = mesh.controlled("earlier"), "pvc://models/earlier"
    model.write(at=tmp_path / "claims/models/earlier")
    fields = {"priority": 3, "memory_bytes": 2**28, "max_copies": 0}
    manager = Manager(f"InferenceService {NAMESPACE}/earlier")
    mesh.deploy(replace(model.spec(manager=manager, **fields), recipe=Recipe(source)))
    revision = mesh.status("earlier").target_revision
    mesh.apply_owners(Owner(NAMESPACE, memory_bytes=2**28))

    def service(name, priority):
        notes = {"triton-mesh/priority": str(priority), "triton-mesh/memory": "256Mi"}
        return Object(apiserver, kserve.inference_service(name, source, annotations=notes))

    earlier, greedy = service("earlier", 3), service("greedy", 3)
    with controller(mesh, apiserver, tmp_path, TRITON_MESH_OWNER_TOKEN=token_of(NAMESPACE)):
        assert earlier.await_status('"Loaded"')["modelStatus"]["transitionStatus"] == "UpToDate"
        status = greedy.await_status(f"above the max_priority of the owner {NAMESPACE}")
        assert status["modelStatus"]["transitionStatus"] == "InvalidSpec"
        greedy.annotate("triton-mesh/priority", "0")
        greedy.await_status("quota")
        mesh.admin("apply", [], owner=NAMESPACE, prune=True)
        adopted = mesh.status("earlier")
        assert (adopted.owner, adopted.target_revision) == (NAMESPACE, revision)
        assert len(model.journal("loads")) == 1
        for each in (greedy, earlier):
            each.delete()
        wait_until(lambda: not {"greedy", "earlier"} & set(names(mesh)))


def test_each_pools_deployment_is_scaled_by_that_pools_demand(mesh, shared_apiserver, tmp_path):
    apiserver = shared_apiserver
    mesh.add("--pool=other", "--label=pool=other")
    for manifest in render({"replicas": 1, "pools": {"other": {}}}):
        if manifest["kind"] == "Deployment":
            apiserver.create(manifest)
    mesh.apply(mesh.controlled("wide").spec(copies=3, node_labels=("pool=other",)))

    def replicas(name):
        path = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{name}"
        return json.loads(apiserver.call("GET", path)[1])["spec"]["replicas"]

    scaling = f"--scale={NAME}", "--min-replicas=1", f"--scale-pool=other:{NAME}-other:1:8"
    with controller(mesh, apiserver, tmp_path, "--no-objects", "--up-after=0s", *scaling):
        wait_until(lambda: replicas(f"{NAME}-other") == 3)
    assert replicas(NAME) == 1
