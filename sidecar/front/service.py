"""Triton's inference service, with a fleet-wide meaning for each of its calls."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh.traffic.routing import Rank
from sidecar.admin.repository_api import RepositoryApi
from sidecar.base.concurrency import InFlight
from sidecar.calls import requests
from sidecar.calls.call import Call, CallError, Full
from sidecar.calls.rights import Rights
from sidecar.front import statistics
from sidecar.front.counting import TALLY
from sidecar.front.router import Attempt, Router
from sidecar.front.streams import Session
from sidecar.node.watchdog import Watchdog
from sidecar.records.view import View

Method = Callable[[Call], Awaitable[bytes]]

_EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
)
_OPEN_TO_ALL = ("ServerLive", "ServerReady")
_ONE_HOST = "shared memory belongs to one host, and a request may be served by any. Send tensors."
_ONE_SERVER = "this setting belongs to one Triton. Give it to each on its command line."


class Service:
    def __init__(
        self,
        router: Router,
        view: View,
        watchdog: Watchdog,
        repository: RepositoryApi,
        rights: Rights,
        max_streams: int,
    ) -> None:
        self._rights, self._max_streams = rights, max_streams
        self.tokens = InFlight()
        self._router, self._view, self._watchdog = router, view, watchdog
        self._sessions: set[Session] = set()
        self._closed = False
        self._methods: dict[str, Method] = {
            "ModelInfer": router.call,
            "ModelMetadata": router.call,
            "ModelConfig": router.call,
            "ModelReady": self._model_ready,
            "ModelStatistics": self._model_statistics,
            "ServerLive": self._server_live,
            "ServerReady": self._server_ready,
            "ServerMetadata": self._server_metadata,
            "RepositoryIndex": repository.index,
            "RepositoryModelLoad": repository.load,
            "RepositoryModelUnload": repository.unload,
            "TraceSetting": _refused(_ONE_SERVER),
            "LogSettings": _refused(_ONE_SERVER),
        }
        for kind in ("System", "Cuda"):
            self._methods[f"{kind}SharedMemoryRegister"] = _refused(_ONE_HOST)
            self._methods[f"{kind}SharedMemoryStatus"] = _nothing
            self._methods[f"{kind}SharedMemoryUnregister"] = _nothing

    async def call(self, call: Call) -> bytes:
        method = self._methods.get(call.method) or _refused("triton-mesh does not know this call")
        started = time.monotonic()
        self.tokens.take()
        try:
            if self._rights.inference_token and call.method not in _OPEN_TO_ALL:
                self._rights.require_inference(call.authorization)
            reply = await method(call)
        except BaseException as error:
            TALLY.count(call, time.monotonic() - started, error)
            raise
        finally:
            self.tokens.give_back()
        TALLY.count(call, time.monotonic() - started)
        return reply

    def screen(self, call: Call, size_bytes: int) -> None:
        """Refuse a request that has only begun to arrive, if it is sure to be refused."""
        self._rights.require_inference(call.authorization)
        self._router.check_size(size_bytes)

    async def stream(
        self,
        opening: Call,
        read: Callable[[], Awaitable[bytes | None]],
        write: Callable[[bytes], Awaitable[None]],
    ) -> None:
        self._rights.require_inference(opening.authorization)
        if len(self._sessions) >= self._max_streams:
            details = f"this node has {self._max_streams} streams open (--max-streams)"
            raise Full(details, StatusCode.RESOURCE_EXHAUSTED)
        session = Session(self._router, self.tokens, opening, read, write)
        self._sessions.add(session)
        if self._closed:
            session.end()
        try:
            await session.run()
        finally:
            self._sessions.discard(session)

    def close(self) -> None:
        """End the open streams, each after its pending replies."""
        self._closed = True
        for session in self._sessions:
            session.end()

    async def _model_ready(self, call: Call) -> bytes:
        if call.hop:
            return await self._router.call(call)
        model = self._router.model_of(call)
        route = self._router.routes.get(model)
        if route is None:
            return b""
        # Only a copy knows its versions, and only trying shows whether a lapsed node still serves.
        certain = any(holder.rank < Rank.LAPSED for holder in route.holders)
        if not certain or requests.parse(pb.ModelReadyRequest, call.payload).version:
            with suppress(CallError):
                attempt = Attempt(call, model, self._router.send)
                if (reply := await self._router.offer(attempt, route)) is not None:
                    return reply
            route = replace(route, holders=())
        return bytes(pb.ModelReadyResponse(ready=route.ready).SerializeToString())

    async def _model_statistics(self, call: Call) -> bytes:
        if call.hop:
            return await self._router.call(call)
        fleet = self._view.fleet
        loaded = (model for node in fleet.nodes for model, _ in fleet.ledger(node).copies)
        return await statistics.gather(self._router, call, dict.fromkeys(loaded))

    async def _server_live(self, _: Call) -> bytes:
        return bytes(pb.ServerLiveResponse(live=True).SerializeToString())

    async def _server_ready(self, _: Call) -> bytes:
        return bytes(pb.ServerReadyResponse(ready=self._view.synced).SerializeToString())

    async def _server_metadata(self, _: Call) -> bytes:
        version = self._watchdog.triton_version
        reply = pb.ServerMetadataResponse(name="triton", version=version, extensions=_EXTENSIONS)
        return bytes(reply.SerializeToString())


def _refused(why: str) -> Method:
    async def refuse(call: Call) -> bytes:
        raise CallError(StatusCode.UNIMPLEMENTED, f"{call.method} is refused: {why}")

    return refuse


async def _nothing(_: Call) -> bytes:
    """No region is ever registered, so there is none to list or to unregister."""
    return b""
