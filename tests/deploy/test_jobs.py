"""The chart's Jobs, run here against a real mesh."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.chart import containers, find, render, run_cron_job
from triton_mesh import Owner

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def run_job(mesh, folder, models):
    manifests = render({"models": models})
    listed = find(manifests, "ConfigMap", "triton-mesh-models")["data"]["models.yaml"]
    (folder / "models.yaml").write_text(listed)
    job = containers(find(manifests, "Job"))["apply"]
    arguments = [each.replace("/etc/triton-mesh/models", str(folder)) for each in job["args"]]
    env = {**os.environ, "PATH": PATH, "TRITON_MESH_SERVER": mesh.nodes[0].address}
    return subprocess.run([*job["command"], *arguments], env=env, timeout=120).returncode


@pytest.fixture(scope="module")
def mesh(launch_shared):
    return launch_shared(1)


def test_a_backup_restores_what_has_been_deleted(mesh, tmp_path):
    manifests = render({"backup": {"enabled": True, "existingClaim": "backups"}})
    variables = {"PATH": PATH, "TRITON_MESH_SERVER": mesh.nodes[0].address}
    mesh.apply_owners(Owner("ads", max_priority=3))
    mesh.deploy(mesh.controlled("kept").spec(copies=0, owner="ads", priority=3))
    exported = mesh.admin("export")
    backup = run_cron_job(manifests, "backup", tmp_path, **variables)
    assert backup.returncode == 0, backup.stderr

    mesh.admin("delete", "kept")
    mesh.admin("delete_owner", "ads")
    restore = run_cron_job(manifests, "restore", tmp_path, **variables)
    assert restore.returncode == 0, restore.stderr
    assert mesh.ask("kept")
    assert mesh.admin("export") == exported
    assert exported[0] == {"kind": "Owner", "name": "ads", "max_priority": 3}
    mesh.admin("delete", "kept")


def test_by_default_the_apply_waits_only_when_it_has_a_model_to_delete(mesh, tmp_path):
    old, new = mesh.controlled("old"), mesh.controlled("new")
    old.switch_on("hold-loads")
    assert run_job(mesh, tmp_path, [{"name": "old", "source": str(old.write())}]) == 0
    old.switch_off("hold-loads")

    renamed = {"name": "new", "source": str(new.write(broken=True)), "retry": {"attempts": 1}}
    assert run_job(mesh, tmp_path, [renamed]) == 1
    assert mesh.ask("old")
    assert run_job(mesh, tmp_path, [{**renamed, "source": str(new.write("v2"))}]) == 0
    assert [report.name for report in mesh.admin("reports")] == ["new"]
