"""The admin client. Each call is written once, and `Mesh` runs it without an event loop.

This file has the calls that change models. The base classes have the others.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from mesh.sources import is_in_mlflow
from mesh.spec import Manager, Recipe, Spec
from mesh.spec_diff import Effect
from sidecar.modelfile.writer import fields_of
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.protocols.pb import records_pb2
from sidecar.records.codec import fill, read
from triton_mesh import _owners, _verifying
from triton_mesh import _results as results
from triton_mesh._applying import Applying, Model, send
from triton_mesh._draining import Draining
from triton_mesh._errors import ErrorCode, MeshError
from triton_mesh._results import Change, Verdict
from triton_mesh._waiting import Progress


class AsyncMesh(Draining):
    """`Mesh`, with methods to await. Use it in one event loop.

    With `wait=True`, a change returns when `wait` would. `timeout` limits that wait, in seconds.
    """

    async def apply(
        self,
        models: Model | Iterable[Model],
        *,
        owner: str = "",
        prune: bool = False,
        dry_run: bool = False,
        force: bool = False,
        warm: bool = False,
        reload: bool = False,
        verify: bool = False,
        wait: bool = False,
        timeout: float | None = None,
        on_stored: Callable[[Change], object] | None = None,
        on_change: Progress | None = None,
    ) -> list[Change]:
        """Create or change models, each given as its fields or as the path of a model file.

        Owners are given likewise, or as an `Owner`. They are stored first, and never pruned.

        It raises if a model asks for a revision that has been rolled back. `warm` also loads
        on-demand models, and waits for the first try of each. `prune` deletes the owner's other
        models, last and only if all else has succeeded. With `prune`, a `timeout` implies `wait`.

        `reload` also rolls out files that were edited in place. `verify` waits as the method of
        that name does, for the very specs that were stored, and puts a `verdict` in each change.

        `on_stored` is called with each change as it is made. `on_change` is passed to `wait`.
        """
        request = pb.ApplyRequest(
            owner=owner, force=force, prune=prune, reload=reload, verify=verify, warm=warm
        )
        request.precedes_change = not dry_run
        applying = Applying(self._connection, models, request, on_stored)
        await applying.plan_owners(dry_run)
        if prune:
            await applying.plan_pruning()
        waits = wait or verify or warm or (prune and timeout is not None)
        if dry_run:
            await applying.rehearse(prune, waits)
            return applying.made
        await applying.store()
        with applying.before_pruning():
            names = applying.names
            if warm:
                await self.warm(*names)
            if verify:
                stored = {c.model: c.verdict.generation for c in applying.made if c.verdict}
                applying.add_verdicts(await self._verify(stored, timeout, not warm, on_change))
            elif waits:
                await self.wait(*names, timeout=timeout, retries=not warm, on_change=on_change)
            if errors := {each.model: each.error for each in applying.made if each.error}:
                lines = (f"{model} cannot work: {error}" for model, error in errors.items())
                statuses = (await self._statuses(errors)).models
                raise MeshError(ErrorCode.MODEL_FAILED, "\n".join(lines), statuses)
        await applying.prune()
        return applying.made

    async def survey(
        self, repository: str | os.PathLike[str], *, storage_key: str = "", on_demand: bool = False
    ) -> results.Repository:
        """List a model repository for `apply`. Models in the mesh keep their settings."""
        repository = os.fspath(repository)
        if not ("://" in repository or is_in_mlflow(repository) or storage_key):
            repository = _absolute(repository)
        request = pb.ListRepositoryRequest(repository=repository, storage_key=storage_key)
        found = await self._call("ListRepository", request)
        notes = [f"{name} is left out: {why}" for name, why in sorted(found.left_out.items())]
        known, models = await self.specs(), []
        for name, source in sorted(found.sources.items()):
            spec = known.get(name) or Spec(name, Recipe(source), min_copies=int(not on_demand))
            named = found.helpers[name].names
            if added := [helper for helper in named if helper not in spec.recipe.helpers]:
                notes.append(f"{name} needs {', '.join(added)}, going by its code")
            helpers = (*spec.recipe.helpers, *added)
            recipe = replace(spec.recipe, source=source, storage_key=storage_key, helpers=helpers)
            models.append(fields_of(replace(spec, recipe=recipe)))
        return results.Repository(tuple(models), tuple(notes))

    async def delete(self, model: str, *, force: bool = False, manager: str = "") -> str:
        """Delete a model. Its copies finish their requests and unload.

        If a Kubernetes object manages the model, give `force`, or that object's name as `manager`.
        """
        request = pb.ModelRequest(model=model, force=force, manager=manager)
        return await self._change("Delete", request)

    async def delete_owner(
        self, owner: str, *, force: bool = False, dry_run: bool = False
    ) -> Change:
        """Delete an owner's record. Its models stay, and the default limits apply to them.

        A private owner that has models needs `force`, as everybody could then see and call them.
        """
        [made] = await _owners.change(
            self._connection, deleted=[owner], force=force, dry_run=dry_run
        )
        if made.outcome == Effect.UNCHANGED:
            raise MeshError(ErrorCode.NOT_FOUND, f"no owner named {owner[:200]!r} has a record")
        return made

    async def retry(self, model: str, *, wait: bool = False, timeout: float | None = None) -> str:
        """Try a failed model again now, with a fresh budget."""
        return await self._change("Retry", pb.ModelRequest(model=model), wait, timeout)

    async def reload(self, model: str, *, wait: bool = False, timeout: float | None = None) -> str:
        """Roll out what the model's source holds now, as a new revision."""
        return await self._change("Reload", pb.ModelRequest(model=model), wait, timeout)

    async def rollback(
        self, model: str, *, to: str | None = None, wait: bool = False, timeout: float | None = None
    ) -> str:
        """Return to the previous revision, or `to` an earlier one. Only that is safe to repeat."""
        if to is None:
            return await self._change("Rollback", pb.ModelRequest(model=model), wait, timeout)
        request = pb.RollbackRequest(model=model, revision=to)
        return await self._change("RollbackTo", request, wait, timeout)

    async def verify(
        self, *models: str, timeout: float | None = None, on_change: Progress | None = None
    ) -> list[Verdict]:
        """Wait until each model's latest revision has passed its limits, or has nothing to be
        judged by and serves. Otherwise it raises, and each of the error's `models` has a `verdict`.

        It loads an idle model whose revision is on trial. `timeout` is 30 minutes by default.
        """
        if not models:  # An empty selection must not pass for a success.
            raise MeshError(ErrorCode.INVALID, "name at least one model to verify")
        await send(self._connection, pb.ApplyRequest(dry_run=True, verify=True))
        return await self._verify(dict.fromkeys(models, 0), timeout, True, on_change)

    async def promote(
        self,
        model: str,
        *,
        revision: str | None = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> results.Promotion:
        """Let a canary or a shadow take over, unless it has failed or is not the given `revision`.
        It is safe to repeat."""
        if revision == "":
            raise MeshError(ErrorCode.INVALID, "the revision to promote is empty")
        reply = await self._call("Promote", pb.PromoteRequest(model=model, revision=revision))
        if wait:
            await self.wait(model, timeout=timeout)
        return read(results.Promotion, reply)

    async def warm(self, *models: str, wait: bool = False, timeout: float | None = None) -> None:
        """Load these models now, as a request would. They can still be evicted. A model that is
        marked `unloaded` is left alone."""
        if models:
            await self._call("Warm", pb.StatusRequest(models=models))
        if wait:
            await self.wait(*models, timeout=timeout, retries=False)

    async def store(self, specs: Iterable[Spec], *, dry_run: bool = False) -> list[Change]:
        """Write specs as they are. Unlike `apply`, this does not look at their files.

        It serves the controller and the tests, and is not in the public API.
        """
        messages = [fill(records_pb2.Spec(), spec) for spec in specs]
        return await send(self._connection, pb.ApplyRequest(specs=messages, dry_run=dry_run))

    async def require_manager(self, owner: str) -> None:
        """Raise unless the token may store this owner's models for Kubernetes objects.

        It serves the controller, changes nothing, and is not in the public API.
        """
        probe = pb.ApplyRequest(dry_run=True, owner=owner)
        if not (await self._connection.call("Apply", probe)).forecasts:
            # Release 0.1.0 lets no owner's token name a manager, and has no limits to pass.
            manager = Manager("Predictor probe/probe")
            spec = Spec(uuid4().hex, Recipe("/probe"), owner=owner, manager=manager)
            await self.store([spec], dry_run=True)

    async def _verify(
        self,
        generations: Mapping[str, int],
        timeout: float | None,
        retries: bool,
        on_change: Progress | None,
    ) -> list[Verdict]:
        verifier = _verifying.Verifier(generations, retries, on_change, self.warm)
        statuses = await self._follow(
            verifier, _verifying.TIMEOUT_S if timeout is None else timeout
        )
        return list(map(_verifying.verdict_in, statuses))

    async def _change(
        self, method: str, request: Any, wait: bool = False, timeout: float | None = None
    ) -> str:
        reply = await self._call(method, request)
        if wait:
            await self.wait(request.model, timeout=timeout)
        return str(reply.message)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
