"""The infer route."""

from functools import partial

from aiohttp import web

from sidecar.rest import infer_reply, infer_request
from sidecar.rest.bodies import Bodies
from sidecar.rest.errors import HttpError
from sidecar.rest.gateway import MODEL_PATHS, Gateway, named
from sidecar.rest.infer_request import OutputFormats

_JSON_LENGTH = "Inference-Header-Content-Length"


class Inference:
    def __init__(self, gateway: Gateway, bodies: Bodies) -> None:
        self._gateway, self._bodies = gateway, bodies

    def routes(self) -> list[web.RouteDef]:
        return [web.post(f"{path}/infer", self._infer) for path in MODEL_PATHS]

    async def _infer(self, request: web.Request) -> web.Response:
        payload, formats = await self._read(request)
        self._bodies.check(len(payload), "the request, with its tensors in binary form,")
        reply = await self._gateway.send(request, "ModelInfer", payload)
        render = partial(infer_reply.render, reply, formats)
        body, json_bytes = await self._bodies.convert(len(reply), render)
        headers = {"Content-Type": "application/json"}
        if json_bytes < len(body):
            headers = {"Content-Type": "application/octet-stream", _JSON_LENGTH: str(json_bytes)}
        body, encoding = await self._bodies.compress(request, body)
        return web.Response(body=body, headers=headers | encoding)

    async def _read(self, request: web.Request) -> tuple[bytes, OutputFormats]:
        body, model = await self._bodies.read(request), named(request)
        if json_bytes := _json_bytes(request, len(body)):
            work = partial(infer_request.from_json, **model, body=body, json_bytes=json_bytes)
        else:
            config = (await self._gateway.ask(request, "ModelConfig", **model)).config
            work = partial(infer_request.from_raw, config, model["version"], body)
        return await self._bodies.convert(len(body), work)


def _json_bytes(request: web.Request, body_bytes: int) -> int:
    text = request.headers.get(_JSON_LENGTH, str(body_bytes))
    if text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= body_bytes:
        return int(text)
    raise HttpError(f"inference header size should be in range (0, {body_bytes}), got: {text}")
