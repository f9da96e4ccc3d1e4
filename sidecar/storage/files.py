"""What a source holds, in the same terms for every kind of store."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from sidecar.storage.errors import SourceError

BLOCK_BYTES = 2**20
MAX_FILES = 100_000


@dataclass(frozen=True, slots=True)
class File:
    path: str  # In its store.
    size_bytes: int
    tag: str  # Changes when the content does.


@dataclass(frozen=True, slots=True)
class Tree:
    """A folder. Files and folders go by their paths relative to it."""

    files: Mapping[str, File]
    folders: frozenset[str] = field(default_factory=frozenset)  # Needs only the empty ones.

    def versions(self) -> set[int]:
        tops = {name.partition("/")[0] for name in self.files if "/" in name}
        tops |= {name.partition("/")[0] for name in self.folders}
        return {int(top) for top in tops if is_version(top)}

    def digest(self) -> str:
        """Empty folders count only as versions, since copying a tree often drops the others."""
        files = (f"{name}\0{f.size_bytes}\0{f.tag}" for name, f in sorted(self.files.items()))
        return digest_of((*files, *map(str, sorted(self.versions()))))


class Store(Protocol):
    def url(self, path: str) -> str:
        """What messages call a path."""

    def missing(self, path: str) -> SourceError: ...

    async def file(self, path: str) -> File | None: ...

    async def tree(self, path: str) -> Tree | None: ...

    async def children(self, path: str) -> tuple[list[str], list[str]]:
        """The names of the folders, and of the files, directly in a folder."""

    async def read(self, file: File) -> bytes: ...

    async def download(self, files: Sequence[tuple[File, Path]]) -> None:
        """Writes each file to its path, whose folder exists. Fails if one has changed."""


def digest_of(items: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(item.encode(errors="surrogateescape") + b"\0\0")
    return digest.hexdigest()[:32]


def is_version(name: str) -> bool:
    # Triton passes over a number with a leading zero.
    return name.isascii() and name.isdigit() and len(name) < 19 and name == str(int(name))


def is_clutter(name: str) -> bool:
    """Python's caches, what macOS leaves behind, and the insides of a Kubernetes volume."""
    return name in ("__pycache__", "__MACOSX", ".DS_Store") or name.startswith(("..", "._"))


def leaves_folder(name: str) -> bool:
    return name.startswith("/") or ".." in name.split("/") or "\0" in name


def too_many_files(where: str) -> SourceError:
    return SourceError(
        f"{where} holds more than {MAX_FILES:,} files and folders. "
        "Point the source at one model's folder."
    )
