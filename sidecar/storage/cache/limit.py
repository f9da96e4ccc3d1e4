"""Keeps the model folder within `--disk-limit`, a bound that its file system does not show.

The kubelet enforces such a bound by adding up the files, and evicts a pod that is past it. Files
are counted in the same way here, so a reflinked copy costs its whole size.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from mesh import humanize
from sidecar.storage.errors import DiskFull
from sidecar.storage.threads import Stop, reading

_WATCH_EVERY_S = 1.0


class DiskLimit:
    def __init__(self, root: Path | None = None, limit_bytes: int = 0) -> None:
        """With no limit, every method does nothing."""
        self._root, self.limit_bytes = root, limit_bytes
        self._copying_bytes = 0
        self._measuring = asyncio.Lock()
        self._used_bytes, self._measured_at, self._took_s = 0, 0.0, 0.0

    async def free_bytes(self, max_age_s: float = 0.0) -> int:
        """The result is negative past the limit. Callers at one time share a measurement."""
        asked_at = time.monotonic()
        async with self._measuring:
            if self._root and self._measured_at <= asked_at - max_age_s:
                began_at = time.monotonic()
                self._used_bytes = await reading(partial(_used_bytes, self._root))
                self._measured_at, self._took_s = began_at, time.monotonic() - began_at
        return self.limit_bytes - self._used_bytes

    async def require(self, what: str, needs: Mapping[str, int]) -> None:
        """Raises `DiskFull` unless there is room for the bytes of each purpose."""
        if not self.limit_bytes:
            return
        copying_bytes = self._copying_bytes  # A copy may end while the files are being counted.
        free_bytes = await self.free_bytes()
        needs = {**needs, "for other loads": max(copying_bytes, self._copying_bytes)}
        if sum(needs.values()) > free_bytes:
            listed = " and ".join(f"{humanize.size(n)} {why}" for why, n in needs.items() if n)
            free = humanize.size(max(free_bytes, 0))
            raise self._full(what, f"it has {free} left, and needs {listed}")

    @asynccontextmanager
    async def copying(self, model: str, size_bytes: int, coming_bytes: int) -> AsyncIterator[None]:
        """Holds room for a copy's folder. `coming_bytes` is what downloads have yet to write."""
        needs = {"for the copy that is loaded": size_bytes, "for other downloads": coming_bytes}
        await self.require(model, needs)
        self._copying_bytes += size_bytes
        try:
            yield
        finally:
            self._copying_bytes -= size_bytes

    @asynccontextmanager
    async def watched(self, model: str) -> AsyncIterator[None]:
        """Ends the block with `DiskFull` if the folder grows past the limit meanwhile, because the
        size of what an archive unpacks to is not known before."""
        if not self.limit_bytes:
            yield
            return

        async def watch() -> None:
            floor_bytes = min(await self._free_later(), 0)
            while await self._free_later() >= floor_bytes:
                pass
            ending.reschedule(asyncio.get_running_loop().time())

        ending = asyncio.timeout(None)
        try:
            async with ending:
                watcher = asyncio.create_task(watch())
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not ending.expired():
                raise
            raise self._full(model or "the model", "its files have filled it") from None

    async def _free_later(self) -> int:
        """Counting many files is slow, and gets a fifth of the time at most."""
        pause_s = max(_WATCH_EVERY_S, 5 * self._took_s)
        await asyncio.sleep(pause_s)
        return await self.free_bytes(pause_s)

    def _full(self, what: str, how: str) -> DiskFull:
        return DiskFull(
            f"this node's --disk-limit of {humanize.size(self.limit_bytes)} is too small for "
            f"{what}: {how}. Raise it (in the chart, storage.diskLimit), or add a node."
        )


def _used_bytes(root: Path, stop: Stop) -> int:
    total_bytes, folders, linked = 0, [str(root)], set()
    while folders:
        stop.check()
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with suppress(OSError):  # It has just been removed.
                    found = entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif found.st_nlink > 1:
                        if found.st_ino in linked:
                            continue
                        linked.add(found.st_ino)
                    total_bytes += found.st_blocks * 512
    return total_bytes
