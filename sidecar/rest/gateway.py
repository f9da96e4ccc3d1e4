"""Takes an HTTP request through the entry pipeline, as one of Triton's gRPC calls."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from aiohttp import web
from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from sidecar.calls import caller
from sidecar.calls.call import SMALL_BYTES, Call
from sidecar.calls.errors import CallError
from sidecar.calls.outcomes import awaited
from sidecar.front.entry import Admission, Entry
from sidecar.rest import errors, headers

MODEL = "/v2/models/{model}"
MODEL_PATHS = (MODEL, MODEL + "/versions/{version:[0-9]+}")


class Gateway:
    """One HTTP request that has been admitted."""

    def __init__(self, request: web.Request, entry: Entry, admission: Admission) -> None:
        self.request, self.admission, self._entry = request, admission, entry

    @property
    def named(self) -> dict[str, str]:
        """The model in the path, as the fields of a request about it."""
        path = self.request.match_info
        return {"name": path.get("model", ""), "version": path.get("version", "")}

    async def ask(self, **fields: object) -> Any:
        """Make the route's call with a small message, given as fields and returned parsed."""
        method = self.admission.call.method
        self.admission.received(getattr(pb, f"{method}Request")(**fields).SerializeToString())
        return getattr(pb, f"{method}Response").FromString(await self.admission.answer())

    async def model_config(self, body_bytes: int) -> Any:
        """As a part of this request, and not counted as another. It may wait for a load, so the
        body that is held meanwhile counts as this call's, and no longer as an upload."""
        self.admission.received(b"")
        payload = pb.ModelConfigRequest(**self.named).SerializeToString()
        call = replace(
            self.admission.call, method="ModelConfig", payload=payload, held_bytes=body_bytes
        )
        return pb.ModelConfigResponse.FromString(
            await awaited(partial(self._entry.start, call))
        ).config


class Route(NamedTuple):
    verb: str
    path: str
    method: str  # The gRPC call that it stands for.
    respond: Callable[[Gateway], Awaitable[web.Response]]

    def served(self, entry: Entry) -> web.RouteDef:
        async def handle(request: web.Request) -> web.StreamResponse:
            with entry.admit(_call_of(self.method, request)) as admission:
                try:
                    response = await self.respond(Gateway(request, entry, admission))
                    admission.count()
                except errors.EXPECTED as error:
                    admission.count(_as_counted(error))
                    response = errors.response_to(error)
                if isinstance(response.body, bytes) and len(response.body) > SMALL_BYTES:
                    admission.hold_reply(len(response.body))
                # HTTP/1.1 has no GOAWAY. A client moves only when a reply tells it to.
                if entry.shutdown.draining():
                    response.force_close()
                with suppress(ConnectionError):  # The exit waits until the reply has been sent.
                    await response.prepare(request)
                    await response.write_eof()
                return response

        return web.route(self.verb, self.path, handle)


def _call_of(method: str, request: web.Request) -> Call:
    address = request.transport and request.transport.get_extra_info("peername")
    return Call(
        method,
        b"",
        headers.forwarded(request.headers.items()),
        request.headers.get("Authorization", "").encode(errors="replace").decode(),
        peer=caller.address(*address[:2]) if address else "",
    )


def _as_counted(error: Exception) -> CallError:
    if isinstance(error, CallError):
        return error
    code = error.code if isinstance(error, errors.HttpError) else StatusCode.INVALID_ARGUMENT
    return CallError(code, str(error))
