"""A lane is one upstream ModelStreamInfer: from one client's stream to one copy."""

import asyncio
import itertools
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh.traffic.routing import Holder
from sidecar.calls import requests, wire
from sidecar.calls.call import Call
from sidecar.calls.envelope import HOLDERS, LAST, OUTCOME, Metadata
from sidecar.calls.errors import CallError, Lost, Refused, from_peer
from sidecar.front.links import GrpcStream, Link, Peers

FINAL = "triton_final_response"
_IDLE_S = 0.5  # An open stream would keep Triton, or a peer, from exiting.
_NO_ID = "<id_unknown>"  # What Triton's errors call a request that has none.

Sink = Callable[[Any, bool], Awaitable[None]]  # Takes a reply, and whether it is the last.


class StreamEnded(CallError):
    """Triton ended the stream with this status, as the header `triton_grpc_error` asks."""


@dataclass(slots=True)
class _Exchange:
    original_id: str
    sink: Sink
    one_reply: bool
    over: asyncio.Future[None] = field(default_factory=asyncio.Future)


class Lane:
    def __init__(self, link: Link, metadata: Metadata, timeout_s: float | None) -> None:
        self.closed = False
        self._link, self._metadata, self._timeout_s = link, metadata, timeout_s
        self._stream: asyncio.Future[GrpcStream] = asyncio.Future()
        self._exchanges: dict[str, _Exchange] = {}
        self._spare_ids = (f"triton-mesh-{number}" for number in itertools.count())
        self._writing = asyncio.Lock()
        self._idle: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._exchanges) and not self.closed

    def start(self, tasks: asyncio.TaskGroup) -> None:
        self._task = tasks.create_task(self._run())

    def close(self) -> None:
        self.closed = True
        if self._task:
            self._task.cancel()

    async def exchange(
        self,
        call: Call,
        suffix: bytes,
        given_id: str,
        sent: Callable[[], None],
        sink: Sink,
        one_reply: bool = False,
    ) -> None:
        """Send one request with `suffix` appended, and hand its replies to `sink`. Returns after
        the last of them, or raises the error that took its place. The lane reads no further while
        `sink` waits.

        `one_reply` is for a local model that is not decoupled. If such a model answers through its
        response sender, Triton does not mark the reply as final, and sends nothing after it.
        """
        # Replies are matched by id, so a request needs one that no other on the lane has.
        lane_id = given_id
        while not lane_id or lane_id in self._exchanges:
            lane_id = next(self._spare_ids)
        if lane_id != given_id:
            suffix += wire.field(requests.ID, lane_id.encode())
        exchange = self._exchanges[lane_id] = _Exchange(given_id, sink, one_reply)
        if self._idle:
            self._idle.cancel()
        try:
            async with self._writing:
                either: list[asyncio.Future[Any]] = [self._stream, exchange.over]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not exchange.over.done():
                    await self._stream.result().write(call.payload + suffix)
            sent()
            await exchange.over
        finally:
            del self._exchanges[lane_id]
            if not self._exchanges:
                self._idle = asyncio.get_running_loop().call_later(_IDLE_S, self.close)

    async def _run(self) -> None:
        error: CallError = Lost(f"{self._link.address} ended the stream")
        try:
            async with self._link.stream(self._metadata, self._timeout_s) as stream:
                self._stream.set_result(stream)
                while (data := await stream.read()) is not None:
                    await self._take(pb.ModelStreamInferResponse.FromString(data))
        except (Refused, Lost) as broken:
            error = broken
        except CallError as status:
            traceback.clear_frames(status.__traceback__)  # They hold a reply, in a cycle.
            error = StreamEnded(status.code, status.details)
        finally:
            self.closed, data = True, None
            for exchange in self._exchanges.values():
                with suppress(asyncio.InvalidStateError):
                    exchange.over.set_exception(error)

    async def _take(self, reply: Any) -> None:
        response = reply.infer_response
        lane_id = response.id
        exchange = self._exchanges.get(lane_id)
        if exchange is None and reply.error_message and not lane_id:
            # An error too early to have an id is about the oldest request.
            waiting = (item for item in self._exchanges.items() if not item[1].over.done())
            lane_id, exchange = next(waiting, ("", None))
        if exchange is None or exchange.over.done():
            return
        if lane_id != exchange.original_id:
            response.id = exchange.original_id
            shown = exchange.original_id or _NO_ID
            reply.error_message = reply.error_message.replace(lane_id, shown)

        parameters = response.parameters
        if FINAL not in parameters and reply.error_message:  # No model has seen the request.
            outcome = parameters[OUTCOME].string_param if self._link.peer else ""
            holders = parameters[HOLDERS].string_param
            error = from_peer(StatusCode.UNKNOWN, reply.error_message, outcome, holders)
            exchange.over.set_exception(error)
            return
        last = exchange.one_reply or is_final(response)
        if LAST in parameters:
            del parameters[LAST]
            last = last or self._link.peer
        await exchange.sink(reply, last)
        if last and not exchange.over.done():
            exchange.over.set_result(None)


def is_final(response: Any) -> bool:
    return FINAL not in response.parameters or bool(response.parameters[FINAL].bool_param)


class Lanes:
    """The lanes of one client's stream: one to each copy that it is using."""

    def __init__(self, opening: Call, triton: Link, peers: Peers, tasks: asyncio.TaskGroup) -> None:
        self._opening, self._triton, self._peers, self._tasks = opening, triton, peers, tasks
        self._lanes: dict[tuple[str, str, str], Lane] = {}

    def to(self, model: str, holder: Holder, local: bool) -> Lane:
        key = model, holder.node, holder.revision
        lane = self._lanes.get(key)
        if lane is None or lane.closed:
            self._lanes = {k: other for k, other in self._lanes.items() if not other.closed}
            link, metadata = self._triton, self._opening.metadata
            if not local:
                link = self._peers.link(holder.address)
                metadata = (*metadata, *self._peers.metadata(holder.revision))
            lane = self._lanes[key] = Lane(link, metadata, self._opening.timeout_s())
            lane.start(self._tasks)
        return lane

    def busy(self, model: str, holder: Holder) -> bool:
        lane = self._lanes.get((model, holder.node, holder.revision))
        return lane is not None and lane.busy

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()
