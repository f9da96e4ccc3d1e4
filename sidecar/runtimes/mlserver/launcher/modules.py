"""Gives each model its own Python modules, under the names that its code and its pickles use.

Python has one table of modules for a process. A model's folder is therefore imported as a package
with a name of its own, and `import utils` from that model is sent to `PACKAGE.utils`. An import is
a model's if its code contains the statement, or if it happens in the model's thread.

The packages that were installed for a model are further modules of it. An import statement in one
of the server's libraries never gets them, as the library would keep them for every model.
"""

import builtins
import importlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder, distributions
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Optional

running: ContextVar[Optional["Modules"]] = ContextVar("running", default=None)
_by_package: dict[str, "Modules"] = {}
_plain_import, _plain_import_module = builtins.__import__, importlib.import_module
_OF_THE_SERVER = frozenset(sys.modules)  # No model's file hides one of these.


class Modules:
    def __init__(self, folder: Path, packages: Optional[Path] = None) -> None:
        self.installed = [str(packages)] if packages else []
        self._folder, self._roots = f"{folder}/", [str(folder), *self.installed]
        self._installed_tops = (
            {p.name.partition(".")[0] for p in packages.iterdir()} if packages else set()
        )
        self.package = folder.name.replace(".", "-")
        self._found: dict[tuple[str, bool], bool] = {}
        spec = ModuleSpec(self.package, None)
        spec.submodule_search_locations = self._roots
        sys.modules[self.package], _by_package[self.package] = module_from_spec(spec), self
        builtins.__import__, importlib.import_module = _import, _import_module
        if packages and _OwnMetadata not in sys.meta_path:
            sys.meta_path.append(_OwnMetadata)

    def has_installed(self, top: str) -> bool:
        return top in self._installed_tops

    def has(self, name: str, for_own_code: bool) -> bool:
        """For the model's own code, its file hides an installed package, as it would in Python."""
        self.take_paths()
        top = name.partition(".")[0]
        if (top, for_own_code) not in self._found:
            spec = None if top in _OF_THE_SERVER else PathFinder.find_spec(top, self._roots)
            hides = spec and for_own_code and spec.origin
            self._found[top, for_own_code] = bool(spec and (hides or not _is_installed(top)))
        return self._found[top, for_own_code]

    def import_module(self, name: str) -> ModuleType:
        prefix = f"{self.package}." if self.has(name, for_own_code=True) else ""
        return _plain_import_module(prefix + name)

    def take_paths(self) -> None:
        """MLflow, or the model's code, adds folders of the model to the path that all share."""
        for path in [path for path in sys.path if f"{path}/".startswith(self._folder)]:
            sys.path.remove(path)
            self._roots.insert(0, str(path))
            self._found.clear()

    def close(self) -> None:
        self.take_paths()
        del _by_package[self.package]
        for name, module in sys.modules.copy().items():
            file = getattr(module, "__dict__", {}).get("__file__")  # A lazy module would import.
            if name.partition(".")[0] == self.package or str(file).startswith(self._folder):
                sys.modules.pop(name, None)


class _OwnMetadata:
    """Lets `importlib.metadata` find the packages of whichever model is running."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        return None

    @staticmethod
    def find_distributions(context: DistributionFinder.Context) -> Iterable[Distribution]:
        if (modules := running.get()) is None or context.path is not sys.path:
            return ()
        return distributions(name=context.name, path=modules.installed)


class _StandIn(ModuleType):
    """`pickle` imports a module and then reads it from the table. It finds this, which leads on to
    the module of whichever model is running."""

    def __getattr__(self, attribute: str) -> Any:
        modules = running.get()
        if own := modules and sys.modules.get(f"{modules.package}.{self.__name__}"):
            return getattr(own, attribute)
        raise AttributeError(f"module {self.__name__!r} has no attribute {attribute!r}")


def _is_installed(top: str) -> bool:
    if top in sys.modules:
        return not isinstance(sys.modules[top], _StandIn)
    return find_spec(top) is not None


def _package_for(name: str, importer: Optional[Mapping[str, Any]], by_name: bool) -> str:
    """Returns the package that has this module for the importer, or "" if no model's does."""
    writer = _by_package.get(str((importer or {}).get("__name__")).partition(".")[0])
    modules, top = writer or running.get(), name.partition(".")[0]
    is_hidden = modules and not (writer or by_name) and modules.has_installed(top)
    if modules and not is_hidden and modules.has(name, for_own_code=writer is not None):
        if not (writer or _is_installed(top)):
            for each in (top, name):
                sys.modules.setdefault(each, _StandIn(each))
        return modules.package
    if isinstance(sys.modules.get(top), _StandIn):
        raise ModuleNotFoundError(f"No module named {top!r}", name=top)
    return ""


def _import(
    name: str,
    globals: Optional[Mapping[str, Any]] = None,
    locals: Optional[Mapping[str, Any]] = None,
    fromlist: Optional[Sequence[str]] = (),
    level: int = 0,
) -> ModuleType:
    # `pickle.load` imports with its caller's globals and an empty list, as no statement does.
    importer = None if fromlist == [] else globals
    if level or not (package := _package_for(name, importer, by_name=importer is None)):
        return _plain_import(name, globals, locals, fromlist or (), level)
    module = _plain_import(f"{package}.{name}", globals, locals, fromlist or ())
    return module if fromlist else sys.modules[f"{package}.{name.partition('.')[0]}"]


def _import_module(name: str, package: Optional[str] = None) -> ModuleType:
    caller = sys._getframe(1).f_globals
    own = "" if name.startswith(".") else _package_for(name, caller, by_name=True)
    return _plain_import_module(f"{own}.{name}" if own else name, package)
