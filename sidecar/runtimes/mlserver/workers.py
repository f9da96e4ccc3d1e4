"""Puts questions to MLServer's workers, through the model `launcher.agent` that each one runs.

MLServer deals requests to its workers in turn, so a question for all is repeated until each has
answered. Once a worker has died, every question fails until `meet` has found a whole set again.
"""

import asyncio
import json
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from sidecar.base.concurrency import Pulse
from sidecar.runtimes.control import TIMEOUT_S, Control
from sidecar.runtimes.errors import Misconfigured, ServerAway, ServerError
from sidecar.runtimes.mlserver import folder
from sidecar.runtimes.repository import Repository

Answer = Mapping[str, Any]

_AGENT = "triton-mesh-agent"
_IMPORTS_S = 300.0


@dataclass(frozen=True, slots=True)
class Facts:
    version: str
    python: str
    packages: Mapping[str, str]  # Versions. That of an absent package is empty.
    import_errors: Mapping[str, str]  # By format. That of a format which works is empty.
    workers: int  # With 0, models run in the main process.
    main_pid: int
    pid_namespace: int
    own_bytes: int  # What its processes take with their libraries, and without any model.
    http_port: int
    metrics_port: int  # 0 if it has none.
    max_message_bytes: int | None


class Workers:
    def __init__(self, control: Control, repository: Repository) -> None:
        self._control, self._repository = control, repository
        self.facts: Facts | None = None  # Of the latest server.
        self.pids: list[int] = []  # Empty while no whole set is known.
        self.lost = Pulse()
        self.short_since = math.inf  # Since then, the main process answers and a worker does not.

    async def meet(self) -> Facts:
        """No other request may be sent meanwhile, or a worker could miss its turn."""
        self.pids = []
        since, self.short_since = self.short_since, math.inf
        await self._control.call("ServerLive", pb.ServerLiveRequest())
        if await self._has_agent():
            self.short_since = min(since, time.monotonic())
        else:
            await self._load_agent()
        told = (await self._ask("server"))["facts"]
        facts = Facts(*(told[field.name] for field in fields(Facts)))
        count = max(facts.workers, 1)
        pids = {(await self._ask("life"))["pid"] for _ in range(count)}
        if len(pids) < count:
            raise ServerAway(f"{self._control.called} has {len(pids)} of its {count} workers")
        self.facts, self.pids, self.short_since = facts, sorted(pids), math.inf
        return facts

    async def ask_one(self, about: str, timeout_s: float = TIMEOUT_S, **more: Any) -> Answer:
        pids = self.pids
        try:
            answer = await self._ask(about, timeout_s, **more) if pids else None
        except ServerAway as error:
            if not error.timed_out:
                self._lose(pids)
            raise
        if answer is None or answer["lost"] or answer["pid"] not in pids:
            self._lose(pids)
            raise ServerAway(f"{self._control.called} has lost a worker")
        return answer

    async def ask_all(self, about: str, **more: Any) -> list[Answer]:
        answers: dict[int, Answer] = {}
        pids = self.pids
        try:
            async with asyncio.timeout(TIMEOUT_S):
                while len(answers) < max(len(pids), 1):
                    asked = (self.ask_one(about, **more) for _ in pids or [0])
                    answers |= {answer["pid"]: answer for answer in await asyncio.gather(*asked)}
        except TimeoutError:
            raise ServerAway(f"{self._control.called}: no answer", timed_out=True) from None
        return list(answers.values())

    async def ask_about(self, name: str, wait_s: float = 0.0) -> list[Answer]:
        """Each worker first waits up to `wait_s` for the copy's load or unload to end."""
        return await self.ask_all("copy", name=name, wait_s=wait_s)

    def _lose(self, pids: list[int]) -> None:
        if pids and self.pids is pids:
            self.pids = []
            self.lost.fire()

    async def _ask(self, about: str, timeout_s: float = TIMEOUT_S, **more: Any) -> Answer:
        request = pb.ModelInferRequest(model_name=_AGENT)
        question = {"about": about, "workers": self.pids, **more}
        request.parameters["question"].string_param = json.dumps(question)
        try:
            reply = await self._control.call("ModelInfer", request, timeout_s)
        except ServerAway:
            raise
        except ServerError as error:  # Nothing else makes the agent fail.
            raise ServerAway(f"{self._control.called} has lost a worker: {error}") from None
        answer: Answer = json.loads(reply.parameters["answer"].string_param)
        return answer

    async def _has_agent(self) -> bool:
        try:
            return await self._control.ready(_AGENT)
        except ServerAway:
            raise
        except ServerError:  # That is how it says that it has no such model.
            return False

    async def _load_agent(self) -> None:
        root, scratch = self._repository.root, self._repository.scratch
        folder.install_launcher(root, scratch)
        extra = {"implementations": folder.IMPLEMENTATIONS}
        settings = {"implementation": f"{folder.LAUNCHER}.Agent", "parameters": {"extra": extra}}
        request = pb.RepositoryModelLoadRequest(model_name=_AGENT)
        try:
            with folder.in_sight(root, scratch, _AGENT, settings):
                await self._control.call("RepositoryModelLoad", request, _IMPORTS_S)
        except ServerAway:
            raise
        except ServerError as error:
            raise Misconfigured(
                f"{self._control.called} cannot load from {root} ({error}). It must be MLServer "
                "1.7, started as `mlserver start DIR` on the sidecar's --model-dir."
            ) from None
