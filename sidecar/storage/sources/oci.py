"""Reads an artifact or an image in an OCI registry, at one digest.

oras supplies the media types, the addresses and the meaning of a challenge. It does not make the
requests, as its client has no timeout, checks no digest, cannot resume or be stopped, runs the
credential helpers in `~/.docker`, and sends the password to any server that a registry names.
"""

import asyncio
import json
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus

import aiohttp
from oras import defaults
from oras.auth.utils import parse_auth_header
from pydantic import ValidationError
from yarl import URL

from mesh.sources import DOCKER_HUB
from sidecar.storage.errors import SourceError, refusal
from sidecar.storage.files import BY_CONTENT, File, Layered, Tree, sha256_of
from sidecar.storage.sources.http_store import HttpStore, range_of
from sidecar.storage.sources.keys import Key
from sidecar.storage.sources.logins import login_of
from sidecar.storage.sources.oci_manifests import OciManifest
from sidecar.storage.sources.remote import Absent, Access, FetchLimits, Mismatch, Span
from sidecar.storage.sources.store import Store

_MOST_MANIFEST_BYTES = 4 * 2**20  # The specification asks registries to take this much.
_MOST_INDEXES = 4
_DOCKER_HUBS_TOKENS = "https://auth.docker.io"


class OciStore(HttpStore):
    """`access.host` is the registry with the repository's name, and `access.query` is the tag."""

    def __init__(self, access: Access, limits: FetchLimits, tls: ssl.SSLContext, key: Key) -> None:
        self._login = login_of(key)
        # A token is sent as it is. A password waits until the registry says where it wants it.
        super().__init__(access, limits, tls, self._login if "token" in key else {})
        registry, _, self._name = access.host.partition("/")
        self._token_server = str(key.get("token_url", ""))
        if registry == DOCKER_HUB:
            registry = defaults.registry.default_v2_registry["host"]
            self._token_server = self._token_server or _DOCKER_HUBS_TOKENS
        is_plain = str(key.get("url")).lower().startswith("http://")
        self._server = URL(f"{'http' if is_plain else 'https'}://{registry}")
        self._has_token, self._signing_in = "token" in key, asyncio.Lock()
        self._content: Tree | Layered = Tree({})

    async def resolved(self, path: str) -> tuple[Store, str]:
        """An artifact of one file stands for that file, which may be an archive."""
        await self._retried(partial(self._resolve, self._admitted(path)))
        names = self._content.files if isinstance(self._content, Tree) else {}
        return self, next(iter(names)) if len(names) == 1 else path

    def missing(self, path: str) -> SourceError:
        return SourceError(f"there is nothing at {self.url(path)} in {self.commit}. Push it again.")

    async def _file(self, path: str) -> File | None:
        if isinstance(self._content, Tree):
            return self._content.files.get(path)
        return None if path else self._content

    async def _tree(self, path: str) -> Tree | None:
        return self._content.below(path) if isinstance(self._content, Tree) else None

    async def _children(self, path: str) -> tuple[list[str], list[str]]:
        """It names no folder, as an `oci://` source cannot name one."""
        if isinstance(self._content, Layered):
            raise SourceError(f"{self.url(path)} cannot be listed. Apply it as a model's source.")
        return [], sorted(self._content.files)

    async def _chunks(self, file: File, span: Span) -> AsyncGenerator[bytes, None]:
        """The address names the digest, so every range is of one version."""
        if not file.size_bytes:
            return
        async with self._get(file.path, f"blobs/{file.tag}", range_of(span)) as reply:
            if self._size_sent(file, span, reply) not in (None, file.size_bytes):
                raise Mismatch
            async for chunk in self._body(reply):
                yield chunk

    async def _resolve(self, path: str) -> None:
        pinned, manifest = await self._manifest(self.access.query)
        digest = pinned
        try:
            for _ in range(_MOST_INDEXES):
                if manifest.manifests is not None:
                    digest, manifest = await self._manifest(manifest.chosen())
            self.commit, self._content = pinned, manifest.content(digest)
        except ValueError as error:
            raise refusal(
                f"{self.url(path)} {error}. Push a model's files, or an image with them in /models."
            ) from None

    async def _manifest(self, reference: str) -> tuple[str, OciManifest]:
        """Returns the manifest that a tag or a digest names, with its digest."""
        is_digest = reference.startswith(BY_CONTENT)
        name = f"{self.url('')}{'@' if is_digest else ':'}{reference}"
        accepted = {"Accept": ", ".join(defaults.default_manifest_accepted_media_types)}
        async with self._get("", f"manifests/{reference}", accepted) as reply:
            if reply.status == HTTPStatus.NOT_FOUND:
                pinned = "If a revision is pinned to it, push it again, or run triton-mesh reload."
                advice = pinned if is_digest else "Check the name and the tag, or push it."
                raise SourceError(f"the registry has no {name}. {advice}")
            self._require_success("", reply)
            body = await self._whole(reply, _MOST_MANIFEST_BYTES)
        digest = BY_CONTENT + sha256_of([body])
        if is_digest and digest != reference:
            raise SourceError(f"{name} does not match its digest. Check the registry.")
        try:
            return digest, OciManifest.model_validate_json(body)
        except ValidationError:
            raise SourceError(
                f"{name} is not an OCI or Docker manifest of version 2, with SHA-256 digests. "
                "Check the registry's address, or push it again with a current tool."
            ) from None

    @asynccontextmanager
    async def _get(
        self, path: str, route: str, headers: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Answers the registry's challenge, which comes again whenever a token has expired."""
        address, sent = f"{self._server}/v2/{self._name}/{route}", self.headers
        async with self._reply("GET", path, address, headers) as reply:
            # The store that a registry redirects to has no say in where the password goes.
            is_own = reply.url.origin() == self._server.origin()
            if reply.status != HTTPStatus.UNAUTHORIZED or not is_own or self._has_token:
                yield reply
                return
            challenges = reply.headers.getall("WWW-Authenticate", [])
        async with self._signing_in:
            if self.headers is sent:  # Another request may have signed in meanwhile.
                bearer = next((c for c in challenges if c.lower().startswith("bearer ")), "")
                self.headers = await self._token(path, bearer) if bearer else self._login
        async with self._reply("GET", path, address, headers) as reply:
            yield reply

    async def _token(self, path: str, challenge: str) -> Mapping[str, str]:
        """Asks the registry's token server for the right to pull this repository."""
        asked = parse_auth_header(challenge)
        realm = self._realm(asked.realm or "")
        query = {"service": asked.service} if asked.service else {}
        query["scope"] = f"repository:{self._name}:pull"
        address = str(realm.update_query(query))
        async with self._reply("GET", path, address, login=self._login) as reply:
            try:
                self._require_success(path, reply)
                granted = json.loads(await self._whole(reply, _MOST_MANIFEST_BYTES))
                token = granted.get("token") or granted.get("access_token")
            except (Absent, ValueError, AttributeError):
                token = None
        if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
            raise self._unreachable(path, f"{realm.origin()} gave no token", passing=False)
        return {"Authorization": f"Bearer {token}"}

    def _realm(self, address: str) -> URL:
        """Returns the token server's address, if the storage key's password may go there."""
        realm = URL(address)
        if realm.scheme not in ("https", self._server.scheme) or not realm.host:
            raise self._unreachable("", "it names no token server with TLS", passing=False)
        trusted = (self._server, URL(self._token_server))
        origins = [(url.scheme, url.host, url.port) for url in trusted]
        if self._login and (realm.scheme, realm.host, realm.port) not in origins:
            raise SourceError(
                f"{self.url('')} asks for the password to be sent to {realm.origin()}, which is "
                f"another server. If that is the registry's own, give it as token_url in "
                f"{self.access.credentials}."
            )
        return realm

    def _mismatch(self, file: File) -> SourceError:
        return SourceError(
            f"the layer {file.tag} of {self.url(file.path)} is missing, or does not match its "
            "digest. Check the registry, or push it again."
        )
