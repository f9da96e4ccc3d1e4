"""No key, helper, step, link or registry takes a model outside its owner's limits."""

from copy import copy
from dataclasses import replace

import pytest
from aiohttp import web

from mesh.fleet import Fleet
from mesh.owners import Owner
from mesh.spec import Admitted, Recipe, Spec
from mesh.state import Inspection, Revision, Status, revision_id
from sidecar.node.inspector import Inspector
from sidecar.ports.admin.limit_checks import LimitChecks
from sidecar.storage.cache import Cache
from sidecar.storage.errors import OverLimit
from tests.storage.kit import MODEL, Node, content, ensemble, refusal, tarred, under, write

NEIGHBOUR = b'parameters { key: "k" value { string_value: "$$TRITON_MODEL_DIRECTORY/../search" } }'


def as_ads(node, **limits):
    bound = copy(node)
    bound.storage = node.storage.within(Owner("ads", **limits))
    return bound


async def over_limit(call):
    with pytest.raises(OverLimit) as caught:
        await call
    return str(caught.value)


@pytest.fixture(params=["folder", "bucket"])
def store(request, node, tmp_path):
    """Returns the store's address, and a function that puts files below it."""
    if request.param == "folder":
        return str(tmp_path / "store"), lambda files: write(tmp_path / "store", files)
    s3 = request.getfixturevalue("s3")
    node.add_key("default_s3", s3.storage_config("models"))

    def put(files):
        for name, data in files.items():
            s3.put("models", f"{tmp_path.name}/{name}", data)

    return f"s3://models/{tmp_path.name}", put


@pytest.mark.parametrize("way", ["helper", "step", "parameter", "schema"])
async def test_nothing_beside_a_model_is_read_from_outside(node, store, way):
    (root, put), config = store, MODEL["config.pbtxt"] + NEIGHBOUR
    files = {"step": ensemble("search"), "parameter": MODEL | {"config.pbtxt": config}}
    put(under("ads", files.get(way, MODEL)) | under("search") | {"search/schema.json": b"{}"})
    recipe = Recipe(
        f"{root}/ads",
        helpers=("search",) * (way == "helper"),
        schema=f"{root}/search/schema.json" * (way == "schema"),
    )
    found = await as_ads(node, sources=(root,)).storage.inspect("m", recipe)
    storage = as_ads(node, sources=(f"{root}/ads",)).storage
    said = await over_limit(storage.inspect("m", recipe))
    assert f"{root}/search" in said and "outside the sources of the owner ads." in said
    await over_limit(storage.permit(Revision("r", recipe, found.digest, found.parts)))


async def test_a_repository_is_listed_only_inside(node, store):
    root, put = store
    put(under("ads/one") | under("search/two"))
    storage = as_ads(node, sources=(f"{root}/ads",)).storage
    assert [name for name, *_ in await storage.list_models(f"{root}/ads")] == ["one"]
    await over_limit(storage.list_models(root))


async def test_a_link_must_stay_inside_and_the_nodes_own_list_still_holds(tmp_path):
    source = write(tmp_path / "ads/m")
    write(tmp_path / "search/m")
    (tmp_path / "ads/m/1/theirs").symlink_to(tmp_path / "search/m/1/model.py")
    node = Node(tmp_path)
    ads = as_ads(node, sources=(str(tmp_path / "ads"),))
    assert "1/theirs is a link that leads outside" in await over_limit(ads.inspect(source))
    await over_limit(ads.storage.permit(await node.inspect(source)))
    strict = as_ads(Node(tmp_path, allowed=["/elsewhere"]), sources=(str(tmp_path),))
    assert "--allow-source" in await refusal(strict.inspect(source))


async def test_a_path_is_judged_as_its_key_completes_it(tmp_path, s3):
    node = Node(tmp_path, claims_dir=tmp_path / "claims")
    node.add_key("bucket", s3.storage_config("models"))
    node.add_key("claim", {"type": "pvc", "name": "shared"})
    for name, data in (files := under("keyed/ads") | under("keyed/search")).items():
        s3.put("models", name, data)
    write(tmp_path / "claims/shared", files)
    sources = "s3://models/keyed/ads", "pvc://shared/keyed/ads"
    ads = as_ads(node, sources=sources, storage_keys=("bucket", "claim"))
    for key in ("bucket", "claim"):
        assert await ads.files("keyed/ads", key) == under("m")
        await over_limit(ads.inspect("keyed/search", key))
        await over_limit(ads.storage.permit_recipe(Recipe("keyed/search", key)))
        assert f"storage key {key} is not" in await over_limit(
            as_ads(node).inspect("keyed/ads", key)
        )


async def test_a_default_key_that_matches_a_server_is_not_sent_for_another_owner(node, serve):
    seen, packed = [], tarred(MODEL)

    async def server(request):
        seen.append(request.headers.get("Authorization"))
        return web.Response(body=packed)

    url, ads = await serve(server), as_ads(node, storage_keys=("ads",))
    assert await ads.files(f"{url}/m.tar.gz") == under("m")
    node.add_key("default_http", {"type": "http", "url": url, "headers": {"Authorization": "s"}})
    assert "credentials of default_http" in await over_limit(ads.inspect(f"{url}/m.tar.gz"))
    assert set(seen) == {None}
    assert await as_ads(node).files(f"{url}/m.tar.gz") == under("m")


@pytest.mark.parametrize(
    ("source", "name", "key"),
    [
        ("s3://bucket/m", "default_s3", None),
        ("hf://org/m", "default_hf", None),
        ("oci://registry.test/m", "default_oci", {"type": "oci", "url": "https://registry.test"}),
        ("https://a.blob.core.windows.net/c/m", "default_azure", {"type": "azure"}),
    ],
)
async def test_credentials_that_nobody_named_count_as_the_default_key(
    node, monkeypatch, source, name, key
):
    """`permit_recipe` contacts no store."""
    monkeypatch.setenv("HF_TOKEN", "made-up")
    if key:
        node.add_key(name, key)
    storage = as_ads(node, storage_keys=("ads",)).storage
    assert f"credentials of {name}" in await over_limit(storage.permit_recipe(Recipe(source)))


async def test_a_version_in_mlflow_leads_only_to_the_owners_folders_and_keys(node, serve, s3):
    async def server(_):
        return web.json_response({"artifact_uri": "s3://models/registered"})

    for name, data in under("registered").items():
        s3.put("models", name, data)
    node.add_key("minio", s3.storage_config("models"))
    node.add_key("ads", {"type": "mlflow", "url": await serve(server), "artifacts_key": "minio"})
    keys, model = ("ads", "minio"), ("models:/m/1", "ads")
    assert "storage key minio is not" in await over_limit(as_ads(node).inspect(*model))
    ads = as_ads(node, storage_keys=keys, sources=("models:/m",))
    assert "s3://models/registered is outside" in await over_limit(ads.inspect(*model))
    ads = as_ads(node, storage_keys=keys, sources=("models:/m", "s3://models/registered"))
    assert await ads.files(*model) == under("m")


async def test_a_later_limit_leaves_a_model_its_revision_and_gives_it_no_other(node, tmp_path):
    recipe, fleet = Recipe(write(tmp_path / "search/m")), Fleet()
    cache = Cache(node.new_folder(), node.scratch)
    inspector = Inspector("a", fleet, node.storage, cache, None)
    fleet.specs["m"] = Spec("m", recipe, owner="ads")
    found = await inspector.inspect("m", Inspection("a", 1, recipe, ""))
    target = Revision(revision_id(recipe, found.digest), recipe, found.digest, found.parts)
    fleet.statuses["m"] = Status("m", target=target)
    fleet.owners["ads"] = Owner("ads", sources=("/elsewhere",))

    again = Inspection("a", 2, recipe, found.digest)
    assert (await inspector.inspect("m", again)).digest == found.digest
    assert content(await node.fetch(target)) == under("m")
    reloaded = await inspector.inspect("m", Inspection("a", 3, replace(recipe, reload=1), ""))
    write(tmp_path / "search/m", {"1/model.py": b"# edited"})
    for finding in (reloaded, await inspector.inspect("m", again)):
        assert "outside the sources of the owner ads." in finding.problem.cause
        assert "/elsewhere" not in finding.problem.cause  # Other owners can read a status.


@pytest.mark.parametrize("is_restored", [False, True])
async def test_a_dry_run_and_a_node_pass_a_limit_only_for_the_files_that_were_admitted(
    node, tmp_path, is_restored
):
    recipe, fleet = Recipe(write(tmp_path / "ads/m")), Fleet()
    write(tmp_path / "search", {"old": b"shared once", "new": b"never shared"})
    (link := tmp_path / "ads/m/1/data").symlink_to(tmp_path / "search/old")
    found, spec = await node.storage.inspect("m", recipe), Spec("m", recipe, owner="ads")
    if is_restored:
        spec = replace(spec, admitted=Admitted(found.digest))
    else:
        target = Revision(revision_id(recipe, found.digest), recipe, found.digest, found.parts)
        fleet.statuses["m"] = Status("m", target=target)
    fleet.specs["m"], fleet.owners["ads"] = spec, Owner("ads", sources=(f"{tmp_path}/ads",))
    inspector = Inspector("a", fleet, node.storage, Cache(node.new_folder(), node.scratch), None)
    checks, asked = LimitChecks(fleet, node.storage), Inspection("a", 1, recipe, "")
    assert (await checks.inspect(spec)).digest == found.digest
    assert (await inspector.inspect("m", asked)).digest == found.digest

    link.unlink()
    link.symlink_to(tmp_path / "search/new")
    assert "link that leads outside" in await over_limit(checks.inspect(spec))
    assert "link that leads outside" in (await inspector.inspect("m", asked)).problem.cause
