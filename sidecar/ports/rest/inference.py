"""The infer route."""

from contextlib import suppress
from functools import partial

from aiohttp import web

from sidecar.ports.rest import errors, infer_reply, infer_request, passing
from sidecar.ports.rest.errors import HttpError, Unsupported
from sidecar.ports.rest.gateway import JSON_LENGTH, MODEL_PATHS, Gateway, HttpRoute
from sidecar.ports.rest.infer_request import OutputFormats
from sidecar.protocols.calls.passed_http import INFER, NeedsTranslation


def routes() -> list[HttpRoute]:
    return [
        HttpRoute("POST", f"{path}/{name}", "ModelInfer", respond)
        for path in MODEL_PATHS
        for name, respond in (("infer", _infer), ("infer_stream", _refuse_stream))
    ]


async def _refuse_stream(gateway: Gateway) -> web.Response:
    if not gateway.forms.http:
        raise web.HTTPNotFound
    raise Unsupported("infer_stream is refused: this model gives one reply. Use infer.")


async def _infer(gateway: Gateway) -> web.Response:
    body = await gateway.body()
    # Binary tensors are Triton's extension, so they reach any server as gRPC.
    if gateway.forms.http and JSON_LENGTH not in gateway.request.headers:
        return await _pass_on(gateway, body)
    payload, formats = await _translated(gateway, body)
    answer = gateway.admission.answer(payload)
    del body, payload  # Their memory is then free as soon as the call has ended.
    return await _rendered(gateway, list(await answer), formats)


async def _pass_on(gateway: Gateway, body: bytes) -> web.Response:
    """Sends the body as it came, and translated too if some of the model's copies need that."""
    if not gateway.forms.grpc:
        with suppress(NeedsTranslation):  # The model has got another revision meanwhile.
            return await _untranslated(gateway, body)
    try:
        payload, formats = await _translated(gateway, body)
    except errors.EXPECTED:
        with suppress(NeedsTranslation):
            return await _untranslated(gateway, body, has_failed=True)
        raise
    reply = await passing.answer(gateway, INFER, body, payload)
    if isinstance(reply, web.Response):
        return reply
    return await _rendered(gateway, list(reply), formats)


async def _untranslated(gateway: Gateway, body: bytes, has_failed: bool = False) -> web.Response:
    response = await passing.answer(gateway, INFER, body, is_untranslatable=has_failed)
    assert isinstance(response, web.Response)
    return response


async def _rendered(
    gateway: Gateway, reply: list[bytes | memoryview], formats: OutputFormats
) -> web.Response:
    render = partial(infer_reply.render, reply, formats)
    body, json_bytes = await gateway.bodies.convert(sum(map(len, reply)), render)
    headers = {"Content-Type": "application/json"}
    if json_bytes < len(body):
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(json_bytes)}
    body, encoding = await gateway.bodies.compress(gateway.request, body)
    return web.Response(body=body, headers=headers | encoding)


async def _translated(gateway: Gateway, body: bytes) -> tuple[bytes, OutputFormats]:
    request, admission = gateway.request, gateway.admission
    (name, version), expect = gateway.named.values(), admission.expect
    if json_bytes := _json_bytes(request, len(body)):
        work = partial(infer_request.from_json, name, version, body, json_bytes, expect)
    else:
        config = await gateway.model_config(len(body))
        work = partial(infer_request.from_raw, config, version, body, expect)
    return await gateway.bodies.convert(len(body), work)


def _json_bytes(request: web.Request, body_bytes: int) -> int:
    text = request.headers.get(JSON_LENGTH, str(body_bytes))
    if text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= body_bytes:
        return int(text)
    raise HttpError(f"inference header size should be in range (0, {body_bytes}), got: {text}")
