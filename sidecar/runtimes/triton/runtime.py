"""Triton as a node's runtime."""

from collections.abc import Iterable
from pathlib import Path

from mesh.node.local_copy import LocalCopy
from mesh.state import Node, Part
from mesh.traffic import diagnosis
from mesh.traffic.diagnosis import Suspicion
from sidecar.base.address import Address
from sidecar.protocols.grpc.endpoint import Flusher
from sidecar.protocols.grpc.link import Link
from sidecar.runtimes.errors import Misconfigured, ServerAway
from sidecar.runtimes.interface import Loaded, Server
from sidecar.runtimes.repository import Repository
from sidecar.runtimes.triton import installed, interpreter, output, setup
from sidecar.runtimes.triton.checks import TritonChecks
from sidecar.runtimes.triton.control import Triton
from sidecar.runtimes.triton.loader import Loader
from sidecar.runtimes.triton.memory_reader import MemoryReader
from sidecar.runtimes.triton.staging import TritonStaging
from sidecar.storage.packages.index import Interpreter

_CONNECT_S = 5.0


class TritonRuntime:
    name = "Triton"
    is_wedged = False  # A hung Triton fails its own liveness probe.

    def __init__(self, address: Address, metrics: Address, model_dir: Path) -> None:
        self.address, self.metrics, self._triton = address, metrics, Triton(address)
        self.repository = Repository(model_dir, TritonStaging)
        self.loader = Loader(self._triton, self.repository)
        self.memory = MemoryReader(model_dir, metrics)

    @property
    def config_name(self) -> str:
        return self.memory.config_name

    def link(self, flusher: Flusher, max_message_bytes: int) -> Link:
        return Link(flusher, str(self.address), max_message_bytes, peer=False)

    async def connect(self) -> Server:
        await self._triton.probe(_CONNECT_S)
        await setup.verify(self._triton, self.repository)
        return Server((await self._triton.server_metadata()).version)

    async def probe(self, timeout_s: float) -> None:
        await self._triton.probe(timeout_s)

    async def disturbed(self) -> None:
        await self._triton.connection_changed()

    async def close(self) -> None:
        await self._triton.close()

    async def formats(self) -> tuple[str, ...]:
        return await self.memory.formats()

    async def interpreter(self) -> Interpreter:
        return await interpreter.of(self._triton, self.repository)

    async def index(self) -> dict[str, Loaded | None]:
        return await self._triton.index()

    def checks(self, local: LocalCopy) -> TritonChecks:
        return TritonChecks(self._triton, local)

    def suspicion(self, text: str, may_be_refusal: bool, parts: Iterable[Part]) -> Suspicion | None:
        return diagnosis.suspicion_of(text, may_be_refusal, parts)

    def of_models(self, line: str, only: str) -> str:
        return output.of_models(line, only)

    async def examine(self) -> str:
        try:
            await setup.verify(self._triton, self.repository)
        except ServerAway as error:
            raise Misconfigured(str(error), "Start it, or set --triton to its gRPC port.") from None
        return f"in explicit mode, and serves {self.repository.root}"

    async def examine_formats(self, node: Node) -> str:
        if not node.formats:
            return (
                "unknown, so each model is tried here once; have Triton's container run "
                f"`ls /opt/tritonserver/backends > {installed.LIST_FILE}` in the model folder"
            )
        finding, variable = f"serves {', '.join(node.formats)}", installed.ORCHESTRATOR
        if "tensorrtllm" in node.formats and len(node.capacity.gpu_bytes) > 1:
            value = await self.memory.orchestrator()
            if value is None:
                return f"{finding}; check that Triton has {variable}=1, which is hidden from here"
            if value != "1":
                remedy = f"Start Triton with {variable}=1 in its environment."
                raise Misconfigured("TensorRT-LLM cannot load an engine on several GPUs", remedy)
        return finding
