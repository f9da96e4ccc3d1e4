"""What each kind of token can do and see, by every call, on the holder and on its peer.

The owner `vault` is private, and each of its models has "secret" in its name and its source.
"""

import base64
import http.client
import queue
import re
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from tritonclient.grpc import InferInput
from tritonclient.utils import InferenceServerException

from mesh.owners import Owner
from sidecar.protocols.calls.envelope import CALLER, HOP, KEY
from sidecar.records import codec
from tests.support import calls, language_models, stateful
from tests.support.calls import Client, Needs, Subject, renamed
from tests.support.harness import etcd_call, metric
from triton_mesh import ErrorCode, Mesh, MeshError
from triton_mesh.commands.local import traffic
from triton_mesh.commands.local.process import HOST, free_port, wait_until

TOKENS = {
    "none": "",
    "inference": "user",
    "other": "ads-token",
    "own": "own-token",
    "admin": "root",
}
STRANGERS = ("none", "inference", "other")
PASSES = {
    Needs.NOTHING: {*TOKENS},
    Needs.READER: {*TOKENS} - {"none"},
    Needs.OWNER: {"other", "own", "admin"},
    Needs.ADMIN: {"admin"},
    Needs.KEY: set(),
}
REFUSALS = {"UNAUTHENTICATED", "PERMISSION_DENIED", "401", "403"}
OPEN_TO_OWNERS = (Needs.NOTHING, Needs.READER, Needs.OWNER)
OF_A_NEIGHBOUR = ("Export", "GetStatus", "WatchStatus", "ListEvents", "Explain", "GetLogs")
SECRETS = re.compile("secret|vault")
ON_HOLDER, ON_PEER = {"node_labels": {"is": "holder"}}, {"node_labels": {"is": "peer"}}


@pytest.fixture(scope="module")
def mesh(launch_shared, tmp_path_factory):
    tokens = tmp_path_factory.mktemp("owners")
    (tokens / "ads").write_text("ads-token\n")
    (tokens / "search").write_text("old-token\nsearch-token\n")
    for owner, token in (("vault", "own-token"), ("shy", "shy-token"), ("maps", "maps-token")):
        (tokens / owner).write_text(token)
    mesh = launch_shared(
        0, "--admin-token=root", "--inference-token=user", f"--owner-tokens={tokens}"
    )
    for flags in (("--label=is=holder", "--memory=8Gi"), ("--label=is=peer", "--memory=500Mi")):
        port = free_port()
        mesh.prepare(*flags, f"--rest-listen={HOST}:{port}").rest_port = port
    mesh.start_nodes(*mesh.nodes)
    mesh.tokens, source = tokens, mesh.controlled("m").write()
    mesh.model = lambda name, **fields: {
        "name": name,
        "source": source,
        "copies": {"min": 0},
        **ON_HOLDER,
        **fields,
    }
    mesh.echo, mesh.cold = mesh.controlled("secret-echo"), mesh.controlled("secret-cold")
    chat = language_models.write(mesh.folder / "secret-chat", adapters=["tuned"])
    chain = stateful.ensemble(mesh.folder / "secrets", "secret-chain", "label").recipe.source
    mesh.secret = partial(mesh.model, owner="vault", source=mesh.echo.write())
    address = mesh.nodes[0].address
    with Mesh(address, token="root") as mesh.root, Mesh(address, token="ads-token") as mesh.ads:
        models = [
            mesh.model("theirs", owner="search"),
            mesh.model("nobodys"),
            mesh.secret("secret-echo", copies={"min": 1}),
            mesh.secret("secret-chat", source=chat, copies={"min": 1}),
            mesh.secret("secret-cold", source=mesh.cold.write()),
            mesh.secret("secret-chain", source=chain),
        ]
        mesh.root.apply([Owner("vault", private=True), *models], wait=True)
        with Mesh(mesh.nodes[1].address, token="root") as peer:
            wait_until(lambda: {"secret-echo", "secret-chat"} <= ready_for(peer))
        yield mesh


def ready_for(client):
    return {each.name for each in client.reports() if each.state == "ready"}


def bearing(token):
    return {"authorization": f"Bearer {token}"} if token else {}


def key_of(mesh, node):
    key = base64.b64encode(f"/triton-mesh/default/node/{node.name}".encode()).decode()
    [stored] = etcd_call(mesh.etcd, "kv/range", {"key": key})["kvs"]
    return codec.decode(base64.b64decode(stored["value"]))[0].transfer_key


def as_if_absent(client, row, headers, model):
    """Returns the answer, which must be that for a name which no model has."""
    answer, absent = client.call(row, headers, model), client.call(row, headers, "no-such-model")
    assert renamed(answer, model, "no-such-model") == absent, (row, headers)
    return absent


def leaks(answer):
    return [line for line in answer.text.replace("}, {", "\n").splitlines() if SECRETS.search(line)]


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


@pytest.mark.side_by_side
@pytest.mark.parametrize("place", [0, 1], ids=["holder", "peer"])
def test_every_call_with_every_kind_of_token(mesh, place):
    node, spare, wrong = mesh.nodes[place], f"secret-spare-{place}", []
    names = {Subject.ECHO: "secret-echo", Subject.CHAT: "secret-chat", Subject.SPARE: spare}
    with closing(Client(node)) as client, Mesh(node.address, token="root") as root:
        for row in calls.ROWS:
            model = names.get(row.subject, "")
            for kind, token in TOKENS.items():
                if model == spare and kind in ("none", "admin"):
                    root.apply(mesh.secret(spare))
                if model and kind in STRANGERS:
                    answer = as_if_absent(client, row, bearing(token), model)
                else:
                    answer = client.call(row, bearing(token), model)
                if kind not in PASSES[row.needs]:
                    is_right = answer.code in REFUSALS
                elif kind in STRANGERS and model:
                    is_right = answer.code not in REFUSALS
                else:
                    is_right = answer.code == row.gives
                if kind in STRANGERS:
                    is_right &= "vault" not in answer.text if row.quotes else not leaks(answer)
                elif row.lists:
                    is_right &= bool(leaks(answer))
                if not is_right:
                    wrong.append(
                        (row.name, kind, answer.code, leaks(answer)[:3] or answer.text[:300])
                    )
    assert wrong == []


@pytest.mark.side_by_side
def test_the_calls_between_nodes_need_the_key_of_the_node_that_is_called(mesh):
    holder, peer = ({KEY: key_of(mesh, node)} for node in mesh.nodes)
    with closing(Client(mesh.nodes[0])) as client:
        for row in calls.ROWS:
            if row.needs is Needs.KEY:
                assert client.call(row, peer).code == "PERMISSION_DENIED", row
                assert client.call(row, holder).code not in REFUSALS, row
            elif row.port == "grpc" and row.needs in (Needs.OWNER, Needs.ADMIN):
                posing = holder | bearing("user") | {CALLER: "/admin"}
                assert client.call(row, posing, "no-such-model").code in REFUSALS, row


@pytest.mark.side_by_side
def test_a_client_cannot_pass_for_a_peer_and_a_peer_cannot_let_a_stranger_in(mesh):
    node, hop = mesh.nodes[0], {HOP: mesh.root.status("secret-echo").serving_revision}
    key, rows = key_of(mesh, node), [r for r in calls.TRITON if r.needs is Needs.READER]
    [infer] = [row for row in rows if row.name.endswith(".ModelInfer")]
    with closing(Client(node)) as client:
        for row in (row for row in rows if row.subject is not Subject.NONE):
            for forged in ({}, {CALLER: "/admin"}, {KEY: "stale", CALLER: "vault"}):
                answer = client.call(row, hop | forged | bearing("own-token"), "secret-echo")
                assert answer.code == "UNAVAILABLE" and "refused" in answer.text, (row, answer)
            vouched = hop | bearing("user") | {KEY: key, CALLER: "ads"}
            assert "not-open" in as_if_absent(client, row, vouched, "secret-echo").text, row
        assert client.call(infer, vouched | {CALLER: "vault"}, "secret-echo").code == "OK"


@pytest.mark.side_by_side
@pytest.mark.parametrize("place", [0, 1], ids=["holder", "peer"])
def test_no_other_way_of_naming_a_private_model_finds_it_or_loads_it(mesh, place):
    stranger, revision = bearing("ads-token"), mesh.root.status("secret-echo").serving_revision
    about_one = [row for row in calls.ROWS if row.subject is not Subject.NONE]
    [infer] = [row for row in about_one if row.name.endswith(".ModelInfer")]
    of_triton = [row for row in about_one if row in calls.TRITON or row in calls.REST]
    with closing(Client(mesh.nodes[place])) as client:
        for row in of_triton:
            for name in ("secret-cold", f"secret-echo__{revision}", "preprocess"):
                as_if_absent(client, row, stranger, name)
        by_header = partial(client.call, infer, model="")
        assert by_header(bearing("own-token") | {"mm-vmodel-id": "secret-echo"}).code == "OK"
        answer = by_header(stranger | {"mm-vmodel-id": "secret-echo"})
        assert answer == client.call(infer, stranger, "secret-echo")
        [unnamed] = [row for row in about_one if row.name == "POST /tokenize"]
        assert "has 0 language models" in client.call(unnamed, stranger).text
    large = InferInput("IN", [100_000], "INT64").set_data_from_numpy(np.zeros(100_000, np.int64))
    with traffic.client(mesh.nodes[place].address) as connection:
        connection.infer("secret-echo", [large], headers=bearing("own-token"))
        with pytest.raises(InferenceServerException, match="unknown model: 'secret-echo' is not f"):
            connection.infer("secret-echo", [large], headers=stranger)
    assert mesh.root.status("secret-cold").state == mesh.root.status("secret-chain").state == "idle"
    assert mesh.cold.journal("loads") == []


@pytest.mark.side_by_side
def test_a_private_model_s_name_is_refused_without_a_word_about_it(mesh):
    for options in ({}, {"force": True}, {"dry_run": True}):
        with pytest.raises(MeshError) as raised:
            mesh.ads.apply(mesh.model("secret-echo"), **options)
        assert str(raised.value) == "the name secret-echo is not available. Give the model another."


@pytest.mark.side_by_side
def test_an_open_stream_loses_a_model_that_turns_private_or_whose_token_is_revoked(mesh):
    mesh.root.apply(mesh.model("bashful", owner="shy", copies={"min": 1}), wait=True)
    tensor = InferInput("IN", [1], "INT64").set_data_from_numpy(np.zeros(1, np.int64))
    unknown = "Request for unknown model: 'bashful' is not found"

    def stream_of(connection, token):
        errors = queue.Queue()
        connection.start_stream(lambda result, error: errors.put(error), headers=bearing(token))

        def error():
            connection.async_stream_infer("bashful", [tensor])
            return str(errors.get(timeout=60) or "")

        return error

    address = mesh.nodes[1].address
    with traffic.client(address) as first, traffic.client(address) as second:
        stranger, owner = stream_of(first, "ads-token"), stream_of(second, "shy-token")
        wait_until(lambda: stranger() == owner() == "")
        mesh.root.apply(Owner("shy", private=True))
        assert wait_until(stranger) == unknown
        assert owner() == ""
        (mesh.tokens / "shy").write_text("another-token\n")
        assert "needs a token" in wait_until(owner)


@pytest.mark.side_by_side
def test_no_byte_that_a_stranger_gets_names_a_private_model_whatever_has_become_of_it(mesh):
    stranger = bearing("maps-token")
    fits_alone = {"memory": "400Mi", **ON_PEER}
    broken = mesh.controlled("secret-broken").write(broken=True)
    mesh.root.apply(
        [
            mesh.model("neighbour", owner="maps", **fits_alone),
            mesh.secret("secret-rival", **fits_alone),
            mesh.secret("secret-huge", memory="900Mi", copies={"min": 1}, **ON_PEER),
            mesh.secret("secret-broken", source=broken, copies={"min": 1}, retry={"attempts": 1}),
        ]
    )

    def sweep():
        for node in mesh.nodes:
            with closing(Client(node)) as client:
                for row in (row for row in calls.ROWS if row.needs in OPEN_TO_OWNERS):
                    if row.subject is Subject.NONE:
                        assert leaks(client.call(row, stranger)) == [], row
                    elif row.name.endswith(OF_A_NEIGHBOUR):
                        assert leaks(client.call(row, stranger, "neighbour")) == [], row
        rival = mesh.model("newcomer", copies={"min": 1}, **fits_alone)
        with Mesh(mesh.nodes[1].address, token="maps-token") as maps:
            told = repr((maps.apply(rival, dry_run=True), maps.explain("neighbour")))
        assert not SECRETS.search(told), told
        return told

    for model in ("neighbour", "secret-rival"):
        mesh.ask(model, headers=bearing("root"))
    wait_until(lambda: "after evicting secret-rival" in repr(mesh.root.explain("neighbour")))
    for model, state in (("secret-broken", "failed"), ("secret-huge", "blocked")):
        wait_until(lambda model=model, state=state: mesh.root.status(model).state == state)
    assert "after evicting a private model" in sweep()
    assert metric(mesh.nodes[0], "triton_mesh_model_stuck", model="(private)", state="failed") == 1
    assert metric(mesh.nodes[0], "triton_mesh_model_requests_total", model="(private)") >= 1

    mesh.ask("neighbour", headers=bearing("root"))
    for name in ("secret-rival", "secret-huge", "secret-broken"):
        mesh.root.delete(name)
    sweep()
    evictions = [event for event in mesh.root.events() if event.act == "evict"]
    assert [event.model for event in evictions] == ["neighbour", "secret-rival"]
    assert "secret-rival needs the room" in evictions[0].reason
    assert [event.model for event in mesh.ads.events() if event.act == "evict"] == ["neighbour"]
