"""Triton's model folder. The sidecar owns it, but removes only what it put there.

<model>__<revision>/               a copy
<model>__<revision>__<step>/       a step of an ensemble
<helper>/                          shared by the copies that call it
.triton-mesh/copies/<copy name>    written last: the copy is whole, and this is what it is
.triton-mesh/helpers/<helper>      the digest of that helper's files
.triton-mesh/scratch/              downloads under way, and folders being deleted
"""

import asyncio
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mesh.fleet import Slot
from mesh.state import Assignment, Revision, Role, Status, copy_name
from sidecar.base.concurrency import in_slices
from sidecar.records import codec
from sidecar.storage import SourceError, Storage
from sidecar.triton import config, steering
from sidecar.triton.names import triton_name

OWN_FOLDER = ".triton-mesh"
_COPY_FOLDER = re.compile(r"(.+?__[0-9a-f]{8})(__.+)?")


@dataclass(slots=True)
class Staged:
    revision: Revision
    size_bytes: int
    used_at: float
    gpus: tuple[int, ...] = ()  # Those that its configs have been rewritten for.


class Repository:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.scratch = root / OWN_FOLDER / "scratch"
        self.staged: dict[Slot, Staged] = {}
        self._manifests = root / OWN_FOLDER / "copies"
        self._helpers = root / OWN_FOLDER / "helpers"

    def open(self) -> None:
        """Take stock of what an earlier run left, and clear away what it did not finish."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        for folder in (self.scratch, self._manifests, self._helpers):
            folder.mkdir(parents=True, exist_ok=True)
        for folder in self.root.iterdir():
            copy = _COPY_FOLDER.fullmatch(folder.name)
            if copy and not any((self._manifests / name).exists() for name in (copy[1], copy[0])):
                shutil.rmtree(folder, ignore_errors=True)
        for manifest in self._manifests.iterdir():
            try:
                status, _ = codec.decode(manifest.read_bytes())
            except codec.CorruptRecord:
                continue
            if isinstance(status, Status) and (revision := status.target):
                size_bytes = sum(map(_size_of, self._folders(status.model, revision)))
                gpus = status.assignments[0].gpus if status.assignments else ()
                staged = Staged(revision, size_bytes, time.time(), gpus)
                self.staged[status.model, revision.id] = staged

    async def stage(
        self, model: str, revision: Revision, storage: Storage, gpus: tuple[int, ...] = ()
    ) -> None:
        """Put a copy's files in place, unless they are still here from an earlier load."""
        try:
            if (model, revision.id) in self.staged and self._whole(model, revision):
                await storage.permit(revision)
            else:
                await self._fetch(model, revision, storage)
            self._steer(model, revision, gpus)
        except (OSError, config.ConfigError) as error:
            cause = f"cannot put the files in {self.root}: {error}"
            raise SourceError(cause) from None

    async def tidy(
        self, held: Callable[[Slot], bool], wanted: Callable[[Slot], bool], budget_bytes: int
    ) -> None:
        """Of the copies not `held`, keep the `wanted` ones used last, within the budget."""
        unheld = [(slot, staged) for slot, staged in self.staged.items() if not held(slot)]
        doomed = []
        for slot, staged in sorted(unheld, key=lambda item: -item[1].used_at):
            if wanted(slot) and staged.size_bytes <= budget_bytes:
                budget_bytes -= staged.size_bytes
            else:
                doomed.append(slot)
        if doomed:
            trash = Path(tempfile.mkdtemp(dir=self.scratch))
            still_unheld = (slot for slot in doomed if not held(slot))
            await in_slices(still_unheld, lambda slot: self._remove(slot, trash))
            await asyncio.to_thread(shutil.rmtree, trash, ignore_errors=True)

    def suspects(self, model: str, revision: Revision) -> list[str]:
        """Words in a copy's configs that this release does not know: new, or misspelt."""
        paths = [folder / "config.pbtxt" for folder in self._folders(model, revision)]
        with suppress(OSError, config.ConfigError):
            return [w for p in paths if p.exists() for w in config.unknown_words(p.read_bytes())]
        return []

    async def _fetch(self, model: str, revision: Revision, storage: Storage) -> None:
        download = Path(tempfile.mkdtemp(dir=self.scratch))
        try:
            await storage.fetch(model, revision, download)
            size_bytes = await asyncio.to_thread(_prepare, model, revision, download)
            if self.root.stat().st_mode & stat.S_IWGRP:
                await asyncio.to_thread(_share_with_group, download)
            self._install(model, revision, download)
            self.staged[model, revision.id] = Staged(revision, size_bytes, time.time())
        finally:
            await asyncio.shield(asyncio.to_thread(shutil.rmtree, download, ignore_errors=True))

    def _steer(self, model: str, revision: Revision, gpus: tuple[int, ...]) -> None:
        for part, folder in zip(revision.parts, self._folders(model, revision), strict=True):
            for path, content in steering.rewritten(folder, part, revision, gpus).items():
                self._replace(path, content)
        if gpus != self.staged[model, revision.id].gpus:
            self._write_manifest(model, revision, gpus)
            self.staged[model, revision.id].gpus = gpus

    def _write_manifest(self, model: str, revision: Revision, gpus: tuple[int, ...] = ()) -> None:
        chosen = (Assignment("", revision.id, 0, gpus=gpus),) if gpus else ()
        content = codec.encode(Status(model, target=revision, assignments=chosen))
        self._replace(self._manifests / copy_name(model, revision.id), content)

    def _replace(self, path: Path, content: bytes) -> None:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            Path(folder, "new").write_bytes(content)
            Path(folder, "new").rename(path)

    def _folders(self, model: str, revision: Revision) -> list[Path]:
        return [self.root / triton_name(model, revision, part) for part in revision.parts]

    def _has_helper(self, name: str, digest: str) -> bool:
        marker = self._helpers / name
        return (self.root / name).is_dir() and marker.exists() and marker.read_text() == digest

    def _whole(self, model: str, revision: Revision) -> bool:
        helpers = [part for part in revision.parts if part.role is Role.HELPER]
        return all(folder.is_dir() for folder in self._folders(model, revision)) and all(
            self._has_helper(part.name, part.digest) for part in helpers
        )

    def _install(self, model: str, revision: Revision, download: Path) -> None:
        """Renames only, and no await, so that two copies with one helper cannot interleave."""
        for part, folder in zip(revision.parts, self._folders(model, revision), strict=True):
            helper = part.role is Role.HELPER
            if helper and self._has_helper(part.name, part.digest):
                continue
            if folder.exists():
                if helper and not (self._helpers / part.name).exists():
                    raise FileExistsError(f"{folder.name} is there already, and is not the mesh's")
                folder.rename(download / f".replaced-{folder.name}")
            if helper:
                (self._helpers / part.name).write_text(part.digest)
            (download / part.name).rename(folder)
        self._write_manifest(model, revision)

    def _remove(self, slot: Slot, trash: Path) -> None:
        revision = self.staged.pop(slot).revision
        others = self.staged.values() if revision.helpers else ()
        shared = {helper for staged in others for helper in staged.revision.helpers}
        for part, folder in zip(revision.parts, self._folders(slot[0], revision), strict=True):
            if part.role is Role.HELPER:
                ours = self._has_helper(part.name, part.digest)
                if not ours or f"{part.name}@{part.digest}" in shared:
                    continue
                (self._helpers / part.name).unlink()
            if folder.exists():
                folder.rename(trash / folder.name)
        (self._manifests / copy_name(*slot)).unlink(missing_ok=True)


def _prepare(model: str, revision: Revision, download: Path) -> int:
    """Give each part's config the name that Triton will know it by. Returns the size on disk."""
    steps = {p.name: triton_name(model, revision, p) for p in revision.parts if p.role is Role.STEP}
    for part in revision.parts:
        path = download / part.name / "config.pbtxt"
        if path.exists():
            text = config.renamed(path.read_bytes(), triton_name(model, revision, part), steps)
            path.unlink()
            path.write_bytes(text)
    return _size_of(download)


def _share_with_group(download: Path) -> None:
    """Triton may run as another user of the folder's group, and models write to their folders."""
    for path in download.rglob("*"):
        mode = path.stat().st_mode
        path.chmod(mode | (mode & stat.S_IRWXU) >> 3)


def _size_of(folder: Path) -> int:
    return sum(
        Path(parent, name).lstat().st_size for parent, _, names in os.walk(folder) for name in names
    )
