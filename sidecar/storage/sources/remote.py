"""What the stores on a network share: the `--allow-source` check, and downloads that resume."""

import asyncio
import hashlib
import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from mesh import humanize
from mesh.downloads import may_pass
from mesh.owner_limits import outside_sources
from mesh.owners import Owner
from mesh.sources import is_allowed
from sidecar.storage import deadline, progress
from sidecar.storage.errors import Interrupted, OverLimit, SourceError, changed, outside, stalled
from sidecar.storage.files import BY_CONTENT, START_BYTES, File, Tree, digest_of, sha256_of
from sidecar.storage.sources.partial_file import PartialFile
from sidecar.storage.sources.retries import retried
from sidecar.storage.sources.store import Store
from sidecar.storage.threads import Stop, in_parallel, reading, writing

T = TypeVar("T")

CHUNK_BYTES = 512 * 2**10  # A download holds about this much at a time.
_CONNECTIONS = 4

Span = tuple[int, int] | None  # A range of a file's bytes, or None for the whole file.


@dataclass(frozen=True, slots=True)
class FetchLimits:
    stall_timeout_s: float
    size_bytes: int
    allowed: Sequence[str]  # The prefixes of `--allow-source`.
    owner: Owner | None = None  # Its `sources` and `storage_keys` hold as well.

    def admit(self, url: str, shown: str = "") -> None:
        """Raises `SourceError` unless a model may have this address, which has no pin."""
        if self.owner and not is_allowed(url, self.owner.sources):
            raise OverLimit(outside_sources(self.owner, shown or url))
        if not is_allowed(url, self.allowed):
            raise outside(shown or url, self.allowed)


@dataclass(frozen=True, slots=True)
class Access:
    """The address of a store, and the credentials that are used for it."""

    scheme: str
    host: str  # A host, a bucket or a repository.
    credentials: str  # Where they come from, as in "the storage key minio".
    secrets: tuple[str, ...] = field(default=(), repr=False)  # No message may hold these.
    query: str = field(default="", repr=False)


class Absent(Exception):
    """The store has no such object."""


class Mismatch(Exception):
    """The store has sent another file than the listed one."""


class RangeRefused(Exception):
    """The store will not send part of a file, or does not show that the part is of this version."""


@dataclass
class RemoteStore(Store):
    """A subclass makes each request once. This class repeats it, and checks what it brings."""

    access: Access
    limits: FetchLimits

    _small_files_at_once = 4
    _span_bytes = 2**62  # A larger file comes over several connections. It is whole pieces.

    def __post_init__(self) -> None:
        self._connections = asyncio.Semaphore(_CONNECTIONS)

    def url(self, path: str) -> str:
        return f"{self.access.scheme}://{self.access.host}/{path}".rstrip("/")

    def origin(self, file: File) -> str:
        if file.tag.startswith(BY_CONTENT) or not file.size_bytes:
            return file.tag if file.size_bytes else ""
        where = self.access.credentials, self.access.query, self.url(file.path)
        when = () if file.modified_at is None else (str(file.modified_at),)
        return digest_of((*where, str(file.size_bytes), file.tag, *when))

    async def file(self, path: str) -> File | None:
        return await self._retried(partial(self._file, self._admitted(path)))

    async def tree(self, path: str) -> Tree | None:
        return await self._retried(partial(self._tree, self._admitted(path)))

    async def children(self, path: str) -> tuple[list[str], list[str]]:
        return await self._retried(partial(self._children, self._admitted(path)))

    async def start(self, file: File) -> bytes:
        async def read(span: Span) -> bytes:
            start = b""
            async with aclosing(self._counted(file, span)) as chunks:
                while len(start) < START_BYTES and (chunk := await anext(chunks, b"")):
                    start += chunk
            return start[:START_BYTES]

        async def either_way() -> bytes:
            try:
                return await read((0, START_BYTES) if file.size_bytes > START_BYTES else None)
            except RangeRefused:
                return await read(None)

        return await self._of_listed(file, either_way)

    async def read_all(self, files: Sequence[File]) -> list[bytes]:
        async def read(file: File) -> bytes:
            content = b"".join([chunk async for chunk in self._counted(file, None)])
            if not self._is_genuine(file, [content]):
                raise Mismatch
            return content

        return await in_parallel(
            files, lambda f: self._of_listed(f, partial(read, f)), self._small_files_at_once
        )

    async def download(self, files: Sequence[tuple[File, Path]]) -> None:
        await in_parallel(files, lambda job: self._save(*job))

    @abstractmethod
    async def _file(self, path: str) -> File | None: ...

    @abstractmethod
    async def _tree(self, path: str) -> Tree | None: ...

    @abstractmethod
    async def _children(self, path: str) -> tuple[list[str], list[str]]: ...

    @abstractmethod
    def _chunks(self, file: File, span: Span) -> AsyncGenerator[bytes, None]:
        """Yields the bytes as they arrive. It may raise `Mismatch` or `RangeRefused` first."""

    def _is_genuine(self, file: File, blocks: Iterable[bytes]) -> bool:
        """Compares a file with its listed hash. If it has none, the blocks are not read."""
        return not file.tag.startswith(BY_CONTENT) or BY_CONTENT + sha256_of(blocks) == file.tag

    def _admitted(self, path: str) -> str:
        self.limits.admit(self._unpinned(path), self.url(path))
        return path

    def _unpinned(self, path: str) -> str:
        """Returns the URL that `--allow-source` goes by."""
        return self.url(path)

    async def _retried(self, request: Callable[[], Awaitable[T]]) -> T:
        return await retried(request, self.limits.stall_timeout_s)

    async def _of_listed(self, file: File, request: Callable[[], Awaitable[T]]) -> T:
        try:
            return await self._retried(request)
        except (Absent, Mismatch):
            raise self._mismatch(file) from None

    async def _save(self, file: File, target: Path) -> None:
        if not file.size_bytes:
            return await writing(lambda _: target.touch())
        kept = PartialFile(target, file.size_bytes)

        def is_genuine(stop: Stop) -> bool:
            with target.open("rb") as whole:
                return self._is_genuine(file, stop.blocks(whole))

        await writing(kept.recover)
        progress.of_task().note(target, kept.done_bytes)
        try:
            await self._complete(file, kept)
            if not await reading(is_genuine):
                raise Mismatch
        except (Absent, Mismatch):
            await writing(kept.discard)
            raise self._mismatch(file) from None
        return None

    async def _complete(self, file: File, kept: PartialFile) -> None:
        """Fetches what is missing, or else the whole file if the store refuses ranges."""
        size_bytes, stall_s = file.size_bytes, self.limits.stall_timeout_s

        async def fill(start: int) -> None:
            end = min(start + self._span_bytes, size_bytes)
            gap = partial(kept.gap_in, start, end)
            async with self._connections:
                await retried(
                    lambda: self._receive(file, kept, gap(), end), stall_s, lambda: gap() - start
                )

        async def start_again() -> None:
            await writing(kept.discard)
            await self._receive(file, kept, 0, size_bytes)

        try:
            await in_parallel(range(0, size_bytes, self._span_bytes), fill, _CONNECTIONS)
        except RangeRefused:
            async with self._connections:
                await writing(kept.discard)
                await retried(start_again, stall_s, lambda: kept.done_bytes)

    async def _receive(self, file: File, kept: PartialFile, at: int, end: int) -> None:
        if at == end:
            return
        span = None if end - at == file.size_bytes else (at, end)
        pending: list[bytes] = []
        pending_bytes, shown = 0, progress.of_task()

        async def write() -> None:
            nonlocal at, pending_bytes
            data, pending_bytes = b"".join(pending), 0
            pending.clear()
            await writing(partial(kept.write, at, data))
            at += len(data)
            shown.note(kept.path, kept.done_bytes)

        try:
            async with aclosing(self._counted(file, span)) as chunks:
                async for chunk in chunks:
                    pending.append(chunk)
                    if (pending_bytes := pending_bytes + len(chunk)) >= CHUNK_BYTES:
                        await write()
        finally:
            if pending:
                await write()

    async def _counted(self, file: File, span: Span) -> AsyncGenerator[bytes, None]:
        """Yields the bytes, and fails if there are more or fewer than were asked for."""
        left_bytes = span[1] - span[0] if span else file.size_bytes
        async with aclosing(self._chunks(file, span)) as chunks:
            async for chunk in chunks:
                if (left_bytes := left_bytes - len(chunk)) < 0:
                    raise Mismatch
                deadline.extend(len(chunk))
                yield chunk
        if left_bytes:
            raise self._unreachable(file.path, "the reply ended early", passing=True)

    async def _hashed(self, chunks: AsyncGenerator[bytes, None]) -> str:
        """Returns the tag of a file that its store gives no validator for."""
        digest = hashlib.sha256()
        async with aclosing(chunks):
            async for chunk in chunks:
                await asyncio.to_thread(digest.update, chunk)
        return BY_CONTENT + digest.hexdigest()

    def _check_reply(self, file: File, span: Span, size_bytes: int | None, tag: str) -> None:
        """Fails if a reply's headers describe another file than the listed one. A part is taken
        only if they name the listed version, or if the whole will be checked against its hash."""
        is_comparable = tag.partition(":")[0] == file.tag.partition(":")[0]
        if size_bytes not in (None, file.size_bytes) or (is_comparable and tag != file.tag):
            raise Mismatch
        is_pinned = is_comparable and file.modified_at is None
        if span and not (is_pinned or file.tag.startswith(BY_CONTENT)):
            raise RangeRefused

    def _mismatch(self, file: File) -> SourceError:
        return changed(self.url(file.path))

    def _stalled(self, path: str) -> SourceError:
        return stalled(self.url(path), self.limits.stall_timeout_s, "the network and the store")

    def _rejected(self, path: str, status: int, words: str, asked_s: float = 0) -> SourceError:
        """`asked_s` is how long the server has asked to be left alone."""
        answered = f"{self.url(path)} was answered with {status} {words}".rstrip()
        answered += f", and a wait of {humanize.duration(asked_s)}" if asked_s else ""
        credentials = f"the credentials in {self.access.credentials}"
        suspect = credentials if status < 404 else "the store"
        suspect = f"the store's rate limit for {credentials}" if status == 429 else suspect
        cause = f"{answered}. Check {suspect}."
        return Interrupted(cause, asked_s) if may_pass(status) else SourceError(cause)

    def _unreachable(self, path: str, why: str, passing: bool, server: str = "") -> SourceError:
        return (Interrupted if passing else SourceError)(
            f"{self.url(path)} cannot be read{server and f' from {server}'}: {why}. "
            f"Check the network, and the settings in {self.access.credentials}."
        )


def listed(path: str, size_bytes: int, etag: str | None, modified_at: float) -> File:
    """MinIO gives one ETag of zeros to all files that were not uploaded through it."""
    tag = tag_of(etag, modified_at)
    is_placeholder = re.fullmatch(r"etag:0{32}(-\d+)?", tag)
    return File(path, size_bytes, tag, modified_at=int(modified_at) if is_placeholder else None)


def tag_of(etag: str | None, modified_at: float) -> str:
    """Returns "" if the server gives no validator. Listings and replies quote ETags differently."""
    if etag:
        return "etag:" + etag.removeprefix("W/").strip('"')
    return f"modified:{int(modified_at)}" if modified_at >= 1 else ""
