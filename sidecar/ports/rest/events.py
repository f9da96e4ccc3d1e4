"""A reply of server-sent events."""

import asyncio
from collections.abc import Iterable

from aiohttp import web

from sidecar.front.entry import STALL_S
from sidecar.ports.rest.gateway import Gateway


class EventStream:
    """A response whose status and headers are sent with its first events."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream; charset=utf-8",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",  # Or nginx, as an ingress, would hold the tokens back.
            }
        )

    @property
    def begun(self) -> bool:
        return self.response.prepared

    async def write(self, documents: Iterable[bytes]) -> None:
        """Send events that have only data."""
        await self.send(b"".join(b"data: %b\n\n" % each for each in documents))

    async def send(self, events: bytes) -> None:
        """Send the stream's next bytes. A caller that reads nothing for a minute is cut off."""
        request, admission = self._gateway.request, self._gateway.admission
        if admission.keeps_payloads:
            admission.keep_reply(events, is_streamed=True)
        try:
            if not self.begun:
                await self._gateway.begin(self.response)
            async with asyncio.timeout(STALL_S):
                await self.response.write(events)
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
            raise asyncio.CancelledError from None
