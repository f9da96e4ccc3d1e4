"""Measures MLServer's processes, if the sidecar shares a process namespace with them."""

import asyncio
from contextlib import suppress
from pathlib import Path

import psutil

from mesh import humanize
from mesh.node.memory_watch import Sample
from sidecar.base import host_memory
from sidecar.runtimes.errors import Misconfigured
from sidecar.runtimes.mlserver.workers import Workers


class Processes:
    """MLServer's own size is left out of every figure, so that the rest is its models'."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    @property
    def output(self) -> Path | None:
        return Path(f"/proc/{self._pid}/fd/1") if self._pid else None

    def forget(self) -> None:
        """The next server says for itself which processes it has."""

    async def limit_bytes(self) -> int:
        if not (share_bytes := self._pid and host_memory.for_models(self._pid)):
            raise Misconfigured(
                "its memory limit cannot be read from here, as when it runs in another container. "
                "Set --memory to what its models may take: about 85% of that limit, less "
                f"{humanize.size(self._own_bytes)} for MLServer itself."
            )
        if share_bytes <= self._own_bytes:
            raise Misconfigured(
                f"it takes {humanize.size(self._own_bytes)} by itself, which leaves nothing for "
                "models. Raise its memory limit, or give it fewer workers."
            )
        return share_bytes - self._own_bytes

    async def sample(self, with_gpus: bool) -> Sample:
        total_bytes = await asyncio.to_thread(_total_bytes, self._pid) if self._pid else 0
        used_bytes = total_bytes and max(total_bytes - self._own_bytes, 1)
        return Sample(used_bytes, {}, {} if with_gpus else None)

    @property
    def _pid(self) -> int:
        facts = self._workers.facts
        is_seen = facts and facts.pid_namespace == Path("/proc/self/ns/pid").stat().st_ino
        return facts.main_pid if facts and is_seen else 0

    @property
    def _own_bytes(self) -> int:
        return self._workers.facts.own_bytes if self._workers.facts else 0


def _total_bytes(pid: int) -> int:
    total_bytes = 0
    with suppress(psutil.Error):
        main = psutil.Process(pid)
        for process in (main, *main.children(recursive=True)):
            with suppress(psutil.Error):  # It has just ended.
                total_bytes += host_memory.private_bytes(process)
    return total_bytes
