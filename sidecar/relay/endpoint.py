"""An HTTP/2 connection on a socket. All that one turn of the loop has to say is one write."""

import asyncio
from ssl import SSLContext
from typing import cast

from sidecar.http2.connection import Accept, Connection, Terms
from sidecar.settings import Address

_PAUSE_BYTES = 256 * 1024
# DATA stops at the pause, so only an end that provokes replies and reads none gets this far.
_UNREAD_BYTES = 8 * 2**20


class Endpoint(asyncio.Protocol):
    def __init__(self, terms: Terms, accept: Accept | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._dialling: asyncio.Task[None] | None = None
        self._flush_due = self._catching_up = self._paused = self._hung_up = False
        self.http2 = Connection(terms, self._wake, accept)

    def dial(self, address: Address, tls: SSLContext | None = None, name: str = "") -> None:
        """Streams may be opened at once. If this fails, they are reset."""
        self._dialling = self._loop.create_task(self._dial(address, tls, name))

    def retire(self) -> None:
        """As a client: close once the open streams have ended."""
        self.http2.leaving = True
        self._wake()

    def abort(self, reason: str) -> None:
        self._hung_up = True
        self.http2.fail(reason)
        if self._dialling:
            self._dialling.cancel()
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_PAUSE_BYTES)
        self._wake()

    def data_received(self, data: bytes) -> None:
        if self.http2.receive(data) and not self._catching_up:
            assert self._transport
            self._catching_up = True
            self._transport.pause_reading()
            self._loop.call_soon(self._catch_up)
        if self.http2.leaving:
            self._wake()

    def pause_writing(self) -> None:
        self._paused = True
        self.http2.outbox.pause(True)

    def resume_writing(self) -> None:
        self._paused = False
        self.http2.outbox.pause(False)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.abort(str(exc or "it was closed"))

    def _hang_up(self, transport: asyncio.Transport) -> None:
        transport.close()

    async def _dial(self, address: Address, tls: SSLContext | None, name: str) -> None:
        name = name or address.host
        try:
            await self._loop.create_connection(
                lambda: self, *address, ssl=tls, server_hostname=name if tls else None
            )
        except OSError as error:
            self._dialling = None
            self.abort(str(error))

    def _catch_up(self) -> None:
        if self.http2.receive(b""):
            self._loop.call_soon(self._catch_up)
            return
        self._catching_up = False
        if self._transport and not self._transport.is_closing():
            self._transport.resume_reading()
            self._wake()

    def _wake(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        transport, http2 = self._transport, self.http2
        if transport is None:
            return
        pieces = http2.outbox.take()
        if self._hung_up or transport.is_closing():
            return
        if pieces:
            transport.write(b"".join(pieces))
        if self._paused and transport.get_write_buffer_size() > _UNREAD_BYTES:
            self.abort("it does not read")
        elif http2.leaving and http2.finished:
            self._hung_up = True
            self._hang_up(transport)
