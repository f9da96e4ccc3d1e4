"""Reads files on this node. A file's tag is its hash, so nodes with equal files agree."""

import errno
import hashlib
import os
import stat
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from mesh.owners import Owner
from mesh.state import Fault
from sidecar.storage import progress
from sidecar.storage.errors import SourceError, changed, stalled
from sidecar.storage.files import (
    BY_CONTENT,
    MAX_FILES,
    START_BYTES,
    File,
    Tree,
    behind_link,
    has_clutter,
    is_clutter,
    leaves_folder,
    sha256_of,
    too_many_files,
)
from sidecar.storage.sources.boundary import Boundary, Opener
from sidecar.storage.sources.secrets import Secrets
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import Stalled, Stop, in_batches, reading, writing

T = TypeVar("T")
Tagger = Callable[[Path, os.stat_result, Stop], str]

_COARSEST_CLOCK_S = 2.0


class Hashes:
    """Remembers a file's hash for as long as its size, times and inode stay the same."""

    def __init__(self) -> None:
        self._known: OrderedDict[str, tuple[tuple[int, ...], str]] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, path: Path, status: os.stat_result, stop: Stop, opener: Opener) -> str:
        key = str(path)
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        with self._lock:
            if (known := self._known.get(key)) and known[0] == stamp:
                self._known.move_to_end(key)
                return known[1]
        # A file written just now can be written again without its times moving.
        settled = abs(time.time() - status.st_ctime) > _COARSEST_CLOCK_S
        sha256 = sha256_of(_blocks(path, stop, opener))
        if settled:
            with self._lock:
                self._known[key] = (stamp, sha256)
                if len(self._known) > MAX_FILES:
                    self._known.popitem(last=False)
        return sha256

    def forget(self, path: Path) -> None:
        with self._lock:
            self._known.pop(str(path), None)


@dataclass(frozen=True)
class LocalStore(Store):
    """Checks every path against the `Boundary` before it lists or reads it."""

    hashes: Hashes | None  # Without these, a listing reads no file and gives no tags.
    stall_timeout_s: float
    secrets: Secrets
    allowed: Sequence[str]
    keeps_history: bool = False
    owner: Owner | None = None  # Its `sources` hold as well as `allowed`.

    def unhashed(self) -> "LocalStore":
        return replace(self, hashes=None)

    def url(self, path: str) -> str:
        return path

    def missing(self, path: str) -> SourceError:
        return SourceError(
            f"{path} does not exist on this node, or is empty. "
            "Check the path, mount it, or move the model to a bucket.",
            Fault.UNREADABLE,
        )

    def origin(self, file: File) -> str:
        return BY_CONTENT + file.tag

    async def check(self, path: str) -> None:
        """Raises `SourceError` unless models may come from this path, which need not exist."""
        await self._run(path, lambda _: self._admitting(path))

    async def file(self, path: str) -> File | None:
        def look(stop: Stop) -> File | None:
            with self._admitting(path).opener() as opener:
                if (status := _status(Path(path))) and stat.S_ISREG(status.st_mode):
                    return _file(Path(path), status, self._tag(opener, Path(path), status, stop))
            return None

        return await self._run(path, look)

    async def tree(self, path: str) -> Tree | None:
        def look(stop: Stop) -> Tree | None:
            boundary = self._admitting(path)
            with boundary.opener() as opener:
                tag = partial(self._tag, opener)
                return walk(Path(path), tag, stop, boundary, self.keeps_history)

        return await self._run(path, look)

    async def children(self, path: str) -> tuple[list[str], list[str]]:
        def look(_: Stop) -> tuple[list[str], list[str]]:
            self._admitting(path)
            with _readable(Path(path)):
                found = sorted(Path(path).iterdir()) if Path(path).is_dir() else []
                return [p.name for p in found if p.is_dir()], [p.name for p in found if p.is_file()]

        return await self._run(path, look)

    async def start(self, file: File) -> bytes:
        def look(stop: Stop) -> bytes:
            with self._boundary().opener() as opener:
                return next(_blocks(Path(file.path), stop, opener), b"")[:START_BYTES]

        return await self._run(file.path, look)

    async def read_all(self, files: Sequence[File]) -> list[bytes]:
        def read(stop: Stop) -> list[bytes]:
            with self._boundary().opener() as opener:
                return [b"".join(self._verified(opener, file, stop)) for file in files]

        return await self._run(files[0].path, read) if files else []

    async def download(self, files: Sequence[tuple[File, Path]]) -> None:
        shown = progress.of_task()

        def copy(batch: list[tuple[File, Path]], stop: Stop) -> None:
            with self._boundary().opener() as opener:
                for file, target in batch:
                    with target.open("wb") as out:
                        for block in self._verified(opener, file, stop):
                            out.write(block)
                            shown.note(target, out.tell())

        await in_batches(
            files,
            lambda job: job[0].size_bytes,
            lambda batch: self._run(batch[0][0].path, partial(copy, batch), writes=True),
        )

    def _boundary(self) -> Boundary:
        return Boundary(self.secrets, self.allowed, self.owner)

    def _admitting(self, path: str) -> Boundary:
        boundary = self._boundary()
        with _readable(Path(path)):
            boundary.admit(Path(path))
        return boundary

    async def _run(self, path: str, work: Callable[[Stop], T], writes: bool = False) -> T:
        try:
            return await (writing if writes else reading)(work, self.stall_timeout_s)
        except Stalled:
            raise stalled(path, self.stall_timeout_s, "the mount") from None

    def _tag(self, opener: Opener, path: Path, status: os.stat_result, stop: Stop) -> str:
        return self.hashes.of(path, status, stop, opener) if self.hashes else ""

    def _verified(self, opener: Opener, file: File, stop: Stop) -> Iterator[bytes]:
        """Yields a file's blocks, and fails if it has outgrown its listing or has another hash."""
        digest, left_bytes = hashlib.sha256(), file.size_bytes
        for block in _blocks(Path(file.path), stop, opener):
            if (left_bytes := left_bytes - len(block)) < 0:
                raise changed(file.path)
            digest.update(block)
            yield block
        if self.hashes and digest.hexdigest() != file.tag:
            self.hashes.forget(Path(file.path))
            raise changed(file.path)


def walk(
    root: Path,
    tag: Tagger,
    stop: Stop,
    boundary: Boundary | None = None,
    keeps_history: bool = False,
) -> Tree | None:
    """Lists a folder. It follows links, and records those that stay inside the folder.

    Broken links, loops, pipes and devices are skipped. The rest must pass the `boundary`, if given.
    """
    top = _status(root)
    if top is None or not stat.S_ISDIR(top.st_mode):
        return None
    found: dict[str, tuple[Path, os.stat_result]] = {}
    folders: set[str] = set()
    links: dict[str, str] = {}
    pending = [("", frozenset({(top.st_dev, top.st_ino)}))]
    while pending:
        prefix, ancestors = pending.pop()
        with _readable(folder := root / prefix), os.scandir(folder) as listing:
            entries = [each for each in listing if not is_clutter(each.name, keeps_history)]
        real_folder = os.path.realpath(folder).rstrip("/")
        for entry in entries:
            stop.check()
            if (status := _status(path := folder / entry.name)) is None:
                continue
            identity, is_file = (status.st_dev, status.st_ino), stat.S_ISREG(status.st_mode)
            if identity in ancestors or not (is_file or stat.S_ISDIR(status.st_mode)):
                continue
            is_link = entry.is_symlink()
            if boundary:
                with _readable(path):
                    boundary.admit(path, "" if is_link else f"{real_folder}/{entry.name}")
            if is_link and not behind_link(prefix, links):
                if target := _inside(root, path, keeps_history):
                    links[prefix + path.name] = target
            if is_file:
                found[prefix + entry.name] = path, status
            else:
                folders.add(prefix + path.name)
                pending.append((f"{prefix}{path.name}/", ancestors | {identity}))
        if len(found) + len(folders) > MAX_FILES:
            raise too_many_files(str(root))
    files = {
        name: _file(path, status, tag(path, status, stop)) for name, (path, status) in found.items()
    }
    links = {name: to for name, to in links.items() if name in files or name in folders}
    return Tree(files, frozenset(folders), links) if files or folders else None


def _file(path: Path, status: os.stat_result, tag: str) -> File:
    return File(str(path), status.st_size, tag, executable=bool(status.st_mode & stat.S_IXUSR))


def _inside(root: Path, link: Path, keeps_history: bool) -> str:
    """Returns a link's target relative to `root`, or "" if the listing will not hold it."""
    target = os.path.relpath(link.resolve(), root.resolve())
    return "" if leaves_folder(target) or has_clutter(target, keeps_history) else target


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise _unreadable(path, error) from None


def _blocks(path: Path, stop: Stop, opener: Opener) -> Iterator[bytes]:
    with _readable(path), opener(path) as source:
        yield from stop.blocks(source)


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise changed(str(path)) from None  # It was there a moment ago.
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> SourceError:
    return SourceError(
        f"{path} cannot be read on this node: {error.strerror}. "
        "Check the mount, and that the sidecar's user may read it.",
        Fault.UNREADABLE,
    )
