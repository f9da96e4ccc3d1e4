"""Watches the local server, so that the node claims only what the server really has."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress

from mesh.node.memory_watch import Sample
from mesh.state import Role
from sidecar.base.log import ThrottledLog, log
from sidecar.node.copy_worker import CopyWorker
from sidecar.node.runner import NodeRunner
from sidecar.runtimes.errors import ServerAway, ServerError
from sidecar.runtimes.interface import Loaded

_CONNECT_EVERY_S = 0.25
_PROBE_EVERY_S = 1.0  # For a hang. A death is seen at once, by its connection.
_AUDIT_EVERY_S = 2.0
_COPIES_AUDITED_A_SECOND = 10
_FORMATS_EVERY_S = 2.0
_HUNG_AFTER_S = 5.0


class Watchdog:
    def __init__(
        self, node: NodeRunner, sever: Callable[[], Awaitable[None]], connected: Callable[[], None]
    ) -> None:
        self._node, self._machine, self._runtime = node, node.machine, node.runtime
        self._sever, self._connected = sever, connected
        self.trouble = ThrottledLog(node.runtime.name)
        self.server_version = ""

    async def run(self) -> None:
        while True:
            try:
                await self._connect()
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._probe())
                    tasks.create_task(self._probe_when_disturbed())
                    tasks.create_task(self._audit())
                    tasks.create_task(self._follow_formats())
            except* (ServerError, OSError) as errors:
                await self._lost(str(errors.exceptions[0]))
            await asyncio.sleep(_CONNECT_EVERY_S)

    async def _connect(self) -> None:
        node, machine, runtime = self._node, self._machine, self._runtime
        self.server_version, processes = await runtime.connect()
        limit_bytes = machine.context.settings.memory_bytes or await runtime.memory.limit_bytes()
        sample = await runtime.memory.sample(with_gpus=not machine.memory.gpus.ruled_out)
        answered_at = time.monotonic()
        if why_wait := machine.triton_answers(sample, limit_bytes, answered_at):
            raise ServerError(why_wait)
        await node.changed.until(lambda: machine.may_adopt(time.monotonic() - answered_at))
        self._connected()
        machine.context.describe(formats=await runtime.formats(), processes=processes)
        await self._adopt(await runtime.index(), sample)
        self.trouble.clear()
        log.info(
            f"{runtime.name} is up",
            version=self.server_version,
            gpus=len(machine.memory.whole.gpu_bytes),
        )

    async def _adopt(self, index: Mapping[str, Loaded | None], sample: Sample) -> None:
        node, repository, workers = self._node, self._node.tools.repository, []
        with ExitStack() as on_error:
            for slot, staged in repository.staged.items():
                states = {
                    part: index.get(staged.names[part.name]) for part in staged.revision.parts
                }
                if not any(state for part, state in states.items() if part.role is not Role.HELPER):
                    continue
                all_ready = all(state is Loaded.READY for state in states.values())
                local = self._machine.found(
                    slot[0],
                    staged.revision,
                    staged.gpus,
                    whole=all_ready and not repository.cache.is_suspect(slot),
                    loading=Loaded.LOADING in states.values(),
                    has_files=repository.cache.manifest(slot) is not None,
                )
                hold = repository.sharing.hold(slot[0], staged.revision, staged.gpus)
                hold.restore(staged.names)
                on_error.callback(hold.end)
                workers.append(CopyWorker(local, hold, self._machine, node.tools, node.wake))
            found = {w.local: await w.corrected() if w.local.is_ready else () for w in workers}
            on_error.pop_all()
        for worker in workers:
            node.take_on(worker)
            if worker.local.is_ready:
                node.spawn(worker.checks.disregard_history())
        self._machine.triton_is_up(found, sample)
        node.wake()

    async def _probe(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_EVERY_S)
            await self._probe_once()

    async def _probe_when_disturbed(self) -> None:
        """Probe at once, as the server may be back before the next regular probe."""
        while True:
            await self._runtime.disturbed()
            await self._probe_once()

    async def _probe_once(self) -> None:
        asked_at = time.monotonic()
        try:
            await self._runtime.probe(_HUNG_AFTER_S)
        except ServerAway as error:
            # If the deadline passed long ago, it was this process that stood still.
            if not (error.timed_out and time.monotonic() - asked_at > _HUNG_AFTER_S + 1):
                raise

    async def _audit(self) -> None:
        """Catches a restart that no probe saw, and models unloaded behind the mesh's back."""
        copies = self._machine.copies
        while True:
            await asyncio.sleep(max(_AUDIT_EVERY_S, len(copies) / _COPIES_AUDITED_A_SECOND))
            if ready := [local for local in copies.values() if local.is_ready]:
                with suppress(ServerError):  # Control calls can stall while inference goes on.
                    index = await self._runtime.index()
                    self._machine.audited(ready, {name for name, state in index.items() if state})
                    self._node.wake()

    async def _follow_formats(self) -> None:
        """Triton finds a backend that is installed while it runs, so the node must too."""
        while True:
            await asyncio.sleep(_FORMATS_EVERY_S)
            if formats := await self._runtime.formats():
                self._machine.context.describe(formats=formats)
                self._node.wake()

    async def _lost(self, cause: str) -> None:
        was_up = self._machine.context.node.triton_up
        self.trouble.report(cause)
        self._machine.triton_lost(cause, time.monotonic())
        self._runtime.memory.forget()
        self._node.wake()
        if was_up:
            await self._sever()  # Requests inside a hung server may yet be answered elsewhere.
