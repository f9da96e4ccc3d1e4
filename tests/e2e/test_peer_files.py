"""Moving a model never changes it: its files come from a node that has them."""

import os
import shutil

import grpc
import pytest

from sidecar import modelfile
from sidecar.modelfile import writer
from sidecar.protocols.pb import files_pb2
from tests.storage.kit import content, write
from tests.support import release
from tests.support.harness import MIB
from tests.support.staging import rot, write_small_files
from tests.support.tcp_proxy import TcpProxy
from triton_mesh import Mesh
from triton_mesh.commands.local.process import HOST, wait_until


def drain(node):
    with node.admin() as admin:
        assert not admin.drain(wait=True).stranded


def weighty(model, size_bytes):
    weights = os.urandom(size_bytes)
    (model.write() / "1" / "weights").write_bytes(weights)
    return weights


def weights_on(node):
    (path,) = node.triton.models.glob("weighty__*/1/weights")
    return path.read_bytes()


def test_a_drain_moves_the_same_revision_though_its_source_is_edited_or_gone(take):
    mesh = take(1)
    [first], edited, gone = mesh.nodes, mesh.controlled("edited"), mesh.controlled("gone")
    mesh.deploy(edited.spec(), gone.spec())
    before = {name: mesh.status(name).serving_revision for name in ("edited", "gone")}
    edited.write("v2", at=edited.source())
    shutil.rmtree(gone.source())
    applied = mesh.cli("apply", "-f", "-", stdin=modelfile.write([mesh.placed(edited.spec())]))
    assert "differ from those that it has. To roll them out, apply with --reload" in applied.stdout

    second = mesh.add()
    edited.switch_on("broken")  # A failure must not send it back to its source either.
    with mesh.traffic("edited") as one, mesh.traffic("gone") as other:
        with first.admin() as admin:
            admin.drain()
        mesh.await_status("edited", lambda report: report.failure and report.failure.attempts)
        edited.switch_off("broken")
        drain(first)
        one.await_more(), other.await_more()
    assert one.failures == other.failures == []
    assert {name: mesh.status(name).serving_revision for name in before} == before
    assert [mesh.ask(name) for name in before] == [f"{mesh.nodes[1].name} v1"] * 2

    assert mesh.cli("reload", "edited", "--wait").returncode == 0
    wait_until(lambda: len(mesh.in_triton(second)) == 2)
    assert mesh.ask("edited") == f"{mesh.nodes[1].name} v2"
    assert mesh.cli("rollback", "edited", "--wait").returncode == 0
    mesh.await_copies("edited", "ready")
    assert mesh.ask("edited") == f"{mesh.nodes[1].name} v1"


def test_a_corrupt_file_is_fetched_again_and_a_peer_that_dies_costs_only_time(take):
    mesh = take(0, "--lease-ttl=3s")
    first, model = mesh.prepare(), mesh.controlled("weighty")
    weights = weighty(model, 40 * MIB)
    with TcpProxy(first.port) as link:
        first.flags.append(f"--advertise={HOST}:{link.port}")
        first.start()
        mesh.deploy(model.spec())
        (blob,) = (
            p for p in first.triton.models.glob(".*/cache/blobs/*") if p.stat().st_size > MIB
        )
        rot(blob)

        second = mesh.add()
        mesh.deploy(model.spec(copies=2))
        assert weights_on(second) == weights
        assert "a peer has sent a corrupt file" in second.sidecar.log.read_text()
        wait_until(lambda: blob.exists() and blob.read_bytes() == weights)

    first.kill()
    mesh.await_status("weighty", lambda r: [copy.node for copy in r.copies] == [second.name])
    mesh.deploy(model.spec())
    third = mesh.prepare()
    with TcpProxy(third.port) as link:
        third.flags.append(f"--advertise={HOST}:{link.port}")
        third.start()
        drain(second)
        shutil.rmtree(model.source())
        link.holds_after_bytes = link.sent_bytes + 20 * MIB
        fourth = mesh.add()
        with third.admin() as admin:
            admin.drain()
        wait_until(lambda: not link.flowing.is_set())
        third.kill()
    mesh.await_status(
        "weighty", lambda r: [(c.node, c.state) for c in r.copies] == [(fourth.name, "ready")]
    )
    assert weights_on(fourth) == weights
    assert "copy has failed" not in fourth.sidecar.log.read_text()


def test_only_nodes_may_fetch_files_and_only_those_that_their_fence_allows(launch, tmp_path):
    mesh = launch(1, "--inference-token=for-callers", "--admin-token=for-admins")
    [holder], model = mesh.nodes, mesh.controlled("m")
    with Mesh(holder.address, token="for-admins") as admin:
        admin.store([model.spec()])
        revision = wait_until(lambda: admin.reports("m")[0].serving_revision)
        request = files_pb2.ReadRequest(model="m", revision=revision).SerializeToString()
        with (
            grpc.insecure_channel(holder.address) as channel,
            pytest.raises(grpc.RpcError) as refusal,
        ):
            metadata = [("authorization", "Bearer for-callers"), ("triton-mesh-transfer-key", "")]
            list(channel.unary_stream("/tritonmesh.v1.Files/Read")(request, metadata=metadata))
        assert refusal.value.code() is grpc.StatusCode.PERMISSION_DENIED

        mesh.add(f"--allow-source={tmp_path / 'elsewhere'}")
        admin.store([model.spec(copies=2)])
        wait_until(lambda: "--allow-source" in str(admin.reports("m")[0].failure))
    assert model.journal("loads") == ["node-1 v1"]


def test_a_clone_of_many_small_files_moves_between_this_release_and_the_last(launch):
    mesh = launch(0)
    last_release = release.installed(release.LAST)
    old, model = mesh.prepare("--label=release=last"), mesh.controlled("m")
    write_small_files(model.write() / "env", 100)
    write(model.source(), {".git/HEAD": b"ref: refs/heads/main\n"})
    old.program = last_release
    old.start()
    mesh.deploy(model.spec())
    revision, files = mesh.status("m").serving_revision, content(model.source() / "env")
    new = mesh.add("--label=release=this")
    with new.admin() as admin:
        assert not admin.apply(writer.fields_of(model.spec()))[0].files_differ
    shutil.rmtree(model.source())

    # The last release must be able to fetch a clone that this one has inspected.
    clone = mesh.controlled("clone")
    write(clone.write(), {".git/HEAD": b"ref: refs/heads/other\n"})
    mesh.deploy(clone.spec(copies=0, node_labels=("release=this",)))
    mesh.deploy(clone.spec(node_labels=("release=last",)))
    assert "copy has failed" not in old.sidecar.log.read_text()
    mesh.cli("delete", "clone")

    older = mesh.prepare()
    older.program = last_release
    for leaving, heir in ((old, new), (new, mesh.prepare()), (mesh.nodes[-1], older)):
        if heir is not new:
            heir.start()
        drain(leaving)
        assert content(heir.triton.models / f"m__{revision}/env").items() >= files.items()
        assert "copy has failed" not in heir.sidecar.log.read_text()
        leaving.kill()
    assert mesh.ask("m") == f"{older.name} v1"
