"""Makes a call to the inference service on behalf of an HTTP request."""

from typing import Any

from aiohttp import web
from tritonclient.grpc import service_pb2 as pb

from sidecar.calls import caller
from sidecar.calls.call import Call
from sidecar.front.service import Service

MODEL = "/v2/models/{model}"
MODEL_PATHS = (MODEL, MODEL + "/versions/{version:[0-9]+}")

_PASSED_ON = ("traceparent", "tracestate", "baggage", "mm-model-id", "mm-vmodel-id")


class Gateway:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def send(self, request: web.Request, method: str, payload: bytes) -> bytes:
        metadata = tuple(
            (name, value)
            for name in _PASSED_ON
            for value in request.headers.getall(name, ())
            if value.isascii() and value.isprintable()  # gRPC carries nothing else.
        )
        authorization = request.headers.get("Authorization", "").encode(errors="replace").decode()
        call = Call(
            method,
            payload,
            metadata,
            peer=caller.address(request.remote),
            authorization=authorization,
        )
        return await self._service.call(call)

    async def ask(self, request: web.Request, method: str, **fields: object) -> Any:
        """The same for small messages, given as fields and returned parsed."""
        payload = getattr(pb, f"{method}Request")(**fields).SerializeToString()
        reply = await self.send(request, method, payload)
        return getattr(pb, f"{method}Response").FromString(reply)


def named(request: web.Request) -> dict[str, str]:
    """The model in the path, as the fields of a request about it."""
    path = request.match_info
    return {"name": path.get("model", ""), "version": path.get("version", "")}
