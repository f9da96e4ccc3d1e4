"""Manages the server's model folder. The sidecar removes only what it has put there.

<model>__<revision>/               a copy
<model>__<revision>__<step>/       a step of an ensemble
<helper>/                          shared by the copies that call it
.triton-mesh/trees/<name>/         a part with its neighbours and packages; <name> links to it
.triton-mesh/copies/<copy name>    the copy's revision, written once its folders are whole
.triton-mesh/names/<copy name>     what the server calls its parts, and its GPUs
.triton-mesh/helpers/<helper>      the digest of that helper's files
.triton-mesh/cache/                see `sidecar.storage.cache`
.triton-mesh/scratch/              downloads under way, and folders being deleted

A copy's folders are made from the cache for each load, and are removed when it unloads. A runtime
may keep them in a folder below the top.
"""

import asyncio
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mesh import packages
from mesh.fleet import Slot
from mesh.state import Part, Revision, Role, Status, copy_name
from sidecar.base.concurrency import in_slices
from sidecar.base.model_dir import OWN_FOLDER
from sidecar.protocols import pbtxt
from sidecar.records import codec
from sidecar.runtimes import inherited
from sidecar.runtimes.names import TREES, usual_name
from sidecar.runtimes.sharing import Hold, ServedModel, Sharing
from sidecar.runtimes.staging import Staging
from sidecar.storage import SourceError
from sidecar.storage.cache.manifest import Manifest
from sidecar.storage.cache.revisions import Cache, replace_file
from sidecar.storage.layouts import weights
from sidecar.storage.threads import Stop, reading, temporary_folder, writing

_COPY_FOLDER = re.compile(r"(.+?__[0-9a-f]{8})(__.+)?")
_PATROL_PAUSE_S = 0.5
_PATROLLED_FILES_PER_S = 10_000


@dataclass(slots=True)
class Staged:
    revision: Revision
    names: dict[str, str]  # What the server calls each part.
    gpus: tuple[int, ...] = ()


class Repository:
    def __init__(self, root: Path, staging: type[Staging], models: str = ".") -> None:
        self.root, own = root, root / OWN_FOLDER
        self.models, self._staging = root / models, staging
        self.scratch = own / "scratch"
        self.cache, self.sharing = Cache(own / "cache", self.scratch), Sharing()
        self.staged: dict[Slot, Staged] = {}
        self._records, self._names = own / "copies", own / "names"
        self._helpers, self._trees = own / "helpers", root / TREES
        self._folders: set[str] = set()
        self._uncached: dict[Slot, asyncio.Lock] = {}  # The copies that a1c86ff has staged.
        self._inherited: set[str] = set()  # Folders of an earlier run, which may hold links.
        self._patrol = asyncio.Lock()

    def open(self) -> None:
        """Reads the copies that an earlier run left, and removes what it did not finish."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        for folder in (
            self.models,
            self.scratch,
            self._records,
            self._names,
            self._helpers,
            self._trees,
        ):
            folder.mkdir(parents=True, exist_ok=True)
        self.cache.open()
        unread = set()
        for record in self._records.iterdir():
            try:
                self._read(record)
            except ValueError:
                unread.add(record.name)  # A later release may have written it.
        for folder in self.models.iterdir():
            copy = _COPY_FOLDER.fullmatch(folder.name)
            if (copy and not unread & {copy[0], copy[1]}) or (self._helpers / folder.name).exists():
                self._folders.add(folder.name)
        self._inherited = set(self._folders)

    async def stage(self, hold: Hold, manifest: Manifest) -> None:
        """Claims a copy's parts, and makes the folders of those that no other copy has."""
        parts = hold.revision.parts
        try:
            hold.contents = await reading(
                lambda _: {p.name: manifest.digest_under((p.name, *p.sees)) for p in parts}
            )
            for model in list(hold.candidates()):
                if model.staged_at and await reading(partial(self._has_changed, model)):
                    model.identity = None
            for model in list(hold.idle_helpers()):
                is_doubtful = model.unchecked_since or await reading(
                    partial(self._has_changed, model)
                )
                if is_doubtful and not model.users:
                    model.staged_at = 0  # Its next load must not start from what it has written.
            hold.take()
            for part in parts:
                model = hold.parts[part.name]
                if not self._is_staged(part, model):
                    async with model.lock:
                        if not self._is_staged(part, model):
                            await self._make(hold, part, manifest)
            self._write(hold.model, Staged(hold.revision, hold.names, hold.gpus))
        except (OSError, ValueError) as error:
            raise SourceError(f"cannot put the files in {self.root}: {error}") from None

    async def migrate(self, slot: Slot) -> None:
        """Puts a copy that a1c86ff has staged into the cache. If that fails, its source is used."""
        async with self._uncached.get(slot) or nullcontext():
            if slot in self._uncached and (staged := self.staged.get(slot)):
                revision, record = staged.revision, self._records / copy_name(*slot)
                with suppress(OSError, SourceError, pbtxt.ConfigError):
                    helpers = (part for part in revision.parts if part.role is Role.HELPER)
                    if all((self._helpers / p.name).read_text() == p.digest for p in helpers):
                        async with self.cache.intake() as intake:
                            manifest = await inherited.cached(
                                self.root,
                                staged.names,
                                revision.digest,
                                record.stat().st_mtime,
                                intake,
                            )
                            await self.cache.put(slot, manifest)
            self._uncached.pop(slot, None)

    async def tidy(
        self,
        held: Callable[[Slot], bool],
        wanted: Callable[[Slot], bool],
        budget_bytes: int,
        awaited: Callable[[Slot], bool] = lambda _: False,
    ) -> None:
        """Removes the folders of copies that are not `held`, and keeps the cache within budget.
        Files that a coming load has `awaited` cost nothing, like those of a held copy."""
        for slot in [slot for slot in self._uncached if held(slot) or wanted(slot)]:
            await self.migrate(slot)
        for slot in [slot for slot in self.staged if not held(slot)]:
            del self.staged[slot]
            for records in (self._records, self._names):
                (records / copy_name(*slot)).unlink(missing_ok=True)
        used = {name for staged in self.staged.values() for name in staged.names.values()}
        if unused := self._folders - used - self.sharing.models.keys():
            async with temporary_folder(self.scratch) as trash:
                still_unused = (name for name in unused if name not in self.sharing.models)
                await in_slices(still_unused, lambda name: self._remove(name, trash))
        await self.cache.tidy(lambda slot: held(slot) or awaited(slot), wanted, budget_bytes)
        if self._inherited:
            folders = [self._home(name) for name in self._inherited & self._folders]
            async with temporary_folder(self.scratch) as work:
                await writing(partial(inherited.unlink_from_cache, self.cache.blobs, folders, work))
            self._inherited = set()

    async def has_lost_files(self, hold: Hold) -> bool:
        """Tells whether the cache lacks a loaded copy's files. It also rewrites lost records.

        Copies take turns, with a pause for each, so that asking in a loop costs the node little.
        """
        slot = hold.model, hold.revision.id
        await self.migrate(slot)
        async with self._patrol:
            sizes = self.cache.sizes(slot)
            await asyncio.sleep(_PATROL_PAUSE_S + len(sizes) / _PATROLLED_FILES_PER_S)
            if (staged := self.staged.get(slot)) is None:
                return False
            if not all((at / copy_name(*slot)).exists() for at in (self._records, self._names)):
                self._write(hold.model, staged)
            for part in staged.revision.parts:
                if part.role is Role.HELPER and not (self._helpers / part.name).exists():
                    self._mark_helper(part)
            if self.cache.manifest(slot) is None:
                return True
            await self.cache.rewrite_manifest(slot)
            return bool(await self.cache.absent(sizes))

    def mark_changed(self, model: ServedModel) -> None:
        """Makes each version of a part look changed to Triton, and leaves its files as they are."""
        for version in (self.models / model.name).glob("[0-9]*/"):
            os.utime(version)

    async def stand_ins(self, hold: Hold) -> str:
        """Returns a sentence about any file of the copy that is a git-lfs pointer or a web page."""
        if manifest := self.cache.manifest((hold.model, hold.revision.id)):
            return await reading(partial(weights.among, manifest, self.cache.blobs))
        return ""

    def _read(self, record: Path) -> None:
        status, _ = codec.decode(record.read_bytes())
        if isinstance(status, Status) and (revision := status.target):
            slot = status.model, revision.id
            try:
                names, gpus = json.loads((self._names / record.name).read_bytes())
            except FileNotFoundError:  # a1c86ff wrote no names, as it used only the usual ones.
                names, gpus = (
                    {p.name: usual_name(status.model, revision, p) for p in revision.parts},
                    (),
                )
                if self.cache.manifest(slot) is None:
                    self._uncached[slot] = asyncio.Lock()
            self.staged[slot] = Staged(revision, names, tuple(gpus))

    def _write(self, model: str, staged: Staged) -> None:
        name = copy_name(model, staged.revision.id)
        replace_file(
            self._names / name, json.dumps([staged.names, staged.gpus]).encode(), self.scratch
        )
        record = codec.encode(Status(model, target=staged.revision))
        replace_file(self._records / name, record, self.scratch)
        self.staged[model, staged.revision.id] = staged

    def _is_staged(self, part: Part, model: ServedModel) -> bool:
        if not (model.staged_at and (self.models / model.name).exists()):
            return False
        marker = self._helpers / part.name
        if part.role is Role.HELPER and marker.exists():
            # A helper that Triton is stuck unloading can have other files.
            return marker.read_text() == part.digest + part.context
        return True

    def _mark_helper(self, part: Part) -> None:
        content = (part.digest + part.context).encode()
        replace_file(self._helpers / part.name, content, self.scratch)

    async def _make(self, hold: Hold, part: Part, manifest: Manifest) -> None:
        model = hold.parts[part.name]
        folder, tree = self.models / model.name, self._trees / model.name
        if part.role is Role.HELPER and folder.exists() and model.name not in self._folders:
            raise FileExistsError(f"{model.name} is there already, and is not the mesh's")
        async with temporary_folder(self.scratch) as work:
            made, place = work / "tree", tree / part.name if part.sees else folder
            staging = self._staging(hold, part, manifest, self.cache.blobs, self.root, made, place)
            model.unchecked_since = time.monotonic()
            size_bytes = await reading(lambda _: manifest.bytes_under((part.name, *part.sees)))
            coming_bytes = sum(each.total_bytes - each.done_bytes for each in self.cache.under_way)
            async with self.cache.limit.copying(hold.model, size_bytes, coming_bytes):
                await writing(staging.run)
            if self.root.stat().st_mode & stat.S_IWGRP:
                await writing(lambda _: _share_with_group(made))
            self._remove(model.name, work)
            self._folders.add(model.name)
            if part.role is Role.HELPER:
                self._mark_helper(part)
            if part.sees:
                self._trees.mkdir(parents=True, exist_ok=True)
                made.rename(tree)
                up = "../" * len(self.models.relative_to(self.root).parts)
                folder.symlink_to(f"{up}{place.relative_to(self.root)}")
            else:
                (made / part.name).rename(folder)
            model.staged_at = time.time()

    def _remove(self, name: str, trash: Path) -> None:
        """Moves a part's folders to the trash, which takes no time."""
        self._folders.discard(name)
        for path in (self.models / name, self._trees / name, self._helpers / name):
            with suppress(FileNotFoundError):
                path.rename(trash / f"{path.parent.name}-{name}")

    def _home(self, name: str) -> Path:
        """Returns the folder that holds a part's files and those of the neighbours it sees."""
        return self._trees / name if (self.models / name).is_symlink() else self.models / name

    def _has_changed(self, model: ServedModel, _: Stop) -> bool:
        """Compares times as Triton does. An ensemble's load would reload a step that changed."""
        for parent, folders, names in os.walk(self._home(model.name)):
            if packages.FOLDER in folders:  # Triton does not look there, and bytecode is cached.
                folders.remove(packages.FOLDER)
            for path in (Path(parent), *(Path(parent, name) for name in names)):
                with suppress(FileNotFoundError):
                    if path.stat().st_ctime > model.staged_at:
                        return True
        return False


def _share_with_group(tree: Path) -> None:
    """Lets the group write. Triton may run as another user, and models write to their folders."""
    for path in tree.rglob("*"):
        mode = path.lstat().st_mode
        if mode & stat.S_IWUSR and not path.is_symlink():
            path.chmod(mode | (mode & stat.S_IRWXU) >> 3)
