"""The interface through which a source is listed and read, whatever kind of store holds it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from sidecar.storage.errors import SourceError
from sidecar.storage.files import UNPACKED, File, Tree
from sidecar.storage.threads import reading


class Store(ABC):
    """Every method that reads a file fails if the file has changed since it was listed."""

    commit = ""  # The commit, digest or version that the store is pinned to, if it has such.

    async def resolved(self, path: str) -> tuple["Store", str]:
        """Asks a registry what a source stands for. Returns the store and path with the files."""
        return self, path

    @abstractmethod
    def url(self, path: str) -> str:
        """Returns the path as messages show it."""

    @abstractmethod
    def missing(self, path: str) -> SourceError:
        """Returns the error for a path that holds nothing."""

    @abstractmethod
    def origin(self, file: File) -> str:
        """Returns a key that only files of equal content share, or "" if the store has none."""

    @abstractmethod
    async def file(self, path: str) -> File | None: ...

    @abstractmethod
    async def tree(self, path: str) -> Tree | None: ...

    @abstractmethod
    async def children(self, path: str) -> tuple[list[str], list[str]]:
        """Returns the names of the folders, and of the files, directly in a folder."""

    @abstractmethod
    async def start(self, file: File) -> bytes:
        """Returns the file's first `START_BYTES`."""

    @abstractmethod
    async def read_all(self, files: Sequence[File]) -> list[bytes]:
        """Returns the contents of small files, in order."""

    @abstractmethod
    async def download(self, files: Sequence[tuple[File, Path]]) -> None:
        """Writes each file to its path, whose folder must exist. It may go on from what an earlier
        call has left there, so a path must never be used for two versions of a file."""

    async def read(self, file: File) -> bytes:
        """Returns a small file, which may also be a generated one or come from an archive."""
        if file.content is not None:
            return file.content
        if file.tag == UNPACKED:
            return await reading(lambda _: Path(file.path).read_bytes())
        return (await self.read_all([file]))[0]

    def unhashed(self) -> "Store":
        """Returns a view of the store whose listings read no file, and so may lack tags."""
        return self
