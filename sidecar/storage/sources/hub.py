"""Reads a Hugging Face repository at one commit.

huggingface_hub supplies the token, the addresses and the meaning of the headers. It does not make
the requests, as its listing has no timeout and neither its waits nor its downloads can be stopped.
"""

import hashlib
import json
import ssl
from collections.abc import AsyncGenerator, Iterable
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import aiohttp
from huggingface_hub import RepoFile, constants, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    parse_ratelimit_headers,
)
from yarl import URL

from sidecar.storage.errors import SourceError
from sidecar.storage.files import (
    BY_CONTENT,
    MAX_FILES,
    File,
    Tree,
    has_clutter,
    leaves_folder,
    too_many_files,
)
from sidecar.storage.sources.http_store import HttpStore, range_of
from sidecar.storage.sources.keys import Key
from sidecar.storage.sources.remote import Access, FetchLimits, Mismatch, Span

_BY_GIT = "git:"
_MOST_REPLY_BYTES = 64 * 2**20


class HubStore(HttpStore):
    """The first look at a path resolves the revision, and lists that commit's files."""

    # The hub's CDN refuses to send a very large file whole. Each range counts against a rate limit.
    _span_bytes = 2**30

    def __init__(
        self, access: Access, limits: FetchLimits, tls: ssl.SSLContext, key: Key, revision: str
    ) -> None:
        super().__init__(access, limits, tls, build_hf_headers(token=key.get("token")))
        self._endpoint = str(key.get("endpoint_url") or constants.ENDPOINT).rstrip("/")
        self._revision = revision
        self._files: dict[str, File] | None = None

    def missing(self, path: str) -> SourceError:
        return SourceError(
            f"there is nothing at {self.url(path)} in {self.commit}. Check the path."
        )

    def origin(self, file: File) -> str:
        return file.tag

    async def _file(self, path: str) -> File | None:
        return (await self._listing()).get(path)

    async def _tree(self, path: str) -> Tree | None:
        return Tree(await self._listing()).below(path)

    async def _children(self, path: str) -> tuple[list[str], list[str]]:
        names = tree.files if (tree := await self._tree(path)) else {}
        folders = {name.partition("/")[0] for name in names if "/" in name}
        return sorted(folders), sorted(name for name in names if "/" not in name)

    async def _chunks(self, file: File, span: Span) -> AsyncGenerator[bytes, None]:
        """The address names the commit, so every range is of one version."""
        url = hf_hub_url(self.access.host, file.path, revision=self.commit, endpoint=self._endpoint)
        async with self._reply("GET", file.path, url, range_of(span)) as reply:
            if self._size_sent(file, span, reply) not in (None, file.size_bytes):
                raise Mismatch
            async for chunk in self._body(reply):
                yield chunk

    async def _listing(self) -> dict[str, File]:
        if self._files is not None:
            return self._files
        if constants.HF_HUB_OFFLINE:
            raise SourceError(f"{self.url('')} cannot be read offline. Unset HF_HUB_OFFLINE.")
        api, files = f"{self._endpoint}/api/models/{self.access.host}", {}
        if not self.commit:
            revision = self._revision and f"/revision/{quote(self._revision, safe='')}"
            self.commit = str((await self._page(api + revision))[0]["sha"])
        address = f"{api}/tree/{self.commit}?recursive=true&expand=false"
        while address:
            page, address = await self._page(address)
            for each in (RepoFile(**entry) for entry in page if entry["type"] == "file"):  # type: ignore[no-untyped-call]
                if not (leaves_folder(each.path) or has_clutter(each.path)):
                    tag = BY_CONTENT + each.lfs.sha256 if each.lfs else _BY_GIT + each.blob_id
                    files[each.path] = File(each.path, each.size, tag)
            if len(files) > MAX_FILES:
                raise too_many_files(self.url(""))
        self._files = files
        return files

    async def _page(self, address: str) -> tuple[Any, str]:
        """Returns an answer of the hub's API, and the address of its next page, if any."""
        async with self._reply("GET", "", address) as reply:
            self._require_success("", reply)
            body = await self._whole(reply, _MOST_REPLY_BYTES)
            following = URL(reply.links["next"]["url"]) if "next" in reply.links else None
            # A mirror may pass on the hub's own link, and the token is only for the mirror.
            return json.loads(body), str(
                URL(address).with_query(following.query)
            ) if following else ""

    def _require_success(self, path: str, reply: aiohttp.ClientResponse) -> None:
        code, repository = reply.headers.get("X-Error-Code"), self.url("")
        if code == "RevisionNotFound":
            raise SourceError(f"{repository} has no revision {self._revision}. Check it.")
        if code in ("RepoNotFound", "GatedRepo") or reply.status == HTTPStatus.UNAUTHORIZED:
            raise SourceError(
                f"{repository} does not exist, or is private or gated. "
                "Check the name, and set HF_TOKEN or a storage key of type hf."
            )
        if reply.status == HTTPStatus.NOT_FOUND:
            raise self._rejected(path, reply.status, "Not Found")
        super()._require_success(path, reply)

    def _asked_s(self, reply: aiohttp.ClientResponse) -> float:
        """Every reply has a `RateLimit` header, which asks for a wait only once it is used up."""
        limit = parse_ratelimit_headers(reply.headers)
        reset_s = limit.reset_in_seconds + 1 if limit and not limit.remaining else 0
        return max(reset_s, super()._asked_s(reply))

    def _is_genuine(self, file: File, blocks: Iterable[bytes]) -> bool:
        if not file.tag.startswith(_BY_GIT):
            return super()._is_genuine(file, blocks)
        git_hash = hashlib.sha1(b"blob %d\0" % file.size_bytes)
        for block in blocks:
            git_hash.update(block)
        return _BY_GIT + git_hash.hexdigest() == file.tag

    def _mismatch(self, file: File) -> SourceError:
        return SourceError(f"{self.url(file.path)} arrived corrupt. Check the network.")
