"""A client for Triton's control calls: probe, list, load, unload and describe."""

import asyncio
from contextlib import suppress
from typing import Any

import grpc
from tritonclient.grpc import service_pb2 as pb

from sidecar.base.address import Address
from sidecar.runtimes.control import TIMEOUT_S, Control
from sidecar.runtimes.errors import ServerAway
from sidecar.runtimes.interface import Loaded

_SHORTEST_PAUSE_S = 0.03
_LONGEST_PAUSE_S = 0.5
_BROKEN_UNLOAD_S = 5.0


class Triton(Control):
    def __init__(self, address: Address) -> None:
        super().__init__("Triton", address)

    async def probe(self, timeout_s: float) -> None:
        # ServerReady would not do: under strict readiness it is false during every load.
        reply = await self.call("ServerLive", pb.ServerLiveRequest(), timeout_s)
        if not reply.live:
            raise ServerAway(f"{self.called} is not live")

    async def index(self) -> dict[str, Loaded | None]:
        """Returns the state of every model in the folder, or None for one that holds no memory."""
        reply = await self.call("RepositoryIndex", pb.RepositoryIndexRequest())
        states: dict[str, Loaded | None] = {}
        for entry in reply.models:
            state = Loaded(entry.state) if entry.state in Loaded.__members__ else None
            if states.get(entry.name) in (None, Loaded.READY):  # One entry for each version.
                states[entry.name] = state or states.get(entry.name)
        return states

    async def unload(self, name: str, broken: bool = False) -> None:
        """Returns once the memory is free, which is later than Triton's own call returns."""
        while state := (await self.index()).get(name):
            if state is Loaded.READY:
                await self.ask_to_unload(name)
            if await self.await_unloaded(name, broken):
                return
            await asyncio.sleep(_LONGEST_PAUSE_S)

    async def await_unloaded(self, name: str, broken: bool) -> bool:
        """Waits while a model unloads. Returns False if it is then loaded or loading."""
        waited_s = 0.0
        while (state := (await self.index()).get(name)) is Loaded.UNLOADING:
            if broken and waited_s >= _BROKEN_UNLOAD_S:
                return True  # A model whose process died can stay so, though it holds nothing.
            pause_s = min(_SHORTEST_PAUSE_S + waited_s / 10, _LONGEST_PAUSE_S)
            await asyncio.sleep(pause_s)
            waited_s += pause_s
        return state is None

    async def config(self, name: str) -> Any:
        return (await self.call("ModelConfig", pb.ModelConfigRequest(name=name))).config

    async def versions(self, name: str) -> tuple[int, ...]:
        """Returns the versions that are loaded."""
        reply = await self.call("ModelMetadata", pb.ModelMetadataRequest(name=name))
        return tuple(sorted(map(int, reply.versions)))

    async def statistics(self, name: str) -> Any:
        """Returns one entry for each loaded version."""
        return (
            await self.call("ModelStatistics", pb.ModelStatisticsRequest(name=name))
        ).model_stats

    async def check_engine(self, name: str) -> None:
        """Makes vLLM's backend check its engine, which it does only as a request arrives.

        This request names an adapter that does not exist, so it never reaches the engine.
        """
        request = pb.ModelInferRequest(model_name=name, raw_input_contents=[bytes(4)])
        request.inputs.add(name="text_input", datatype="BYTES", shape=[1])
        request.parameters["lora_name"].string_param = "triton-mesh health check"
        with suppress(grpc.aio.AioRpcError):
            async for _ in self._stub.ModelStreamInfer(iter([request]), timeout=TIMEOUT_S):
                pass
