"""Gives each model its own Python modules, under the names that its code and its pickles use.

Python has one table of modules for a process. A model's modules are therefore in that table only
while it loads, which such models do one at a time. They are put back for a moment if an `import`
statement inside one of its functions needs them.
"""

import builtins
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import resolve_name
from inspect import getmodulename
from pathlib import Path
from types import ModuleType
from typing import Any, Optional

running: ContextVar[Optional["Modules"]] = ContextVar("running", default=None)
_table_lock = threading.Lock()
_plain_import = builtins.__import__


class Modules:
    def __init__(self, folder: Path) -> None:
        self._folder, self._roots = folder, [str(folder)]
        self._imported: dict[str, ModuleType] = {}
        self._top_names: set[str] = set()
        self._in_table = False
        builtins.__import__ = _import

    @contextmanager
    def importable(self) -> Iterator[None]:
        with _table_lock:
            before = sys.modules.copy()
            sys.path[:0] = self._roots
            sys.modules.update(self._imported)
            self._in_table = True
            try:
                yield
            finally:
                self._take_out(before)

    def clear(self) -> None:
        self._imported = {}

    def find(self, name: str, listed: Sequence[str]) -> Optional[ModuleType]:
        """Returns what `__import__` would, if that needs nothing more to be imported."""
        module = self._imported.get(name)
        if module is None or not all(hasattr(module, each) for each in listed):
            return None
        return module if listed else self._imported.get(name.partition(".")[0])

    def hides(self, name: str) -> bool:
        return not self._in_table and name.partition(".")[0] in self._top_names

    def _take_out(self, before: Mapping[str, ModuleType]) -> None:
        # MLflow adds folders of the model's to the path.
        roots = [root for root in list(sys.path) if self._is_inside(root)]
        new = {n: module for n, module in sys.modules.copy().items() if module is not before.get(n)}
        self._imported = {name: module for name, module in new.items() if self._is_own(module)}
        for name in self._imported:
            del sys.modules[name]
        sys.modules.update({name: before[name] for name in self._imported if name in before})
        for root in roots:
            sys.path.remove(root)
        self._roots = list(dict.fromkeys(roots))
        entries = (entry for root in self._roots for entry in Path(root).glob("*"))
        beside = {entry.name if entry.is_dir() else getmodulename(entry) for entry in entries}
        self._top_names = {name for name in beside if name and name not in sys.modules}
        self._top_names |= {name.partition(".")[0] for name in self._imported}
        self._in_table = False

    def _is_own(self, module: ModuleType) -> bool:
        attributes = getattr(module, "__dict__", {})  # Asking a lazy module would import it.
        spec = attributes.get("__spec__")
        places = [attributes.get("__file__"), *((spec and spec.submodule_search_locations) or ())]
        return any(self._is_inside(place) for place in places if place)

    def _is_inside(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self._folder}/")


def _import(
    name: str,
    globals: Optional[Mapping[str, Any]] = None,
    locals: Optional[Mapping[str, Any]] = None,
    fromlist: Optional[Sequence[str]] = (),
    level: int = 0,
) -> ModuleType:
    if modules := running.get():
        package = (globals or {}).get("__package__")
        full_name = resolve_name("." * level + name, package) if package else name
        if modules.hides(full_name):
            if found := modules.find(full_name, fromlist or ()):
                return found
            with modules.importable():
                return _plain_import(name, globals, locals, fromlist or (), level)
    return _plain_import(name, globals, locals, fromlist or (), level)
