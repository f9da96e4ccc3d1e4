"""Hands a client's HTTP request to MLServer's own HTTP port. See `calls.passed_http`."""

import io
from contextlib import suppress
from urllib.parse import quote

import aiohttp
import orjson
from grpc import StatusCode
from yarl import URL

from mesh import humanize
from sidecar.base.address import Address
from sidecar.protocols.calls import passed_http, requests
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.envelope import OF_HTTP, Metadata, is_passed_on
from sidecar.protocols.calls.errors import CallError, Lost, Refused, reply_too_large
from sidecar.protocols.calls.passed_http import HttpFailure
from sidecar.protocols.pb.peer_pb2 import HttpRequest, HttpResponse
from sidecar.runtimes.mlserver import extensions
from sidecar.runtimes.mlserver.workers import Workers

_ERROR_LENGTH = 4000
_HEADER_BYTES = 64 * 1024


def is_the_models(header: str) -> bool:
    """Whether a reply's header is one that the model has set. MLServer's own CloudEvents headers
    have the copy's name, which no caller may see."""
    is_the_servers = header in (*OF_HTTP, "date", "server") or header.startswith("ce-")
    return is_passed_on(header) and not is_the_servers


class HttpPort:
    def __init__(self, grpc_address: Address, workers: Workers, max_message_bytes: int) -> None:
        self._grpc_address, self._workers = grpc_address, workers
        self._max_message_bytes = max_message_bytes
        self._session = aiohttp.ClientSession(
            # MLServer closes a connection unannounced after some errors. The next request on it
            # would seem to have been lost in a crash, so no connection is used twice.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            max_field_size=_HEADER_BYTES,
        )

    async def close(self) -> None:
        await self._session.close()

    async def answer(self, call: Call, metadata: Metadata, name: str) -> bytes:
        """Returns an `HttpResponse`, or raises one as `HttpFailure`."""
        request = requests.parse(HttpRequest, call.payload)
        if (facts := self._workers.facts) is None:
            raise Refused("MLServer has yet to answer")
        if "/" in request.version:  # MLServer would take it for another route, even if escaped.
            raise CallError(StatusCode.NOT_FOUND, "Not Found")
        address = self._grpc_address._replace(port=facts.http_port)
        url = f"http://{address}/v2/models/{name}"
        url += f"/versions/{quote(request.version)}" if request.version else ""
        headers = _headers(metadata, request.content_type)
        try:
            if call.method == passed_http.INFER:
                extensions.check_json(body := request.body)
                response = await self._exchange("POST", f"{url}/infer", headers, io.BytesIO(body))
            else:
                response = await self._exchange("GET", url, headers, None)
        except aiohttp.ClientConnectorError:
            raise Refused(f"{address} does not answer") from None
        except aiohttp.ClientError as error:
            raise Lost(f"the connection to {address} broke: {type(error).__name__}") from None
        if response.status < 400:
            return response.SerializeToString()
        response.body = response.body.replace(name.encode(), call.model.encode())
        response.error = _error_in(response.body) or f"HTTP status {response.status}"
        raise HttpFailure(response)

    async def _exchange(
        self, verb: str, url: str, headers: list[tuple[str, str]], body: io.BytesIO | None
    ) -> HttpResponse:
        async with self._session.request(
            verb, URL(url, encoded=True), headers=headers, data=body, allow_redirects=False
        ) as reply:
            if (reply.content_length or 0) > self._max_message_bytes:
                raise reply_too_large(self._max_message_bytes)
            response = HttpResponse(status=reply.status, body=await reply.read())
        for raw_name, value in reply.raw_headers:
            if (name := raw_name.decode().lower()) == "content-type" or is_the_models(name):
                response.headers.add(name=name, value=value.decode("latin-1"))
        return response


def _headers(metadata: Metadata, content_type: str) -> list[tuple[str, str]]:
    given = (*metadata, ("content-type", content_type)) if content_type else metadata
    texts = ((k, v if isinstance(v, str) else v.decode(errors="replace")) for k, v in given)
    return [(name, text) for name, text in texts if text.isprintable() and name not in OF_HTTP]


def _error_in(body: bytes) -> str:
    """MLServer's own errors are JSON with one key. Those of its web framework have other forms."""
    text = body.decode(errors="replace")
    if body.startswith(b'{"error":"'):
        with suppress(ValueError):
            text = orjson.loads(body)["error"]
    return humanize.shortened(text, _ERROR_LENGTH)
