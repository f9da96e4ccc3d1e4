"""MLServer as a node's runtime.

Every model is in every worker, so the death of one worker counts as the death of the server. The
node then waits for MLServer to replace that worker, and unloads what the others still have.
"""

import asyncio
import time
from collections.abc import Iterable
from pathlib import Path

from packaging.utils import canonicalize_name

from mesh import humanize
from mesh.node.local_copy import LocalCopy
from mesh.packages import Python
from mesh.state import Node, Part
from mesh.traffic.diagnosis import Suspicion
from sidecar.base.address import Address
from sidecar.protocols.grpc.endpoint import Flusher
from sidecar.runtimes.control import Control
from sidecar.runtimes.errors import Misconfigured, ServerAway, ServerError
from sidecar.runtimes.interface import Loaded, Server
from sidecar.runtimes.mlserver import failures, folder, output
from sidecar.runtimes.mlserver.checks import MLServerChecks
from sidecar.runtimes.mlserver.link import MLServerLink
from sidecar.runtimes.mlserver.loader import Loader
from sidecar.runtimes.mlserver.processes import Processes
from sidecar.runtimes.mlserver.workers import Facts, Workers
from sidecar.runtimes.repository import Repository
from sidecar.storage.packages.index import Interpreter

_REPLACED_WITHIN_S = 90.0
_USUAL_MESSAGE_BYTES = 4 * 2**20


class MLServerRuntime:
    name = "MLServer"
    config_name = ""

    def __init__(self, address: Address, model_dir: Path) -> None:
        self.address, self._control = address, Control(self.name, address)
        self.repository = Repository(model_dir, folder.MLServerStaging, folder.MODELS)
        self._workers = Workers(self._control, self.repository)
        self.loader = Loader(self._control, self._workers, self.repository)
        self.memory = Processes(self._workers)

    @property
    def metrics(self) -> Address | None:
        facts = self._workers.facts
        return (
            self.address._replace(port=facts.metrics_port) if facts and facts.metrics_port else None
        )

    @property
    def is_wedged(self) -> bool:
        return time.monotonic() > self._workers.short_since + _REPLACED_WITHIN_S

    def link(self, flusher: Flusher, max_message_bytes: int) -> MLServerLink:
        return MLServerLink(
            flusher, self.address, max_message_bytes, self._workers, self.repository
        )

    async def connect(self) -> Server:
        folder.hide_leftovers(self.repository.root)
        facts = await self._workers.meet()
        # The main process counts as an instance. Every request and reply passes through it.
        return Server(facts.version, facts.workers + 1)

    async def probe(self, timeout_s: float) -> None:
        await self._workers.ask_one("life", timeout_s)

    async def disturbed(self) -> None:
        if self._workers.pids:
            signs = self._control.connection_changed(), self._workers.lost.wait()
            tasks = [asyncio.ensure_future(sign) for sign in signs]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()

    async def close(self) -> None:
        await self._control.close()

    async def formats(self) -> tuple[str, ...]:
        errors = self._facts.import_errors
        return tuple(sorted(["model-settings", *(name for name in errors if not errors[name])]))

    async def interpreter(self) -> Interpreter:
        if "python" not in (answer := await self._workers.ask_one("python")):
            raise ServerError("MLServer still runs an earlier sidecar's launcher. Restart it.")
        shared = {str(canonicalize_name(name)): version for name, version in answer["packages"]}
        return Interpreter(Python(*answer["python"]), shared)

    async def index(self) -> dict[str, Loaded | None]:
        each = [answer["states"] for answer in await self._workers.ask_all("copies")]
        found: dict[str, Loaded | None] = {}
        for name in {name for states in each for name in states}:
            states = {states.get(name) for states in each}
            if states == {"READY"}:
                found[name] = Loaded.READY
            else:
                found[name] = Loaded.LOADING if "LOADING" in states else Loaded.UNLOADING
        return found

    def checks(self, local: LocalCopy) -> MLServerChecks:
        return MLServerChecks(self._control, self._workers, local)

    def suspicion(self, text: str, may_be_refusal: bool, parts: Iterable[Part]) -> Suspicion | None:
        return failures.suspicion_of(text)

    def of_models(self, line: str, only: str) -> str:
        return output.of_models(line, only)

    async def examine(self) -> str:
        try:
            await self._workers.ask_one("life")
        except ServerAway as error:
            remedy = "Start it on the sidecar's --model-dir, or set --mlserver to its gRPC port."
            raise Misconfigured(str(error), remedy) from None
        facts = self._facts
        finding = f"{facts.version} with {humanize.count(facts.workers, 'worker')}"
        if (limit_bytes := facts.max_message_bytes or _USUAL_MESSAGE_BYTES) > 0:
            limit = f"takes requests up to {humanize.size(limit_bytes)}"
            finding += f"; {limit} (MLSERVER_GRPC_MAX_MESSAGE_LENGTH)"
        return finding

    async def examine_formats(self, node: Node) -> str:
        facts = self._facts
        for name, error in facts.import_errors.items():
            if error and f"No module named 'mlserver_{name}'" not in error:
                remedy = f"Repair the package mlserver-{name} there, and restart MLServer."
                raise Misconfigured(f"MLServer cannot serve {name}: {error}", remedy)
        versions = {"Python": facts.python, **facts.packages}
        has = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
        return f"serves {', '.join(node.formats)}; has {has}"

    @property
    def _facts(self) -> Facts:
        if self._workers.facts is None:
            raise ServerAway(f"{self._control.called} has yet to answer")
        return self._workers.facts
