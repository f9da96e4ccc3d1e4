"""etcd loses its data while no sidecar runs, and the nodes' disks bring the models back."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

from tests.support.harness import etcd_call
from triton_mesh import Owner
from triton_mesh.commands.local.cluster import EtcdServer, LocalNode
from triton_mesh.commands.local.process import wait_until


def wipe_and_stop_everything(mesh):
    for node in mesh.nodes:
        node.kill()
    mesh.etcd.kill()
    shutil.rmtree(mesh.etcd.folder / "data")
    mesh.etcd.start()


def await_sources(mesh, **labels):
    """Until exactly these models are stored, and each answers from the source of that label."""
    wait_until(lambda: mesh.stored("spec/") == sorted(labels))
    for model, label in labels.items():
        await_answer(mesh, model, label)


def await_answer(mesh, model, label):
    mesh.await_status(model, lambda report: report.state in ("ready", "idle"))
    wait_until(lambda: mesh.ask(model).endswith(label))


def test_every_model_comes_back_but_one_that_was_deleted_while_a_node_was_down(launch):
    mesh = launch(3, "--lease-ttl=4s")
    kept, changed, deleted, idle = map(mesh.controlled, ("kept", "changed", "deleted", "idle"))
    mesh.deploy(kept.spec(owner="ads", labels=("tier=paid",)), changed.spec(), deleted.spec())
    mesh.apply_owners(Owner("secret"), Owner("gone", share=2))
    assert mesh.nodes[0].stop() == 0
    mesh.apply_owners(secret := Owner("secret", private=True))
    mesh.admin("delete_owner", "gone")
    mesh.admin("delete", "deleted")
    mesh.apply(changed.spec("v2"), idle.spec(copies=0, owner="search"))
    exported = mesh.admin("specs")

    wipe_and_stop_everything(mesh)
    loads_of_the_deleted = deleted.journal("loads")
    with ThreadPoolExecutor() as pool:
        list(pool.map(LocalNode.start, mesh.nodes))

    wait_until(lambda: mesh.stored("spec/"), timeout_s=30)
    await_sources(mesh, changed="v2", idle="v1", kept="v1")
    assert mesh.admin("specs") == exported
    assert [each.owner for each in mesh.admin("owners") if each.has_record] == [secret]
    assert deleted.journal("loads") == loads_of_the_deleted


def test_a_node_that_remembers_more_and_comes_late_corrects_the_repair(launch):
    mesh = launch(2, "--lease-ttl=2s")
    stale, fresh = mesh.nodes
    names = ("deleted", "changed", "created", "changed-later", "deleted-later", "created-later")
    models = {name: mesh.controlled(name) for name in names}

    def apply(label, *names):
        mesh.apply(*(models[name].spec(label, copies=0) for name in names))

    apply("v1", "deleted", "changed", "changed-later", "deleted-later")
    stale.kill()
    mesh.admin("delete", "deleted")
    apply("v2", "changed", "created", "changed-later", "deleted-later")

    wipe_and_stop_everything(mesh)
    stale.start()
    wait_until(lambda: mesh.cli("delete", "deleted-later").returncode == 0)
    apply("v3", "changed-later", "created-later")
    assert "deleted" in mesh.stored("spec/"), "it is all that the stale node can know"

    fresh.start()
    later = {"changed-later": "v3", "created-later": "v3"}
    await_sources(mesh, changed="v2", created="v2", **later)


def test_two_wipes_lose_nothing_that_only_one_node_ever_saw(launch):
    mesh = launch(2, "--lease-ttl=2s")
    stale, fresh = mesh.nodes
    mesh.deploy(mesh.controlled("both").spec(copies=0))
    stale.kill()
    mesh.apply(mesh.controlled("one").spec(copies=0))
    for node in (stale, fresh):
        wipe_and_stop_everything(mesh)
        node.start()
        wait_until(lambda: mesh.cli("retry", "both").returncode == 0)
    stale.start()
    wait_until(lambda: "writing back" in stale.sidecar.log.read_text().rpartition("listening")[2])
    wait_until(lambda: mesh.cli("retry", "both").returncode == 0)
    await_sources(mesh, both="v1", one="v1")


def test_a_node_with_an_empty_disk_that_comes_first_takes_nothing_away(launch):
    mesh = launch(1, "--lease-ttl=2s")
    mesh.deploy(mesh.controlled("before").spec(copies=0))
    wipe_and_stop_everything(mesh)
    mesh.add()
    mesh.deploy(mesh.controlled("since").spec(copies=0))
    mesh.nodes[0].start()
    await_sources(mesh, before="v1", since="v1")


def test_an_older_snapshot_loses_nothing_unless_the_saved_specs_are_removed(launch, tmp_path):
    mesh = launch(1, "--lease-ttl=2s")
    [node], data = mesh.nodes, mesh.etcd.folder / "data"
    mesh.deploy(mesh.controlled("older").spec(copies=0))
    mesh.etcd.process.signal(signal.SIGSTOP)
    shutil.copytree(data, tmp_path / "snapshot")
    mesh.etcd.process.signal(signal.SIGCONT)
    mesh.admin("delete", "older")
    mesh.apply(mesh.controlled("newer").spec(copies=0))

    def restore(forget=False, bump=False):
        node.sidecar.kill()
        mesh.etcd.kill()
        shutil.rmtree(data)
        shutil.copytree(tmp_path / "snapshot", data)
        mesh.etcd.start()
        if bump:  # As `etcdutl snapshot restore --bump-revision --mark-compacted` does.
            for _ in range(200):
                header = etcd_call(mesh.etcd, "kv/put", {"key": "YQ=="})["header"]
            etcd_call(mesh.etcd, "kv/compaction", {"revision": header["revision"]})
        if forget:
            shutil.rmtree(node.triton.models / ".triton-mesh" / "specs")
        node.start_sidecar()
        node.await_ready()

    restore(bump=True)
    await_sources(mesh, newer="v1")
    restore()
    await_sources(mesh, newer="v1")
    restore(forget=True)
    await_sources(mesh, older="v1")


def test_a_node_that_is_moved_to_another_mesh_brings_no_specs_along(launch):
    mesh = launch(0)
    other = EtcdServer(mesh.folder / "other-etcd")
    other.start()
    try:
        host = mesh.add(f"--etcd={other.url}")
        wait_until(lambda: any(host.triton.models.glob(".triton-mesh/specs/*.sqlite")))
        moved = mesh.add()
        wait_until(lambda: any(moved.triton.models.glob(".triton-mesh/specs/*.sqlite")))
        with moved.admin() as admin:
            admin.store([mesh.controlled("m").spec(copies=0)])
        moved.sidecar.kill()
        moved.flags.append(f"--etcd={other.url}")
        moved.start_sidecar()
        moved.await_ready()
        assert "of another mesh" in moved.sidecar.log.read_text()
        with moved.admin() as admin:
            assert admin.export() == []
        assert (moved.triton.models / ".triton-mesh" / "specs" / "default.unused").exists()
    finally:
        other.kill()
