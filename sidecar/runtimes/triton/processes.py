"""Measures the memory of Triton's process, and of each Python instance, which is its child.

It reads only what Linux shows to any user: command lines, and the sizes in /proc/PID/statm.
"""

from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from sidecar.base import host_memory

_REPOSITORY_FLAGS = ("--model-repository", "--model-store")
_DEFAULT_BACKENDS = "/opt/tritonserver/backends"
_STUB = "triton_python_backend_stub"


class Sizes(NamedTuple):
    triton_bytes: int
    instances: dict[str, list[int]]  # By Triton's name for the model.


class _Child(NamedTuple):
    process: psutil.Process
    parent: int
    model: str  # It is empty for a process that an instance has started.
    forked: bool = False  # A forked process shares pages with its parent.


class Processes:
    """One Triton's processes. The methods block, and only one thread may call them at a time."""

    def __init__(self, triton: psutil.Process, repository: str) -> None:
        self._triton, self._repository = triton, repository
        self.config_name = next(iter(_values(triton.cmdline(), "--model-config-name")), "")
        self._children: dict[psutil.Process, _Child] = {}

    @classmethod
    def find(cls, model_dir: Path) -> "Processes | None":
        """Finds the Triton that serves this folder, if the sidecar can see its process."""
        for process in psutil.process_iter(["name"]):
            if process.info["name"] == "tritonserver":
                with suppress(psutil.Error, OSError):
                    for repository in _values(process.cmdline(), *_REPOSITORY_FLAGS):
                        base = "/" if repository.startswith("/") else process.cwd()
                        if Path(base, repository).samefile(model_dir):
                            return cls(process, repository)
        return None

    @property
    def output(self) -> Path:
        """Triton's standard output, which may be a pipe or unreadable for this user."""
        return Path(f"/proc/{self._triton.pid}/fd/1")

    def backend_folder(self) -> Path | None:
        """Returns Triton's folder of backends, or None if that path may mean another here."""
        with suppress(psutil.Error, OSError):
            own, its = (Path(f"/proc/{pid}/mountinfo") for pid in ("self", self._triton.pid))
            if own.read_bytes() == its.read_bytes():
                given = _values(self._triton.cmdline(), "--backend-directory")
                folder = given[-1] if given else _DEFAULT_BACKENDS
                return Path("/" if folder.startswith("/") else self._triton.cwd(), folder)
        return None

    def environment(self) -> dict[str, str] | None:
        """Returns Triton's variables, or None if Linux hides them, as it does from another user."""
        with suppress(psutil.Error, OSError):
            return self._triton.environ()
        return None

    def memory_for_models(self) -> int | None:
        """Returns the default for `--memory`, or None if Triton's limit cannot be read."""
        return host_memory.for_models(self._triton.pid)

    def sizes(self) -> Sizes | None:
        """Measures every process. Returns None once Triton has exited."""
        try:
            triton_bytes = host_memory.private_bytes(self._triton)
            descendants = self._triton.children(recursive=True)  # Each comes after its parent.
        except psutil.Error:
            return None
        known, self._children = self._children, {}
        instance_of: dict[int, _Child] = {}
        own: dict[int, int] = {}
        totals: defaultdict[int, int] = defaultdict(int)
        for process in descendants:
            with suppress(psutil.Error):  # It has just ended.
                child = known.get(process) or self._identify(process)
                instance = child if child.model else instance_of.get(child.parent)
                own[process.pid] = size_bytes = host_memory.private_bytes(process)
                if instance is None:  # It is a backend's worker, or a stub that is starting.
                    triton_bytes += 0 if child.forked else size_bytes
                    continue
                if child.model:
                    self._children[process] = child
                instance_of[process.pid] = instance
                shared_bytes = own[child.parent] if child.forked else 0
                totals[instance.process.pid] += max(size_bytes - shared_bytes, 0)
        instances = defaultdict(list)
        for pid, size_bytes in totals.items():
            instances[instance_of[pid].model].append(size_bytes)
        return Sizes(triton_bytes, dict(instances))

    def _identify(self, process: psutil.Process) -> _Child:
        words, parent = process.cmdline(), process.ppid()
        if parent == self._triton.pid and len(words) > 1 and words[0].endswith(_STUB):
            inside = words[1].removeprefix(self._repository).lstrip("/")
            return _Child(process, parent, inside.partition("/")[0])
        return _Child(process, parent, "", forked=words == psutil.Process(parent).cmdline())


def _values(words: list[str], *flags: str) -> list[str]:
    joined = [word.partition("=") for word in words]
    pairs = [*((flag, value) for flag, equals, value in joined if equals), *pairwise(words)]
    return [value for flag, value in pairs if flag in flags]
