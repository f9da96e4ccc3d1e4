"""Triton's inference service, with a fleet-wide meaning for each call."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh.routing import Rank
from sidecar.front.calls import Call, CallError
from sidecar.front.router import Attempt, Router
from sidecar.node.watchdog import Watchdog
from sidecar.signals import Tokens
from sidecar.store.view import View

_EXTENSIONS = ("classification", "model_configuration", "parameters", "schedule_policy")


class Service:
    def __init__(self, router: Router, view: View, watchdog: Watchdog) -> None:
        self.tokens = Tokens()
        self._router, self._view, self._watchdog = router, view, watchdog
        self.methods: dict[str, Callable[[Call], Awaitable[bytes]]] = {
            "ModelInfer": router.call,
            "ModelMetadata": router.call,
            "ModelConfig": router.call,
            "ModelReady": self._model_ready,
            "ServerLive": self._server_live,
            "ServerReady": self._server_ready,
            "ServerMetadata": self._server_metadata,
        }

    async def call(self, call: Call) -> bytes:
        method = self.methods.get(call.method)
        if method is None:
            raise CallError(StatusCode.UNIMPLEMENTED, f"triton-mesh does not serve {call.method}")
        with self.tokens:
            return await method(call)

    async def _model_ready(self, call: Call) -> bytes:
        if call.hop:
            return await self._router.call(call)
        model = self._router.model_of(call)
        route = self._router.routes.get(model)
        if route is None:
            return b""
        # Only a copy knows its versions, and only trying shows whether a lapsed node still serves.
        certain = any(holder.rank < Rank.LAPSED for holder in route.holders)
        if not certain or pb.ModelReadyRequest.FromString(call.payload).version:
            with suppress(CallError):
                if (reply := await self._router.offer(Attempt(call, model), route)) is not None:
                    return reply
            route = replace(route, holders=())
        return bytes(pb.ModelReadyResponse(ready=route.ready).SerializeToString())

    async def _server_live(self, _: Call) -> bytes:
        return bytes(pb.ServerLiveResponse(live=True).SerializeToString())

    async def _server_ready(self, _: Call) -> bytes:
        return bytes(pb.ServerReadyResponse(ready=self._view.synced).SerializeToString())

    async def _server_metadata(self, _: Call) -> bytes:
        version = self._watchdog.triton_version
        reply = pb.ServerMetadataResponse(name="triton", version=version, extensions=_EXTENSIONS)
        return bytes(reply.SerializeToString())
