"""Puts a model's packages before the server's. The launcher begins with a copy of this file, which
therefore runs in the model's process, on a Python as old as 3.8."""

from __future__ import annotations

import os
import site
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class _OwnPartFirst:
    """Python prefers a package with an `__init__.py` to a namespace package, wherever on the path
    they lie. If the server has the first and the model the second, this joins them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        own = self._folder.joinpath(*name.split("."))
        if not own.is_dir() or (own / "__init__.py").exists():
            return None
        spec = PathFinder.find_spec(name, path)  # type: ignore[arg-type]
        if spec and spec.origin and spec.submodule_search_locations:
            spec.submodule_search_locations.insert(0, str(own))
            return spec
        return None


def use_packages(folder: Path) -> None:
    """The standard library stays first, as it does in a virtual environment."""
    tops = {path.name.partition(".")[0] for path in folder.iterdir()}
    tops -= set(getattr(sys, "stdlib_module_names", ()))
    if "numpy" in tops and "numpy" in sys.modules:
        raise ImportError(
            "this server imports its numpy before any model, so the model cannot bring another. "
            "Remove what does that, such as a sitecustomize.py."
        )
    for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
        del sys.modules[name]  # One of the server's .pth files has imported it.

    before = list(sys.path)
    is_site = [Path(path).name in ("site-packages", "dist-packages") for path in before]
    at = [*is_site, True].index(True)
    sys.path.insert(at, str(folder))
    site.addsitedir(str(folder))
    own = [path for path in sys.path if path not in before]
    sys.path[:] = [*before[:at], *own, *before[at:]]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _OwnPartFirst(folder))
    # These two are for the processes that the model starts.
    for variable, paths in (("PYTHONPATH", own), ("PATH", [str(folder / "bin")])):
        os.environ[variable] = os.pathsep.join(filter(None, (*paths, os.environ.get(variable))))
