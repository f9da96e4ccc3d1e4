"""Models bring their packages, from an index on loopback."""

from contextlib import contextmanager

import psutil

from mesh.spec import Recipe, RetryPolicy, Spec
from tests.support import release
from tests.support.fixtures import launcher
from tests.support.package_index import PackageIndex, reporter
from tests.support.processes import processes_in
from triton_mesh.commands.local import traffic
from triton_mesh.commands.local.process import Process, free_port, python_module, wait_until

PASSWORD = "open-sesame"
ONCE = RetryPolicy(attempts=1)


def spec(folder, **fields):
    return Spec(folder.name, Recipe(str(folder)), max_copies=1, **fields)


@contextmanager
def index_of_shades():
    with PackageIndex(f"mesh:{PASSWORD}").running() as index:
        index.add("shade", "1.0")
        index.add("shade", "2.0")
        yield index


def give_index(node, index):
    node.environment["TRITON_MESH_PACKAGE_INDEX"] = index.url
    return node


def test_conflicting_versions_serve_side_by_side_and_move_with_the_index_gone(take, tmp_path):
    mesh, names = take(0), ("light", "dark")
    with index_of_shades() as index:
        first, second = give_index(mesh.prepare(), index), mesh.prepare()
        first.start()
        light, dark = reporter(tmp_path / "light", "shade<2"), reporter(tmp_path / "dark", "shade")
        mesh.deploy(spec(light), spec(dark))
    assert [mesh.ask(name) for name in names] == ["1.0", "2.0"]
    assert "has the packages shade==1.0" in mesh.cli("describe", "light").stdout
    revisions = [mesh.status(name).serving_revision for name in names]

    second.start()
    with mesh.traffic("light", second) as lights, mesh.traffic("dark", second) as darks:
        assert first.stop() == 0
        lights.await_more(2), darks.await_more(2)
    assert (set(lights.answers), set(darks.answers)) == ({"1.0"}, {"2.0"})
    assert lights.failures == darks.failures == []
    assert [mesh.holders(name) for name in names] == [[second], [second]]
    assert [mesh.status(name).serving_revision for name in names] == revisions
    assert PASSWORD not in first.sidecar.log.read_text()


def test_without_an_index_the_error_says_how_to_go_on_and_that_works(tmp_path, _leftovers_removed):
    """Triton completes these configs, for which it imports each model in a process of its own."""
    with launcher(tmp_path, auto_complete=True) as launch, index_of_shades() as index:
        mesh = launch(1)
        [node] = mesh.nodes
        content = reporter(tmp_path / "content", "numpy", imports="", says="'served'")
        mesh.apply(spec(content), spec(reporter(tmp_path / "needy", "shade"), retry=ONCE))
        reason = mesh.await_state("needy", "failed").reason
        assert "No module named 'shade'" in reason and "helpers" not in reason
        assert "--package-index URL, and run: triton-mesh reload needy" in reason
        revision = mesh.await_state("content", "ready").serving_revision

        node.sidecar.kill()
        give_index(node, index).start_sidecar()
        node.await_ready()
        mesh.admin("reload", "needy")
        mesh.await_state("needy", "ready")
        assert (mesh.ask("needy"), mesh.ask("content")) == ("2.0", "served")
        assert mesh.status("content").serving_revision == revision
        assert "/simple/numpy/" not in index.asked


def test_dev_gives_each_model_its_own_from_pips_index(tmp_path):
    port, work = free_port(), tmp_path / "work"
    reporter(work / "light", "shade<2")
    reporter(work / "bare", None, "import importlib.util", "importlib.util.find_spec('shade')")
    options = "--nodes=1", "--rest=0", "--triton-arg=--disable-auto-complete-config"
    command = python_module("triton_mesh", "dev", str(work), f"--port={port}", *options)
    with index_of_shades() as index, traffic.client(f"127.0.0.1:{port}") as client:
        environment = {"PIP_INDEX_URL": index.url, "TMPDIR": str(tmp_path)}
        dev = Process("dev", command, tmp_path / "dev.log", environment)
        try:
            dev.await_ready(lambda: "until Ctrl-C" in dev.log.read_text())
            assert [traffic.ask(client, name) for name in ("light", "bare")] == ["1.0", "None"]
            assert PASSWORD not in str(
                [psutil.Process(p).cmdline() for p in processes_in(tmp_path)]
            )
            (work / "light/requirements.txt").write_text("shade>1")
            wait_until(lambda: traffic.ask(client, "light") == "2.0")
        finally:
            dev.kill()


def test_the_last_release_plans_such_a_revision_and_refuses_to_load_it(launch, tmp_path):
    mesh = launch(0, "--lease-ttl=30s")
    old = mesh.prepare("--label=release=last")
    old.program = release.installed(release.LAST)
    old.start()
    assert mesh.planner() is old
    # It would load without its package, and then give another answer.
    imports, says = "import importlib.util", "bool(importlib.util.find_spec('shade'))"
    model = reporter(tmp_path / "m", "shade", imports, says)
    with index_of_shades() as index:
        give_index(mesh.prepare("--label=release=this"), index).start()
        mesh.deploy(spec(model, node_labels=("release=this",)))
    mesh.apply(Spec("m", Recipe(str(model)), min_copies=2, retry=ONCE))
    failure = mesh.await_status("m", lambda report: report.failure).failure
    assert failure.node == old.name and "changed since they were inspected" in failure.cause
    assert old not in mesh.holders("m")
    assert mesh.ask("m", via=old) == "True"
