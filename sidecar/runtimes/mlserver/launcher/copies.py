"""The copies in one worker, each from the start of its load to the end of its unload."""

import asyncio
import ctypes
import gc
import importlib
import json
import sys
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Optional, TypeVar

from mlserver.settings import ModelSettings

from . import modules, origins
from .threads import Thread

T = TypeVar("T")

ROOT = Path(__file__).resolve().parent.parent
by_name: dict[str, "Copy"] = {}
left_out: set[str] = set()  # The models that MLServer has given to a new worker.
# Without this, glibc keeps most of what a model's thread has freed.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


class Copy:
    """A model with code of its own keeps one thread, as it may leave tasks on that thread's loop.
    Any other borrows a thread for one call at a time."""

    def __init__(self, name: str, order: Mapping[str, Any]) -> None:
        self.state, self.failure = "LOADING", dict[str, Any]()
        self.counts = dict.fromkeys(("answered", "answered_ns", "failed", "failed_ns"), 0)
        self.last_at = 0.0
        self._name, self._order, self._folder = name, order, ROOT / order["folder"]
        self._model: Any = None
        self._packages = ROOT / order["packages"] if order.get("packages") else None
        self._modules = modules.Modules(self._folder, self._packages) if order["has_code"] else None
        self._thread = Thread() if order["has_code"] else None
        self._turn, self._calls = asyncio.Lock(), set[asyncio.Future[Any]]()
        self.settled = self._loaded = asyncio.ensure_future(self._load())
        by_name[name] = self

    async def predict(self, request: Any) -> Any:
        return await self._call(partial(self._predict, request))

    async def metadata(self) -> Any:
        return await self._call(lambda: self._model.metadata())

    def unload(self) -> None:
        if self.state != "UNLOADING":
            self.state, self.settled = "UNLOADING", asyncio.ensure_future(self._unload())

    async def _call(self, work: Callable[[], Awaitable[T]]) -> T:
        call = asyncio.ensure_future(self._in_thread(work))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return await asyncio.shield(call)  # A thread cannot be cancelled.

    async def _in_thread(self, work: Callable[[], Awaitable[T]]) -> T:
        modules.running.set(self._modules)
        if self._thread:
            return await self._thread.run(work())
        async with self._turn:
            thread = Thread.borrow()
            try:
                return await thread.run(work())
            finally:
                thread.give_back()

    async def _load(self) -> None:
        try:
            self.failure = await self._in_thread(self._build)
        except RuntimeError as error:
            self.failure = _described(error)
        if self.state == "LOADING":
            self.state = "FAILED" if self.failure else "READY"

    async def _build(self) -> dict[str, Any]:
        try:
            if why_not := self._packages and origins.clash(self._packages):
                raise ImportError(why_not)
            settings = self._settings()
            module, _, name = settings.implementation_.rpartition(".")
            model = getattr((self._modules or importlib).import_module(module), name)(settings)
            if await model.load() is False:
                raise RuntimeError("the model's load() has returned False")
            xgboost = getattr(sys.modules.get("xgboost"), "__version__", "")
            if why_not := origins.misread(self._folder, xgboost):
                raise ValueError(why_not)
        except Exception as error:
            return _described(error) | {"mismatch": self._mismatch}
        finally:
            if self._modules:
                self._modules.take_paths()
        model.ready, self._model = True, model
        return {}

    def _settings(self) -> Any:
        """The model sees its own settings and its clients' name for it, and an absolute `uri`."""
        file = self._folder / "model-settings.json"
        given = json.loads(file.read_bytes()) if file.exists() else {}
        parameters = given.get("parameters") or {}
        parameters["uri"] = str(self._folder / (parameters.get("uri") or ""))
        given |= {"name": self._order["model"], "parameters": parameters, "_source": str(file)}
        given["implementation"] = given.get("implementation") or self._order["implementation"]
        return ModelSettings.model_validate(given)

    async def _predict(self, request: Any) -> Any:
        began_ns, outcome = time.monotonic_ns(), "failed"
        try:
            reply = await self._model.predict(request)
            outcome = "answered"
            return reply
        except Exception as error:
            # A pickle from another version often loads, and then lacks an attribute.
            if type(error) is AttributeError and self._mismatch:
                raise AttributeError(f"{error}. {self._mismatch}") from error
            kind, prefix = type(error), f"{self._modules.package}." if self._modules else ""
            if prefix and kind.__module__.startswith(prefix):  # MLServer quotes this to the caller.
                kind.__module__ = kind.__module__.removeprefix(prefix)
            raise
        finally:
            self.counts[outcome] += 1
            self.counts[f"{outcome}_ns"] += time.monotonic_ns() - began_ns
            self.last_at = time.time()

    async def _unload(self) -> None:
        await asyncio.wait([self._loaded, *self._calls])
        with suppress(RuntimeError):
            await self._in_thread(self._free)
        if self._thread:
            self._thread.stop()
        if by_name.get(self._name) is self:
            del by_name[self._name]

    async def _free(self) -> None:
        try:
            if self._model is not None:
                await self._model.unload()
        except Exception:
            traceback.print_exc()
        if self._modules:
            self._modules.close()
        self._model = None
        for path in [path for path in list(sys.path_importer_cache) if self._name in path]:
            sys.path_importer_cache.pop(path, None)
        gc.collect()
        _trim(0)

    @cached_property
    def _mismatch(self) -> str:
        return origins.mismatch(self._folder)


def _described(error: Exception) -> dict[str, Any]:
    lines = traceback.format_exception(type(error), error, error.__traceback__)
    missing: Optional[str] = error.name if isinstance(error, ModuleNotFoundError) else None
    package = (missing or "").partition(".")[0]
    return {
        "kind": type(error).__name__,
        "text": str(error),
        "traceback": "".join(lines),
        "missing_package": "" if package in sys.modules else package,
    }
