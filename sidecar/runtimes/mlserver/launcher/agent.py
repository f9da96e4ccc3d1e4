"""A model that tells the sidecar about the worker that it runs in. Both sides speak JSON."""

import asyncio
import gc
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import platform
import resource
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlserver import MLModel, Settings, __version__
from mlserver.types import InferenceResponse, Parameters

from . import copies, origins, repairs

_PACKAGES = ("scikit-learn", "xgboost", "lightgbm", "mlflow")
_PID_NAMESPACE = Path("/proc/self/ns/pid").stat().st_ino


class Agent(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        """Imports every library now, so that none is charged to the first model that uses it."""
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        wanted = self.settings.parameters.extra["implementations"]
        problems = {name: _import(path.partition(".")[0]) for name, path in wanted.items()}
        repairs.keep_pickled_classes_apart()
        repairs.free_the_replies_lock()
        gc.freeze()  # Each unload collects garbage, and need not look at the libraries.

        # A worker keeps the server's settings, which may have come from a file.
        given = getattr(multiprocessing.current_process(), "_settings", None)
        settings, workers = given or _main_settings(), given.parallel_workers if given else 0
        main_pid = os.getppid() if workers else os.getpid()
        self._facts = {
            "version": __version__,
            "python": platform.python_version(),
            "packages": {name: origins.installed(name) for name in _PACKAGES},
            "import_errors": problems,
            "workers": workers,
            "main_pid": main_pid,
            "pid_namespace": _PID_NAMESPACE,
            "own_bytes": _private_bytes(main_pid) + workers * _private_bytes(os.getpid()),
            "http_port": settings.http_port,
            "metrics_port": settings.metrics_port if settings.metrics_endpoint else 0,
            "max_message_bytes": settings.grpc_max_message_length,
        }
        return True

    async def predict(self, payload: Any) -> Any:
        question = json.loads(payload.parameters.question)
        answer = {"pid": os.getpid(), "lost": not all(map(_is_alive, question["workers"]))}
        parameters = Parameters(answer=json.dumps(answer | await self._answer(question)))
        return InferenceResponse(model_name=self.name, outputs=[], parameters=parameters)

    async def _answer(self, question: Mapping[str, Any]) -> dict[str, Any]:
        if question["about"] == "server":
            return {"facts": self._facts}
        if question["about"] == "python":
            return await asyncio.to_thread(_python)
        if question["about"] == "copies":
            states = {name: copy.state for name, copy in copies.by_name.items()}
            return {"states": dict.fromkeys(copies.left_out, "LEFT_OUT") | states}
        if question["about"] == "copy" and (copy := copies.by_name.get(question["name"])):
            if question["wait_s"]:
                await asyncio.wait([copy.settled], timeout=question["wait_s"])
            if copies.by_name.get(question["name"]) is copy:
                told = {"state": copy.state, "failure": copy.failure, "last_at": copy.last_at}
                return told | copy.counts
        return {}


def _python() -> dict[str, Any]:
    """Of two packages of one name, the one that is imported comes last."""
    version = ".".join(map(str, sys.version_info[:3]))
    glibc = platform.libc_ver()[1] or "2.17"  # Only plain Python is installed, so musl will do.
    found = [(each.metadata["Name"], each.version) for each in importlib.metadata.distributions()]
    named = [each for each in reversed(found) if all(each)]
    return {"python": [version, platform.machine(), glibc], "packages": named}


def _main_settings() -> Any:
    file = copies.ROOT / "settings.json"
    return Settings(**json.loads(file.read_bytes()) if file.exists() else {})


def _import(package: str) -> str:
    """Returns why a runtime cannot be imported, or ""."""
    try:
        importlib.import_module(package)
        if package == "mlserver_sklearn":
            importlib.import_module("sklearn.utils").all_estimators()  # It imports each of them.
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def _is_alive(pid: int) -> bool:
    return Path(f"/proc/{pid}").exists()


def _private_bytes(pid: int) -> int:
    _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    return (resident - shared) * resource.getpagesize()
