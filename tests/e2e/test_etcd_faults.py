"""Whatever happens to etcd, serving goes on, nothing is unloaded, and the fleet recovers alone."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.harness import etcd_call, metric
from tests.support.tcp_proxy import TcpProxy
from triton_mesh.commands.local.process import wait_until
from triton_mesh.commands.local.traffic import client


@contextmanager
def undisturbed(mesh, *controlled_models):
    """Afterwards the mesh takes changes again, with these models as they were."""
    before = {controlled.name: mesh.status(controlled.name) for controlled in controlled_models}
    with mesh.traffic(controlled_models[-1].name) as traffic:
        yield traffic
        wait_until(lambda: mesh.cli("retry", controlled_models[0].name).returncode == 0)
        mesh.deploy(mesh.controlled("afterwards").spec())
        for name, report in before.items():
            # The retry has made a new generation, which only the verdict shows.
            mesh.await_status(
                name, lambda now, was=report: replace(now, verdict=was.verdict) == was
            )
        traffic.await_more()
    assert traffic.failures == []
    for controlled in controlled_models:
        assert (len(controlled.journal("loads")), controlled.journal("unloads")) == (1, [])


def logged(mesh, words):
    wait_until(lambda: all(words in node.sidecar.log.read_text() for node in mesh.running()))


def await_stored(mesh, *acts):
    wait_until(lambda: all(mesh.stored(f"events/{act}/") for act in acts))


def deployed(mesh, *names):
    controlled_models = [mesh.controlled(name) for name in names]
    mesh.deploy(*(controlled.spec() for controlled in controlled_models))
    return controlled_models


def watch_until_stale(node):
    with node.admin() as admin:
        return any(admin.freshness.stale for _ in admin.watch("a"))


def test_etcd_frozen_until_every_lease_has_expired(launch):
    mesh = launch(2, "--lease-ttl=2s")
    mesh.deploy(mesh.controlled("idle").spec(copies=0))
    with undisturbed(mesh, *deployed(mesh, "a", "b")) as traffic, ThreadPoolExecutor() as pool:
        mesh.etcd.process.signal(signal.SIGSTOP)
        waiting = pool.submit(mesh.ask, "idle")
        assert watch_until_stale(mesh.nodes[0])
        refused = mesh.cli("delete", "nothing-much")
        assert refused.returncode == 1
        assert "cannot make the change: etcd at" in refused.stderr
        logged(mesh, "no answer")
        for command in (["status"], ["nodes"], ["explain", "a"], ["events"], ["export"]):
            answer = mesh.cli(*command)
            assert answer.returncode == 0
            assert "s old, because it is cut off from etcd (etcd at" in answer.stderr
        freshness = json.loads(mesh.cli("describe", "a", "--json").stdout)["freshness"]
        assert freshness["stale"]
        assert metric(mesh.nodes[0], "triton_mesh_view_age_seconds") >= freshness["age_s"] > 3
        for call in (waiting.result, lambda: mesh.ask("idle")):
            with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*cut off from etcd"):
                call()
        with client(mesh.nodes[0].address) as caller:
            assert (caller.is_model_ready("a"), caller.is_model_ready("idle")) == (True, False)
        traffic.await_more()
        assert [node.get("/ready")[0] for node in mesh.nodes] == [200, 200]
        mesh.etcd.process.signal(signal.SIGCONT)
    await_stored(mesh, "etcd-lost", "etcd-back")
    assert mesh.ask("idle")


def test_every_lease_lapses_at_once(launch):
    mesh = launch(0)
    with TcpProxy(mesh.etcd.port) as proxy:
        for _ in range(2):
            mesh.add(f"--etcd=http://127.0.0.1:{proxy.port}", "--lease-ttl=2s")
        with undisturbed(mesh, *deployed(mesh, "a", "b")):
            proxy.cut()
            wait_until(lambda: not mesh.stored("node/"))
            proxy.restore()
            logged(mesh, "the lease has lapsed")


def test_etcd_restarted_empty_is_mended_from_the_freshest_view(launch):
    mesh = launch(0)
    mesh.add("--label=connected=yes")
    with TcpProxy(mesh.etcd.port) as proxy:
        stale = mesh.add(f"--etcd=http://127.0.0.1:{proxy.port}", "--memory=1Ki")
        [old] = deployed(mesh, "old")
        proxy.cut()
        newer = mesh.controlled("newer")
        # Otherwise the node that is cut off may be asked to inspect it, until its lease ends.
        mesh.apply(newer.spec(node_labels=("connected=yes",)))
        wait_until(lambda: mesh.status("newer").state == "ready")
        with undisturbed(mesh, newer, old):
            mesh.etcd.kill()
            shutil.rmtree(mesh.etcd.folder / "data")
            proxy.restore()
            mesh.etcd.start()
            logged(mesh, "etcd has been wiped")
    assert "writing back" not in stale.sidecar.log.read_text()


def test_a_sidecar_that_restarts_while_etcd_is_wiped_takes_its_emptiness_for_no_order(launch):
    mesh = launch(0)
    forgetful = mesh.add()
    [controlled] = deployed(mesh, "m")
    with TcpProxy(mesh.etcd.port) as proxy:
        mindful = mesh.add(f"--etcd=http://127.0.0.1:{proxy.port}", "--memory=1Ki")
        before = mesh.await_state("m", "ready")
        proxy.cut()
        mesh.etcd.kill()
        shutil.rmtree(mesh.etcd.folder / "data")
        forgetful.sidecar.kill()
        shutil.rmtree(forgetful.triton.models / ".triton-mesh" / "specs")
        forgetful.flags.append("--lease-ttl=30s")  # So long does it wait for the others.
        forgetful.start_sidecar()
        mesh.etcd.start()
        wait_until(lambda: mesh.stored("planner"))
        proxy.restore()
        mesh.await_status("m", before.__eq__)
        assert mesh.ask("m", mindful)
    assert (len(controlled.journal("loads")), controlled.journal("unloads")) == (1, [])


def test_etcd_restored_from_a_snapshot_is_brought_up_to_date(launch, tmp_path):
    mesh = launch(2)
    data = mesh.etcd.folder / "data"
    mesh.deploy(mesh.controlled("deleted").spec(copies=0))
    mesh.etcd.process.signal(signal.SIGSTOP)
    shutil.copytree(data, tmp_path / "snapshot")
    mesh.etcd.process.signal(signal.SIGCONT)
    mesh.admin("delete", "deleted")
    with undisturbed(mesh, *deployed(mesh, "newer")):
        mesh.etcd.kill()
        shutil.rmtree(data)
        (tmp_path / "snapshot").rename(data)
        mesh.etcd.start()
        logged(mesh, "etcd has been restored")
    assert mesh.stored("spec/") == ["afterwards", "newer"]
    await_stored(mesh, "etcd-repair", "delete")
    created = [event.model for event in mesh.admin("events") if event.act == "create"]
    assert created == ["deleted", "newer", "afterwards"]


def test_etcd_at_its_quota_is_named_to_callers_who_need_a_load(launch):
    mesh = launch(1)
    [node], _ = mesh.nodes, deployed(mesh, "loaded")
    mesh.deploy(mesh.controlled("idle").spec(copies=0))
    member = etcd_call(mesh.etcd, "maintenance/status", {})["header"]["member_id"]
    alarm = {"memberID": member, "alarm": "NOSPACE"}  # What etcd raises at its quota.
    etcd_call(mesh.etcd, "maintenance/alarm", {"action": "ACTIVATE", **alarm})

    for _ in range(2):  # The first finds it out as it waits.
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*etcd is at its quota"):
            mesh.ask("idle")
    assert mesh.ask("loaded")
    assert (metric(node, "triton_mesh_etcd_up"), node.get("/ready")[0]) == (0, 200)
    assert "alarm disarm" in mesh.cli("doctor").stdout

    etcd_call(mesh.etcd, "maintenance/alarm", {"action": "DEACTIVATE", **alarm})
    wait_until(lambda: metric(node, "triton_mesh_etcd_up"))
    assert mesh.ask("idle")


def test_a_frozen_node_whose_id_was_taken_is_not_ready_when_it_thaws(take):
    mesh = take(1, "--lease-ttl=2s")
    [frozen], model = mesh.nodes, mesh.controlled("thawed")
    frozen.sidecar.signal(signal.SIGSTOP)
    twin = mesh.add(f"--node-id={frozen.name}", "--lease-ttl=6s")
    with twin.admin() as admin:
        admin.store([mesh.placed(model.spec())])
    model.await_event("loads", 1)
    assert mesh.ask("thawed", twin)

    frozen.sidecar.signal(signal.SIGCONT)
    wait_until(lambda: f"is also called {frozen.name}" in frozen.get("/ready")[1])
    assert frozen.get("/ready")[0] == 503
    mesh.await_state("thawed", "ready")
    with pytest.raises(InferenceServerException, match=f"is also called {frozen.name}"):
        mesh.ask("thawed", frozen)
    twin.kill()
    frozen.await_ready()
    model.await_event("loads", 2)
    assert mesh.ask("thawed", frozen) == f"{frozen.name} v1"
