"""Makes the HTTP requests of web servers and registries: redirects, proxies and ranges."""

import asyncio
import http.client
import re
import ssl
import time
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import aiohttp
from yarl import URL

from mesh.downloads import may_pass
from mesh.sources import escaped
from sidecar.storage.errors import redacted
from sidecar.storage.files import File
from sidecar.storage.sources.remote import (
    Absent,
    Mismatch,
    RangeRefused,
    RemoteStore,
    Span,
)

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_EXPIRED = (400, 401, 403, 410)  # Stores differ in how they refuse a signature that has expired.
_BROKEN = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError)


@dataclass
class HttpStore(RemoteStore):
    tls: ssl.SSLContext
    headers: Mapping[str, str] = field(repr=False)  # They go only to the server that is named.

    @asynccontextmanager
    async def _reply(
        self,
        method: str,
        path: str,
        address: str,
        headers: Mapping[str, str] = {},
        login: Mapping[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a reply of any status. Raises `SourceError`, also if the body breaks off.
        `login` takes the place of the store's own headers."""
        login = self.headers if login is None else login
        try:
            async with aiohttp.ClientSession(
                timeout=aiohttp.ClientTimeout(),
                headers={"Accept-Encoding": "identity", **headers},
                auto_decompress=False,
                read_bufsize=1,  # aiohttp drops what it has read ahead when a connection breaks.
                max_field_size=2**16,  # A signed address in a redirect can be long.
            ) as session:
                url = URL(escaped(address), encoded=True)
                async with asyncio.timeout(self.limits.stall_timeout_s):
                    reply = await self._followed(session, method, url, login)
                    if method == "GET" and reply.status in _EXPIRED and reply.url != url:
                        reply.close()  # Asking again gets a new signature.
                        reply = await self._followed(session, method, url, login)
                async with reply:
                    yield reply
        except TimeoutError:
            raise self._stalled(path) from None
        except (aiohttp.ClientError, ValueError) as error:
            why = redacted(str(error) or type(error).__name__, self.access.secrets)
            passing = isinstance(error, _BROKEN) and not isinstance(error, aiohttp.ClientSSLError)
            if isinstance(error, aiohttp.ClientHttpProxyError):
                passing = may_pass(error.status)
            raise self._unreachable(path, why, passing) from None

    def _require_success(self, path: str, reply: aiohttp.ClientResponse) -> None:
        if reply.status == HTTPStatus.NOT_FOUND:
            raise Absent
        if reply.status != HTTPStatus.OK:
            phrase = http.client.responses.get(reply.status, "")
            raise self._rejected(path, reply.status, phrase, self._asked_s(reply))

    def _asked_s(self, reply: aiohttp.ClientResponse) -> float:
        """Reads `Retry-After`, which is a number of seconds or a date on the server's clock."""
        after = reply.headers.get("Retry-After", "").strip()
        if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", after):
            return float(after)
        return max(moment_of(after) - (moment_of(reply.headers.get("Date", "")) or time.time()), 0)

    def _size_sent(self, file: File, span: Span, reply: aiohttp.ClientResponse) -> int | None:
        """Fails unless the reply holds the span. Returns the whole file's size, if it gives one."""
        if span is None:
            self._require_success(file.path, reply)
            return reply.content_length
        if reply.status not in (200, 206, 400, 416, 501):
            self._require_success(file.path, reply)
        sent = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", reply.headers.get("Content-Range", ""))
        if not (reply.status == HTTPStatus.PARTIAL_CONTENT and sent):
            raise RangeRefused
        first, last, size_bytes = map(int, sent.groups())
        if size_bytes != file.size_bytes:
            raise Mismatch
        if first != span[0] or last >= span[1]:
            raise RangeRefused
        return size_bytes

    async def _body(self, reply: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
        while True:
            async with asyncio.timeout(self.limits.stall_timeout_s):
                chunk = await reply.content.readany()
            if not chunk:
                return
            yield chunk

    async def _whole(self, reply: aiohttp.ClientResponse, most_bytes: int) -> bytes:
        body = bytearray()
        async for chunk in self._body(reply):
            body += chunk
            if len(body) > most_bytes:
                raise ValueError("its answer is too long")
        return bytes(body)

    async def _followed(
        self, session: aiohttp.ClientSession, method: str, first: URL, login: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        """Follows redirects, and sends the login only to the first server."""
        url = first
        for _ in range(_MOST_REDIRECTS):
            is_upgrade = (url.scheme, url.host, url.port) == ("https", first.host, 443)
            is_own = url.origin() == first.origin() or (is_upgrade and first.port == 80)
            reply = await session.request(
                method,
                url,
                headers=login if is_own else None,
                ssl=self.tls,
                proxy=_proxy_for(url),
                allow_redirects=False,
            )
            if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                return reply
            reply.close()
            url = url.join(URL(escaped(reply.headers["Location"]), encoded=True))
            if first.scheme == "https" and url.scheme != "https":
                raise ValueError("it redirects to an address without TLS")
        raise ValueError("it redirects in a loop")


def range_of(span: Span) -> dict[str, str]:
    return {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}


def moment_of(date: str) -> float:
    """Returns the time of an HTTP date, or 0 if it is none."""
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(date).timestamp()
    return 0.0


def _proxy_for(url: URL) -> str | None:
    """Reads `HTTPS_PROXY` and its like. aiohttp's `trust_env` would also send ~/.netrc's logins."""
    proxies = {} if urllib.request.proxy_bypass(url.host or "") else urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
