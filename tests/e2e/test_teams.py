"""An owner's token changes that owner's models, and no other's by any call."""

import http.client
from contextlib import closing

import pytest
from tritonclient.utils import InferenceServerException

from triton_mesh import ErrorCode, Mesh, MeshError
from triton_mesh.commands.local import traffic
from triton_mesh.commands.local.process import HOST, wait_until


@pytest.fixture(scope="module")
def mesh(launch_shared, tmp_path_factory):
    tokens = tmp_path_factory.mktemp("owners")
    (tokens / "ads").write_text("ads-token\n")
    (tokens / "search").write_text("old-token\nsearch-token\n")
    mesh = launch_shared(
        1, "--admin-token=root", "--inference-token=user", f"--owner-tokens={tokens}"
    )
    mesh.tokens, source = tokens, mesh.controlled("m").write()
    mesh.model = lambda name, **fields: {
        "name": name,
        "source": source,
        "copies": {"min": 0},
        **fields,
    }
    address = mesh.nodes[0].address
    with Mesh(address, token="root") as mesh.root, Mesh(address, token="ads-token") as mesh.ads:
        mesh.root.apply([mesh.model("theirs", owner="search"), mesh.model("nobodys")], wait=True)
        yield mesh


def in_triton_s_words(mesh, verb, model):
    with traffic.client(mesh.nodes[0].address) as client:
        getattr(client, f"{verb}_model")(model, headers={"authorization": "Bearer ads-token"})


def press_retry(mesh, model):
    headers = {"X-Triton-Mesh-Page": "1", "Sec-Fetch-Site": "same-origin"}
    headers["Authorization"] = "Bearer ads-token"
    with closing(http.client.HTTPConnection(HOST, mesh.nodes[0].http_port)) as connection:
        connection.request("POST", f"/page/retry?model={model}", headers=headers)
        return connection.getresponse().status


@pytest.mark.parametrize("name", ["theirs", "nobodys"])
def test_no_call_changes_anothers_model(mesh, name):
    ads, before = mesh.ads, mesh.root.export()
    calls = (
        lambda: ads.apply(mesh.model(name)),
        lambda: ads.apply(mesh.model(name), force=True),
        lambda: ads.apply(mesh.model(name, owner="search")),
        lambda: ads.apply([mesh.model("new"), mesh.model(name)]),
        lambda: ads.apply(mesh.model("gift", owner="search")),
        lambda: ads.apply([], owner="search", prune=True),
        lambda: ads.delete(name, force=True),
        lambda: ads.rollback(name, to="00000000"),
        lambda: ads.promote(name),
        *(
            lambda call=call: call(name)
            for call in (ads.retry, ads.reload, ads.rollback, ads.warm, ads.logs)
        ),
        ads.drain,
        ads.doctor,
    )
    for call in calls:
        with pytest.raises(MeshError) as raised:
            call()
        assert raised.value.code is ErrorCode.PERMISSION_DENIED, raised.value
    for verb in ("load", "unload"):
        with pytest.raises(InferenceServerException, match="only the models of ads"):
            in_triton_s_words(mesh, verb, name)
    assert press_retry(mesh, name) == 403
    assert mesh.root.export() == before


@pytest.mark.side_by_side
def test_an_owner_manages_and_prunes_only_its_own(mesh):
    ads = mesh.ads
    ads.apply([mesh.model("ours"), mesh.model("stale")], warm=True)
    assert ads.status("ours").owner == "ads"
    in_triton_s_words(mesh, "unload", "ours")
    in_triton_s_words(mesh, "load", "ours")
    assert press_retry(mesh, "ours") == 200
    assert "admin token" in ads.logs("ours").notes[0]
    made = ads.apply(mesh.model("ours"), prune=True)
    assert [change.model for change in made if change.outcome == "deleted"] == ["stale"]
    assert {"ours", "theirs", "nobodys"} <= set(ads.select())


def test_an_admin_who_takes_a_model_over_is_told_so(mesh):
    mesh.ads.apply(mesh.model("moved"))
    [change] = mesh.root.apply(mesh.model("moved"), owner="search")
    assert "search takes it over from ads" in change.warning
    assert mesh.root.delete("moved") == "moved deleted. It belonged to search"


def test_objects_of_one_name_from_two_namespaces_do_not_overwrite_each_other(mesh):
    def service(namespace):
        predictor = {"minReplicas": 0, "model": {"storageUri": str(mesh.model("")["source"])}}
        metadata = {"name": "twin", "namespace": namespace}
        return {"kind": "InferenceService", "metadata": metadata, "spec": {"predictor": predictor}}

    mesh.root.apply(service("staging"))
    with pytest.raises(MeshError, match="namespace staging, and this one is in prod"):
        mesh.root.apply(service("prod"))
    mesh.root.apply(service("prod"), force=True)
    assert mesh.root.select(selector="triton-mesh/namespace=prod") == ["twin"]


@pytest.mark.side_by_side
def test_a_token_that_is_taken_out_of_the_folder_stops_working(mesh):
    def refused():
        try:
            old.status("theirs")
        except MeshError as error:
            return error.code is ErrorCode.UNAUTHENTICATED

    with Mesh(mesh.nodes[0].address, token="old-token") as old:
        assert not refused()
        (mesh.tokens / "search").write_text("search-token\n")
        wait_until(refused)
