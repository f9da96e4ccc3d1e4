"""The repository API, statistics, calls that cannot cross hosts, and clients of other makes."""

import json
import subprocess

import pytest
from tritonclient.utils import InferenceServerException

from tests.support import provision
from tests.support.stateful import Connection, request
from triton_mesh.commands.local.process import wait_until
from triton_mesh.commands.local.traffic import ask, client


@pytest.fixture(scope="module")
def mesh(launch_shared):
    mesh = launch_shared(2, "--scale-down-after=1s")
    mesh.deploy(mesh.controlled("m").spec(copies=2))
    return mesh


@pytest.fixture
def connection(mesh):
    with client(mesh.nodes[0].address) as connection:
        yield connection


def index(connection):
    return {model.name: model.state for model in connection.get_model_repository_index().models}


def test_unload_and_load_work_on_the_whole_fleet(mesh, connection):
    controlled = mesh.controlled("toggled")
    mesh.deploy(controlled.spec())
    connection.load_model("toggled")
    assert len(controlled.journal("loads")) == 1

    connection.unload_model("toggled")
    assert not connection.is_model_ready("toggled")
    mesh.await_copies("toggled")
    assert index(connection) == {"m": "READY", "toggled": "UNAVAILABLE"}
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*has no available versions"):
        ask(connection, "toggled")
    assert "unloaded: true" in mesh.cli("export").stdout

    connection.load_model("toggled")
    assert index(connection)["toggled"] == "READY"
    controlled.write("v2", at=controlled.source())
    connection.load_model("toggled")
    assert ask(connection, "toggled").endswith("v2")

    controlled.write("v3", at=controlled.source(), broken=True)
    with pytest.raises(InferenceServerException, match="the weights are corrupt"):
        connection.load_model("toggled")
    mesh.admin("delete", "toggled")


def test_a_load_cannot_bring_its_own_config_or_files_or_name(connection):
    for options in ({"config": "{}"}, {"config": "{}", "files": {"file:1/model.py": b"x"}}):
        with pytest.raises(InferenceServerException, match="triton-mesh apply"):
            connection.load_model("m", **options)
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        connection.load_model("nope")


def test_statistics_are_summed_over_copies(mesh, connection):
    def counted(name):
        [entry] = [
            s for s in connection.get_inference_statistics(name).model_stats if s.name == "m"
        ]
        return entry.inference_count, entry.inference_stats.success.count

    before = counted("m")[0]
    assert len({mesh.ask("m", node) for node in mesh.nodes * 3}) == 2
    wait_until(lambda: min(counted("m")) >= before + 6)  # Triton counts after it has answered.
    assert counted("m") == counted("") == (before + 6, before + 6)


def test_what_cannot_cross_hosts_is_refused_with_the_reason(connection):
    connection.unregister_system_shared_memory()
    assert not connection.get_cuda_shared_memory_status().regions
    with pytest.raises(InferenceServerException, match="belongs to one host"):
        connection.register_system_shared_memory("region", "/key", 8)
    with pytest.raises(InferenceServerException, match="belongs to one Triton"):
        connection.get_log_settings()


@pytest.mark.parametrize(
    "header", ["mm-vmodel-id", "mm-model-id", "mm-vmodel-id-bin", "mm-model-id-bin"]
)
def test_modelmesh_headers_name_the_model_when_the_request_does_not(mesh, header):
    def naming(model):
        return {"metadata": [(header, model.encode() if header.endswith("-bin") else model)]}

    with Connection(mesh.nodes[0].address) as connection:
        assert connection.infer(request("", 4), **naming("m"))[0] == 4
        assert connection.infer(request("m", 5), **naming("another"))[0] == 5


def test_grpcurl_lists_and_calls_the_services_through_reflection(mesh):
    program = provision.program("grpcurl")

    def grpcurl(*arguments, data=None):
        body = ["-d", json.dumps(data)] if data is not None else []
        command = [program, "-plaintext", *body, mesh.nodes[0].address, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert {"inference.GRPCInferenceService", "tritonmesh.v1.Admin"} <= set(grpcurl("list").split())
    tensor = {"name": "IN", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [7]}}
    for method in ("ModelInfer", "ModelStreamInfer"):
        body = {"model_name": "m", "inputs": [tensor]}
        assert "BwAAAAAAAAA=" in grpcurl(f"inference.GRPCInferenceService/{method}", data=body)
    assert "node-2" in grpcurl("tritonmesh.v1.Admin/ListNodes", data={})
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check", data={})
