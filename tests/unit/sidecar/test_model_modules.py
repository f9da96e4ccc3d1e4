"""Models in one of MLServer's workers each get their own modules."""

import builtins
import contextvars
import importlib
import importlib.util
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sidecar.runtimes import mlserver

MAIN = """
import importlib, pickle, sys
from dataclasses import dataclass
from pathlib import Path
import helper
from inner.deep import WORD

@dataclass
class Answer:
    text: "str"

def early():
    return helper.WORD, WORD

def lazily():
    import late
    return late.WORD

def by_name():
    return importlib.import_module("helper").WORD

def unpickled(loads):
    return loads(b"chelper\\nThing\\n.").word, loads(b"cinner.deep\\nWORD\\n.")

def from_an_added_path():
    sys.path.insert(0, str(Path(__file__).with_name("lib")))
    import vendored
    return vendored.WORD
"""


@pytest.fixture
def launcher(monkeypatch):
    """Its package imports MLServer, so the one module is loaded by its path."""
    monkeypatch.setattr(builtins, "__import__", builtins.__import__)
    monkeypatch.setattr(importlib, "import_module", importlib.import_module)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    path = Path(mlserver.__file__).with_name("launcher") / "modules.py"
    spec = importlib.util.spec_from_file_location("launcher_modules", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    before = set(sys.modules)
    yield module
    for name in sys.modules.keys() - before:
        if "__0123abcd" in name or isinstance(sys.modules[name], module._StandIn):
            del sys.modules[name]


class Model:
    def __init__(self, launcher, folder, word, **files):
        folder /= f"{word}.v1__0123abcd"
        named = dict.fromkeys(("late", "inner/deep", "lib/vendored"), f"WORD = {word!r}")
        helper = f"WORD = {word!r}\nclass Thing:\n    word = WORD"
        for name, code in (files or {"main": MAIN, "helper": helper, **named}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.py").write_text(code)
        self.modules, self.run = launcher.Modules(folder), (context := contextvars.Context()).run
        context.run(launcher.running.set, self.modules)
        self.main = self.run(self.modules.import_module, "main")


def test_every_way_to_import_finds_the_models_own_module(launcher, tmp_path):
    models = {word: Model(launcher, tmp_path, word) for word in ("old", "new")}
    for word, model in models.items():
        assert model.main.early() == (word, word)
        with ThreadPoolExecutor(1) as its_own_thread:
            for way in (model.main.lazily, model.main.by_name, model.main.from_an_added_path):
                assert its_own_thread.submit(way).result() == word
        for loads in (pickle.loads, pickle._loads):  # joblib uses the second.
            assert model.run(model.main.unpickled, loads) == (word, word)
        assert pickle.loads(pickle.dumps(model.main.Answer(word))) == model.main.Answer(word)
    assert not [path for path in sys.path if path.startswith(str(tmp_path))]


def test_a_model_never_gets_a_module_that_only_another_has(launcher, tmp_path):
    other = Model(launcher, tmp_path, "other")
    other.run(other.main.unpickled, pickle.loads)
    with pytest.raises(ModuleNotFoundError, match="'helper'"):
        Model(launcher, tmp_path, "lacking", main="import helper")
    with pytest.raises(ModuleNotFoundError, match="'helper'"):
        pickle.loads(b"chelper\nThing\n.")


def test_a_models_file_hides_no_module_of_the_servers(launcher, tmp_path):
    model = Model(launcher, tmp_path, "m", main="import json", json="raise SystemExit")
    assert model.main.json is sys.modules["json"]


def test_closing_forgets_only_that_models_modules(launcher, tmp_path):
    gone, kept = Model(launcher, tmp_path, "gone"), Model(launcher, tmp_path, "kept")
    gone.modules.close()
    assert not [name for name in sys.modules if name.startswith("gone")]
    assert kept.main.lazily() == "kept"


def test_a_library_of_the_servers_never_imports_a_models_package(launcher, tmp_path):
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages/shade.py").write_text("WORD = 'own'")
    modules = launcher.Modules(tmp_path / "m__0123abcd", tmp_path / "packages")
    (context := contextvars.Context()).run(launcher.running.set, modules)
    assert context.run(pickle.loads, b"cshade\nWORD\n.") == "own"
    with pytest.raises(ModuleNotFoundError, match="'shade'"):
        context.run(exec, "import shade", {"__name__": "library"})
