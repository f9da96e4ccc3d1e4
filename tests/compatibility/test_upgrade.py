"""A mesh of the last release is upgraded one node at a time, under traffic."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from threading import Event

import pytest

from mesh.spec import RetryPolicy
from sidecar import modelfile
from sidecar.modelfile.writer import fields_of
from tests.support import release, stateful
from tests.support.harness import MIB, metric
from tests.support.stateful import request, transcript
from triton_mesh import MeshError, Owner
from triton_mesh.commands.local.cluster import LocalNode
from triton_mesh.commands.local.process import python_module, wait_until

CALLED = ("single", "double", "canary")


@contextmanager
def streaming(nodes):
    """Streams of an ordinary and a decoupled model, through each of the nodes in turn."""
    stop, requests = Event(), [request("tokens", 3), request("single", 7), request("nope", 1)]

    def call():
        for count, node in enumerate(cycle(nodes)):
            replies = transcript(node.address, requests)
            assert [row[2] for row in replies if row[0] == "tokens"] == [0, 1, 2], replies
            assert [row[2] for row in replies if row[0] != "tokens"] == [7, None], replies
            if stop.wait(0.05) and count >= len(nodes):
                break

    with ThreadPoolExecutor() as pool:
        calling = pool.submit(call)
        try:
            yield
        finally:
            stop.set()
        calling.result()


@contextmanager
def handing_over(mesh, node, name):
    """Gives the node a model whose files only it has, for the block to move by a drain.

    The model sets `gpus`, which the last release's planner places only on nodes marked upgraded.
    """
    model, weights = mesh.controlled(name), os.urandom(3 * MIB)
    (model.write() / "1" / "weights").write_bytes(weights)
    mesh.deploy(model.spec(gpus=0, node_labels=(f"name={node.name}",)))
    shutil.rmtree(model.source())
    mesh.deploy(model.spec(gpus=0, source=model.source()))
    revision, others = mesh.status(name).serving_revision, mesh.others(node)
    with mesh.traffic(name, *others, pause_s=0.01) as traffic:
        yield
        traffic.await_more()
    assert traffic.failures == []
    report = mesh.await_copies(name, "ready")
    heir = mesh[report.copies[0].node]
    assert (report.serving_revision, heir in others) == (revision, True)
    assert (heir.triton.models / f"{name}__{revision}" / "1" / "weights").read_bytes() == weights
    mesh.admin("delete", name)


def old_nodes_refuse_what_they_do_not_know(mesh, new, old):
    """The planner is old too. No node may take a dry run or another's drain for its own drain."""
    model = {"name": "asked", "source": mesh.controlled("asked").write()}
    with new.admin() as via_new, old.admin() as via_old:
        for call, node, words in (
            (via_new.drain, old, "runs an earlier release"),
            (via_new.drain_dry_run, new, "runs a release without dry runs"),
            (via_old.drain, new, "too old"),
            (via_old.drain_dry_run, old, "too old"),
        ):
            with pytest.raises(MeshError, match=words):
                call(node.name)
        for admin in (via_new, via_old):
            assert "not checked" in admin.apply(model, dry_run=True)[0].warning
        with pytest.raises(MeshError, match="a release without owners' records"):
            via_old.apply([Owner("other"), model])
        with pytest.raises(MeshError, match=f"cannot be made private: .*{old.name}"):
            via_new.apply(Owner("other", private=True))
        assert "ignores these limits" in via_new.apply(Owner("other", share=2))[0].warning
        assert old.name in next(c.finding for c in via_new.doctor() if c.name == "owners")
        with pytest.warns(UserWarning, match="a release without owners' records"):
            assert "asked" not in str(via_old.export())
        via_new.delete_owner("other")
    assert {report.phase for report in mesh.node_reports()} == {"serving"}


def test_nothing_fails_and_nothing_is_lost(launch, tmp_path):
    mesh, old = launch(0, "--drain-linger=1s"), release.installed(release.LAST)
    nodes = [mesh.prepare() for _ in range(3)]
    for node in nodes:
        node.program = old
        node.flags.append(f"--label=name={node.name}")
    with ThreadPoolExecutor() as pool:
        list(pool.map(LocalNode.start, nodes))

    def apply(*specs):
        command = [
            *old,
            "apply",
            "--file=-",
            "--wait",
            "--owner=team",
            "--server",
            nodes[0].address,
        ]
        subprocess.run(command, input=modelfile.write(specs), text=True, timeout=120, check=True)

    single, double, canary, idle = map(mesh.controlled, (*CALLED, "idle"))
    tokens = stateful.spec("tokens", stateful.write(tmp_path / "tokens", "tokens"))
    apply(single.spec(retry=RetryPolicy(3)), double.spec(copies=2), canary.spec(copies=2), tokens)
    apply(idle.spec(copies=0), canary.spec("v2", copies=2, canary_percent=50))
    before = mesh.await_status("canary", lambda report: report.canary_held)
    revisions = {report.name: report.serving_revision for report in mesh.admin("reports")}
    stored = mesh.admin("specs")

    @contextmanager
    def upgrading(node):
        others, models = mesh.others(node), cycle(CALLED)
        with mesh.traffic(models.__next__, *others, pause_s=0.01) as traffic, streaming(others):
            traffic.await_more()
            node.program = python_module("sidecar")
            yield
            mesh.await_status("canary", lambda report: report.canary_held)
            traffic.await_more()
        assert traffic.failures == []

    # The planner goes last, so it plans for new nodes. As it drains, a new one plans for it.
    last = mesh.planner()
    first, second = mesh.others(last)
    with upgrading(first):  # In place: the new sidecar takes over the old one's copies.
        held = {name for name, state in mesh.in_triton(first).items() if state == "READY"}
        first.sidecar.kill()
        first.start_sidecar()
        first.await_ready()
        assert first.sidecar.log.read_text().count("found a copy in Triton") >= len(held) > 0
        with first.admin() as admin:  # It adds up the figures of nodes of both releases.
            wait_until(lambda: admin.status("double").revisions[0].requests)
            wait_until(lambda: not admin.describe("double").unanswered)
        wait_until(lambda: json.loads(first.get("/page/state")[1])["pulse"] == "live")
        old_nodes_refuse_what_they_do_not_know(mesh, first, second)
        with handing_over(mesh, first, "to-old"), first.admin() as admin:
            assert not admin.drain(wait=True).stranded
        with first.admin() as admin:
            admin.drain(cancel=True)
        for node in (first, last):  # A planner of the last release would give no verdict.
            with node.admin() as admin, pytest.raises(MeshError, match="a release without"):
                admin.apply(fields_of(idle.spec("v2", copies=0)), verify=True)
        with first.admin() as admin, pytest.raises(MeshError, match="a release without promote"):
            admin.promote("canary")
    with upgrading(second):
        assert second.stop() == 0
        second.start()
    assert mesh.planner() is last
    assert mesh.stored("events/") and metric(last, "triton_mesh_illegible_records") == 0
    with upgrading(last):
        with handing_over(mesh, last, "to-new"):
            assert last.stop() == 0
        last.start()

    assert mesh.admin("specs") == stored
    backup = mesh.cli("export")
    reapplied = mesh.cli("apply", "--file=-", stdin=backup.stdout)
    assert (backup.returncode, reapplied.returncode) == (0, 0)
    assert (reapplied.stdout.count("unchanged"), mesh.admin("specs")) == (len(stored), stored)
    assert {report.name: report.serving_revision for report in mesh.admin("reports")} == revisions
    assert mesh.status("canary").target_revision == before.target_revision
    labels = set()
    wait_until(lambda: labels.add(mesh.ask("canary").split()[1]) or labels == {"v1", "v2"})
    assert mesh.ask("idle", model_version="1")
    assert mesh.cli("rollback", "canary", "--wait").returncode == 0
    mesh.await_copies("canary", "ready", "ready")
    assert mesh.ask("canary").endswith("v1")
