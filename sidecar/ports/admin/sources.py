"""Answers the admin API's questions about models' files, as this node sees their sources."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from grpc import StatusCode

from mesh import changes, owner_limits, rejections
from mesh.ownership import Author
from mesh.packages import source_digest
from mesh.spec import Recipe, Spec, applied
from mesh.spec_diff import Effect
from mesh.state import Revision
from sidecar.modelfile import rules
from sidecar.modelfile.mistakes import dotted
from sidecar.ports.admin.limit_checks import Edited, LimitChecks, over_limit
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.records.view import View
from sidecar.storage import Inspected, SourceError, Storage
from sidecar.storage.errors import OverLimit
from sidecar.storage.threads import in_parallel

_COMPARING_S = 10.0  # The change has been made, so its answer should not wait for long.
_INSPECTING_S = 240.0
_PLANNER_S = 60.0


class Sources:
    def __init__(
        self, view: View, storage: Storage, is_kept: Callable[[str, Revision], Awaitable[bool]]
    ) -> None:
        self._view, self._fleet, self._storage, self._is_kept = view, view.fleet, storage, is_kept

    async def differ(self, model: str) -> bool:
        """Whether the source holds other files than the model's latest revision."""
        status, spec = self._fleet.status(model), self._fleet.specs.get(model)
        if not (spec and status and status.target and status.target.recipe == spec.recipe):
            return False
        try:
            return not await self._storage.has(status.target)
        except SourceError:
            return False  # Perhaps only this node cannot read them.

    async def edited(self, spec: Spec) -> str:
        """Returns the digest of the source's files if they are new to the model, or else "".
        Raises `SourceError` if they cannot be compared."""
        status = self._fleet.status(spec.name)
        if status and status.target:
            is_same = await self._storage.has(status.target)
            return "" if is_same else await self._storage.digest(spec.recipe)
        with suppress(SourceError):  # The planner could not read them, and its failure says so.
            await self._storage.within(self._fleet.owners.get(spec.owner)).inspect(
                spec.name, spec.recipe
            )
            digest = await self._storage.digest(spec.recipe)
            failed = status.failure.digest if status and status.failure else ""
            return "" if digest == source_digest(failed) else digest
        return ""

    async def outdated_by(self, model: str) -> list[str]:
        """Lists the models that use this one as a step or a helper, and whose files are stale."""
        users = changes.built_on(self._fleet, model) if model in self._fleet.specs else []
        return [name for name in users if await self.differ(name)]

    async def require_files(self, model: str, revision: Revision) -> None:
        if await self._is_kept(model, revision):
            return
        try:
            if await self._storage.has(revision, pinned=True):
                return
            cause = f"the files at {revision.recipe.source} have changed since"
        except SourceError as error:
            cause = str(error).rstrip(".")
        raise CallError(
            StatusCode.FAILED_PRECONDITION,
            f"cannot roll {model} back to {revision.id}: no node has kept its files, and {cause}. "
            "Restore them, or apply others.",
        )

    async def check(
        self,
        specs: Sequence[Spec],
        edited: Sequence[Edited],
        made: Sequence[pb.ApplyResponse.Change],
        dry_run: bool,
        limits: LimitChecks,
    ) -> dict[str, Inspected]:
        """Adds to each change what its files show, and whether they have been rolled back. A dry
        run inspects the sources, and this returns what the sound ones hold."""
        inspected = {}
        if not dry_run:
            await self._note_rejected(made)
        by_name = {spec.name: spec for spec in specs}
        afters = {name: after for name, _, after in edited if after}
        pending = {change.model: change for change in made if change.model in by_name}

        async def look(change: pb.ApplyResponse.Change) -> None:
            name = change.model
            stored = self._fleet.specs.get(name)
            same = stored is not None and applied(stored, by_name[name], "").recipe == stored.recipe
            if same and "reload" not in change.fields and await self.differ(name):
                change.files_differ = True
                warn(
                    change,
                    f"the files at {by_name[name].recipe.source} differ from those that it has. "
                    f"To roll them out, apply with --reload, or run: triton-mesh reload {name}",
                )
            if dry_run:
                if found := await self._inspect(limits, afters[name], change):
                    inspected[name] = found
            del pending[name]

        with suppress(TimeoutError):
            async with asyncio.timeout(_INSPECTING_S if dry_run else _COMPARING_S):
                await in_parallel(list(pending.values()), look)
        for change in pending.values():
            if dry_run or change.outcome != Effect.CREATED:
                warn(change, "there was no time to look at its files")
        if dry_run:
            sound = [change for change in made if change.model in by_name and not change.error]
            suspects = [each for each in sound if changes.may_be_rejected(self._fleet, each.model)]
            await in_parallel(suspects, lambda c: self._foresee_rejection(by_name[c.model], c))
        return inspected

    async def listing(
        self, repository: str, storage_key: str, author: Author
    ) -> pb.ListRepositoryResponse:
        owner = owner_limits.binding(self._fleet.owners.get(author.owner), author.owner)
        try:
            models = await self._storage.within(owner).list_models(repository, storage_key)
        except OverLimit as error:
            raise over_limit("the repository cannot be listed", error.excess) from None
        except SourceError as error:
            raise CallError(StatusCode.INVALID_ARGUMENT, str(error)) from None
        response = pb.ListRepositoryResponse()
        for name, source, helpers in models:
            if flaw := next(rules.flaws(Spec(name, Recipe(source, storage_key))), None):
                field = "" if flaw.field == ("name",) else f"{dotted(flaw.field)}: "
                response.left_out[name.encode(errors="replace").decode()] = field + flaw.message
                continue
            response.sources[name] = source
            if helpers:
                response.helpers[name].names.extend(helpers)
        return response

    async def _inspect(
        self, limits: LimitChecks, spec: Spec, change: pb.ApplyResponse.Change
    ) -> Inspected | None:
        try:
            found = await limits.inspect(spec)
        except SourceError as error:
            if error.problem.lasting:
                change.error = str(error)
            else:  # It may yet be uploaded, or be mounted on other nodes.
                warn(change, str(error))
            return None
        for warning in found.warnings:
            warn(change, warning)
        if found.requirements:
            warn(change, "a dry run does not ask the index for its packages")
        return found

    async def _note_rejected(self, made: Sequence[pb.ApplyResponse.Change]) -> None:
        """Waits for the planner to inspect each model that has ever had a revision rolled back."""
        fleet = self._fleet
        suspects = [change for change in made if changes.may_be_rejected(fleet, change.model)]
        await self._view.changed.until(
            lambda: all(changes.is_inspected(fleet, each.model) for each in suspects), _PLANNER_S
        )
        for change in suspects:
            change.error = changes.rejection(fleet, change.model) or change.error

    async def _foresee_rejection(self, spec: Spec, change: pb.ApplyResponse.Change) -> None:
        """In a dry run the planner sees nothing, so this node takes the digest of the files."""
        if change.outcome == Effect.UNCHANGED:
            change.error = changes.rejection(self._fleet, spec.name)
        elif status := self._fleet.status(spec.name):
            with suppress(SourceError):
                wanted = rejections.fingerprint(
                    spec.recipe, await self._storage.digest(spec.recipe)
                )
                if found := rejections.matching(rejections.known(status), wanted):
                    change.error = f"{found.cause}. {rejections.way_out(spec.name)}"


def warn(change: pb.ApplyResponse.Change, warning: str) -> None:
    change.warning = f"{change.warning}\n{warning}".strip()
