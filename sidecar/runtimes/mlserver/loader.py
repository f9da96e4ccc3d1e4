"""Loads and unloads a copy in all of MLServer's workers."""

import asyncio
from contextlib import suppress

from mesh import backends
from mesh.footprint import Sizing
from mesh.state import Fault, Part, Problem
from sidecar.runtimes import imports, names
from sidecar.runtimes.control import Control
from sidecar.runtimes.errors import LoadFailed, ServerAway, ServerError
from sidecar.runtimes.mlserver import failures, folder
from sidecar.runtimes.mlserver.workers import Answer, Workers
from sidecar.runtimes.repository import Repository
from sidecar.runtimes.sharing import Hold

_WAIT_S = 1.0


class Loader:
    def __init__(self, control: Control, workers: Workers, repository: Repository) -> None:
        self._control, self._workers, self._repository = control, workers, repository

    async def load(self, hold: Hold) -> None:
        name, part, root = _name_of(hold), hold.revision.parts[0], self._repository.root
        facts, pids = self._workers.facts, self._workers.pids
        assert facts
        if not backends.of(part).in_workers:  # A planner of 0.1.0 knows no formats.
            raise ServerError("this node runs MLServer, and the model needs Triton")
        try:
            settings = await asyncio.to_thread(
                folder.settings_for, root, name, hold.model, part, pids
            )
        except ValueError as error:
            cause = f"model-settings.json: {' '.join(str(error).split())}"
            raise LoadFailed(Problem(Fault.ERROR, cause, lasting=True), cause) from None
        try:
            with folder.in_sight(root, self._repository.scratch, name, settings):
                await self._control.load(name)
        except ServerError:
            await self._workers.ask_one("life")  # A worker's death would be the true cause.
            raise
        for answer in await self._settled(name):
            if failure := answer.get("failure"):
                folders = names.source_folders(hold.names, hold.revision)
                text = names.with_true_paths(failure["text"], folders)
                failure["text"] = text.replace(f"{name}.", "")
                to_install = imports.way_out(hold, [part], self._repository)
                problem = failures.of_load(failure, part.backend, facts, to_install)
                raise LoadFailed(problem, failure["traceback"])
            if answer.get("state") != "READY":
                raise ServerError("MLServer has unloaded the model, though the mesh did not ask")

    async def renew(self, hold: Hold) -> None:
        raise ServerError("MLServer's models have no processes of their own")

    async def outlast_load(self, hold: Hold) -> None:
        while True:
            with suppress(ServerError):
                await self._settled(_name_of(hold))
                return
            await asyncio.sleep(_WAIT_S)

    async def unload(self, hold: Hold, broken: bool) -> None:
        name = _name_of(hold)
        try:
            await self._control.ask_to_unload(name)
        except ServerAway:
            raise
        except ServerError:
            pass  # It has no such model any more, though a worker may still be unloading it.
        if any("state" in answer for answer in await self._settled(name)):
            raise ServerError(f"a worker still has {name}")

    async def release_helpers(self, hold: Hold) -> None:
        """These models have no helpers."""

    async def corrected(self, sizing: Sizing, hold: Hold) -> tuple[Part, ...]:
        return ()

    async def _settled(self, name: str) -> list[Answer]:
        """Waits until no worker is loading or unloading the copy."""
        while True:
            try:
                answers = await self._workers.ask_about(name, _WAIT_S)
            except ServerAway as error:
                if error.timed_out:
                    continue  # The watchdog decides whether the server has hung.
                raise
            if not any(answer.get("state") in ("LOADING", "UNLOADING") for answer in answers):
                return answers


def _name_of(hold: Hold) -> str:
    return hold.names[hold.revision.parts[0].name]
