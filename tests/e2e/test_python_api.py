"""`triton_mesh`, and the commands for many models and for pipelines."""

import json
from itertools import cycle

import pytest

from mesh.spec import Recipe, Spec
from tests.support import wheel
from triton_mesh import AsyncMesh, ErrorCode, Mesh, MeshError
from triton_mesh.commands.local.process import HOST, free_port


@pytest.fixture(scope="module")
def mesh(launch_shared):
    return launch_shared(1)


@pytest.fixture(scope="module")
def api(mesh):
    with Mesh(mesh.nodes[0].address) as api:
        yield api


def on_demand(mesh, name, **script):
    return {
        "name": name,
        "source": str(mesh.controlled(name).write(**script)),
        "copies": {"min": 0},
    }


def code_of(call, *arguments, **options):
    with pytest.raises(MeshError) as raised:
        call(*arguments, **options)
    return raised.value.code


@pytest.mark.side_by_side
def prepare(folder):
    return wheel.unpack(folder)


def test_the_manuals_example_runs_from_a_wheel(mesh, prepared):
    example = wheel.manuals_example().replace("127.0.0.1:8033", mesh.nodes[0].address)
    example = example.replace("/models/m", str(mesh.controlled("m").write()))
    done = wheel.run_python(
        prepared.parent, "-c", f"{example}import triton_mesh\nprint(triton_mesh.__file__)"
    )
    assert done.stdout.startswith(str(prepared)), done.stderr


async def test_the_async_api_has_the_same_methods(mesh):
    async with AsyncMesh(mesh.nodes[0].address) as api:
        assert {n for n in dir(api) if n[0] != "_"} == {n for n in dir(Mesh()) if n[0] != "_"}
        [change] = await api.apply(on_demand(mesh, "awaited"), warm=True)
        assert (change.outcome, (await api.status("awaited")).state) == ("created", "ready")
        assert (await api.describe("awaited")).spec["copies"] == {"min": 0}
        async for update in api.watch("awaited"):
            if update.deleted:
                break
            await api.delete("awaited") if "awaited" in await api.select() else None
        with pytest.raises(MeshError, match="no model named 'awaited'"):
            await api.status("awaited")


@pytest.mark.side_by_side
def test_errors_have_codes(mesh, api):
    with pytest.raises(MeshError, match=r"model 1: memroy: unknown field. Did you mean memory"):
        api.apply({"name": "x", "source": "/x", "memroy": "1Gi"})
    assert code_of(api.apply, "no-such-file.yaml") is ErrorCode.INVALID
    assert code_of(api.select, selector="a b") is ErrorCode.INVALID
    assert code_of(api.retry, "unknown") is ErrorCode.NOT_FOUND
    assert code_of(Mesh, "no address") is ErrorCode.INVALID
    with Mesh(f"{HOST}:{free_port()}") as nobody, Mesh(mesh.nodes[0].triton.address) as triton:
        assert code_of(nobody.nodes) is ErrorCode.UNAVAILABLE
        assert code_of(triton.nodes) is ErrorCode.UNSUPPORTED

    held = mesh.controlled("held")
    held.switch_on("hold-loads")
    fields = {"name": "held", "source": held.write()}
    assert code_of(api.apply, fields, wait=True, timeout=0.5) is ErrorCode.TIMEOUT
    late = mesh.cli("retry", "held", "--timeout=500ms", "--json")
    document = json.loads(late.stdout)
    assert (late.returncode, document["errors"][0]["code"]) == (1, "timeout")
    assert document["models"][0]["state"] == "loading"
    held.switch_off("hold-loads")
    assert [status.state for status in api.wait("held")] == ["ready"]
    assert code_of(api.rollback, "held") is ErrorCode.CONFLICT


@pytest.mark.side_by_side
def test_apply_with_warm_fails_the_build_for_a_broken_on_demand_model(mesh):
    models = json.dumps([on_demand(mesh, "sound"), on_demand(mesh, "broken", broken=True)])
    assert mesh.cli("apply", "-f", "-", "--wait", stdin=models).returncode == 0
    done = mesh.cli("apply", "-f", "-", "--warm", "--json", stdin=models)
    document = json.loads(done.stdout)
    assert (done.returncode, document["ok"]) == (1, False)
    assert [model["state"] for model in document["models"]] == ["retrying", "ready"]
    assert "the weights are corrupt" in document["errors"][0]["message"]
    assert mesh.cli("delete", "sound", "broken").stdout == "broken deleted\nsound deleted\n"


@pytest.mark.side_by_side
def test_commands_choose_models_by_names_globs_and_labels(mesh, api):
    tiers = {"t-1": {"tier": "paid"}, "t-2": {"tier": "free"}, "t-3": {}}
    api.apply(
        [on_demand(mesh, name) | {"labels": labels} for name, labels in tiers.items()], wait=True
    )
    selectors = {"tier": ["t-1", "t-2"], "!tier": ["t-3"], "tier, tier!=paid": ["t-2"]}
    assert {selector: api.select("t-*", selector=selector) for selector in selectors} == selectors
    assert mesh.cli("warm", "-l", "tier=paid", "--wait").returncode == 0
    assert [status.state for status in api.statuses("t-*").models] == ["ready", "idle", "idle"]
    assert api.describe("t-1").spec["copies"] == {"min": 0}

    for arguments, status in (
        (["t-1", "typo"], 1),
        (["x-*"], 1),
        ([], 2),
        (["t-*", "--dry-run"], 0),
    ):
        assert mesh.cli("delete", *arguments).returncode == status
        assert api.select("t-*") == list(tiers)
    assert mesh.cli("delete", "t-[23]").returncode == 0
    assert api.select("t-*") == ["t-1"]


def test_past_its_limit_on_labels_a_scrape_grows_no_more(launch):
    """benchmarks/registry.py counts the series of 20,000 models."""
    mesh = launch(1, "--memory=1Gi")
    mesh.deploy(mesh.controlled("loaded").spec())
    recipe = Recipe(str(mesh.controlled("idle").write()))

    def series_after_asking_for(numbers):
        names = [f"m{number}" for number in numbers]
        mesh.apply(*(Spec(name, recipe, min_copies=0, unloaded=True) for name in names))
        with mesh.traffic(cycle(names).__next__, pause_s=0) as traffic:
            traffic.await_more(len(names))
        lines = mesh.nodes[0].get("/metrics", 30)[1].splitlines()
        return sum(not line.startswith("#") for line in lines)

    series = series_after_asking_for(range(600))
    assert 1000 < series < 10_000
    assert series_after_asking_for(range(600, 900)) < series + 100
