"""OpenAI's Responses API, without stored state. Each request is answered as a chat."""

import secrets
from collections.abc import AsyncIterator, Iterator
from functools import partial

from aiohttp import web

from sidecar.ports.openai.answers import Delta
from sidecar.ports.openai.chats import Chats
from sidecar.ports.openai.errors import BadRequest, NotFound
from sidecar.ports.openai.responses import request
from sidecar.ports.openai.responses.events import Events
from sidecar.ports.openai.responses.output import Output
from sidecar.ports.openai.responses.response import Response
from sidecar.ports.rest import errors as http_errors
from sidecar.ports.rest.events import EventStream
from sidecar.ports.rest.gateway import Gateway

_STEP_BYTES = 256 * 1024


async def create(chats: Chats, gateway: Gateway) -> web.StreamResponse:
    asked, size_bytes = await _read(gateway)
    response_id, output = f"resp_{secrets.token_hex(24)}", Output(asked.chat.top_logprobs)
    answering = chats.answering(gateway, response_id, asked.chat, size_bytes)
    try:
        async with answering as (answers, deltas):
            reply = _streamed if asked.chat.stream else _whole
            return await reply(gateway, Response(asked, answers), output, deltas)
    except BadRequest as error:
        raise asked.names.restated(error) from None


async def stored(gateway: Gateway) -> web.Response:
    """Answers the routes that read, cancel or delete an earlier response."""
    raise NotFound(
        f"{gateway.request.method} {gateway.request.path[:200]} is not served, as the mesh stores "
        "no responses or conversations. Keep the output of POST /v1/responses, and send it back "
        "in input. To cancel a response, close its connection."
    )


async def _read(gateway: Gateway) -> tuple[request.Asked, int]:
    body = await gateway.body()
    return await gateway.bodies.convert(len(body), partial(request.parse, body)), len(body)


async def _whole(
    gateway: Gateway, response: Response, output: Output, deltas: AsyncIterator[list[Delta]]
) -> web.Response:
    async for batch in deltas:
        # A batch may be the whole answer, with thousands of tokens.
        await gateway.bodies.convert(output.bytes_of(len(batch)), partial(output.add, batch))
        gateway.admission.expect(output.size_bytes, "the reply")

    def written() -> bytes:
        output.end(response.status)
        return b"".join(response.ended(output))

    body = await gateway.bodies.convert(response.size_bytes + output.size_bytes, written)
    return web.Response(body=body, content_type="application/json")


async def _streamed(
    gateway: Gateway, response: Response, output: Output, deltas: AsyncIterator[list[Delta]]
) -> web.StreamResponse:
    """The stream begins with the model's first reply, so an earlier error has its HTTP status."""
    stream, events = EventStream(gateway), Events(response)

    async def send_large(each: Iterator[bytes]) -> None:
        size_bytes = response.size_bytes + output.size_bytes
        while piece := await gateway.bodies.convert(size_bytes, partial(next, each, b"")):
            for at in range(0, len(piece), _STEP_BYTES):
                await stream.send(piece[at : at + _STEP_BYTES])

    try:
        async for batch in deltas:
            if not stream.begun:
                gateway.admission.hold_reply(response.size_bytes)
                await send_large(events.opening())
            await stream.send(b"".join(events.of(output.add(batch))))
            gateway.admission.expect(output.size_bytes, "the reply")  # The last events repeat it.
    except http_errors.EXPECTED as error:
        if not stream.begun:
            raise
        gateway.admission.count(http_errors.as_counted(error))
        response.fail(error)
    gateway.admission.hold_reply(output.size_bytes)
    await send_large(events.closing(output))
    return stream.response
