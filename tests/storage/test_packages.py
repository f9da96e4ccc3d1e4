"""A node installs a revision's packages with the real uv, from an index on loopback."""

import asyncio
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import psutil
import pytest

from mesh import packages
from mesh.fleet import key_of
from mesh.packages import Python
from mesh.spec import Recipe, Spec
from mesh.state import (
    Copy,
    CopyState,
    Failure,
    Fault,
    Inspection,
    Memory,
    Node,
    Revision,
    Status,
    revision_id,
)
from sidecar.node.fetcher import Fetcher
from sidecar.node.inspector import Inspector
from sidecar.node.packages import Packages
from sidecar.records.view import View
from sidecar.storage import SourceError
from sidecar.storage.packages.index import Index, Interpreter
from sidecar.storage.packages.installer import Installer
from tests.storage.kit import MODEL, ensemble, tarred, under, write
from tests.support.package_index import PackageIndex
from tests.support.staging import ModelFolder

PASSWORD = "open=sesame"
PYTHON = Python("3.10.4", "aarch64", "2.29", "1")  # Nothing of it is this machine's.
SETTINGS = {"model-settings.json": b'{"implementation": "models.M"}', "models.py": b""}


@pytest.fixture
def index():
    with PackageIndex(f"mesh:{PASSWORD}").running() as index:
        index.add("shade", "1.0")
        yield index


class Sidecar:
    def __init__(self, folder, index, python=PYTHON, shared=None, **limits):
        async def ask_server():
            return Interpreter(python, shared or {})

        self.folder, self.view = folder, View()
        self.models = ModelFolder(Path(mkdtemp(dir=folder)), reads_requirements=bool(index))
        cache, storage = self.models.repository.cache, self.models.storage
        own = Packages(index and Installer(Index(index.url), **limits), ask_server, lambda _: None)
        self._inspector = Inspector("node", self.view.fleet, storage, cache, own)
        self._fetcher = Fetcher(self.view, cache, storage, own, None, 10)
        self.meets(Node("node", "", Memory(), processes=2 * bool(shared)))
        self.meets(Spec("m", Recipe("")))

    def meets(self, record):
        self.view.apply([(key_of(record), record)], 0)

    async def find(self, requirements=None, files=MODEL, known="", source="m"):
        if requirements is not None:
            write(self.folder / "m", {**files, "requirements.txt": requirements.encode()})
        asked = Inspection("node", 1, Recipe(str(self.folder / source)), known)
        found = await self._inspector.inspect("m", asked)
        assert not list(self.models.repository.scratch.iterdir())
        assert PASSWORD not in str(found)
        return found

    async def revision(self, *arguments, **options):
        found = await self.find(*arguments, **options)
        assert not found.problem
        its_id = revision_id(found.recipe, found.digest)
        return Revision(its_id, found.recipe, found.digest, found.parts)

    async def fetch(self, revision):
        copy = Copy("m", revision.id, "node", CopyState.STAGING)
        return (await self._fetcher.fetch(copy, revision, lambda: None)).manifest

    async def run(self, revision, server):
        """Stages the model, and imports it as Triton does on a server with these packages."""
        hold = self.models.repository.sharing.hold("m", revision, ())
        await self.models.repository.stage(hold, await self.fetch(revision))
        site = write(
            self.folder / "site-packages", {"triton_python_backend_utils.py": b"", **server}
        )
        folder = str(self.models.root / hold.names["m"])
        code = f"import site, sys; site.addsitedir({site!r}); sys.path.append({folder!r})"
        command = [sys.executable, "-I", "-S", "-c", f"{code}; __import__('1.model')"]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        return done.stdout + done.stderr


def installers():
    return [child for child in psutil.Process().children() if child.name() == "uv"]


async def test_wheels_are_chosen_for_the_servers_python_and_not_the_sidecars(tmp_path, index):
    tags = ("cp310-cp310-manylinux_2_28_aarch64", "cp310-cp310-manylinux_2_31_aarch64")
    for tag in (*tags, "cp311-cp311-manylinux_2_17_x86_64", "cp310-cp310-manylinux_2_17_x86_64"):
        index.add("fast", "1.0", {f"{tag}.so": ""}, ['shade; python_version < "3.11"'], tag)
    node = Sidecar(tmp_path, index)
    revision = await node.revision("fast")
    assert revision.parts[0].packages == ("fast==1.0", "shade==1.0")
    assert packages.python_in(revision.digest) == PYTHON
    index.stop()
    files = (await node.fetch(revision)).files
    assert [name for name in files if name.endswith(".so")] == [f".packages/m/{tags[0]}.so"]


async def test_packages_change_nothing_else_that_is_known_of_a_model(tmp_path, index):
    index.add("big", "1.0", {"7/model.onnx": "0" * 2**22, "config.pbtxt": "", "big.pth": "#"})
    [part] = (await Sidecar(tmp_path, index).revision("big")).parts
    [plain] = (await Sidecar(tmp_path, None).revision("big")).parts
    assert replace(part, packages=(), sees=(), context="") == plain


async def test_neither_the_machines_settings_nor_a_packages_code_have_a_say(
    tmp_path, index, monkeypatch
):
    index.add("eager", "1.0", {"eager.pth": f"import os; os.mkdir({str(tmp_path / 'ran')!r})"})
    with PackageIndex().running() as other:
        other.add("shade", "9.0")
        (tmp_path / "uv.toml").write_text(f'[[index]]\nurl = "{other.url}"')
        monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
        for name in ("UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS", "PIP_INDEX_URL"):
            monkeypatch.setenv(name, other.url)
        revision = await Sidecar(tmp_path, index).revision("shade\neager")
        index.add("sly", "1.0", needs=[f"shade @ {other.url[:-7]}/files/{next(iter(other.files))}"])
        refused = (await Sidecar(tmp_path, index).find("sly")).problem
    assert revision.parts[0].packages == ("eager==1.0", "shade==1.0")
    assert refused.lasting and "URL dependency" in refused.cause
    assert not other.asked and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("requirements", "words"),
    [
        ("shade==3", "there is no version of shade==3"),
        ("absent", "absent was not found"),
        ("unbuilt", "unbuilt==1.0 has no usable wheels"),
        ("tint\nshade==1.0", "depend on shade>=2"),
        ("shade==1.0 --hash=sha256:" + "0" * 64, "Hash mismatch"),
        ("numpy>=2", "tensors need numpy 1"),
        ("frames==2.0", "tensors need numpy 1"),
    ],
)
async def test_what_the_index_cannot_give_is_named(tmp_path, index, requirements, words):
    index.files["unbuilt-1.0.tar.gz"] = b""
    index.add("shade", "2.0"), index.add("tint", "1.0", needs=["shade>=2"])
    index.add("numpy", "1.26"), index.add("numpy", "2.1")
    index.add("frames", "2.0", needs=["numpy>=2"])
    problem = (await Sidecar(tmp_path, index).find(requirements)).problem
    assert f"m/requirements.txt for {PYTHON}" in problem.cause
    assert words in problem.cause
    assert problem.lasting


async def test_a_refusal_is_repeated_without_the_index_until_the_files_change(tmp_path, index):
    node = Sidecar(tmp_path, index)
    first = await node.find("shade==3")
    failure = Failure(1, first.problem.cause, "node", 0, 0, first.digest, lasting=True)
    node.meets(Status("m", failure=failure))
    index.asked.clear()
    assert (await node.find()).problem == first.problem
    assert not index.asked
    assert not (await node.find("shade==1.0")).problem


@pytest.mark.parametrize(("status", "words"), [(503, "503"), (401, "login"), (0, "refused")])
async def test_trouble_at_the_index_may_pass(tmp_path, index, status, words):
    index.status = status
    if not status:
        index.stop()
    problem = (await Sidecar(tmp_path, index).find("shade")).problem
    assert words in problem.cause and "--package-index" in problem.cause
    assert not problem.lasting


async def test_uv_ends_with_its_try_and_shows_no_password(tmp_path, index):
    index.open.clear()
    finding = asyncio.create_task(Sidecar(tmp_path, index).find("shade"))
    while not index.asked:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    [uv] = installers()
    assert PASSWORD not in str(uv.cmdline())
    finding.cancel()
    await asyncio.wait([finding])
    assert not installers()

    problem = (await Sidecar(tmp_path, index, timeout_s=0.1).find("shade")).problem
    assert "took more than" in problem.cause and not installers()


async def test_the_limit_on_a_models_size_counts_its_packages(tmp_path, index):
    index.add("big", "1.0", {"big.txt": "0" * 2**21})
    problem = (await Sidecar(tmp_path, index, limit_bytes=2**20).find("big")).problem
    assert "--max-model-size" in problem.cause and problem.lasting


async def test_the_cache_evicts_packages_with_their_revision(tmp_path, index):
    node = Sidecar(tmp_path, index)
    await node.revision("shade")
    assert node.models.cached_bytes()
    await node.models.repository.cache.tidy(lambda _: False, lambda _: True, budget_bytes=0)
    assert not node.models.cached_bytes()


async def test_known_files_keep_their_packages_or_their_lack_of_any(tmp_path, index):
    without, node = Sidecar(tmp_path, None), Sidecar(tmp_path, index)
    earlier, installed = await without.revision("shade"), await node.revision()
    index.add("shade", "2.0")
    for revision in (earlier, installed):
        for each in (without, node):
            assert (await each.find(known=revision.digest)).digest == revision.digest
            assert await each.models.storage.has(revision)
    assert not any(map(packages.is_installed, (await node.fetch(earlier)).files))
    assert (await node.revision()).parts[0].packages == ("shade==2.0",)  # As for a reload.


async def test_lost_packages_come_back_the_same_or_say_why_not(tmp_path, index, monkeypatch):
    commands = {"tint.py": "", "INFO/entry_points.txt": "[console_scripts]\ntint = tint:main"}
    index.add("tint", "1.0", commands, needs=["shade"])
    first = Sidecar(tmp_path, index)
    revision = await first.revision("tint")
    had = await first.fetch(revision)
    index.add("shade", "2.0")
    (tmp_path / "bin").symlink_to(Path(sys.executable).parent)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python3"))
    again = await Sidecar(tmp_path, index, PYTHON._replace(glibc="2.39")).fetch(revision)
    assert again.files.keys() == had.files.keys() and again.digest == had.digest

    async def why_not(node, revision=revision):
        with pytest.raises(SourceError, match="no node has kept") as caught:
            await node.fetch(revision)
        return caught.value.problem

    assert (await why_not(Sidecar(tmp_path, None))).fault is Fault.UNREADABLE
    unpinned = replace(revision, parts=(replace(revision.parts[0], packages=()),))
    assert "reload m" in (await why_not(Sidecar(tmp_path, index), unpinned)).cause
    index.add("shade", "1.0", {"shade.py": "other = True"})
    assert "other files at the index" in (await why_not(Sidecar(tmp_path, index))).cause
    del index.files["shade-1.0-py3-none-any.whl"]
    assert "no version of shade==1.0" in (await why_not(Sidecar(tmp_path, index))).cause


async def test_a_node_with_another_python_fetches_nothing(tmp_path, index):
    revision = await Sidecar(tmp_path, index).revision("shade")
    other = Sidecar(tmp_path, index, PYTHON._replace(version="3.12.1"))
    with pytest.raises(SourceError, match=r"for Python 3\.10\.4 .* has Python 3\.12\.1") as caught:
        await other.fetch(revision)
    assert caught.value.problem.fault is Fault.UNREADABLE


async def test_a_node_of_the_other_server_leaves_the_packages_to_one_that_can_run_them(
    tmp_path, index
):
    node = Sidecar(tmp_path, index, shared={"hue": "1.0"})
    waiting = await node.revision("shade")
    node.meets(Node("triton", "", Memory()))
    assert (await node.find(known=waiting.digest)).problem.fault is Fault.UNREADABLE
    assert not index.asked
    triton = Sidecar(tmp_path, index)
    with pytest.raises(SourceError, match="yet to be installed"):
        await triton.fetch(waiting)
    assert (await triton.revision(known=waiting.digest)).parts[0].packages == ("shade==1.0",)


async def test_each_step_in_an_archive_gets_its_own(tmp_path, index):
    index.add("shade", "2.0")
    files = under("m", ensemble("a", "b", "c")) | under("c")
    for step, line in (("a", b"shade<2"), ("b", b"shade")):
        files |= under(step, {**MODEL, "requirements.txt": line})
    write(tmp_path, {"m.tar.gz": tarred(files)})
    node = Sidecar(tmp_path, index)
    revision = await node.revision(source="m.tar.gz")
    assert [part.packages for part in revision.parts] == [(), ("shade==1.0",), ("shade==2.0",), ()]
    assert await Sidecar(tmp_path, index).fetch(revision) == await node.fetch(revision)


async def test_a_models_packages_come_before_the_servers_in_every_way(tmp_path, index):
    index.add("moved", "1.0", {"moved.pth": "lib", "lib/moved.py": "WHO = 'own'"})
    index.add("space", "1.0", {f"{top}/both.py": "WHO = 'own'" for top in ("space", "plain")})
    index.add("backport", "1.0", {"fractions.py": "raise SystemExit"})
    names = ("moved", "space/both", "space/other", "plain/both", "plain/other", "plain/__init__")
    server = {f"{name}.py": b"WHO = 'server'" for name in names}
    server |= {"shade.py": b"VERSION = '0.1'", "early.pth": b"import shade, space"}
    server["shade-0.1.dist-info/METADATA"] = b"Name: shade\nVersion: 0.1"
    code = b"""
import fractions, importlib.metadata, moved, plain.both, plain.other, shade, space.both, space.other
print(shade.VERSION, importlib.metadata.version("shade"))
print(*(each.WHO for each in (moved, space.both, plain.both, space.other, plain.other)))
"""
    node = Sidecar(tmp_path, index)
    revision = await node.revision("shade\nmoved\nspace\nbackport", {**MODEL, "1/model.py": code})
    assert await node.run(revision, server) == "1.0 1.0\nown own own server server\n"


async def test_numpy_keeps_to_the_servers_major_version_and_is_never_swapped(tmp_path, index):
    index.add("numpy", "1.26"), index.add("numpy", "2.1")
    index.add("frames", "1.0", needs=["numpy"]), index.add("frames", "2.0", needs=["numpy>=2"])
    node = Sidecar(tmp_path, index)
    revision = await node.revision("frames")
    assert revision.parts[0].packages == ("frames==1.0", "numpy==1.26")
    said = await node.run(revision, {"numpy.py": b"", "early.pth": b"import numpy"})
    assert "imports its numpy before any model" in said


async def test_in_a_shared_process_only_plain_python_that_the_server_lacks_is_added(
    tmp_path, index
):
    index.add("tint", "1.0", needs=["shade", "scikit-learn>=1"])
    index.add("tint", "2.0", needs=["scikit-learn>=2"])
    index.add("fast", "1.0", {"fast/_core.abi3.so": ""}), index.add("eager", "1.0", {"a.pth": ""})
    node = Sidecar(tmp_path, index, shared={"scikit-learn": "1.7.0", "odd": "not a version"})
    revision = await node.revision("tint\nscikit_learn==1.7.0 --hash=sha256:" + "0" * 64, SETTINGS)
    assert revision.parts[0].packages == ("shade==1.0", "tint==1.0")
    assert not [name for name in (await node.fetch(revision)).files if "scikit" in name]
    assert not packages.python_in((await node.revision("scikit-learn", SETTINGS)).digest)
    for requirements, words in (
        ("scikit-learn==1.3", "share one process, which has scikit-learn 1.7.0"),
        ("fast", "needs fast, which has compiled code"),
        ("eager", "needs eager, which has a .pth file"),
    ):
        problem = (await node.find(requirements, SETTINGS)).problem
        assert words in problem.cause and problem.lasting
