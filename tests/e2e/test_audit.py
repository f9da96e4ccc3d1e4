"""Every way of changing the mesh leaves a record, which only the right tokens can read."""

import http.client
import json
import socket
from contextlib import closing, suppress
from dataclasses import replace

import grpc
import pytest
from tritonclient.utils import InferenceServerException

from mesh.owners import Owner
from mesh.spec import Manager, Recipe, Spec
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.protocols.pb.admin_pb2_grpc import AdminStub
from tests.support import teams
from triton_mesh import ErrorCode, Mesh, MeshError
from triton_mesh.commands.local import traffic
from triton_mesh.commands.local.process import HOST, wait_until

ADS, LAB = "audited-ads", "audited-lab"  # No other test in the pool has these owners.
TOKENS = {
    "root": teams.ADMIN_TOKEN,
    "user": teams.INFERENCE_TOKEN,
    "ads": "ads-token-1",
    "ads_again": "ads-token-2",
    "lab": teams.token_of(LAB),
    "thief": "stolen-token",
}


def test_changes_and_refusals_are_recorded(take, tmp_path):
    mesh = started(take, tmp_path)
    check_each_change_says_who_what_and_from_where(mesh)
    check_refusals_are_recorded_without_secrets_and_shown_only_to_those_they_concern(mesh)
    check_no_header_changes_the_address_and_a_reader_is_not_told_it(mesh)
    check_a_drain_of_another_node_and_a_load_with_a_wrong_token_are_recorded(mesh)


def started(take, folder):
    flags = teams.team_flags(folder, LAB, inference_token=True)
    (folder / "owner-tokens" / ADS).write_text("ads-token-1\nads-token-2\n")
    mesh = take(2, *flags)
    fields = {"source": mesh.controlled("m").write(), "copies": {"min": 0}}
    fields["node_labels"] = dict([mesh.label.split("=")])
    mesh.model = lambda name, **more: {"name": name, **fields, **more}
    for name, token in TOKENS.items():
        client = Mesh(mesh.nodes[0].address, token=token)
        setattr(mesh, name, mesh.cleanups.enter_context(client))
    return mesh


def refuse(call, *arguments, **options):
    with pytest.raises(MeshError) as raised:
        call(*arguments, **options)
    return raised.value.code


def through_the_other_node(mesh, count, model):
    """Those records have been through etcd."""
    with Mesh(mesh.nodes[1].address, token=TOKENS["root"]) as root:

        def records():
            found = root.audit(model).records
            return found if len(found) >= count else None

        return wait_until(records)


def post(port, path, token):
    with closing(http.client.HTTPConnection(HOST, port)) as connection:
        connection.request("POST", path, headers={"Authorization": f"Bearer {token}"})
        return connection.getresponse().status


def check_each_change_says_who_what_and_from_where(mesh):
    ads, node = mesh.ads, mesh.nodes[0]
    ads.apply(mesh.model("story"), dry_run=True)
    ads.apply(mesh.model("story"), wait=True)
    ads.apply(mesh.model("story"))
    mesh.ads_again.apply(mesh.model("story", memory="64Mi"))
    ads.reload("story")
    assert post(node.http_port, "/page/retry?model=story", TOKENS["ads"]) == 200
    with traffic.client(node.address) as client:
        client.unload_model("story", headers={"authorization": "Bearer ads-token-1"})
    ads.warm("story")
    described = ads.describe("story").audit
    ads.apply([], prune=True)

    records = through_the_other_node(mesh, 7, "story")
    assert [(record.act, record.actor.via) for record in records] == [
        *((act, "command") for act in ("create", "change", "reload")),
        ("retry", "page"),
        ("unload", "triton-api"),
        *((act, "command") for act in ("warm", "prune")),
    ]
    assert described == records[:-1] and ads.audit("story").records == records
    facts = {(r.owner, r.refused, r.actor.owner, r.actor.address, r.actor.node) for r in records}
    assert facts == {(ADS, "", ADS, HOST, node.name)}
    created, changed, reloaded = records[:3]
    assert changed.detail == "changed memory"
    assert created.actor.fingerprint == reloaded.actor.fingerprint != changed.actor.fingerprint
    assert created.actor.claimed_user.endswith(f"@{socket.gethostname()}")
    lines = (line for line in node.sidecar.log.read_text().splitlines() if '"audit"' in line)
    logged = [line["act"] for line in map(json.loads, lines) if line.get("model") == "story"]
    assert logged == [record.act for record in records]


def check_refusals_are_recorded_without_secrets_and_shown_only_to_those_they_concern(mesh):
    mesh.apply_owners(Owner(LAB, private=True))
    mesh.root.apply(mesh.model("prototype", owner=LAB))
    for _ in range(3):
        refuse(mesh.thief.delete, "prototype")
    refuse(mesh.user.apply, mesh.model("prototype"))
    refuse(mesh.user.apply, mesh.model("prototype"), dry_run=True)
    refuse(mesh.ads.retry, "prototype")
    refuse(mesh.lab.store, [Spec("prototype", Recipe("s3://b/m", storage_key="{hunter2/}"))])
    refuse(mesh.lab.apply, Owner(LAB, max_priority=9))
    mesh.lab.delete("prototype")

    records = mesh.root.audit("prototype", refused=True).records
    assert list(dict.fromkeys((r.act, r.actor.token, r.actor.owner) for r in records)) == [
        ("delete", "wrong", ""),
        ("apply", "inference", ""),
        ("retry", "owner", ADS),
        ("apply", "owner", LAB),
    ]
    assert sum(record.count for record in records) == 7
    assert "prototype has an invalid storage_key" in [record.detail for record in records]
    everything = repr(mesh.root.audit()) + mesh.nodes[0].sidecar.log.read_text()
    assert [secret for secret in (*TOKENS.values(), "hunter2") if secret in everything] == []

    assert [(r.act, r.owner) for r in mesh.ads.audit("prototype").records] == [("retry", "")]
    assert not mesh.ads.audit(owner=LAB).records
    acts = {record.act for record in mesh.lab.audit().records if not record.refused}
    assert acts == {"owner", "create", "delete"}
    assert mesh.lab.audit(refused=True).records[-1].act == "owner"
    assert refuse(mesh.user.audit) is ErrorCode.PERMISSION_DENIED


def check_no_header_changes_the_address_and_a_reader_is_not_told_it(mesh):
    managed = Spec("managed", Recipe(str(mesh.model("")["source"])), min_copies=0)
    mesh.apply(replace(managed, manager=Manager("Predictor a/managed")))
    headers = (
        ("authorization", f"Bearer {teams.ADMIN_TOKEN}"),
        ("triton-mesh-peer", "ipv4:192.0.2.1:1"),
        ("triton-mesh-claims", "user=eve%0A%1B"),
    )
    with grpc.insecure_channel(mesh.nodes[0].address) as channel:
        AdminStub(channel).Retry(pb.ModelRequest(model="managed"), metadata=headers)
    created, retried = (record.actor for record in mesh.root.describe("managed").audit)
    assert (created.via, created.claimed_object) == ("controller", "Predictor a/managed")
    assert (retried.token, retried.address, retried.claimed_user) == ("admin", HOST, "eve  ")
    described = mesh.user.describe("managed")
    assert described.events and not described.audit and "eve  " not in repr(described)

    root = {"TRITON_MESH_ADMIN_TOKEN": TOKENS["root"]}
    assert mesh.cli("delete", "managed", "--force", env=root).returncode == 0
    assert "triton-mesh delete" in mesh.cli("audit", "managed", "-n", "1", env=root).stdout
    document = json.loads(mesh.cli("audit", "managed", "--json", env=root).stdout)
    assert [record["act"] for record in document["records"]] == ["create", "retry", "delete"]


def check_a_drain_of_another_node_and_a_load_with_a_wrong_token_are_recorded(mesh):
    taker, other = mesh.nodes
    with traffic.client(taker.address) as client, suppress(InferenceServerException):
        client.load_model("m", headers={"authorization": "Bearer stolen-token"})
    refuse(mesh.ads.drain, other.name)
    mesh.root.drain(other.name)
    mesh.root.drain(other.name, cancel=True)
    records = [r for r in mesh.root.audit().records if r.actor.node == taker.name][-4:]
    assert [(record.act, record.refused) for record in records] == [
        ("load", "UNAUTHENTICATED"),
        ("drain", "PERMISSION_DENIED"),
        ("drain", ""),
        ("drain-cancel", ""),
    ]
    assert (records[-1].detail, records[-1].actor.node) == (f"of {other.name}", taker.name)
