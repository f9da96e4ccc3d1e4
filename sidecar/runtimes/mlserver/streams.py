"""Triton's ModelStreamInfer, made of unary calls. MLServer's own has another type of reply, takes
one model for each stream, and does not work with parallel workers."""

import asyncio
from collections import deque

from tritonclient.grpc import service_pb2 as pb

from sidecar.base.concurrency import mark_seen
from sidecar.protocols.calls import replies, requests
from sidecar.protocols.calls.envelope import ENDS_ON_ERROR, Metadata
from sidecar.protocols.calls.errors import CallError, Lost, Refused
from sidecar.protocols.calls.outcomes import Pieces, as_call_error
from sidecar.protocols.grpc.link import Link, StreamListener

_AT_ONCE = 32  # So that one stream can fill a batch.


class UnaryStream:
    """Requests start in their order, and their replies keep it. None starts during a pause."""

    is_open = True

    def __init__(self, link: Link, metadata: Metadata, listener: StreamListener) -> None:
        self._link, self._metadata, self._listener = link, metadata, listener
        self._waiting: deque[Pieces] = deque()
        self._running: deque[asyncio.Task[bytes]] = deque()
        self._paused = False

    def write(self, message: Pieces) -> None:
        self._waiting.append(message)
        self._start_more()

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self._start_more()

    def close(self, idle: bool) -> None:
        self._waiting.clear()
        while self._running:
            self._running.pop().cancel()

    def _start_more(self) -> None:
        while self._waiting and len(self._running) < _AT_ONCE and not self._paused:
            self._running.append(task := asyncio.create_task(self._reply(self._waiting.popleft())))
            task.add_done_callback(self._pass_on)

    def _pass_on(self, done: asyncio.Task[bytes]) -> None:
        mark_seen(done)
        while self._running and self._running[0].done():
            task = self._running.popleft()
            if error := task.exception():
                if isinstance(error, Refused) and self._running:  # The others may have run.
                    error = Lost(error.details)
                self.close(idle=False)
                self._listener.ended(as_call_error(error))
            else:
                self._listener.received(task.result())
        self._start_more()

    async def _reply(self, message: Pieces) -> bytes:
        payload = requests.as_unary(b"".join(message))
        try:
            return replies.framed(
                await self._link.unary("ModelInfer", payload, self._metadata, None)
            )
        except (Refused, Lost):
            raise
        except CallError as error:
            if (ENDS_ON_ERROR, "true") in self._metadata:
                raise
            reply = pb.ModelStreamInferResponse(
                error_message=error.details or error.code.name,
                infer_response={"id": requests.head(payload).id},
            )
            return bytes(reply.SerializeToString())
