"""Takes an HTTP request through the entry pipeline, as one of Triton's gRPC calls."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from aiohttp import web
from tritonclient.grpc import service_pb2 as pb

from mesh import privacy
from mesh.traffic import arrival
from mesh.traffic.limits import SMALL_BYTES
from sidecar.front.entry import Admission, Entry
from sidecar.ports.rest import errors, headers
from sidecar.ports.rest.bodies import Bodies
from sidecar.protocols.calls.envelope import AFFINITY, REVISION, Envelope, peer_address
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.calls.outcomes import awaited
from sidecar.protocols.calls.rights import ON_BEHALF

MODEL = "/v2/models/{model}"
MODEL_PATHS = (MODEL, MODEL + "/versions/{version}")
JSON_LENGTH = "Inference-Header-Content-Length"
_STEP_BYTES = 256 * 1024


class Gateway:
    """One HTTP request that has been admitted."""

    def __init__(
        self, request: web.Request, entry: Entry, admission: Admission, bodies: Bodies
    ) -> None:
        self.request, self.admission, self.bodies, self._entry = request, admission, bodies, entry

    async def body(self) -> bytes:
        body = await self.bodies.read(self.request, self.admission)
        if self.admission.keeps_payloads and JSON_LENGTH not in self.request.headers:
            self.admission.keep_body(body)
        return body

    @property
    def named(self) -> dict[str, str]:
        """The name and the version of the model in the path. Triton's versions are numbers."""
        path = self.request.match_info
        version = path.get("version", "")
        if version and not ((version.isascii() and version.isdecimal()) or self.forms.http):
            raise web.HTTPNotFound
        return {"name": path.get("model", ""), "version": version}

    @property
    def forms(self) -> arrival.Forms:
        fleet, model = self._entry.fleet, self.request.match_info["model"]
        is_hidden = fleet.owners and not privacy.may_see(fleet, self.admission.caller, model)
        return arrival.forms(fleet, "" if is_hidden else model)

    async def begin(self, response: web.StreamResponse) -> None:
        """Send the headers. A draining node closes the connection, as HTTP/1.1 has no GOAWAY."""
        if self._entry.shutdown.draining() and not response.prepared:
            response.force_close()
        if (holder := self.admission.holder) and not response.prepared:
            response.headers[REVISION] = holder.revision
        await response.prepare(self.request)

    async def ask(self, **fields: object) -> Any:
        """Make the route's call with a small message, given as fields and returned parsed."""
        method = self.admission.envelope.method
        message = getattr(pb, f"{method}Request")(**fields).SerializeToString()
        return getattr(pb, f"{method}Response").FromString(
            b"".join(await self.admission.answer(message))
        )

    async def model_config(self, body_bytes: int) -> Any:
        """Ask for the model's config as a part of this request. That may wait for a load, so the
        body that is held meanwhile counts against the model, and no longer as an upload."""
        question = pb.ModelConfigRequest(**self.named)
        call = self.admission.received(b"", question.name)
        call = replace(
            call, method="ModelConfig", payload=question.SerializeToString(), held_bytes=body_bytes
        )
        return pb.ModelConfigResponse.FromString(
            await awaited(partial(self._entry.start, call))
        ).config


class HttpRoute(NamedTuple):
    verb: str
    path: str
    method: str  # The gRPC call that it stands for.
    respond: Callable[[Gateway], Awaitable[web.StreamResponse]]
    response_to: Callable[[Exception], web.Response] = errors.response_to

    def served(self, entry: Entry, bodies: Bodies) -> web.RouteDef:
        async def handle(request: web.Request) -> web.StreamResponse:
            try:
                admission = entry.admit(_envelope_of(self.method, request))
            except CallError as error:
                return self.response_to(error)
            with admission:
                return await self._answer(Gateway(request, entry, admission, bodies))

        return web.route(self.verb, self.path, handle)

    async def _answer(self, gateway: Gateway) -> web.StreamResponse:
        admission = gateway.admission
        try:
            response = await self.respond(gateway)
            admission.count()
        except errors.EXPECTED as error:
            admission.count(errors.as_counted(error))
            response = self.response_to(error)
        if isinstance(response, web.Response) and isinstance(body := response.body, bytes):
            if admission.keeps_payloads:
                admission.keep_reply(body, is_streamed=False)
            if len(body) > SMALL_BYTES:
                admission.hold_reply(len(body))
                response.headers["Content-Length"], response.body = str(len(body)), in_pieces(body)
        with suppress(ConnectionError):  # The exit waits until the reply has been sent.
            await gateway.begin(response)
            await response.write_eof()
        return response


def _envelope_of(method: str, request: web.Request) -> Envelope:
    address = request.transport and request.transport.get_extra_info("peername")
    affinity = request.headers.get(AFFINITY)
    return Envelope(
        headers.forwarded(request.headers.items()),
        method=method,
        authorization=_text(request.headers.get("Authorization", "")),
        affinity=affinity and _text(affinity),
        revision=_text(request.headers.get(REVISION, "")),
        peer=peer_address(*address[:2]) if address else "",
        proxied=any(name in request.headers for name in ON_BEHALF),
    )


def _text(header: str) -> str:
    return header.encode(errors="replace").decode()


async def in_pieces(body: bytes) -> AsyncIterator[bytes]:
    """aiohttp would copy a body of bytes, or of a `BytesIO`, in one turn of the event loop."""
    for at in range(0, len(body), _STEP_BYTES):
        yield body[at : at + _STEP_BYTES]
        await asyncio.sleep(0)
