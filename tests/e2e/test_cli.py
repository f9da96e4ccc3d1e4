"""The command line, against a real sidecar."""

import json
import re
import shutil

import pytest
from tritonclient.utils import InferenceServerException

from mesh.spec import RetryPolicy
from tests.support.harness import cli, metric
from triton_mesh.commands.local.process import Process, free_port, python_module


@pytest.fixture(scope="module")
def mesh(launch_shared):
    return launch_shared(1, "--label=gpu=none")


def names(mesh):
    return [report.name for report in mesh.admin("reports")]


def test_apply_waits_and_status_and_nodes_show_the_result(mesh, tmp_path):
    mesh.controlled("007").write(at=tmp_path / "files")
    (tmp_path / "m.yaml").write_bytes(
        b"\xef\xbb\xbfname: 007\r\nsource: files\r\nmemory: 1.5Gi\r\n"
    )
    applied = mesh.cli("apply", "-f", tmp_path / "m.yaml", "--wait")
    assert applied.returncode == 0, applied.stderr
    assert applied.stdout.startswith("007 created\n")
    assert applied.stdout.endswith("007 is ready\n")
    assert mesh.cli("apply", "-f", tmp_path / "m.yaml").stdout == "007 unchanged\n"

    server = {"TRITON_MESH_SERVER": mesh.nodes[0].address}
    [model] = json.loads(cli("status", "--json", env=server).stdout)["models"]
    revision = model["serving_revision"]
    expected = {"name": "007", "state": "ready", "reason": "", "target_revision": revision}
    assert expected.items() <= model.items()
    copy = {"node": "node-1", "revision": revision, "state": "ready", "reserved_bytes": 3 * 2**29}
    assert copy.items() <= model["copies"][0].items()
    [node] = json.loads(mesh.cli("nodes", "--json").stdout)["nodes"]
    assert (node["id"], node["planner"], node["labels"]) == ("node-1", True, {"gpu": "none"})
    assert "1.5 GiB of" in mesh.cli("nodes").stdout
    assert "1.5 GiB" in mesh.cli("status", "007").stdout


def test_a_mistake_applies_nothing(mesh):
    refused = mesh.cli("apply", "-f", "-", stdin="name: a\nsource: /a\n---\nname: b\nsorce: /b\n")
    assert refused.returncode == 1
    assert ":5:" in refused.stderr
    assert "source" in refused.stderr
    assert "a" not in names(mesh)


def test_import_export_dry_run_and_prune(mesh, tmp_path):
    for name in ("x", "y"):
        mesh.controlled(name).write(at=tmp_path / name)
    assert mesh.cli("import", tmp_path, "--on-demand", "--owner=team", "--wait").returncode == 0
    mesh.apply(mesh.controlled("z").spec(copies=0))
    again = mesh.cli("apply", "-f", "-", stdin=mesh.cli("export").stdout).stdout
    assert again == "".join(f"{name} unchanged\n" for name in names(mesh))

    only_x = f"name: x\nsource: {tmp_path / 'x'}\ncopies: {{min: 0, max: 3}}\n"
    prune = ("apply", "-f", "-", "--owner=team", "--prune")
    shown = mesh.cli(*prune, "--dry-run", stdin=only_x).stdout
    changed, value, placed, deleted = shown.splitlines()
    assert (changed, deleted) == ("x would be changed: copies.max", "y would be deleted")
    assert value == "  copies.max: (not set) -> 3"
    assert placed.startswith("  load x on its first request")
    assert {"x", "y", "z"} <= set(names(mesh))
    assert mesh.cli(*prune, stdin=only_x).returncode == 0
    assert {"x", "y", "z"} & set(names(mesh)) == {"x", "z"}


def test_failures_exit_1_and_wrong_use_exits_2(mesh):
    for command in ("delete", "delete --dry-run", "explain", "rollback", "retry", "reload", "warm"):
        refused = mesh.cli(*command.split(), "nope")
        assert (refused.returncode, refused.stderr) == (1, "there is no model named 'nope'\n")
    unreachable = cli("status", "--server", f"127.0.0.1:{free_port()}")
    assert unreachable.returncode == 1
    assert "cannot reach a sidecar" in unreachable.stderr
    assert mesh.cli("apply", "-f", "-", "--prune").returncode == 2
    wrong = cli("run", "--model-dir=m", "--listen=127.0.0.1:1", env={"TRITON_MESH_MEMORY": "lots"})
    assert wrong.returncode == 2
    assert "--memory" in wrong.stderr


def test_with_an_admin_token_changes_need_it_even_from_loopback(mesh):
    guarded = mesh.add("--admin-token=sesame")
    server = {"TRITON_MESH_SERVER": guarded.address}
    assert cli("status", env=server).returncode == 0
    for token in ("", "wrong"):
        refused = cli("drain", env={**server, "TRITON_MESH_ADMIN_TOKEN": token})
        assert refused.returncode == 1
        assert "admin token" in refused.stderr
    assert (
        cli("drain", "--wait", env={**server, "TRITON_MESH_ADMIN_TOKEN": "sesame"}).returncode == 0
    )
    guarded.kill()


def test_events_and_watch_tell_what_happens(mesh):
    command = python_module("triton_mesh", "status", "--watch", "--server", mesh.nodes[0].address)
    watcher = Process("watch", command, mesh.folder / "watch.log")
    try:
        watcher.await_ready(lambda: "MODEL" in watcher.log.read_text())
        mesh.deploy(mesh.controlled("watched").spec())
        watcher.await_ready(lambda: re.search(r"watched +ready", watcher.log.read_text()))
        mesh.admin("delete", "watched")
        watcher.await_ready(lambda: re.search(r"watched +deleted", watcher.log.read_text()))
    finally:
        watcher.kill()
    events = json.loads(mesh.cli("events", "watched", "--json").stdout)["events"]
    assert [event["act"] for event in events] == ["create", "load", "delete", "unload"]
    assert events[3]["reason"].endswith("the model was deleted")


def test_an_error_is_shown_as_text_and_callers_cannot_add_series(mesh):
    controlled = mesh.controlled("loud")
    script = controlled.write() / "1" / "model.py"
    script.write_text(script.read_text().replace("the weights are corrupt", r"\x1b[2Jgone"))
    controlled.switch_on("broken")
    mesh.apply(controlled.spec(retry=RetryPolicy(attempts=1)))
    mesh.await_state("loud", "failed")
    assert r"\x1b[2Jgone" in mesh.cli("status", "loud").stdout
    for name in ("made-up-1", "made-up-2", "loud"):
        with pytest.raises(InferenceServerException):
            mesh.ask(name)
    node = mesh.nodes[0]
    assert "made-up" not in node.get("/metrics")[1]
    assert metric(node, "triton_mesh_requests_total", code="NOT_FOUND") == 2
    assert metric(node, "triton_mesh_model_requests_total", model="loud", outcome="error") == 1
    assert metric(node, "triton_mesh_loads_total", outcome="failed") == 1
    assert "\x1b" not in node.sidecar.log.read_text()


def test_doctor_says_what_is_wrong_and_how_to_mend_it(launch):
    mesh = launch(1)
    mesh.deploy(mesh.controlled("m").spec(copies=0))
    healthy = mesh.cli("doctor")
    assert healthy.returncode == 0, healthy.stdout
    assert [line.split()[1] for line in healthy.stdout.splitlines()] == [
        "etcd",
        "Triton",
        "backends",
        "GPUs",
        "memory",
        "disk",
        "storage",
    ]

    checks = json.loads(mesh.cli("doctor", "--json").stdout)["checks"]
    assert [(check["name"], check["ok"]) for check in checks[:1]] == [("etcd", True)]

    mesh.add(f"--advertise=127.0.0.1:{free_port()}")
    shutil.rmtree(mesh.folder / "sources")
    mesh.nodes[0].triton.kill()
    mesh.etcd.kill()
    ill = mesh.cli("doctor")
    assert ill.returncode == 1
    assert re.findall(r"^FAIL +(\S+)", ill.stdout, re.MULTILINE) == [
        "etcd",
        "Triton",
        "peer",
        "storage",
    ]
    assert all(flag in ill.stdout for flag in ("--etcd", "--triton", "--advertise"))
