"""One unary ModelInfer from a client: its upload, its call to the service, and its reply."""

import asyncio
import time
from dataclasses import dataclass
from typing import Protocol

from grpc import StatusCode

from mesh import humanize
from mesh.traffic.shares import Shares
from sidecar.base.log import log
from sidecar.calls.call import SMALL_BYTES, Call, CallError, Full
from sidecar.front.counting import TALLY
from sidecar.front.shutdown import GracefulShutdown
from sidecar.http2.frames import Code
from sidecar.http2.headers import Headers
from sidecar.http2.stream import Handler, Reset, Stream
from sidecar.relay import messages
from sidecar.relay.messages import PREFIX, PREFIX_BYTES, REPLY_HEAD, REPLY_OK, Opening

STALL_S = 60.0
_AHEAD_BYTES = 128 * 1024


class Answering(Protocol):
    async def call(self, call: Call) -> bytes: ...

    def screen(self, call: Call, size_bytes: int) -> None:
        """Raises what `call` would, as far as that is known before the payload has come."""


@dataclass(frozen=True, slots=True)
class RelayContext:
    """What all exchanges share. The bytes that the router cannot see, because they are still
    arriving or have yet to leave, are shared out between connections."""

    loop: asyncio.AbstractEventLoop
    service: Answering
    shutdown: GracefulShutdown
    uploads: Shares
    replies: Shares


class Exchange(Handler):
    __slots__ = (
        "_call",
        "_context",
        "_declared_bytes",
        "_parts",
        "_received_bytes",
        "_reply_bytes",
        "_stalled_s",
        "_stream",
        "_task",
        "_upload_bytes",
    )

    def __init__(self, context: RelayContext, stream: Stream, opening: Opening, peer: str) -> None:
        self._context, self._stream = context, stream
        (metadata, authorization, hop, forget_age_s), timeout_s = opening
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self._call = Call(
            messages.METHOD, b"", metadata, authorization, hop, forget_age_s, deadline, peer
        )
        self._parts: list[bytes] = []
        self._task: asyncio.Task[None] | None = None
        self._received_bytes = 0
        self._upload_bytes = self._reply_bytes = 0  # What it holds of the two shares.
        self._declared_bytes: int | None = None
        self._stalled_s = 0.0

    def on_headers(self, headers: Headers, end: bool) -> None:
        if end:
            self.on_data(b"", True)

    def on_data(self, data: bytes, end: bool) -> None:
        self._parts.append(data)
        self._received_bytes += len(data)
        self._stalled_s = 0.0
        try:
            if end:
                self._begin()
            elif self._received_bytes > self._upload_bytes:
                self._make_room()
        except CallError as error:
            TALLY.count(self._call, 0.0, error)
            self._fail(error)

    def on_sent(self, size_bytes: int) -> None:
        self._stalled_s = 0.0

    def on_close(self, reset: Reset | None) -> None:
        if self._task:
            self._task.cancel()
            self._task = None  # Its traceback would lead back here, and keep the payload.
        if self._upload_bytes:
            self._release_upload()
        if self._reply_bytes:
            self._context.replies.give_back(self._call.peer, self._reply_bytes)

    def tick(self, now: float, elapsed_s: float) -> None:
        """Clients keep their own deadlines, and reset the stream. This is for those that don't."""
        late = self._call.deadline is not None and now >= self._call.deadline
        self._stalled_s = 0.0 if self._task else self._stalled_s + elapsed_s
        if late and not self._reply_bytes:
            self._fail(CallError(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"))
        elif late or self._stalled_s > STALL_S:
            self._stream.reset(Code.CANCEL)

    def _make_room(self) -> None:
        """For an upload that is not over: what has come, and a little of what is to follow."""
        if self._declared_bytes is None and self._received_bytes >= PREFIX_BYTES:
            self._read_prefix()
        declared = self._declared_bytes or 0
        if self._received_bytes > PREFIX_BYTES + declared:
            raise messages.malformed(messages.MORE_FOLLOWS)
        left = 0 if self._declared_bytes is None else PREFIX_BYTES + declared - self._received_bytes
        size_bytes = self._received_bytes - self._upload_bytes + min(left, _AHEAD_BYTES)

        uploads, peer = self._context.uploads, self._call.peer
        alone = uploads.total == self._upload_bytes
        # A peer's one connection carries every model. Its large uploads must not stop small ones.
        excused = declared <= SMALL_BYTES and uploads.total < uploads.limit * 3 // 4
        if alone or excused:
            uploads.take(peer, size_bytes)
        elif not uploads.claim(peer, size_bytes):
            raise _full(uploads, "of requests arriving")
        self._upload_bytes += size_bytes

    def _read_prefix(self) -> None:
        """Refuse the request now if it will be refused, or else ask for the rest of it."""
        _, declared = PREFIX.unpack_from(b"".join(self._parts))
        self._declared_bytes = declared
        self._context.service.screen(self._call, declared)
        if declared > SMALL_BYTES:
            self._stream.grant(declared)

    def _begin(self) -> None:
        call, replies = self._call, self._context.replies
        call.payload = messages.unframed(self._parts)
        if self._upload_bytes:
            self._release_upload()
        if replies.total and replies.held(call.peer) > max(replies.limit - replies.total, 0):
            raise _full(replies, "of replies unread")
        self._task = self._context.loop.create_task(self._answer())

    async def _answer(self) -> None:
        call, shutdown = self._call, self._context.shutdown
        if not call.hop:
            shutdown.note_call()
        outcome: bytes | CallError
        try:
            outcome = await self._context.service.call(call)
        except CallError as error:
            outcome = error.with_traceback(None)  # Its frames hold the payload.
        except Exception:
            log.exception("a request has failed in the sidecar")
            outcome = CallError(StatusCode.INTERNAL, "the sidecar has failed; its log says why")
        call.payload = b""
        if shutdown.holding and not call.hop:
            await shutdown.leave_to_reply()
        self._task = None
        if isinstance(outcome, bytes):
            self._reply(outcome)
        else:
            self._fail(outcome)

    def _reply(self, reply: bytes) -> None:
        stream, replies, peer = self._stream, self._context.replies, self._call.peer
        if replies.total >= replies.limit and replies.held(peer):
            details = _full(replies, "of replies unread").details
            self._fail(CallError(StatusCode.RESOURCE_EXHAUSTED, f"it ran, but {details}"))
            return
        body = PREFIX.pack(0, len(reply)), reply
        stream.send_whole(REPLY_HEAD, body, PREFIX_BYTES + len(reply), REPLY_OK)
        if stream.queued_bytes:
            self._reply_bytes = stream.queued_bytes
            replies.take(peer, self._reply_bytes)

    def _fail(self, error: CallError) -> None:
        self._stream.send_headers(messages.error_head(error, bool(self._call.hop)), True)

    def _release_upload(self) -> None:
        self._context.uploads.give_back(self._call.peer, self._upload_bytes)
        self._upload_bytes = 0


def _full(shares: Shares, what: str) -> Full:
    details = f"this node has {humanize.size(shares.total)} {what}, and no more room"
    return Full(
        f"{details} for this connection (--max-requests-size)", StatusCode.RESOURCE_EXHAUSTED
    )
