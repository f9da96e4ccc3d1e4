"""Carries out `mesh.files`: gets a revision's files from the cache, a peer, or their source."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from mesh import files, packages
from mesh.fleet import Slot
from mesh.state import Copy, CopyState, Node, Revision
from sidecar.base.log import log
from sidecar.base.tls import Certificates
from sidecar.node import file_client
from sidecar.node.file_client import PeerFailed
from sidecar.node.packages import Packages
from sidecar.records.view import View
from sidecar.storage import SourceError, Storage, deadline
from sidecar.storage.cache import Cache, Intake
from sidecar.storage.cache.manifest import Manifest
from sidecar.storage.errors import DiskFull, explained
from sidecar.storage.threads import reading

_LOOK_EVERY_S = 0.05


class Fetched(NamedTuple):
    manifest: Manifest
    unchecked: dict[str, int]  # The sizes, by hash, of the files that were in the cache already.


class Fetcher:
    def __init__(
        self,
        view: View,
        cache: Cache,
        storage: Storage,
        packages: Packages,
        tls: Certificates | None,
        timeout_s: float,
    ) -> None:
        self._view, self._cache, self._storage = view, cache, storage
        self._packages, self._tls, self._timeout_s = packages, tls, timeout_s

    async def fetch(
        self, copy: Copy, revision: Revision, downloading: Callable[[], None]
    ) -> Fetched:
        """Raises `SourceError`. `downloading` is called if it comes to the source."""
        slot = copy.model, revision.id
        await self._storage.permit(revision)
        await self._packages.require_loadable(copy.model, revision)
        # The revision that a rollout replaces must not displace the new one's unfinished download.
        status = self._view.fleet.status(copy.model)
        is_old = bool(status and status.serving and status.serving.id == revision.id)
        with explained(revision.recipe.source):
            async with self._cache.intake(*slot, resumable=not is_old) as intake:
                intake.is_for_load = copy.state is CopyState.STAGING
                manifest, sizes = self._cache.manifest(slot), self._cache.sizes(slot)
                lost = await intake.missing(sizes)
                if manifest and not lost:
                    return Fetched(manifest, dict(sizes))
                if not (manifest := await self._from_peers(copy, revision, intake)):
                    downloading()
                    manifest = await self._from_source(copy, revision, intake)
                await self._cache.put(slot, manifest)
                self._cache.refetched += len(lost)
                sizes = self._cache.sizes(slot)
                return Fetched(manifest, {sha: sizes[sha] for sha in sizes.keys() - intake.stored})

    async def is_kept(self, model: str, revision: Revision, me: str) -> bool:
        """Whether this node or another still has the revision's files."""
        slot = model, revision.id
        if self._cache.manifest(slot) and not await self._cache.absent(self._cache.sizes(slot)):
            return True
        async with self._cache.intake() as intake:
            for node in files.holders(self._view.fleet, model, revision, me):
                if await self._take(node, slot, revision, intake, origins=set()):
                    return True
        return False

    async def _from_peers(self, copy: Copy, revision: Revision, intake: Intake) -> Manifest | None:
        search = files.PeerSearch(self._view.fleet, copy, revision, self._timeout_s)
        started_at = time.monotonic()
        while True:
            if node := search.next_peer():
                if manifest := await self._take(node, (copy.model, revision.id), revision, intake):
                    return manifest
            elif search.goes_on(time.monotonic() - started_at, self._view.current):
                await asyncio.sleep(_LOOK_EVERY_S)
            else:
                return None

    async def _from_source(self, copy: Copy, revision: Revision, intake: Intake) -> Manifest:
        borrow = partial(self._borrow, copy, intake)
        collect = partial(self._storage.collect, copy.model, revision, intake, borrow)
        if not packages.python_in(revision.digest):
            return await collect()
        installed = await self._packages.install_again(copy.model, revision, intake)
        manifest = await collect()
        return await reading(lambda _: installed.manifest(manifest, revision.digest))

    async def _borrow(self, copy: Copy, intake: Intake, origins: set[str]) -> None:
        fleet = self._view.fleet
        status = fleet.status(copy.model)
        for other in files.other_revisions(status, copy.revision) if status else ():
            for node in files.holders(fleet, copy.model, other, copy.node):
                if await self._take(node, (copy.model, other.id), other, intake, origins):
                    break

    async def _take(
        self,
        node: Node,
        slot: Slot,
        revision: Revision,
        intake: Intake,
        origins: set[str] | None = None,
    ) -> Manifest | None:
        """All of a revision's files from one peer, or those of these `origins`."""
        try:
            async with (
                deadline.limited(f"the files on {node.id}", self._timeout_s),
                file_client.connected(node, self._tls, intake) as peer,
            ):
                manifest = await peer.manifest(slot, revision.digest)
                wanted = (
                    e for e in manifest.files.values() if origins is None or e.origin in origins
                )
                sizes = {entry.sha256: entry.size_bytes for entry in wanted}
                if origins is None:
                    lacking, total_bytes = await intake.missing(sizes), sum(sizes.values())
                    await intake.expect(revision.recipe.source, lacking, total_bytes, node.id)
                await peer.fetch(slot, sizes)
                return manifest
        except DiskFull:
            raise
        except (PeerFailed, SourceError) as error:
            log.info("a peer could not give files", model=slot[0], peer=node.id, cause=str(error))
            return None
