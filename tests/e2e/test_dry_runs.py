"""Asking first, and draining a node by its name. Each command goes to the node `entry`, which is
neither the planner nor the node that drains."""

import json
from functools import partial
from types import SimpleNamespace

import pytest

from tests.support.harness import MIB, cli
from triton_mesh import ErrorCode, Mesh, MeshError


@pytest.fixture(scope="module")
def site(launch_shared, tmp_path_factory):
    (tokens := tmp_path_factory.mktemp("owners")).joinpath("ads").write_text("token-of-ads")
    flags = "--memory=1Gi", "--lease-ttl=30s", "--admin-token=root", f"--owner-tokens={tokens}"
    mesh = launch_shared(1, *flags)
    others = mesh.prepare("--memory=1Ki"), mesh.prepare("--label=own=yes", "--drain-timeout=3s")
    for node in mesh.nodes:
        node.admin = partial(Mesh, node.address, token="root")
    planner, (entry, leaver) = mesh.planner(), mesh.start_nodes(*others)

    def run(*arguments, token="root", **options):
        env = {"TRITON_MESH_ADMIN_TOKEN": token}
        return cli(*arguments, "--server", entry.address, env=env, **options)

    def dry_run(*models, options=(), **more):
        return run("apply", "-f", "-", "--dry-run", *options, stdin=json.dumps(models), **more)

    return SimpleNamespace(
        mesh=mesh, planner=planner, entry=entry, leaver=leaver, run=run, dry_run=dry_run
    )


def fields(model, label="v1", **more):
    return {"name": model.name, "source": model.spec(label).recipe.source, **more}


def test_a_dry_run_of_8gi_on_nodes_of_1gi_exits_1(site):
    model = site.mesh.controlled("large")

    fits, refused = (site.dry_run(fields(model, memory=size)) for size in ("100Mi", "8Gi"))

    assert (fits.returncode, refused.returncode) == (0, 1)
    assert "  load large on node-" in fits.stdout
    assert "(a guess" in fits.stdout
    assert "8.0 GiB of memory, and the largest node has 1.0 GiB" in refused.stderr
    assert f"    {site.entry.name}: has 1 KiB in all" in refused.stdout
    assert [key for key in site.mesh.stored("") if "large" in key] == []


def test_a_dry_run_of_a_python_syntax_error_exits_1(site):
    model = site.mesh.controlled("mistyped")
    (model.write() / "1" / "model.py").write_text("class TritonPythonModel\n")

    refused = site.dry_run(fields(model))

    assert refused.returncode == 1
    assert "1/model.py, line 1 has a syntax error: expected ':'" in refused.stderr


@pytest.mark.parametrize("copies", [0, 1])
def test_a_dry_run_shows_old_and_new_values_and_warns_that_the_inputs_differ(site, copies):
    model = site.mesh.controlled(f"renamed-{copies}")
    site.mesh.deploy(model.spec(copies=copies, memory_bytes=100 * MIB))
    config = model.write("v2") / "config.pbtxt"
    config.write_text(config.read_text().replace('"IN"', '"TEXT"'))
    settings = {"memory": "200Mi", "copies": {"min": copies, "max": 1}}

    renamed = site.dry_run(fields(model, "v2", **settings))
    alike = site.dry_run(fields(model, "v3", **settings), options=["--json"])

    assert (renamed.returncode, alike.returncode) == (0, 0)
    assert "  memory: 100Mi -> 200Mi\n" in renamed.stdout
    assert "which serves: IN is gone; TEXT is new\n" in renamed.stdout
    [change] = json.loads(alike.stdout)["changes"]
    assert {"field": "memory", "old": "100Mi", "new": "200Mi"} in change["values"]
    assert change["warning"] == ""
    assert [c["fate"] for c in change["forecast"]["copies"]] == ["load" if copies else "on demand"]
    site.mesh.admin("delete", model.name)


def test_an_owner_may_ask_about_its_models_and_its_pruning_but_not_about_a_drain(site):
    mesh, owner, own = site.mesh, "token-of-ads", ("own=yes",)
    mesh.deploy(mesh.controlled("old").spec(memory_bytes=600 * MIB, owner="ads", node_labels=own))
    new = fields(mesh.controlled("new"), memory="600Mi", node_labels={"own": "yes"})

    options = ([], ["--prune", "--owner=ads"], ["--prune", "--owner=ads", "--wait"])
    beside, pruning, waiting = (site.dry_run(new, options=o, token=owner) for o in options)

    assert (beside.returncode, pruning.returncode, waiting.returncode) == (1, 0, 1)
    assert "first run: triton-mesh delete old" in waiting.stderr
    for more in ([], ["--dry-run"]):
        refused = site.run("drain", site.leaver.name, *more, token=owner)
        assert "needs the admin token, and not that of ads" in refused.stderr
    mesh.admin("delete", "old")


def test_a_node_that_is_not_there_is_not_mistaken_for_the_one_that_is_called(site):
    with site.entry.admin() as api:
        for call in (api.drain, api.drain_dry_run):
            with pytest.raises(MeshError, match="no node named 'nod'") as error:
                call("nod")
            assert error.value.code is ErrorCode.NOT_FOUND
            with pytest.raises(MeshError, match="the node's name is empty"):
                call("")
        assert api.drain_dry_run().node == site.entry.name
    assert {report.phase for report in site.mesh.node_reports()} == {"serving"}


def test_a_drain_that_cannot_place_a_copy_is_foreseen_and_gives_the_reason_and_an_event(site):
    mesh, name, model = site.mesh, site.leaver.name, site.mesh.controlled("bound")
    mesh.deploy(model.spec(node_labels=("own=yes",)))
    reason = "no free node has the labels own=yes. Start a node with --label"

    foreseen = site.run("drain", name, "--dry-run")
    assert (foreseen.returncode, mesh.phase(site.leaver)) == (1, "serving")
    assert f"  no room for bound: {reason}" in foreseen.stdout
    drained = site.run("drain", name, "--wait")
    assert drained.returncode == 1
    assert drained.stdout.count(f"  bound cannot move: {reason}") == 1
    assert f"  bound cannot move: {reason}" in drained.stderr
    [event] = (each for each in mesh.admin("events", "bound") if each.act == "strand")
    assert event.reason.startswith(f"cannot move off {name}: {reason}")
    assert site.run("drain", name, "--cancel").stdout == f"{name} is serving\n"

    mesh.deploy(model.spec())
    mesh.await_status("bound", lambda report: not report.reason)
    foreseen = site.run("drain", name, "--dry-run", "--json")
    forecast = json.loads(foreseen.stdout)
    assert (foreseen.returncode, forecast["is_guess"], forecast["timeout_s"]) == (0, False, 3)
    assert ("bound", site.planner.name) in [(c["model"], c["to"]) for c in forecast["copies"]]
    site.run("drain", name)
    mesh.await_status("bound", lambda r: [c.node for c in r.copies] == [site.planner.name])
    assert mesh.phase(site.entry) == "serving"
    site.run("drain", name, "--cancel")
