"""A client for the control calls of the inference service that all model servers have."""

from typing import Any

import grpc
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

from sidecar.base import channels
from sidecar.base.address import Address
from sidecar.runtimes.errors import ServerAway, ServerError

TIMEOUT_S = 10.0


class Control:
    def __init__(self, name: str, address: Address) -> None:
        self.called = f"{name} at {address}"
        self._channel = channels.connect(str(address))
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    async def close(self) -> None:
        await self._channel.close()

    async def connection_changed(self) -> None:
        await self._channel.wait_for_state_change(self._channel.get_state())

    async def server_metadata(self) -> Any:
        return await self.call("ServerMetadata", pb.ServerMetadataRequest())

    async def load(self, name: str) -> None:
        """Loads a model. Cancelling this does not stop the load."""
        await self.call("RepositoryModelLoad", pb.RepositoryModelLoadRequest(model_name=name), None)

    async def ask_to_unload(self, name: str) -> None:
        await self.call("RepositoryModelUnload", pb.RepositoryModelUnloadRequest(model_name=name))

    async def ready(self, name: str) -> bool:
        return bool((await self.call("ModelReady", pb.ModelReadyRequest(name=name))).ready)

    async def call(self, method: str, request: Any, timeout_s: float | None = TIMEOUT_S) -> Any:
        try:
            return await getattr(self._stub, method)(request, timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            timed_out = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            if timed_out or channels.broke(error):
                cause = "no answer" if timed_out else channels.brief(error)
                raise ServerAway(f"{self.called}: {cause}", timed_out) from None
            raise ServerError(error.details()) from None
