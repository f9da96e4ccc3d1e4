"""The backup's script, with a stand-in for the command. test_jobs.py runs it on a real mesh."""

import os

import pytest

from tests.deploy.chart import render, run_cron_job

GOOD = "name: a\nsource: /a\n"
OLD = [f"models-2020010{day}T000000Z.yaml" for day in (1, 2, 3)]


@pytest.fixture(scope="module")
def manifests():
    return render({"mesh": "m", "backup": {"enabled": True, "existingClaim": "c", "keep": 3}})


class Volume:
    def __init__(self, manifests, folder):
        self._manifests, self._command, self.folder = (
            manifests,
            folder / "triton-mesh",
            folder / "m",
        )

    def fill(self):
        self.folder.mkdir()
        for name in OLD:
            (self.folder / name).write_text(f"name: {name}\n")
        return self.files()

    def files(self):
        return {path.name: path.read_text() for path in self.folder.iterdir()}

    def run(self, task, prints="", status=0, **variables):
        cases = f'export) printf "{prints}"; exit {status} ;; apply) echo "$@" ;;'
        self._command.write_text(f"#!/bin/sh\ncase $1 in {cases} esac\n")
        self._command.chmod(0o755)
        path = f"{self._command.parent}:{os.environ['PATH']}"
        return run_cron_job(self._manifests, task, self.folder.parent, PATH=path, **variables)


@pytest.fixture
def volume(manifests, tmp_path):
    return Volume(manifests, tmp_path)


def test_it_keeps_the_last_few_that_differ(volume):
    volume.fill()
    (volume.folder / "notes.txt").write_text("mine")
    assert volume.run("backup", GOOD).returncode == 0
    files = volume.files()
    *older, newest, other = sorted(files)
    assert (older, files[newest], other) == (OLD[1:], GOOD, "notes.txt")

    (volume.folder / newest).rename(volume.folder / "models-20200104T000000Z.yaml")
    files = volume.files()
    assert volume.run("backup", GOOD).returncode == 0
    assert volume.files() == files


@pytest.mark.parametrize(("prints", "status"), [("[]\n", 0), ("", 0), ("name: half\nsou", 1)])
def test_an_empty_or_failed_export_fails_the_job_and_touches_no_backup(volume, prints, status):
    before = volume.fill()
    assert volume.run("backup", prints, status).returncode == 1
    assert volume.files() == before


def test_a_mesh_that_has_never_had_a_model_is_no_failure(volume):
    assert volume.run("backup", "[]\n").returncode == 0
    assert volume.files() == {}


def test_a_restore_takes_the_newest_of_its_own_mesh_or_the_one_named(volume):
    assert volume.run("restore").returncode == 1
    volume.fill()
    (other := volume.folder.with_name("n")).mkdir()
    (other / "models-20300101T000000Z.yaml").touch()
    assert volume.run("restore").stdout.endswith(f"apply --file=m/{OLD[-1]}\n")
    assert volume.run("restore", FILE=f"m/{OLD[0]}").stdout.endswith(f"--file=m/{OLD[0]}\n")
    missing = volume.run("restore", FILE="m/none.yaml")
    assert (missing.returncode, f"m/{OLD[0]}" in missing.stdout) == (1, True)


def test_owners_are_backed_up_and_do_not_hide_that_the_models_have_gone(volume):
    owner = "kind: Owner\nname: ads\n"
    assert "0 models and 1 owners" in volume.run("backup", owner).stdout
    assert volume.run("backup", "[]\n").returncode == 1
    assert "1 models and 1 owners" in volume.run("backup", f"{owner}---\n{GOOD}").stdout
    before = volume.files()
    assert volume.run("backup", owner).returncode == 1
    assert volume.files() == before
