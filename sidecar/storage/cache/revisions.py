"""Tracks the revisions whose files this node has, and evicts those that no copy needs.

blobs/<sha256>                 each file, once
manifests/<model>__<revision>  written last, when all of its files are there
unchecked/<model>__<revision>  present until the files have passed their check
unfinished/<model>/            see `sidecar.storage.cache.unfinished`
"""

import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from mesh.disk_cache import over_budget
from mesh.files import UNFINISHED
from mesh.fleet import Slot
from mesh.state import copy_name
from sidecar.base.log import log
from sidecar.storage import progress
from sidecar.storage.cache.blobs import Blobs
from sidecar.storage.cache.holdings import Holdings, by_origin
from sidecar.storage.cache.intake import Intake
from sidecar.storage.cache.limit import DiskLimit
from sidecar.storage.cache.manifest import Manifest, StoredFile
from sidecar.storage.cache.unfinished import Unfinished
from sidecar.storage.errors import Interrupted, SourceError
from sidecar.storage.progress import Progress
from sidecar.storage.threads import Stop, in_batches, reading, temporary_folder, writing


@dataclass(slots=True)
class _Kept:
    manifest: Manifest
    blobs: dict[str, int]
    by_origin: dict[str, StoredFile]
    used_at: float


class Cache:
    def __init__(self, root: Path, scratch: Path) -> None:
        self.blobs, self.scratch = Blobs(root / "blobs"), scratch
        self._manifests, self._suspects = root / "manifests", root / "unchecked"
        self._kept: dict[Slot, _Kept] = {}
        self._unfinished_root = root / "unfinished"
        self._unfinished: dict[str, Unfinished] = {}  # By model.
        self._holdings = Holdings(self.blobs, scratch)
        self._tidied: object = None
        self.under_way: list[Progress] = []  # That of each open intake.
        self.limit = DiskLimit()
        self.refetched = 0  # How many files were lost and have been fetched again.

    def open(self) -> None:
        """Reads what an earlier run left, and removes the files that nothing lists."""
        for folder in (self.blobs.root, self._manifests, self._unfinished_root):
            folder.mkdir(parents=True, exist_ok=True)
        for path in self._manifests.iterdir():
            model, _, revision = path.name.rpartition("__")
            with suppress(ValueError, OSError):
                manifest = Manifest.decoded(path.read_bytes())
                self._note((model, revision), _kept(manifest, path.stat().st_mtime))
        for path in self._unfinished_root.iterdir():
            self._unfinished_of(path.name).open()
        stored = (path.name for path in self.blobs.root.iterdir())
        self.blobs.remove(name for name in stored if name not in self._holdings.users)

    def manifest(self, slot: Slot) -> Manifest | None:
        return kept.manifest if (kept := self._kept.get(slot)) else None

    def holds(self, slot: Slot, sha256: str) -> bool:
        kept = self._kept.get(slot)
        return (
            kept is not None and sha256 in kept.blobs and self.blobs.has(sha256, kept.blobs[sha256])
        )

    def is_suspect(self, slot: Slot) -> bool:
        """Tells whether the last check of a revision's files failed or never ended, as when its
        load killed Triton. The mark is a file, so that it outlasts a restart of the sidecar."""
        return (self._suspects / copy_name(*slot)).exists()

    def set_suspect(self, slot: Slot, suspect: bool) -> None:
        mark = self._suspects / copy_name(*slot)
        with suppress(OSError):  # A full disk fails the load by itself.
            if suspect:
                self._suspects.mkdir(parents=True, exist_ok=True)
                mark.touch()
            else:
                mark.unlink()

    def slots(self) -> list[Slot]:
        return list(self._kept)

    def sizes(self, slot: Slot) -> Mapping[str, int]:
        """Returns the sizes of a revision's files, by their hashes."""
        return kept.blobs if (kept := self._kept.get(slot)) else {}

    async def absent(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Returns the files that are gone or have another size or time. It reads none of them."""
        return await self._holdings.absent(sizes)

    async def check(self, sizes: Mapping[str, int], lost: set[str] | None = None) -> set[str]:
        """Hashes these files, removes the damaged ones, and returns all that are lost. A caller
        that may cancel the check passes in the set."""
        found = set() if lost is None else lost

        def check(batch: list[str], stop: Stop) -> None:
            for sha256 in batch:
                try:
                    if self.blobs.is_sound(sha256, sizes[sha256], stop):
                        continue
                    if self.blobs.has(sha256, sizes[sha256]):  # Otherwise it was lost already.
                        log.error("dropping a damaged file from the cache", sha256=sha256)
                        self._holdings.note_rewritten([sha256])
                        self.blobs.remove([sha256])
                except OSError as error:  # It is not known to be sound, but it is kept.
                    log.warning("cannot check a file in the cache", cause=str(error))
                found.add(sha256)

        await in_batches(sizes, sizes.__getitem__, lambda batch: reading(partial(check, batch)))
        return found

    def rewritten_since(self, slot: Slot, since: float) -> bool:
        """Tells whether any of a revision's files was replaced after this monotonic time."""
        sizes, rewritten_at = self.sizes(slot), self._holdings.rewritten_at.copy()
        return any(at > since and sha in sizes for sha, at in rewritten_at.items())

    async def rewrite_manifest(self, slot: Slot) -> None:
        """Writes a revision's manifest again, if someone has removed it from the disk."""
        if (kept := self._kept.get(slot)) and not (self._manifests / copy_name(*slot)).exists():
            await self._write(slot, kept.manifest)

    def touch(self, slot: Slot) -> None:
        if kept := self._kept.get(slot):
            kept.used_at = time.time()

    @asynccontextmanager
    async def intake(
        self, model: str = "", revision: str = "", resumable: bool = True
    ) -> AsyncIterator[Intake]:
        """With a `model`, what has arrived stays for the next try if this one fails. A model has
        one such download, which the next `resumable` one goes on with or replaces."""
        async with temporary_folder(self.scratch) as folder:
            self.blobs.root.mkdir(parents=True, exist_ok=True)  # It may have been removed.
            shown, is_over = Progress(model, revision), False
            unfinished = self._unfinished_of(model) if model and resumable else None
            intake = Intake(self._holdings, folder, unfinished, shown, self.under_way, self.limit)
            self.under_way.append(shown)
            token = progress.current.set(shown)
            try:
                async with self.limit.watched(model):
                    yield intake
                is_over = True
            except SourceError as error:
                is_over = error.problem.lasting
                if isinstance(error, Interrupted) and unfinished:
                    error.problem = replace(error.problem, resumable=shown.has_gained)
                raise
            finally:
                progress.current.reset(token)
                self.under_way.remove(shown)
                self._holdings.release(intake.held)
                if unfinished:
                    with suppress(OSError):  # What cannot be removed is left to `tidy`.
                        await unfinished.end(intake, is_over)

    async def put(self, slot: Slot, manifest: Manifest) -> None:
        """Records a revision. Call it inside the intake that has brought the files."""
        await self._write(slot, manifest)
        self._note(slot, await reading(lambda _: _kept(manifest, time.time())))

    async def tidy(
        self,
        held: Callable[[Slot], bool],
        wanted: Callable[[Slot], bool],
        budget_bytes: int,
    ) -> None:
        """Evicts the revisions that are not `held`, unless they are `wanted` and fit the budget.
        A model's unfinished download is treated as its revision `UNFINISHED`."""
        busy = {each.model for each in self.under_way}
        self._unfinished = {
            m: u for m, u in self._unfinished.items() if m in busy or not u.is_empty
        }
        idle = {(m, UNFINISHED): each for m, each in self._unfinished.items() if m not in busy}
        spare = {slot: wanted(slot) for slot in (*self._kept, *idle) if not held(slot)}
        evicted: list[Slot] = []
        tries = [each.used_at for each in idle.values()]
        if spare and (state := (spare, len(self._kept), tries)) != self._tidied:
            self._tidied = state
            in_use = (sha for slot in self._kept.keys() - spare.keys() for sha in self.sizes(slot))
            last_used_first = sorted(spare, key=lambda s: -(idle.get(s) or self._kept[s]).used_at)
            candidates = {
                slot: idle[slot].sizes() if slot in idle else self.sizes(slot)
                for slot in last_used_first
                if spare[slot]
            }
            evicted += spare.keys() - candidates.keys()
            evicted += over_budget(candidates, in_use, budget_bytes)
        for slot in (slot for slot in evicted if slot not in idle):
            (self._manifests / copy_name(*slot)).unlink(missing_ok=True)
            self._forget(slot)
            self.set_suspect(slot, False)
        for unfinished in filter(None, map(idle.get, evicted)):
            await unfinished.drop()
        await self._holdings.remove_unused()

    def _unfinished_of(self, model: str) -> Unfinished:
        fresh = Unfinished(self._unfinished_root / model, self._holdings)
        return self._unfinished.setdefault(model, fresh)

    async def _write(self, slot: Slot, manifest: Manifest) -> None:
        path = self._manifests / copy_name(*slot)
        await writing(lambda _: replace_file(path, manifest.encoded(), self.scratch))

    def _note(self, slot: Slot, kept: _Kept) -> None:
        self._forget(slot)
        self._kept[slot] = kept
        self._holdings.users.update(kept.blobs.keys())
        self._holdings.by_origin.update(kept.by_origin)
        self._tidied = None

    def _forget(self, slot: Slot) -> None:
        if kept := self._kept.pop(slot, None):
            self._holdings.release(kept.blobs, kept.by_origin.values())


def _kept(manifest: Manifest, used_at: float) -> _Kept:
    return _Kept(manifest, manifest.blobs(), by_origin(manifest.files.values()), used_at)


def replace_file(path: Path, content: bytes, scratch: Path) -> None:
    for folder in (scratch, path.parent):  # Someone may have cleared the disk.
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as work:
        Path(work, "new").write_bytes(content)
        Path(work, "new").replace(path)
