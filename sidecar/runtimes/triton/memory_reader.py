"""Reads what Triton's processes and GPUs use, for `mesh.node.memory_watch`."""

import asyncio
import time
from pathlib import Path

from mesh.node.memory_watch import Sample
from sidecar.base.address import Address
from sidecar.runtimes import gauges
from sidecar.runtimes.errors import ServerError
from sidecar.runtimes.triton import installed
from sidecar.runtimes.triton.processes import Processes

_SEARCH_EVERY_S = 60.0


class MemoryReader:
    def __init__(self, model_dir: Path, metrics: Address) -> None:
        self._model_dir, self._metrics = model_dir, metrics
        self.forget()

    def forget(self) -> None:
        self._processes: Processes | None = None  # None if they cannot be seen.
        self._search_at = 0.0

    @property
    def config_name(self) -> str:
        """Triton's `--model-config-name`, if its process can be seen."""
        return self._processes.config_name if self._processes else ""

    @property
    def output(self) -> Path | None:
        return self._processes.output if self._processes else None

    async def formats(self) -> tuple[str, ...]:
        return await asyncio.to_thread(installed.formats, self._processes, self._model_dir)

    async def orchestrator(self) -> str | None:
        return await asyncio.to_thread(installed.orchestrator, self._processes, self._model_dir)

    async def limit_bytes(self) -> int:
        """The host memory that Triton's models may take. Raises `ServerError`."""
        processes = await asyncio.to_thread(Processes.find, self._model_dir)
        if not (host_bytes := processes and processes.memory_for_models()):
            raise ServerError(
                "its memory limit cannot be read from here, as when it runs in another "
                "container. Set --memory to what its models may take, about 85% of that limit."
            )
        return host_bytes

    async def sample(self, with_gpus: bool) -> Sample:
        found, trouble = None, ""
        try:
            found = await gauges.read(self._metrics) if with_gpus else None
        except gauges.MetricsAway as error:
            trouble = str(error)
        return Sample(*await asyncio.to_thread(self._sizes), found, trouble)

    def _sizes(self) -> tuple[int, dict[str, list[int]]]:
        if self._processes is None and time.monotonic() >= self._search_at:
            self._search_at = time.monotonic() + _SEARCH_EVERY_S
            self._processes = Processes.find(self._model_dir)
        processes = self._processes
        sizes = processes.sizes() if processes else None
        if processes and not sizes:  # Triton has been restarted, and no probe has seen it.
            self.forget()
        return sizes or (0, {})
