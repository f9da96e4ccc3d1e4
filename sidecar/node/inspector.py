"""Reads a model's source, as the planner has asked this node to, and installs its packages."""

from dataclasses import replace
from functools import partial

from mesh import owner_limits, packages
from mesh.files import commit_to_keep
from mesh.fleet import Fleet
from mesh.spec import Recipe
from mesh.state import Fault, Finding, Inspection, Problem, Revision, revision_id
from sidecar.base.log import log
from sidecar.node.packages import Packages
from sidecar.storage import Inspected, SourceError, Storage
from sidecar.storage.admitted import inspect_within
from sidecar.storage.cache import Cache, Intake
from sidecar.storage.errors import explained, refusal
from sidecar.storage.layouts import archives
from sidecar.storage.threads import reading


class _NotInstalled(SourceError):
    """The source could be read, and its packages could not be installed."""

    def __init__(self, error: SourceError, digest: str) -> None:
        self.problem, self.digest = error.problem, digest


class Inspector:
    def __init__(
        self, node_id: str, fleet: Fleet, storage: Storage, cache: Cache, packages: Packages
    ) -> None:
        self._node_id, self._fleet, self._storage, self._cache = node_id, fleet, storage, cache
        self._packages = packages

    async def inspect(self, model: str, asked: Inspection) -> Finding:
        question = (model, self._node_id, asked.ticket, asked.recipe)
        try:
            found = await self._look(model, asked)
        except _NotInstalled as error:
            return Finding(*question, error.digest, problem=error.problem)
        except SourceError as error:
            return Finding(*question, problem=error.problem)
        except Exception as error:
            log.exception("cannot inspect a source", model=model)
            return Finding(*question, problem=Problem(Fault.ERROR, type(error).__name__))
        # Files that are known keep the packages that they have, or their lack of any.
        digest = found.digest if found.parts else asked.known_digest
        return Finding(*question, digest, found.parts, has_files=bool(found.manifest))

    async def _look(self, model: str, asked: Inspection) -> Inspected:
        """An archive has to be downloaded. If the model is about to load, that is done once."""
        recipe, status = asked.recipe, self._fleet.statuses.get(model)
        # Any node may have to fetch the revision, so it is read as the oldest one would read it.
        as_before = not all(node.skips_history for node in self._fleet.nodes.values())
        commit = commit_to_keep(self._fleet, model, asked.known_digest)
        is_pending = packages.is_pending(asked.known_digest)
        known = "" if is_pending else packages.source_digest(asked.known_digest)
        inspect = partial(self._read, model, recipe, known, commit, as_before)
        found = None if archives.is_expected_at(recipe.source) else await inspect(None)
        if found and not found.requirements:
            return found
        with explained(recipe.source):
            async with self._cache.intake(model) as intake:
                intake.is_for_load = bool(status and status.wanted)
                found = found or await inspect(intake)
                if found.requirements:
                    found = await self._with_packages(model, recipe, found, intake)
                if found.manifest:
                    await self._cache.put(
                        (model, revision_id(recipe, found.digest)), found.manifest
                    )
                return found

    async def _read(
        self,
        model: str,
        recipe: Recipe,
        known: str,
        commit: str,
        as_before: bool,
        intake: Intake | None,
    ) -> Inspected:
        """Keeps to the owner's limits, unless the files are those that the model has already."""
        spec = self._fleet.specs.get(model)
        return await inspect_within(
            self._storage,
            self._fleet.owners.get(spec.owner) if spec else None,
            recipe,
            owner_limits.admitted(spec, self._fleet.status(model), recipe),
            lambda storage, at, way: storage.inspect(model, recipe, known, intake, way, at),
            commit,
            as_before,
        )

    async def _with_packages(
        self, model: str, recipe: Recipe, found: Inspected, intake: Intake
    ) -> Inspected:
        """Fetches the source's files too, so that a peer can take the whole revision from here."""
        status, pending = self._fleet.status(model), packages.pending(found.digest)
        if status and status.target and status.target.digest == found.digest:
            return found  # Only its engine's settings are being read again.
        if (failure := status and status.failure) and failure.lasting and failure.digest == pending:
            raise _NotInstalled(refusal(failure.cause), pending)  # The index would say the same.
        nodes, spec = self._fleet.nodes.values(), self._fleet.specs.get(model)
        suited = {n.id for n in nodes if packages.has_python_for(n, found.parts)}
        if self._node_id not in suited:
            if not any(n.id in suited and spec and self._fleet.may_run(spec, n) for n in nodes):
                return Inspected(pending, found.parts)  # Its status will say which node it needs.
            cause = "its packages must be installed by a node whose server can run it"
            raise SourceError(cause, Fault.UNREADABLE)
        source = Revision("", recipe, found.digest, found.parts)
        try:
            installed = await self._packages.install(source, found.requirements, intake)
        except SourceError as error:
            raise _NotInstalled(error, pending) from None
        if not installed.by_part:
            return found
        whole = installed.added_to(source)
        files = found.manifest or await self._storage.collect(model, source, intake)
        manifest = await reading(lambda _: installed.manifest(files, whole.digest))
        return replace(found, digest=whole.digest, parts=whole.parts, manifest=manifest)
