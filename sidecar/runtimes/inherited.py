"""Takes over the copies that are in a model folder written by a1c86ff or f0d9c6f.

Their models may be running and changing their folders, so no link is followed here.
"""

import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from sidecar.protocols import pbtxt
from sidecar.storage import SourceError
from sidecar.storage.cache import Intake
from sidecar.storage.cache.blobs import Blobs, copy_file
from sidecar.storage.cache.manifest import SHA256, Manifest, StoredFile
from sidecar.storage.layouts import config
from sidecar.storage.sources import local
from sidecar.storage.sources.boundary import open_without_links
from sidecar.storage.threads import Stop, reading, writing

_LINKED_FROM_BYTES = 2**20


async def cached(
    root: Path, names: Mapping[str, str], digest: str, staged_at: float, intake: Intake
) -> Manifest:
    """Copies a copy's folders into the cache. a1c86ff had none, so they may be the only files
    left of their revision. Raises `SourceError` if they have changed since `staged_at`."""
    own_names = {theirs: own for own, theirs in names.items()}
    files, folders, target = {}, [], intake.folder / "file"

    def unchanged(path: Path, status: os.stat_result, _: Stop) -> str:
        if status.st_mtime > staged_at:
            raise SourceError(f"the model has changed {path}")
        return ""

    def copy(part: str, name: str, stop: Stop) -> int:
        with open_without_links(f"{root.resolve()}/{names[part]}/{name}") as source:
            if name == config.FILE_NAME:
                return target.write_bytes(pbtxt.renamed(source.read(), part, own_names))
            copy_file(source, target, stop)
        return target.stat().st_size

    for part, folder in names.items():
        tree = await reading(partial(local.walk, root / folder, unchanged, keeps_history=True))
        if tree is None:
            raise SourceError(f"{folder} is gone")
        folders += [f"{part}/{name}" for name in tree.folders]
        for name, file in tree.files.items():
            size_bytes = await writing(partial(copy, part, name))
            files[f"{part}/{name}"] = StoredFile(
                await intake.add(target), size_bytes, file.executable
            )
    return Manifest(digest, files, {}, tuple(folders))


def unlink_from_cache(blobs: Blobs, folders: Iterable[Path], work: Path, stop: Stop) -> None:
    """Replaces links to the cache with copies. f0d9c6f linked large files and environments, so one
    model's write would reach others. `work` is an empty folder on the same volume."""
    # The cache goes first, so a file that one model has is copied once and stays where it is.
    for blob in list(blobs.root.iterdir()):
        with suppress(FileNotFoundError):
            if _is_linked(status := blob.lstat()):
                with blobs.open(blob.name) as stored:
                    copy_file(stored, work / "copy", stop)
                if blobs.has(blob.name, status.st_size):  # Otherwise a model has written to it.
                    blobs.replace(work / "copy", blob.name)

    shared: set[int] = set()  # A file's last user is copied too, as another may hold it open.
    for folder in folders:
        for _, _, names, parent in os.fwalk(folder) if folder.exists() else ():
            for name in names:
                stop.check()
                with suppress(FileNotFoundError, PermissionError):  # The model owns the file.
                    if source := _opened_if_shared(blobs, name, parent, shared):
                        with source:
                            _replace(source, name, parent, work / "copy", stop)


def _opened_if_shared(blobs: Blobs, name: str, parent: int, shared: set[int]) -> BinaryIO | None:
    status = os.lstat(name, dir_fd=parent)
    if stat.S_ISLNK(status.st_mode):
        target = Path(os.readlink(name, dir_fd=parent))
        if target.parts[-3:-1] == blobs.root.parts[-2:] and SHA256.fullmatch(target.name):
            return blobs.open(target.name)
    elif _is_linked(status) or (stat.S_ISREG(status.st_mode) and status.st_ino in shared):
        shared.add(status.st_ino)
        return os.fdopen(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=parent), "rb")
    return None


def _replace(source: BinaryIO, name: str, parent: int, copy: Path, stop: Stop) -> None:
    status = os.fstat(source.fileno())
    copy.unlink(missing_ok=True)
    copy_file(source, copy, stop)
    copy.chmod(status.st_mode & 0o777)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.replace(copy, name, dst_dir_fd=parent)


def _is_linked(status: os.stat_result) -> bool:
    is_large = status.st_size >= _LINKED_FROM_BYTES
    return stat.S_ISREG(status.st_mode) and is_large and status.st_nlink > 1
