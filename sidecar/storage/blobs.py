"""Files stored once, under their hashes, and the folders that are made of them.

A large file is linked into a folder, and is read-only. A small one or a database is copied, as
models write to those. Whoever overrides the permission moves the file's time, and it then counts
as lost.
"""

import hashlib
import os
import posixpath
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from sidecar.storage.files import BLOCK_BYTES
from sidecar.storage.manifest import Manifest
from sidecar.storage.threads import Stop

LINKED_FROM_BYTES = 2**20
_WRITTEN_TO = (".db", ".sqlite", ".sqlite3", ".mdb", ".log")
_UNTOUCHED_AT = 1_000_000_000

Link = Callable[[Path, Path], None]  # Makes the first path lead to the second.


class Blobs:
    """Its methods block."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, sha256: str) -> Path:
        return self.root / sha256

    def has(self, sha256: str, size_bytes: int) -> bool:
        with suppress(OSError):
            status = self.path(sha256).lstat()
            return (status.st_size, status.st_mtime) == (size_bytes, _UNTOUCHED_AT)
        return False

    def add(self, file: Path, sha256: str) -> None:
        """Takes the file, which has that hash."""
        if not self.has(sha256, file.stat().st_size):
            file.chmod(0o555)
            os.utime(file, (_UNTOUCHED_AT, _UNTOUCHED_AT))
            file.replace(self.path(sha256))

    def remove(self, hashes: Iterable[str]) -> None:
        for sha256 in hashes:
            self.path(sha256).unlink(missing_ok=True)

    def lay_out(
        self,
        manifest: Manifest,
        top: str,
        into: Path,
        stop: Stop,
        link: Link | None = Path.hardlink_to,
    ) -> None:
        """Makes `into/top`, be that a folder or a file. With no `link`, all files are copied."""

        def under_top(paths: Iterable[str]) -> list[str]:
            return [path for path in paths if path == top or path.startswith(f"{top}/")]

        files, links = under_top(manifest.files), under_top(manifest.links)
        for folder in {*under_top(manifest.folders), *map(posixpath.dirname, (*files, *links))}:
            (into / folder).mkdir(parents=True, exist_ok=True)
        for name in files:
            entry = manifest.files[name]
            stop.check(entry.size_bytes)
            if (into / name).exists():
                continue  # Another `top` has held it.
            if link and entry.size_bytes >= LINKED_FROM_BYTES and not name.endswith(_WRITTEN_TO):
                with suppress(OSError):  # Some volumes have no hard links.
                    link(into / name, self.path(entry.sha256))
                    continue
            shutil.copyfile(self.path(entry.sha256), into / name)
            if entry.executable:
                (into / name).chmod(0o755)  # A Python model may bring its own stub.
        for name in links:
            with suppress(FileExistsError):
                target = posixpath.relpath(manifest.links[name], posixpath.dirname(name))
                (into / name).symlink_to(target)


def hash_of(path: Path, stop: Stop) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            stop.check(len(block))
            digest.update(block)
    return digest.hexdigest()
