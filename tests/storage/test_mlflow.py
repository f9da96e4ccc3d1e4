"""`models:/` sources, from a real MLflow server that wants a password."""

import json
import os
from dataclasses import replace

import pytest
from aiohttp import web

from mesh.spec import Recipe
from mesh.state import Fault, Revision
from tests.storage.kit import MODEL, Node, Valve, content, refusal, tarred, under
from tests.support.registries import PASSWORD, Mlflow
from triton_mesh.commands.local.process import free_port

MIB = 2**20
FIXED = {**MODEL, "1/model.py": b"# fixed\n"}


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with Mlflow(tmp_path_factory.mktemp("mlflow")).running() as server:
        server.await_ready()
        publish(server, "plain", MODEL)
        yield server


@pytest.fixture
def node(tmp_path, mlflow):
    node = Node(tmp_path)
    node.add_key("default_mlflow", mlflow.key())
    return node


def publish(mlflow, name, files):
    """Makes a new version, and moves the alias `live` to it."""
    logged = mlflow.log(files)
    mlflow.register(name, f"models:/{logged['model_id']}", "live", model_id=logged["model_id"])
    return logged


async def test_a_version_is_found_by_each_of_its_names(node, mlflow):
    name, newest = "my model+é", {**MODEL, "1/a b+é&.txt": b"x", "1/empty": b""}
    logged = [publish(mlflow, name, files) for files in (MODEL, FIXED, newest)]
    mlflow.ask("registered-models/alias", name=name, alias="live", version="2")
    stage = {"stage": "Production", "archive_existing_versions": False}
    mlflow.ask("model-versions/transition-stage", name=name, version="1", **stage)
    expected = {"/1": MODEL, "/production": MODEL, "@live": FIXED, "/latest": newest}
    for (ending, files), version in zip(expected.items(), "1123", strict=True):
        revision = await node.inspect(f"models:/{name}{ending}")
        assert revision.parts[0].commit == version
        assert content(await node.fetch(revision)) == under("m", files)
    assert await node.files(f"models:/{logged[1]['model_id']}") == under("m", FIXED)


async def test_a_revision_keeps_its_version_when_the_alias_moves(node, mlflow):
    def schema(name):
        return json.dumps({"inputs": [{"name": name, "datatype": "FP32", "shape": [1]}]}).encode()

    publish(mlflow, "moves", {"code.py": b"# one", "schema.json": schema("ONE")})
    recipe = Recipe("models:/moves@live/code.py", schema="models:/moves@live/schema.json")
    found = await node.storage.inspect("m", recipe)
    revision = Revision("r", recipe, found.digest, found.parts)
    publish(mlflow, "moves", {"code.py": b"# two", "schema.json": schema("TWO")})
    served = content(await node.fetch(revision))
    assert served["m/1/model.py"] == b"# one" and b"ONE" in served["m/config.pbtxt"]
    assert await node.storage.has(revision, pinned=True) and not await node.storage.has(revision)
    assert (await node.storage.inspect("m", recipe)).parts[0].commit == "2"
    mlflow.ask("model-versions/delete", "DELETE", name="moves", version="1")
    assert "gone, run triton-mesh reload" in await refusal(node.fetch(revision))


async def test_a_version_may_come_from_a_run(node, mlflow):
    run = mlflow.ask("runs/create", experiment_id="0")["run"]["info"]
    run_id, place = run["run_id"], run["artifact_uri"]
    mlflow.upload(place, under("old") | {"packed.tar.gz": tarred(FIXED)})
    logged = mlflow.log(FIXED, name="new", source_run_id=run_id)
    mlflow.ask("runs/outputs", run_id=run_id, models=[{"model_id": logged["model_id"], "step": 0}])
    for source, files in {
        f"{place}/old": MODEL,
        f"runs:/{run_id}/old": MODEL,
        f"runs:/{run_id}/new": FIXED,
        f"runs:/{run_id}/packed.tar.gz": FIXED,
    }.items():
        version = mlflow.register("of-a-run", source, run_id=run_id)
        assert await node.files(f"models:/of-a-run/{version}") == under("m", files), source


async def test_a_version_may_name_the_proxy_by_its_address(node, mlflow):
    top = f"{mlflow.url}/api/2.0/mlflow-artifacts/artifacts"
    made = mlflow.ask("experiments/create", name="by address", artifact_location=f"{top}/9")
    run = mlflow.ask("runs/create", **made)["run"]["info"]
    mlflow.upload(run["artifact_uri"].removeprefix(top), MODEL)
    mlflow.register("by-address", run["artifact_uri"], run_id=run["run_id"])
    assert await node.files("models:/by-address/1") == under("m")


async def test_files_that_are_logged_again_are_not_taken_for_the_old_ones(node, mlflow):
    place = publish(mlflow, "again", {**MODEL, "1/weights": bytes(17 * MIB)})["artifact_uri"]
    revision = await node.inspect("models:/again/1")
    mlflow.upload(place, {"1/weights": b"1" * 17 * MIB})
    assert "have changed" in await refusal(node.fetch(revision), Fault.CHANGED)


async def test_a_logged_models_large_file_is_not_inspected_and_resumes(node, mlflow):
    described = b"flavors:\n  python_function:\n    loader_module: code\nmodel_uuid: "
    files = {"MLmodel": described + b"one", "weights": os.urandom(17 * MIB)}
    place = publish(mlflow, "large", files)["artifact_uri"]
    async with Valve(mlflow.port) as valve:
        node.add_key("default_mlflow", mlflow.key() | {"url": valve.endpoint})
        revision = await node.inspect("models:/large@live")
        assert valve.passed_bytes < MIB
        valve.cuts_at_bytes = 12 * MIB
        assert content(await node.fetch(revision)) == under("m", files)
        assert valve.cuts == 1 and valve.passed_bytes < 20 * MIB
        mlflow.upload(place, {"MLmodel": described + b"two"})
        assert not await node.storage.has(revision)


async def test_a_version_that_is_too_large_is_refused(tmp_path, mlflow):
    node = Node(tmp_path, max_unpacked_bytes=10)
    node.add_key("default_mlflow", mlflow.key())
    assert "Raise --max-model-size" in await refusal(node.inspect("models:/plain/1"))


async def test_files_in_a_bucket_are_read_from_there(tmp_path, mlflow, s3):
    for folder, files in (("mlflow/1", MODEL), ("mlflow/2", FIXED), ("mlflow/beside", MODEL)):
        for name, data in under(folder, files).items():
            s3.put("models", name, data)
    node = Node(tmp_path, allowed=["models:/in-s3"])
    node.add_key("minio", s3.storage_config("other"))
    node.add_key("ml", mlflow.key() | {"artifacts_key": "minio"})
    mlflow.register("in-s3", "s3://models/mlflow/1", "live")
    revision = await node.inspect("models:/in-s3@live", "ml")
    mlflow.register("in-s3", "s3://models/mlflow/2", "live")
    await node.storage.permit(revision)
    assert revision.parts[0].commit == "1"
    assert content(await node.fetch(revision)) == under("m")
    node.add_key("default_s3", s3.storage_config("other"))
    node.add_key("ml", mlflow.key())
    assert await node.files("models:/in-s3@live", "ml") == under("m", FIXED)
    assert "--allow-source" in await refusal(node.inspect("models:/in-s3@live", "ml", "beside"))


async def test_files_in_azure_are_never_read_from_another_account(tmp_path, mlflow):
    node = Node(tmp_path)
    closed = f"http://127.0.0.1:{free_port()}"
    key = {"type": "azure", "account_name": "mine", "account_key": "a2V5", "endpoint_url": closed}
    node.add_key("mine", key)
    node.add_key("ml", mlflow.key() | {"artifacts_key": "mine"})
    mlflow.register("in-azure", "wasbs://files@other.blob.core.windows.net/1", "live")
    assert "in the Azure account other" in await refusal(node.inspect("models:/in-azure/1", "ml"))


async def test_allow_source_names_models(tmp_path, mlflow):
    node = Node(tmp_path, allowed=["models:/plain"])
    node.add_key("default_mlflow", mlflow.key())
    revision, other = await node.inspect("models:/plain@live"), Recipe("models:/plain-2/1")
    await node.storage.permit(revision)
    await node.storage.probe(revision.recipe)
    assert "--allow-source" in await refusal(node.storage.inspect("m", other))
    assert "--allow-source" in await refusal(node.storage.permit(replace(revision, recipe=other)))


@pytest.mark.parametrize(
    ("changes", "source", "words"),
    [
        ({}, "absent@live", "models:/absent@live"),
        ({}, "plain@other", "alias other not found"),
        ({}, "plain/7", "MLflow has no models:/plain/7"),
        ({}, "plain/Staging", "models:/plain/Staging names no version"),
        ({}, "plain/live", "Invalid Model Version stage"),
        ({}, "plain/1/absent", "there is nothing at models:/plain/1/absent"),
        ({"password": "hunter2"}, "plain/1", "Check the credentials in the storage key ml"),
        ({"url": "{url}/other"}, "plain/1", "its answer is not MLflow's"),
        ({"url": "http://me:hunter2@127.0.0.1:1"}, "plain/1", "has no usable url"),
        ({"type": "http"}, "plain/1", "is of type http, but the source is models:/."),
    ],
)
async def test_a_wrong_key_or_name_is_explained(node, mlflow, changes, source, words):
    node.add_key("ml", mlflow.key() | {k: v.format(url=mlflow.url) for k, v in changes.items()})
    said = await refusal(node.inspect(f"models:/{source}", "ml"))
    assert words in said and PASSWORD not in said and "hunter2" not in said


async def test_a_source_needs_a_key(tmp_path):
    assert "default_mlflow" in await refusal(Node(tmp_path).inspect("models:/plain/1"))


@pytest.mark.parametrize("place", ["{folder}", "file://{folder}", "{other}/m.zip", "dbfs:/m"])
async def test_a_version_leads_neither_to_a_path_nor_to_another_server(node, serve, place):
    seen = []

    async def elsewhere(request):
        seen.append(request.path)
        return web.Response(body=tarred(MODEL))

    async def server(request):
        assert request.headers["Authorization"] == "Bearer hunter2"
        return web.json_response({"artifact_uri": place.format(folder=node.folder, other=other)})

    other = await serve(elsewhere)
    node.add_key("ml", {"type": "mlflow", "url": await serve(server), "token": "hunter2"})
    assert "which MLflow does not serve" in await refusal(node.inspect("models:/m/1", "ml"))
    assert not seen
