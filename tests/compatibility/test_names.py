"""Every module and public name of the first release still imports."""

import ast
import importlib
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from mesh import _renamed
from tests.support import release
from tests.support.harness import needing

KEEP_THEIR_SIGNATURES = (
    "mesh",
    *(f"sidecar.{name}" for name in ("app", "settings", "admin.client", "local", "modelfile")),
    *(f"sidecar.{name}" for name in ("storage", "triton.config", "units", "etcd", "http2", "pb")),
    "sidecar.cli:main",
)


def defined_in(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
            targets = [n.id for n in names if isinstance(n.ctx, ast.Store) and _at_top(n, node)]
            yield from ast.literal_eval(node.value) if targets == ["__all__"] else targets


def _at_top(name, assignment):
    """Not the variable of a comprehension in the value."""
    return name not in ast.walk(assignment.value)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return needing(release.checked_out, release.FIRST, tmp_path_factory.mktemp("first"))


@pytest.fixture(scope="module")
def offered(first):
    """Each module's public names."""
    paths = [*first.glob("mesh/**/*.py"), *first.glob("sidecar/**/*.py")]
    return {
        ".".join(path.relative_to(first).with_suffix("").parts).removesuffix(".__init__"): [
            name for name in defined_in(path) if name[0] != "_"
        ]
        for path in paths
        if path.stem != "__main__"
    }


def test_every_module_and_public_name_imports(offered):
    assert len(offered) > 150
    missing = [
        f"{module}.{name}"
        for module, names in offered.items()
        for imported in [importlib.import_module(module)]
        for name in names
        if not hasattr(imported, name)
    ]
    assert missing == []


def test_what_could_be_used_alone_keeps_its_signatures(first, offered):
    names = [f"{module}:{name}" for module, names in offered.items() for name in names]
    names = [name for name in names if name.startswith(KEEP_THEIR_SIGNATURES)]

    def surface(root):
        command = [sys.executable, Path(__file__).with_name("surface.py")]
        given = {"input": json.dumps(names), "env": {"PYTHONPATH": str(root)}, "text": True}
        return json.loads(subprocess.check_output(command, **given))

    def accepts(old, new):
        """More parameters may follow, and need a default."""
        same = [p[:2] for p in new[: len(old)]] == [p[:2] for p in old]
        return same and all(p in old for p in new if p[2] and not p[1].startswith("VAR"))

    before, now = surface(first), surface(release.ROOT)
    assert before != now, "both were read from the same code"
    broken = [
        f"{name} {member}"
        for name in names
        for member, old in before[name].items()
        if member not in now[name] or not accepts(old, now[name][member])
    ]
    assert broken == []


@pytest.mark.parametrize(
    "statement",
    [
        "import mesh.planner; mesh.planner.plan",
        "from mesh import words; words.size",
        "from sidecar.store.codec import Illegible",
        "from sidecar.front import wire; wire.field",
    ],
)
def test_an_old_name_works_as_a_programs_first_import(statement):
    subprocess.run([sys.executable, "-P", "-c", statement], check=True)


def test_an_old_path_gives_the_same_module_and_the_table_has_no_dead_entry():
    for old, new in _renamed.MODULES.items():
        assert importlib.import_module(old) is importlib.import_module(new)
    for module, names in _renamed.NAMES.items():
        for name in names:
            assert name not in vars(importlib.import_module(module))
            pkgutil.resolve_name(f"{module}:{name}")
