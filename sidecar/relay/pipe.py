"""Joins a client's stream to one of the grpcio server in this process, frame for frame.

Each side is granted only what the other has taken, so a slow reader slows the sender.
"""

from sidecar.calls import caller
from sidecar.http2.connection import ConnectionLimits
from sidecar.http2.frames import DEFAULT_WINDOW_BYTES, Code
from sidecar.http2.headers import Headers, encode
from sidecar.http2.stream import Handler, Reset, Stream
from sidecar.relay.endpoint import Endpoint
from sidecar.settings import Address

# The window is all that the relay holds of a reply that its client does not read.
_LIMITS = ConnectionLimits(window_bytes=DEFAULT_WINDOW_BYTES, header_bytes=2**20)
# grpcio queues a call even if it is reset at once, and all clients share that queue.
_ABANDONED_PER_TICK = 256
_CALLER = caller.HEADER.encode()


class Pipes:
    """Each client has an inner connection of its own, so it can do no harm to another's."""

    def __init__(self, inner: Address) -> None:
        self._inner = inner
        self._endpoint: Endpoint | None = None
        self.abandoned = 0

    def tick(self) -> None:
        self.abandoned = 0

    def open(self, outer: Stream, headers: Headers, peer: str) -> Handler:
        if self.abandoned >= _ABANDONED_PER_TICK:
            outer.reset(Code.REFUSED_STREAM)
            return Handler()
        if self._endpoint is None or not self._endpoint.http2.can_open():
            self.close()
            self._endpoint = Endpoint(_LIMITS)
            self._endpoint.dial(self._inner)
        passed_on = [(name, value) for name, value in headers if name != _CALLER]
        block = encode([*passed_on, (_CALLER, caller.stamp(peer).encode())])
        inner = self._endpoint.http2.open(_Half(outer))
        inner.send_headers(block)
        return _Inbound(inner, self)

    def close(self) -> None:
        if self._endpoint:
            self._endpoint.retire()


class _Half(Handler):
    """Does to the other stream what happens to its own."""

    __slots__ = ("_other",)

    def __init__(self, other: Stream) -> None:
        self._other = other

    def on_headers(self, headers: Headers, end: bool) -> None:
        self._other.send_headers(encode(headers), end)

    def on_data(self, data: bytes, end: bool) -> None:
        self._other.send_data(data, end=end)

    def on_sent(self, size_bytes: int) -> None:
        self._other.grant(size_bytes)

    def on_close(self, reset: Reset | None) -> None:
        if reset:
            self._other.reset(reset.code)


class _Inbound(_Half):
    __slots__ = ("_pipes",)

    def __init__(self, other: Stream, pipes: Pipes) -> None:
        super().__init__(other)
        self._pipes = pipes

    def on_headers(self, headers: Headers, end: bool) -> None:
        """The first have been passed on already, and gRPC has no use for a client's trailers."""
        self.on_data(b"", end)

    def on_close(self, reset: Reset | None) -> None:
        if reset and not self._other.closed:
            self._pipes.abandoned += 1
            self._other.reset(Code.CANCEL)
