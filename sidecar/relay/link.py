"""A link whose ModelInfer goes by the relay's own connection. Other calls use grpcio's."""

import asyncio
import math
import time
from weakref import WeakSet

from grpc import StatusCode

from sidecar.base import channels
from sidecar.base.address import Address
from sidecar.base.tls import Certificates
from sidecar.calls.envelope import Metadata
from sidecar.calls.errors import CallError, Refused
from sidecar.front.links import NOTICED_S, Link
from sidecar.http2.connection import ConnectionLimits
from sidecar.http2.frames import LARGEST, Code
from sidecar.http2.headers import Headers
from sidecar.http2.stream import Handler, Reset, Stream
from sidecar.relay import messages
from sidecar.relay.endpoint import Endpoint, Flusher
from sidecar.relay.messages import PREFIX, PREFIX_BYTES

# A reply is wanted whole, so nothing holds it back. An error can be a whole traceback.
_LIMITS = ConnectionLimits(window_bytes=LARGEST, header_bytes=4 * 2**20)
_OK = (b"grpc-status", b"0")
_TRIES = (1, 2)  # A request that crosses a GOAWAY has not run, and goes on a new connection.
_SILENCE = "it has stopped answering"
_REDIAL_S = 0.1
_EARLY_S = 0.01  # The other end's clock for a deadline is not quite this one's.
# Time is counted in ticks, so that a stall of this process is not held against the peer.
_TICK_S = 0.3
_SILENT_TICKS = 5
_GREETING_TICKS = 16


class RelayLink(Link):
    def __init__(
        self,
        flusher: Flusher,
        address: str,
        max_message_bytes: int,
        peer: bool,
        tls: Certificates | None = None,
    ) -> None:
        super().__init__(address, max_message_bytes, peer, tls)
        self._flusher = flusher
        self._upstream: _Upstream | None = None
        self._upstreams: WeakSet[_Upstream] = WeakSet()  # With those that are being let go.

    async def close(self) -> None:
        self._abort("it was closed here")
        await super().close()

    async def sever(self) -> None:
        self._abort(_SILENCE)
        await super().sever()

    async def unary(
        self,
        method: str,
        payload: bytes,
        metadata: Metadata,
        timeout_s: float | None,
        suffix: bytes = b"",
    ) -> bytes:
        if method != messages.METHOD:
            return await super().unary(method, payload, metadata, timeout_s, suffix)
        timeout_ms = messages.rounded_ms(timeout_s)
        head = messages.request_head(self.address, self._tls is not None, metadata, timeout_ms)
        self.used_at = now = time.monotonic()
        deadline = math.inf if timeout_s is None else now + timeout_s
        size_bytes = len(payload) + len(suffix)
        body = PREFIX.pack(0, size_bytes), payload, suffix
        self.in_flight += 1
        try:
            for _ in _TRIES:
                upstream = self._upstream
                if upstream is None or not (upstream.http2.greeted and upstream.http2.can_open()):
                    upstream = await self._reconnect()
                reply = _Reply(self._limit_bytes, deadline, upstream.loop.create_future())
                reply.stream = stream = upstream.http2.open(reply)
                stream.send_whole(head, body, PREFIX_BYTES + size_bytes)
                try:
                    reset = await reply.closed
                except asyncio.CancelledError:
                    stream.reset(Code.CANCEL)
                    raise
                if reset is None and _OK in reply.trailers:
                    return messages.unframed(reply.parts)
                if not (reset and reset.unprocessed):
                    raise await self._why_not(upstream, reply, reset)
            raise Refused(f"{self.address} takes no more requests")
        finally:
            self.in_flight -= 1

    async def _why_not(
        self, upstream: "_Upstream", reply: "_Reply", reset: Reset | None
    ) -> CallError:
        if reply.room_bytes < 0:
            return self._too_large()
        code, details, trailers = messages.status_of(reply.trailers)
        if code in (None, StatusCode.CANCELLED) and time.monotonic() > reply.deadline - _EARLY_S:
            return CallError(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")
        if code is None:
            return self._lost(reset.reason if reset else "its reply is not gRPC")
        if not self.peer and channels.means_broken(code, details):
            # A gRPC server that stops ends its calls in such words, and so can a model.
            if await upstream.changed.until(lambda: upstream.http2.leaving, NOTICED_S):
                return self._lost(details)
        return self._error_of(code, details, trailers)

    async def _reconnect(self) -> "_Upstream":
        """Wait for the server's greeting: a frozen process's kernel accepts connections too."""
        while True:
            upstream = self._upstream
            if upstream is None or upstream.spent:
                upstream = self._upstream = self._dial(replacing=upstream)
            http2 = upstream.http2
            if not await upstream.changed.until(upstream.has_answered, self._connect_s()):
                raise self._unanswered()
            if http2.greeted and http2.can_open():
                self._silent = False
                return upstream
            if not http2.streams:  # Or else those who waited with this request have filled it.
                raise Refused(f"cannot connect to {self.address}")

    def _dial(self, replacing: "_Upstream | None") -> "_Upstream":
        if replacing and replacing.http2.greeted:
            self._silent = self.peer and replacing.http2.failure == _SILENCE
            replacing.retire()
        upstream = _Upstream(self._flusher, pings=self.peer)
        self._upstreams.add(upstream)
        security = self._tls.for_connection() if self._tls else (None, "")
        upstream.dial(Address.parse(self.address), *security)
        return upstream

    def _abort(self, reason: str) -> None:
        for upstream in list(self._upstreams):
            upstream.abort(reason)


class _Reply(Handler):
    __slots__ = ("closed", "deadline", "parts", "room_bytes", "stream", "trailers")
    stream: Stream

    def __init__(
        self, limit_bytes: int, deadline: float, closed: asyncio.Future[Reset | None]
    ) -> None:
        self.room_bytes, self.deadline, self.closed = limit_bytes, deadline, closed
        self.parts: list[bytes] = []
        self.trailers: Headers = ()

    def on_headers(self, headers: Headers, end: bool) -> None:
        if end:
            self.trailers = headers

    def on_data(self, data: bytes, end: bool) -> None:
        self.parts.append(data)
        self.room_bytes -= len(data)
        if self.room_bytes < 0:
            self.stream.reset(Code.CANCEL)

    def on_close(self, reset: Reset | None) -> None:
        if not self.closed.done():
            self.closed.set_result(reset)


class _Upstream(Endpoint):
    def __init__(self, flusher: Flusher, pings: bool) -> None:
        """Pings find a frozen or unreachable peer within 2 s. Triton would hang up on them."""
        super().__init__(_LIMITS, flusher)
        self._pings, self._opened_at = pings, time.monotonic()
        self._silent_ticks = 0
        self._timer = self.loop.call_later(_TICK_S, self._tick)

    @property
    def spent(self) -> bool:
        """Whether it is time for another connection."""
        if self.http2.greeted:
            return not self.http2.can_open()
        return self.http2.leaving and time.monotonic() > self._opened_at + _REDIAL_S

    def has_answered(self) -> bool:
        return self.http2.greeted or bool(self.http2.failure)

    def abort(self, reason: str) -> None:
        super().abort(reason)
        self._timer.cancel()

    def _tick(self) -> None:
        self._timer = self.loop.call_later(_TICK_S, self._tick)
        http2, now = self.http2, time.monotonic()
        for stream in list(http2.streams.values()):
            if isinstance(stream.handler, _Reply) and now > stream.handler.deadline:
                stream.reset(Code.CANCEL)
        expecting = not http2.greeted or (self._pings and (http2.streams or self._silent_ticks))
        self._silent_ticks = self._silent_ticks + 1 if expecting and not self.heard else 0
        self.heard = False
        if self._silent_ticks >= (_SILENT_TICKS if http2.greeted else _GREETING_TICKS):
            self.abort(_SILENCE)
        elif self._silent_ticks == 1 and http2.greeted:
            http2.ping()
