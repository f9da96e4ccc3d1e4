"""ModelStreamInfer. Each request is routed on its own, so a stream outlives the copies behind it.

As on Triton, replies of ordinary models keep the order of their requests, and those of decoupled
models overtake them. No reply is read from a copy while one is waiting to be written, so a slow
reader slows the stream.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh.traffic.routing import Holder
from sidecar.base.concurrency import InFlight, Pulse
from sidecar.calls import requests, wire
from sidecar.calls.call import Call, CallError, Refused
from sidecar.front import host
from sidecar.front.counting import TALLY
from sidecar.front.lanes import FINAL, Lane, Sink, StreamEnded
from sidecar.front.router import Attempt, Router
from sidecar.node.local_copy import LocalCopy
from sidecar.triton.names import for_client

_REQUESTS_AHEAD = 128
_BYTES_AHEAD = 64 * 2**20
_EMPTY_FINAL = "triton_enable_empty_final_response"
_ASK_FOR_EMPTY_FINAL = pb.ModelInferRequest(
    parameters={_EMPTY_FINAL: pb.InferParameter(bool_param=True)}
).SerializeToString()


class _Turn:
    """A place in a queue. Those behind it go on once it, and all before it, have passed."""

    def __init__(self, before: "_Turn | None") -> None:
        self.passed: asyncio.Future[None] = asyncio.Future()
        self._before = before.passed if before else None

    async def come(self) -> None:
        if self._before and not self._before.done():
            await asyncio.wait([self._before])

    def go(self, _: object = None) -> None:
        if self._before and not self._before.done():
            self._before.add_done_callback(self.go)
        elif not self.passed.done():
            self.passed.set_result(None)


class Session:
    """One client's stream, or a peer's lane to a copy on this node."""

    def __init__(
        self,
        router: Router,
        tokens: InFlight,
        opening: Call,
        read: Callable[[], Awaitable[bytes | None]],
        write: Callable[[bytes], Awaitable[None]],
    ) -> None:
        self._router, self._tokens, self._opening = router, tokens, opening
        self._read, self._write = read, write
        self._tasks = asyncio.TaskGroup()
        self._lanes: dict[tuple[str, str, str], Lane] = {}
        self._last_turn: dict[Hashable, _Turn] = {}
        self._writing = asyncio.Lock()
        self._changed = Pulse()
        self._pending = self._pending_bytes = 0
        self._half_closed = self._exiting = False

    def end(self) -> None:
        """The node is exiting: answer what is pending, and take no more."""
        self._exiting = True
        self._changed.fire()

    async def run(self) -> None:
        try:
            async with self._tasks:
                reader = self._tasks.create_task(self._take_requests())
                await self._changed.until(lambda: self._half_closed or self._exiting)
                reader.cancel()
                await self._changed.until(lambda: not self._pending)
                for lane in self._lanes.values():
                    lane.close()
        except* CallError as errors:
            raise errors.exceptions[0] from None
        if not self._half_closed:
            # All that was read has been answered, so a peer may offer the rest elsewhere.
            raise Refused("this node is exiting; open the stream again")

    async def _take_requests(self) -> None:
        while (payload := await self._read()) is not None:
            self._pending += 1
            self._pending_bytes += len(payload)
            # Tasks start in order, and each takes its turns before it first waits.
            self._tasks.create_task(self._serve(replace(self._opening, payload=payload)))
            del payload
            await self._changed.until(
                lambda: self._pending < _REQUESTS_AHEAD and self._pending_bytes < _BYTES_AHEAD
            )
        self._half_closed = True
        self._changed.fire()

    async def _serve(self, call: Call) -> None:
        size_bytes = len(call.payload)
        try:
            with self._tokens:
                await (self._serve_peer(call) if call.hop else self._serve_client(call))
        finally:
            # Callbacks and tracebacks leave cycles, and the collector is blind to their size.
            call.payload = b""
            self._pending -= 1
            self._pending_bytes -= size_bytes
            self._changed.fire()

    async def _serve_peer(self, call: Call) -> None:
        request_id, model = "", ""
        try:
            request_id = requests.head(call.payload).id
            model = self._router.model_of(call)
            with self._router.bounds.holding(model, len(call.payload)), self._turn(model) as turn:
                await turn.come()
                holder = Holder(self._router.node_id, "", call.hop)
                await self._exchange(request_id, turn.go, self._send, call, model, holder)
        except StreamEnded:
            raise
        except CallError as error:
            if isinstance(error, Refused):
                self._router.with_holders(error, model)
            await self._send(_error_reply(request_id, error, for_peer=True))

    async def _serve_client(self, call: Call) -> None:
        request_id = ""
        replies: list[Any] = []
        try:
            head = requests.head(call.payload)
            request_id, model = head.id, self._router.model_of(call)
            self._router.route(model)
        except CallError as error:
            with self._turn("replies") as in_order:
                await in_order.come()
                await self._send(_error_reply(request_id, error))
            return

        # Without that last, empty reply there is no telling when a decoupled model is done.
        wants_empty_final = head.parameters[_EMPTY_FINAL].bool_param
        call.payload += b"" if wants_empty_final else _ASK_FOR_EMPTY_FINAL

        async def sink(reply: Any) -> None:
            attempt.answered = True
            response = reply.infer_response
            final = _is_final(response)
            if final and not self._router.routes.decoupled(model):
                async with self._writing:  # While the reader is behind, so is the lane.
                    replies.append(reply)
                unsent.callback(self._router.bounds.charge(model, reply.ByteSize()))
            elif not final or wants_empty_final or response.outputs or reply.error_message:
                await self._send(reply)

        step = requests.step_of(call)
        # A request waits until the one before it is sent. A step waits for its answer, unless the
        # model is decoupled, and so may not answer before the sequence ends.
        queue = (model, step.sequence) if step else (model,)
        decoupled = self._router.routes.decoupled(model)
        with ExitStack() as unsent, self._turn(None if decoupled else "replies") as in_order:
            unsent.callback(replies.clear)
            with self._turn(queue) as turn:
                sent = (lambda: None) if step and not decoupled else turn.go
                send = partial(self._exchange, request_id, sent, sink)
                attempt = Attempt(call, model, send, prefers=partial(self._has_work_at, model))
                try:
                    with (
                        TALLY.counting(call),
                        self._router.bounds.holding(model, len(call.payload)),
                    ):
                        await turn.come()
                        await self._router.deliver(attempt)
                except StreamEnded:
                    await in_order.come()
                    raise
                except CallError as error:
                    replies.append(_error_reply(request_id, error))
            await in_order.come()
            while replies:
                await self._send(replies.pop(0))

    async def _exchange(
        self,
        request_id: str,
        sent: Callable[[], None],
        sink: Sink,
        call: Call,
        model: str,
        holder: Holder,
    ) -> bytes:
        if holder.node != self._router.node_id:
            await self._lane(model, holder).exchange(call, b"", request_id, sent, sink)
            return b""
        async with self._router.host.admit(call, model, holder.revision) as local:
            name = wire.name_field(local.name)
            try:
                renaming = partial(_as_the_clients, local, sink)
                await self._lane(model, holder).exchange(call, name, request_id, sent, renaming)
            except StreamEnded as error:
                raise StreamEnded(
                    error.code, for_client(error.details, model, holder.revision)
                ) from None
            except CallError as error:
                raise host.judge(error, local) from None
        return b""

    def _lane(self, model: str, holder: Holder) -> Lane:
        key = model, holder.node, holder.revision
        lane = self._lanes.get(key)
        if lane is None or lane.closed:
            self._lanes = {k: other for k, other in self._lanes.items() if not other.closed}
            link, metadata = self._router.host.triton, self._opening.metadata
            if holder.node != self._router.node_id:
                link = self._router.peers.link(holder.address)
                metadata = (*metadata, *self._router.peers.metadata(holder.revision))
            lane = self._lanes[key] = Lane(link, metadata, self._opening.timeout_s())
            lane.start(self._tasks)
        return lane

    def _has_work_at(self, model: str, holder: Holder) -> bool:
        """Staying with one copy while it has work keeps a model's requests in order."""
        lane = self._lanes.get((model, holder.node, holder.revision))
        return lane is not None and lane.busy

    @contextmanager
    def _turn(self, queue: Hashable) -> Iterator[_Turn]:
        """The last place in a queue. `None` is no queue."""
        turn = _Turn(self._last_turn.get(queue))
        if queue is not None:
            self._last_turn[queue] = turn
            turn.passed.add_done_callback(lambda _: self._leave(queue, turn))
        try:
            yield turn
        finally:
            turn.go()

    def _leave(self, queue: Hashable, turn: _Turn) -> None:
        if self._last_turn.get(queue) is turn:
            del self._last_turn[queue]

    async def _send(self, reply: Any) -> None:
        try:
            async with self._writing:
                await self._write(reply.SerializeToString())
        finally:
            del reply  # A traceback may keep this frame until a collection.


async def _as_the_clients(local: LocalCopy, sink: Sink, reply: Any) -> None:
    if reply.infer_response.model_name:
        reply.infer_response.model_name = local.copy.model
    if reply.error_message:
        error = CallError(StatusCode.UNKNOWN, reply.error_message)
        reply.error_message = host.judge(error, local).details
    await sink(reply)


def _is_final(response: Any) -> bool:
    return FINAL not in response.parameters or bool(response.parameters[FINAL].bool_param)


def _error_reply(request_id: str, error: CallError, for_peer: bool = False) -> Any:
    reply = pb.ModelStreamInferResponse(error_message=error.details)
    reply.infer_response.id = request_id
    for key, value in error.trailers() if for_peer else ():
        reply.infer_response.parameters[key].string_param = value
    return reply
