"""ModelStreamInfer: carries out what `mesh.traffic.stream` decides.

Each request is routed on its own, so a stream outlives the copies behind it. No reply is read from
a copy while one is waiting to be written, so a slow reader slows the stream.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh.traffic.request import Request
from mesh.traffic.routing import Holder
from mesh.traffic.stream import Effect, Settle, Start, StreamOrder, Write
from sidecar.base.concurrency import Pulse
from sidecar.calls import compression, requests
from sidecar.calls.call import Call
from sidecar.calls.envelope import LAST
from sidecar.calls.errors import CallError, Lost, Refused
from sidecar.front import host
from sidecar.front.entry import EXITING, Admission, Entry
from sidecar.front.lanes import Lanes, Sink, StreamEnded, is_final
from sidecar.front.limits import Claim
from sidecar.front.router import Router
from sidecar.triton.names import for_client

_EMPTY_FINAL = "triton_enable_empty_final_response"
_ASK_FOR_EMPTY_FINAL = pb.ModelInferRequest(
    parameters={_EMPTY_FINAL: pb.InferParameter(bool_param=True)}
).SerializeToString()


@dataclass(slots=True)
class _Pending:
    number: int
    admission: Admission
    id: str = ""
    model: str = ""
    decoupled: bool = False
    hides_empty_final: bool = False  # The mesh asked for it, and the caller did not.
    claim: Claim | None = None
    request: Request | None = None  # While it is being routed.
    ends_stream: StreamEnded | None = None


class Session:
    """One client's stream, or a peer's lane to a copy on this node."""

    def __init__(
        self,
        entry: Entry,
        router: Router,
        opening: Call,
        read: Callable[[], Awaitable[bytes | None]],
        write: Callable[[bytes], Awaitable[None]],
    ) -> None:
        self._entry, self._router, self._opening = entry, router, opening
        self._read, self._write = read, write
        self._tasks = asyncio.TaskGroup()
        self._lanes = Lanes(opening, router.host.triton, router.peers, self._tasks)
        self._order = StreamOrder()
        self._pending: dict[int, _Pending] = {}
        self._outbox: deque[Write | Settle] = deque()
        self._writing = asyncio.Lock()
        self._changed = Pulse()
        self._half_closed = self._exiting = False
        self._ended: CallError | None = None

    async def run(self) -> None:
        try:
            with self._entry.stream(self._opening, self):
                async with self._tasks:
                    await self._converse()
        except* CallError as errors:
            raise errors.exceptions[0] from None
        finally:
            self._outbox.clear()
            while self._pending:
                _forget(self._pending.popitem()[1], asyncio.CancelledError())
        if not self._half_closed:
            # All that was read has been answered, so a peer may offer the rest elsewhere.
            raise Refused(EXITING)

    def end(self) -> None:
        self._exiting = True
        self._changed.fire()

    def cut(self, node: str) -> None:
        models = ", ".join(sorted({pending.model for pending in self._pending.values()}))
        self._ended = Lost(
            f"{node} has exited with requests for {models} still running (--drain-timeout)"
        )
        self._changed.fire()

    async def _converse(self) -> None:
        reader = self._tasks.create_task(self._take_requests())
        await self._changed.until(lambda: self._half_closed or self._exiting or self._ended)
        reader.cancel()
        await self._changed.until(lambda: self._order.idle or self._ended)
        if self._ended:
            raise self._ended
        self._lanes.close()

    async def _take_requests(self) -> None:
        for number in itertools.count():
            if (message := await self._read()) is None:
                break
            pending = _Pending(number, self._entry.admit(replace(self._opening)))
            self._pending[number] = pending
            try:
                if compression.is_compressed(message):
                    message = await pending.admission.inflate(message)
                self._carry_out(self._accept(pending, message))
            except CallError as error:
                pending.admission.count(error)
                reply = self._error_reply(pending, error)
                self._carry_out(self._order.rejected(number, reply, pending.decoupled))
                self._tasks.create_task(self._flush())  # It must outlive this task at an exit.
            del message
            await self._changed.until(lambda: self._order.wants_more)
        self._half_closed = True
        self._changed.fire()

    def _accept(self, pending: _Pending, message: bytes) -> list[Effect]:
        router, call, step = self._router, pending.admission.call, None
        pending.decoupled = bool(call.hop)  # The entry node puts a peer's replies in order.
        head = requests.head(message)
        pending.id = head.id
        pending.admission.received(message)
        pending.model = model = router.model_of(call)
        bounds = router.limits.in_flight
        if not call.hop:
            route, step = router.route(model), requests.step_in(head)
            pending.decoupled = route.decoupled
            # Those queued behind one that waits for a load are waiting for it too.
            bounds = router.limits.waiting if route.cold else bounds
            if not head.parameters[_EMPTY_FINAL].bool_param:
                # Without that last, empty reply there is no telling when a decoupled model is done.
                call.payload += _ASK_FOR_EMPTY_FINAL
                pending.hides_empty_final = True
        pending.claim = Claim(bounds, model, len(message))
        return self._order.arrived(pending.number, len(message), model, step, pending.decoupled)

    def _carry_out(self, effects: list[Effect]) -> None:
        for effect in effects:
            if isinstance(effect, Start):
                self._tasks.create_task(self._serve(self._pending[effect.number]))
            else:
                self._outbox.append(effect)

    async def _flush(self) -> None:
        async with self._writing:
            while self._outbox and not self._ended:
                effect = self._outbox.popleft()
                if isinstance(effect, Write):
                    await self._write(effect.reply)
                    continue
                pending = self._pending.pop(effect.number)
                _forget(pending)
                self._order.settled(pending.number)
                self._ended = self._ended or pending.ends_stream
                self._changed.fire()

    async def _serve(self, pending: _Pending) -> None:
        router, admission, model = self._router, pending.admission, pending.model
        call, send = admission.call, partial(self._exchange, pending)
        try:
            if call.hop:
                router.check_version(call, model)
                await send(call, model, Holder(router.node_id, "", call.hop))
            else:
                # Staying with one copy while it has work keeps a model's requests in order.
                pending.request = router.request(call, model, partial(self._lanes.busy, model))
                await router.deliver(call, model, pending.request, send, pending.claim)
            admission.count()
        except StreamEnded as error:
            admission.count(error)
            pending.ends_stream = error
        except CallError as error:
            admission.count(error)
            self._carry_out(self._order.replied(pending.number, self._error_reply(pending, error)))
        finally:
            _release_request(pending)
        self._carry_out(self._order.finished(pending.number))
        await self._flush()

    async def _exchange(self, pending: _Pending, call: Call, model: str, holder: Holder) -> bytes:
        def sent() -> None:
            self._carry_out(self._order.sent(pending.number))

        sink: Sink = partial(self._take_reply, pending)
        if holder.node != self._router.node_id:
            lane = self._lanes.to(model, holder, local=False)
            await lane.exchange(call, b"", pending.id, sent, sink)
            return b""

        async def renamed(reply: Any, last: bool) -> None:
            if reply.infer_response.model_name:
                reply.infer_response.model_name = model
            if reply.error_message:
                await copy.report(reply.error_message, may_be_refusal=False)
                reply.error_message = for_client(reply.error_message, model, holder.revision)
            else:
                copy.replied()
            await sink(reply, last)

        copy = self._router.host.use(call, model, holder.revision)
        try:
            if copy.step:
                await self._router.host.take_turn(copy, call, model)
            lane, (name, _) = self._lanes.to(model, holder, local=True), copy.names
            await lane.exchange(call, name, pending.id, sent, renamed, not copy.decoupled)
        except StreamEnded as error:
            # Other requests of the stream end with it, and none may be offered again.
            await host.failed(
                CallError(StatusCode.INTERNAL, error.details), copy, model, holder.revision
            )
            raise StreamEnded(
                error.code, for_client(error.details, model, holder.revision)
            ) from None
        except BaseException as error:
            raise await host.failed(error, copy, model, holder.revision) from None
        copy.end()
        return b""

    async def _take_reply(self, pending: _Pending, reply: Any, last: bool) -> None:
        response = reply.infer_response
        if pending.request:
            pending.request.replied()
        if reply.error_message:  # A model's own error has no code in a stream.
            pending.admission.count(CallError(StatusCode.UNKNOWN, reply.error_message))
        elif last and pending.hides_empty_final and not response.outputs:
            route = self._router.routes.get(pending.model)  # It may have learnt more since.
            if pending.decoupled or (route and route.decoupled):
                return
        if last and self._opening.hop and not is_final(response):
            response.parameters[LAST].bool_param = True
        data = reply.SerializeToString()
        if effects := self._order.replied(pending.number, data):
            self._carry_out(effects)
        else:  # It waits for the replies ahead of it.
            pending.admission.hold_reply(len(data))
        del reply, response, data, effects  # A traceback may keep this frame until a collection.
        await self._flush()

    def _error_reply(self, pending: _Pending, error: CallError) -> bytes:
        reply = pb.ModelStreamInferResponse(error_message=error.details)
        reply.infer_response.id = pending.id
        if self._opening.hop:
            if isinstance(error, Refused):
                self._router.with_holders(error, pending.model)
            for key, value in error.trailers():
                reply.infer_response.parameters[key].string_param = value
        return bytes(reply.SerializeToString())


def _release_request(pending: _Pending) -> None:
    # Callbacks and tracebacks leave cycles, and the collector is blind to their size.
    pending.admission.call.payload, pending.request = b"", None
    if pending.claim:
        pending.claim.release()


def _forget(pending: _Pending, error: BaseException | None = None) -> None:
    _release_request(pending)
    pending.admission.close(error)
