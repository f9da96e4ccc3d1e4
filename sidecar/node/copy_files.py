"""One copy's files in the cache: fetched, checked before the copy serves, and kept whole after."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from mesh.state import Copy
from sidecar.base.log import log
from sidecar.node.fetcher import Fetched, Fetcher
from sidecar.runtimes.repository import Repository
from sidecar.runtimes.sharing import Hold
from sidecar.storage import SourceError
from sidecar.storage.cache.blobs import Blobs, CheckedBlobs
from sidecar.storage.cache.manifest import Manifest

T = TypeVar("T")

_RETRY_S = 30.0


class CopyFiles:
    def __init__(self, hold: Hold, repository: Repository, fetcher: Fetcher) -> None:
        self._hold, self._slot = hold, (hold.model, hold.revision.id)
        self._repository, self._cache, self._fetcher = repository, repository.cache, fetcher
        self._fetched: Fetched | None = None  # Until the files have been checked.
        self._fetched_at = 0.0
        self.were_suspect = False  # If so, they were also checked before the load.
        self._restoring = asyncio.Lock()

    async def fetch(self, copy: Copy, downloading: Callable[[], None]) -> Manifest:
        """Raises `SourceError`. The files are not to be trusted until `are_sound` says so."""
        cache = self._cache
        await self._repository.migrate(self._slot)
        self.were_suspect = cache.is_suspect(self._slot)
        if self.were_suspect:
            await cache.check(cache.sizes(self._slot))
        self._fetched = await self._fetcher.fetch(copy, self._hold.revision, downloading)
        self._fetched_at = time.monotonic()
        cache.set_suspect(self._slot, True)
        return self._fetched.manifest

    async def are_sound(self) -> bool:
        """Whether the copy's folders were made from files that match their hashes.

        The cache's files are hashed, and not the copy's own, which a loading model may write to.
        One that has been replaced since a folder was made from it may have been damaged.
        """
        if (fetched := self._fetched) is None:
            return True
        self._fetched, models = None, self._hold.parts.values()
        since = min([self._fetched_at, *(m.unchecked_since for m in models if m.unchecked_since)])
        if await self._cache.check(fetched.unchecked):
            return False
        if self._cache.rewritten_since(self._slot, since):
            return False
        for model in models:
            model.unchecked_since = 0.0
        self._cache.set_suspect(self._slot, False)
        return True

    async def keep_whole(self, copy: Copy) -> None:
        """Fetches again whatever leaves the cache while the copy serves, as peers need it."""
        while True:
            try:
                if await self._repository.has_lost_files(self._hold):
                    await self._restore(copy)
            except (SourceError, OSError) as error:
                log.error("cannot restore the cache", model=copy.model, cause=str(error))
                await asyncio.sleep(_RETRY_S)

    async def read(self, copy: Copy, work: Callable[[Manifest, Blobs], T]) -> T:
        """Runs `work` in a thread, on files that match their hashes. Raises `SourceError` if one
        is lost and cannot be fetched again."""
        blobs = CheckedBlobs(self._cache.blobs.root)
        if manifest := self._cache.manifest(self._slot):
            with suppress(OSError):
                return await asyncio.to_thread(work, manifest, blobs)
            await self._cache.check(self._cache.sizes(self._slot))
        return await asyncio.to_thread(work, await self._restore(copy), blobs)

    async def _restore(self, copy: Copy) -> Manifest:
        async with self._restoring:
            fetched = await self._fetcher.fetch(copy, self._hold.revision, lambda: None)
        return fetched.manifest
