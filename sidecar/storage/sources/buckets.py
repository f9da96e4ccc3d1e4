"""Reads objects in S3, Google Cloud Storage and Azure, through obstore."""

import asyncio
import posixpath
import re
from collections.abc import AsyncGenerator, Awaitable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from obstore.store import AzureStore, GCSStore, S3Store

from sidecar.storage.errors import SourceError, redacted
from sidecar.storage.files import (
    MAX_FILES,
    File,
    Tree,
    has_clutter,
    is_version,
    leaves_folder,
    too_many_files,
)
from sidecar.storage.sources.partial_file import PIECE_BYTES
from sidecar.storage.sources.remote import (
    CHUNK_BYTES,
    Absent,
    Mismatch,
    RangeRefused,
    RemoteStore,
    Span,
    listed,
)
from sidecar.storage.threads import reading, writing

T = TypeVar("T")
Client = S3Store | GCSStore | AzureStore

# obstore reports a broken connection as an `HttpError` of one of these kinds.
_BROKEN = re.compile(r"HttpError \{\s*kind: (Connect|Request|Timeout|Interrupted|Decode|Unknown)")
_NO_RANGE = re.compile("NotPartial|ContentRange|UnexpectedRange")


@dataclass
class BucketStore(RemoteStore):
    client: Client
    keeps_history: bool

    @property
    def azure_account(self) -> str:
        return str(self.client.config.get("account_name", ""))

    _small_files_at_once = 32  # Each object takes a request, so latency is what limits them.
    _span_bytes = PIECE_BYTES

    def missing(self, path: str) -> SourceError:
        return SourceError(f"there is nothing at {self.url(path)}. Check the path, or upload it.")

    def origin(self, file: File) -> str:
        # An ETag that is an MD5 sum stands for the same content under any key.
        is_md5 = re.fullmatch(r"etag:[0-9a-f]{32}(-\d+)?", file.tag) and file.modified_at is None
        return super().origin(replace(file, path="") if is_md5 else file)

    async def _file(self, path: str) -> File | None:
        meta = await self._head(path) if path else None
        if meta is None or not meta["size"]:  # An empty object marks a folder.
            return None
        file = _file_of(path, meta)
        try:
            return replace(file, tag=file.tag or await self._hashed(self._counted(file, None)))
        except (Absent, Mismatch):
            raise self._mismatch(file) from None

    async def _tree(self, path: str) -> Tree | None:
        files: dict[str, File] = {}
        prefix = f"{path}/" if path else ""
        pages = self.client.list(path or None, chunk_size=500)
        while page := await self._listed(path, _next(pages)):
            for meta in page:
                name = meta["path"].removeprefix(prefix)
                if leaves_folder(name):
                    raise self._odd_key(path)
                if meta["path"].startswith(prefix) and not has_clutter(name, self.keeps_history):
                    files[name] = _file_of(meta["path"], meta)
            if len(files) > MAX_FILES:
                raise too_many_files(self.url(path))
        return await reading(lambda _: self._without_markers(path, files)) if files else None

    async def _children(self, path: str) -> tuple[list[str], list[str]]:
        found = await self._listed(path, self.client.list_with_delimiter_async(path or None))
        folders = [posixpath.basename(prefix) for prefix in found["common_prefixes"]]
        return folders, [posixpath.basename(m["path"]) for m in found["objects"] if m["size"]]

    async def _save(self, file: File, target: Path) -> None:
        # obstore drops a key's final slash, so only a request tells an empty file from a marker.
        if file.size_bytes or await self._retried(partial(self._head, file.path)):
            await super()._save(file, target)
        else:
            await writing(lambda _: target.mkdir())

    async def _chunks(self, file: File, span: Span) -> AsyncGenerator[bytes, None]:
        options: Any = {"range": span} if span else {}
        reply = await self._answer(file.path, self.client.get_async(file.path, options=options))
        sent = _file_of(file.path, reply.meta)
        self._check_reply(file, span, sent.size_bytes, sent.tag)
        stream = reply.stream(min_chunk_size=CHUNK_BYTES)
        while chunk := await self._answer(file.path, _next(stream)):
            yield chunk

    def _without_markers(self, path: str, files: dict[str, File]) -> Tree:
        """Turns the empty objects that consoles create for folders into folders."""
        parents = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
        markers = {
            name
            for name, file in files.items()
            if not file.size_bytes and (name in parents or is_version(name))
        }
        if clash := (parents & files.keys()) - markers:
            raise SourceError(
                f"{self.url(path)}/{min(clash)} is both a file and a folder. Remove one of them."
            )
        return Tree({n: f for n, f in files.items() if n not in markers}, frozenset(markers))

    async def _head(self, path: str) -> Any:
        try:
            return await self._answer(path, self.client.head_async(path))
        except Absent:
            return None

    async def _listed(self, path: str, request: Awaitable[T]) -> T:
        try:
            return await self._answer(path, request)
        except Absent:  # Listing an empty prefix succeeds, so it is the bucket that is absent.
            raise SourceError(
                f"the bucket {self.access.host} does not exist. "
                f"Create it, or check its name and the endpoint in {self.access.credentials}."
            ) from None

    async def _answer(self, path: str, request: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self.limits.stall_timeout_s):
                return await request
        except TimeoutError:
            raise self._stalled(path) from None
        except Exception as error:
            cause = self._failure(path, error)
        raise cause  # Raised here, it does not carry the original, which may quote credentials.

    def _failure(self, path: str, error: Exception) -> Exception:
        """Explains an error by its text, because obstore has one class for most of them."""
        text, secrets = str(error), self.access.secrets
        status = _found(r"status code: (\d{3}[ A-Za-z]*)", text).strip()
        if isinstance(error, FileNotFoundError) or status.startswith("404"):
            return Absent()
        if status.startswith("416") or (not status and _NO_RANGE.search(text)):
            return RangeRefused()
        if status:  # The body is left out, as it may echo the request and its signature.
            code = redacted(_found(r"<Code>(\w{1,60})</Code>", text), secrets)
            return self._rejected(path, int(status[:3]), f"{status[4:]}{code and f' ({code})'}")
        if re.search("BadSegment|EmptySegment", text):
            return self._odd_key(path)
        if "MissingContentLength" in text:
            return self._unreachable(path, "its reply has no Content-Length", passing=False)
        text = redacted(text, secrets)
        why = (
            _found(r'message: "(.*)"', text)
            or _found(r"(InvalidCertificate\(\s*\w+)", text).replace("(", ":")
            or text.partition("\n")[0].rpartition(" - ")[2]
        )
        server = _found(r"Error performing [A-Z]+ (https?://[^/\s]+)", text)
        passing = bool(_BROKEN.search(text)) and "InvalidCertificate" not in text
        return self._unreachable(path, why, passing, server)

    def _odd_key(self, path: str) -> SourceError:
        return SourceError(
            f"{self.url(path)} holds a key with '..', '//' or a control character, which is no "
            "path inside a folder. Rename or remove that object."
        )


def _file_of(path: str, meta: Any) -> File:
    return listed(path, meta["size"], meta["e_tag"], meta["last_modified"].timestamp())


async def _next(stream: Any) -> Any:
    try:
        return await stream.__anext__()
    except StopAsyncIteration:
        return None


def _found(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""
