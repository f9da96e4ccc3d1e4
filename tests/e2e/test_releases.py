"""A pipeline verifies, promotes, reloads and goes back, and the limits keep watch."""

import asyncio
import re
import shutil

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from mesh.spec import RolloutLimits
from sidecar import modelfile
from sidecar.modelfile.writer import fields_of
from triton_mesh import AsyncMesh, ErrorCode, Mesh, MeshError
from triton_mesh.commands.local.traffic import client

pytestmark = pytest.mark.side_by_side
LIMITS = RolloutLimits(error_percent=5, min_requests=10)
TARGET = {"triton-mesh-revision": "target"}


@pytest.fixture(scope="module")
def mesh(launch_shared):
    return launch_shared(2)


@pytest.fixture(scope="module")
def api(mesh):
    with Mesh(mesh.nodes[0].address) as api:
        yield api


def fields(model, label="v1", **more):
    return fields_of(model.spec(label, **more))


def ask_with(mesh, model, input_name):
    tensor = triton.InferInput(input_name, [1], "INT64")
    tensor.set_data_from_numpy(np.array([7], dtype=np.int64))
    with client(mesh.nodes[0].address) as connection:
        return connection.infer(model, [tensor], client_timeout=30).as_numpy("WHO")[0].decode()


def test_a_revision_that_renames_its_input_is_rolled_back_after_its_takeover(mesh, api):
    model = mesh.controlled("renamed")
    mesh.deploy(model.spec())
    folder = model.write("v2")
    for file in (folder / "config.pbtxt", folder / "1" / "model.py"):
        file.write_text(file.read_text().replace('"IN"', '"INPUT"'))
    mesh.deploy(model.spec("v2", limits=LIMITS))
    mesh.await_copies("renamed", "ready")
    model.switch_on("hold-v1")

    for name in ["NOPE"] * 20 + ["IN"] * 10:  # No revision has the first, which is a mistake.
        with pytest.raises(InferenceServerException, match="input"):
            ask_with(mesh, "renamed", name)
    report = mesh.await_status("renamed", lambda report: report.verdict.result == "failed")
    assert (report.verdict.new.requests, report.verdict.new.errors) == (10, 10)
    assert ask_with(mesh, "renamed", "INPUT").endswith("v2")  # Nobody waits for the load.

    model.switch_off("hold-v1")
    with pytest.raises(MeshError, match="100% of its 10 requests failed"):
        api.verify("renamed")
    assert mesh.ask("renamed").endswith("v1")
    mesh.await_copies("renamed", "ready")
    described = mesh.cli("describe", "renamed").stdout
    assert re.search(rf"{report.target_revision} +rolled back +0 +10 +100% ", described)
    refused = mesh.cli("promote", "renamed")
    assert refused.returncode == 1 and "100% of its 10 requests failed" in refused.stderr


def test_an_idle_models_shadow_is_loaded_verified_and_promoted_and_mistakes_do_not_undo_it(
    mesh, api
):
    model = mesh.controlled("shadowed")
    api.apply(fields(model, copies=0), wait=True)
    with pytest.raises(MeshError, match=r"Set rollout\.max_errors"):
        api.apply(fields(model, "v2", copies=0, shadow_percent=100), verify=True)
    assert api.status("shadowed").source.endswith("v1/shadowed")

    new = fields(model, "v2", copies=0, shadow_percent=100, limits=LIMITS)
    called = []

    def call_once_held(status):
        if status.canary_held and not called:
            called.extend(mesh.ask("shadowed") for _ in range(10))

    [change] = api.apply(new, verify=True, on_change=call_once_held, timeout=120)
    verdict = change.verdict
    assert (verdict.result, verdict.new.requests, verdict.new.errors) == ("passed", 10, 0)
    assert all(who.endswith("v1") for who in called)

    async def promote(**options):
        async with AsyncMesh(mesh.nodes[1].address) as other:
            return await other.promote("shadowed", wait=True, **options)

    with pytest.raises(MeshError, match=f"is {verdict.revision} from .* and not 0badcafe"):
        asyncio.run(promote(revision="0badcafe"))
    assert asyncio.run(promote(revision=verdict.revision)).verdict.new == verdict.new
    mesh.await_copies("shadowed", "ready")
    assert "already" in api.promote("shadowed").message

    for _ in range(20):
        with pytest.raises(InferenceServerException):
            ask_with(mesh, "shadowed", "NOPE")
    [again] = api.apply(new, reload=True, verify=True, timeout=120)
    assert (again.outcome, again.verdict.result) == ("unchanged", "passed")
    assert again.verdict.watched_until and mesh.ask("shadowed").endswith("v2")


def test_a_canary_with_too_few_requests_times_out_and_a_newer_spec_ends_the_wait(mesh, api):
    model = mesh.controlled("quiet")
    mesh.deploy(model.spec())
    canary = fields(model, "v2", canary_percent=10, limits=LIMITS)
    api.apply(canary, wait=True)
    for _ in range(3):
        mesh.ask("quiet", headers=TARGET)
    mesh.await_status("quiet", lambda report: report.verdict.new.requests == 3)
    with pytest.raises(MeshError, match="has had 3 of the 10 requests") as raised:
        api.apply(canary, verify=True, timeout=3)
    assert raised.value.code is ErrorCode.TIMEOUT
    assert raised.value.models[0].verdict.min_requests == 10

    with pytest.raises(MeshError, match="was given another spec meanwhile") as raised:
        api.verify("quiet", on_change=lambda _: mesh.apply(model.spec()))
    assert raised.value.code is ErrorCode.CONFLICT
    with pytest.raises(MeshError, match="at least one model"):
        api.verify()

    api.apply(canary, wait=True)
    assert "rollout.canary is cleared" in api.rollback("quiet")


def test_files_that_are_edited_in_place_are_reloaded_and_can_be_returned_to(mesh, api):
    model = mesh.controlled("edited")
    spec, revisions = fields(model), []
    for label in ("v1", "v2", "v3"):
        model.write(label, at=model.source())
        assert api.apply(spec, reload=True, wait=True)[0].outcome != "unchanged"
        [again] = api.apply(spec, reload=True)
        assert (again.outcome, again.warning) == ("unchanged", "")
        revisions.append(api.status("edited").serving_revision)
    listed = re.findall(
        r"^(\w{8}) +\d{4}-\S+Z +/\S+/edited$", mesh.cli("describe", "edited").stdout, re.M
    )
    assert listed == revisions[1::-1]

    assert mesh.cli("rollback", "edited", "--to", revisions[0], "--wait").returncode == 0
    assert mesh.ask("edited").endswith("v1")
    for options in (["--dry-run"], ["--wait"]):
        done = mesh.cli("apply", "-f-", "--reload", *options, stdin=modelfile.write([model.spec()]))
        assert f"undoes a rollback, which took it off revision {revisions[2]}" in done.stdout
    assert mesh.ask("edited").endswith("v3")

    shutil.rmtree(model.source())
    with pytest.raises(MeshError, match="cannot tell whether its files were edited"):
        api.apply(spec, reload=True)


def test_the_same_file_after_a_rollback_says_that_it_undoes_it(mesh, api):
    model = mesh.controlled("undone")
    for label in ("v1", "v2"):
        mesh.deploy(model.spec(label))
    api.rollback("undone")
    for dry_run in (True, False):
        [change] = api.apply(fields(model, "v2"), dry_run=dry_run)
        assert change.undoes_rollback and "undoes a rollback" in change.warning
    assert not api.apply(fields(model, "v2"))[0].undoes_rollback
