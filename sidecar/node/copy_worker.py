"""Does one copy's jobs in the server and on the disk, and tells the node machine of each."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mesh.node.local_copy import Job, LocalCopy
from mesh.node.machine import NodeMachine
from mesh.state import Fault, Part, Problem
from sidecar.base.log import log
from sidecar.node.copy_files import CopyFiles
from sidecar.node.fetcher import Fetcher
from sidecar.protocols.calls.wire import name_field
from sidecar.records.membership import Membership
from sidecar.runtimes.errors import LoadFailed, ServerAway, ServerError
from sidecar.runtimes.interface import Runtime
from sidecar.runtimes.repository import Repository
from sidecar.runtimes.sharing import Hold
from sidecar.storage import SourceError

_ANNOUNCE_S = 2.0


class Tools(NamedTuple):
    """What the jobs of all copies work with."""

    membership: Membership
    repository: Repository
    fetcher: Fetcher
    runtime: Runtime


class CopyWorker:
    def __init__(
        self,
        local: LocalCopy,
        hold: Hold,
        machine: NodeMachine,
        tools: Tools,
        wake: Callable[[], None],
    ) -> None:
        """`wake` has the machine act on an event that comes before its job's end."""
        self.local, self.hold, self._wake = local, hold, wake
        self.files = CopyFiles(hold, tools.repository, tools.fetcher)
        self._machine, self._events = machine, machine.lifecycle
        self._tools, self._loader = tools, tools.runtime.loader
        self._learn_names()

    async def do(self, job: Job) -> None:
        local, hold = self.local, self.hold
        match job:
            case Job.FETCH | Job.CHECK_FILES | Job.LOAD:
                work = {Job.FETCH: self._fetch, Job.LOAD: self._load}.get(job, self._check_files)
                try:
                    await work()
                except SourceError as error:
                    self._events.failed(local, error.problem)
                except Exception as error:  # A model's files must not be able to stop the node.
                    log.exception("cannot load a copy", model=local.copy.model)
                    self._events.failed(local, Problem(Fault.ERROR, repr(error)))
            case Job.ANNOUNCE:
                await self._tools.membership.flushed(_ANNOUNCE_S)
            case Job.AWAIT_LOAD:
                await self._loader.outlast_load(hold)
            case Job.RENEW:
                try:
                    await self._loader.renew(hold)
                    await self.checks.disregard_history()
                except (ServerError, OSError) as error:
                    self._events.renewal_failed(local, str(error))
            case Job.KEEP_FILES:
                await self.files.keep_whole(local.copy)
            case Job.UNLOAD:
                await self._unload()
            case Job.RELEASE_HELPERS:
                with suppress(ServerError):
                    await self._loader.release_helpers(hold)
                self._events.helpers_released(local)

    async def corrected(self) -> tuple[Part, ...]:
        """Also learns the policy of the copy's queue, on a node that has queues."""
        context = self._machine.context
        if context.node.has_owner_tokens:
            self.local.queue_policy = await self.checks.queue_policy()
        return await self._loader.corrected(context.sizing(self.local), self.hold)

    def _learn_names(self) -> None:
        local, names = self.local, self.hold.names
        self._events.staged(local, names)
        # As encoded fields: its name in the server, and the one that clients use.
        self.names = name_field(names[local.revision.parts[0].name]), name_field(local.copy.model)
        self.checks = self._tools.runtime.checks(local)

    async def _fetch(self) -> None:
        local = self.local

        def downloading() -> None:
            self._events.downloading(local)
            self._wake()  # Peers that need the same files wait for this news.

        manifest = await self.files.fetch(local.copy, downloading)
        self._events.has_files(local)
        self._wake()
        total_bytes = self._machine.memory.gpus.total_bytes
        sizing = self._machine.context.sizing(local)
        self.hold.fit = partial(sizing.engine_arguments, gpu_total_bytes=total_bytes)
        try:
            await self._tools.repository.stage(self.hold, manifest)
        except SourceError:
            await self._check_files()  # Damage would be the true cause.
            raise
        self._learn_names()

    async def _check_files(self) -> None:
        if not await self.files.are_sound():
            self._events.files_damaged(self.local, again=self.files.were_suspect)

    async def _load(self) -> None:
        local, hold, repository = self.local, self.hold, self._tools.repository
        try:
            await self._loader.load(hold)
            if any(len(model.users) > 1 for model in hold.parts.values()):
                await self.checks.disregard_history()
            self._events.loaded(local, await self.corrected() or local.revision.parts)
        except ServerAway as error:
            self._events.load_broke(local, str(error))
        except LoadFailed as error:
            problem = error.problem
            if stand_ins := await repository.stand_ins(hold):
                problem = replace(problem, cause=f"{problem.cause.rstrip('.')}. {stand_ins}")
            self._events.load_failed(local, problem, error.in_full)
        except ServerError as error:
            self._events.load_failed(local, Problem(Fault.ERROR, str(error)))

    async def _unload(self) -> None:
        problem = self.local.copy.problem
        broken = problem is not None and problem.fault is Fault.LOST
        while True:
            with suppress(ServerError):
                return await self._loader.unload(self.hold, broken)
            await asyncio.sleep(0.5)
