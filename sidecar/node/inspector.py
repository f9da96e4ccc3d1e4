"""Reads a model's source, as the planner has asked this node to."""

from functools import partial

from mesh.files import commit_to_keep
from mesh.fleet import Fleet
from mesh.state import Fault, Finding, Inspection, Problem, revision_id
from sidecar.base.log import log
from sidecar.storage import Inspected, SourceError, Storage
from sidecar.storage.cache import Cache
from sidecar.storage.errors import explained
from sidecar.storage.layouts import archives


class Inspector:
    def __init__(self, node_id: str, fleet: Fleet, storage: Storage, cache: Cache) -> None:
        self._node_id, self._fleet, self._storage, self._cache = node_id, fleet, storage, cache

    async def inspect(self, model: str, asked: Inspection) -> Finding:
        question = (model, self._node_id, asked.ticket, asked.recipe)
        try:
            found = await self._look(model, asked)
        except SourceError as error:
            return Finding(*question, problem=error.problem)
        except Exception as error:
            log.exception("cannot inspect a source", model=model)
            return Finding(*question, problem=Problem(Fault.ERROR, type(error).__name__))
        return Finding(*question, found.digest, found.parts, has_files=bool(found.manifest))

    async def _look(self, model: str, asked: Inspection) -> Inspected:
        """An archive has to be downloaded. If the model is about to load, that is done once."""
        recipe, status = asked.recipe, self._fleet.statuses.get(model)
        # Any node may have to fetch the revision, so it is read as the oldest one would read it.
        as_before = not all(node.skips_history for node in self._fleet.nodes.values())
        commit = commit_to_keep(self._fleet, model, asked.known_digest)
        inspect = partial(self._storage.inspect, model, recipe, asked.known_digest, commit=commit)
        if not archives.is_expected_at(recipe.source):
            return await inspect(None, as_before)
        with explained(recipe.source):
            async with self._cache.intake(model) as intake:
                intake.is_for_load = bool(status and status.wanted)
                found = await inspect(intake, as_before)
                if found.manifest:
                    await self._cache.put(
                        (model, revision_id(recipe, found.digest)), found.manifest
                    )
                return found
