"""The admin client. Each call is written once, here, and `Mesh` runs it without an event loop."""

import os
import warnings
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from mesh import selection
from mesh.sources import is_in_mlflow
from mesh.spec import Recipe, Spec
from mesh.state import Phase
from sidecar.base.tls import TlsFiles
from sidecar.modelfile.writer import fields_of
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.protocols.pb import records_pb2
from sidecar.records.codec import fill, read
from triton_mesh import _results as results
from triton_mesh._applying import Applying, Model, send
from triton_mesh._connection import Connection
from triton_mesh._errors import ErrorCode, MeshError
from triton_mesh._results import Change, DrainProgress, Event, ModelStatus, Statuses
from triton_mesh._waiting import Progress, Waiter


class AsyncMesh:
    """`Mesh`, with methods to await. Use it in one event loop.

    With `wait=True`, a change returns when `wait` would. `timeout` limits that wait, in seconds.
    """

    _blocking = False

    def __init__(
        self, server: str | None = None, *, token: str | None = None, tls: TlsFiles | None = None
    ) -> None:
        self._connection = Connection(server, token, tls, self._blocking)
        self.server, self._call = self._connection.server, self._connection.call

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.close()

    async def apply(
        self,
        models: Model | Iterable[Model],
        *,
        owner: str = "",
        prune: bool = False,
        dry_run: bool = False,
        force: bool = False,
        warm: bool = False,
        wait: bool = False,
        timeout: float | None = None,
        on_stored: Callable[[Change], object] | None = None,
        on_change: Progress | None = None,
    ) -> list[Change]:
        """Create or change models, each given as its fields or as the path of a model file.

        It raises if a model asks for a revision that has been rolled back. `warm` also loads
        on-demand models, and waits for the first try of each. `prune` deletes the owner's other
        models, last and only if all else has succeeded. With `prune`, a `timeout` implies `wait`.

        `on_stored` is called with each change as it is made. `on_change` is passed to `wait`.
        """
        request = pb.ApplyRequest(owner=owner, force=force, prune=prune)
        applying = Applying(self._connection, models, request, on_stored)
        if prune:
            await applying.plan_pruning()
        await applying.store(prune=prune and dry_run, dry_run=dry_run)
        if dry_run:
            return applying.made
        with applying.before_pruning():
            names = applying.names
            if warm:
                await self.warm(*names)
            if wait or warm or (prune and timeout is not None):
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

    async def retry(self, model: str, *, wait: bool = False, timeout: float | None = None) -> str:
        """Try a failed model again now, with a fresh budget."""
        return await self._change("Retry", pb.ModelRequest(model=model), wait, timeout)

    async def reload(self, model: str, *, wait: bool = False, timeout: float | None = None) -> str:
        """Roll out what the model's source holds now, as a new revision."""
        return await self._change("Reload", pb.ModelRequest(model=model), wait, timeout)

    async def rollback(
        self, model: str, *, to: str | None = None, wait: bool = False, timeout: float | None = None
    ) -> str:
        """Return to the previous revision. Only with `to` is it safe to repeat."""
        if to is None:
            return await self._change("Rollback", pb.ModelRequest(model=model), wait, timeout)
        request = pb.RollbackRequest(model=model, revision=to)
        return await self._change("RollbackTo", request, wait, timeout)

    async def warm(self, *models: str, wait: bool = False, timeout: float | None = None) -> None:
        """Load these models now, as a request would. They can still be evicted. A model that is
        marked `unloaded` is left alone."""
        if models:
            await self._call("Warm", pb.StatusRequest(models=models))
        if wait:
            await self.wait(*models, timeout=timeout, retries=False)

    async def wait(
        self,
        *models: str,
        timeout: float | None = None,
        retries: bool = True,
        on_change: Progress | None = None,
    ) -> list[ModelStatus]:
        """Wait until each model is ready, idle, or held as a canary or a shadow, or else raise.

        Without `retries`, the first load that fails ends the wait for its model.
        """
        wait = Waiter(models, retries, on_change)
        if not models:
            return []
        try:
            async with aclosing(self._watch(models, timeout)) as updates:
                async for update in updates:
                    wait.note(update)
                    if not wait.pending:
                        break
        except MeshError as error:
            if error.code is ErrorCode.TIMEOUT and timeout is not None:
                raise wait.timed_out(timeout) from None
            raise wait.error(error.code, error.message) from None
        if wait.pending:
            stopped = f"{self.server} has stopped. The change stands; ask another node."
            raise wait.error(ErrorCode.UNAVAILABLE, stopped)
        return wait.outcome()

    async def drain(
        self,
        *,
        wait: bool = False,
        cancel: bool = False,
        timeout: float | None = None,
        on_change: Callable[[DrainProgress], object] | None = None,
    ) -> DrainProgress:
        """Drain the node at `server`. What it left behind is in `stranded` and `unfinished`."""
        request, progress = pb.DrainRequest(wait=wait, cancel=cancel), None
        async with aclosing(self._connection.stream("Drain", request, timeout)) as replies:
            async for reply in replies:
                progress = read(DrainProgress, reply)
                if wait and not cancel and progress.phase == Phase.SERVING:
                    message = f"the drain of {progress.node} was cancelled"
                    raise MeshError(ErrorCode.CONFLICT, message)
                if on_change:
                    on_change(progress)
        assert progress
        return progress

    async def select(self, *patterns: str, selector: str = "") -> list[str]:
        """List the models that match any of these names or globs, and a selector such as a=b."""
        exact = () if any(map(selection.is_glob, patterns)) else patterns
        specs = await self.specs(*exact)
        try:
            return selection.chosen(specs, patterns, selector)
        except KeyError as error:
            message = f"there is no model named {error.args[0][:200]!r}"
            raise MeshError(ErrorCode.NOT_FOUND, message) from None
        except ValueError as error:
            raise MeshError(ErrorCode.INVALID, str(error)) from None

    async def status(self, model: str) -> ModelStatus:
        return (await self._statuses([model])).models[0]

    async def statuses(self, *patterns: str, selector: str = "") -> Statuses:
        """Get the statuses of all models, or of those that `select` would list."""
        if not (selector or any(map(selection.is_glob, patterns))):
            return await self._statuses(patterns)
        names = await self.select(*patterns, selector=selector)
        return await self._statuses(names) if names else Statuses((), (), ())

    def watch(self, *models: str) -> AsyncGenerator[Statuses, None]:
        """Yield the statuses of these models or all, then each change until the sidecar exits."""
        return self._watch(models, None)

    async def describe(self, model: str) -> results.Description:
        found, spec = await self._statuses([model]), (await self.specs(model)).get(model)
        if spec is None:
            raise MeshError(ErrorCode.NOT_FOUND, f"{model} has just been deleted")
        events = tuple(await self.events(model))
        return results.Description(found.models[0], fields_of(spec), events, found.unanswered)

    async def logs(self, model: str, *, lines: int = 50) -> results.Logs:
        """Get the model's latest errors on every node, and the last `lines` of Triton's output."""
        request = pb.LogsRequest(model=model, lines=min(max(lines, 0), 2**31))
        return read(results.Logs, await self._call("GetLogs", request))

    async def explain(self, model: str) -> results.Explanation:
        return read(results.Explanation, await self._call("Explain", pb.ModelRequest(model=model)))

    async def events(self, model: str = "") -> list[Event]:
        reply = await self._call("ListEvents", pb.EventsRequest(model=model))
        return [read(Event, event) for event in reply.events]

    async def nodes(self) -> results.Nodes:
        return read(results.Nodes, await self._call("ListNodes", pb.NodesRequest()))

    async def doctor(self) -> list[results.Check]:
        reply = await self._call("Diagnose", pb.DiagnoseRequest())
        return [read(results.Check, check) for check in reply.checks]

    async def export(
        self, *, on_note: Callable[[str], object] | None = None
    ) -> list[dict[str, Any]]:
        """Return every spec in a form that `apply` takes, each with the revision that serves.

        `on_note` is called if that revision is not the one last applied, or if a source no longer
        holds the files that serve. Without `on_note`, the latter is a `UserWarning`.
        """
        reply = await self._call("Export", pb.ExportRequest(as_serving=True))
        if on_note:
            for note in (*reply.notes, *(f"warning: {each}" for each in reply.warnings)):
                on_note(note)
        else:
            for warning in reply.warnings:
                warnings.warn(warning, stacklevel=2)
        return [fields_of(read(Spec, spec)) for spec in reply.specs]

    # The next four methods serve the controller and the tests, and are not in the public API.

    async def store(self, specs: Iterable[Spec], *, dry_run: bool = False) -> list[Change]:
        """Write specs as they are. Unlike `apply`, this does not look at their files."""
        messages = [fill(records_pb2.Spec(), spec) for spec in specs]
        return await send(self._connection, pb.ApplyRequest(specs=messages, dry_run=dry_run))

    async def specs(self, *models: str) -> dict[str, Spec]:
        """The stored specs of these models, or of all."""
        reply = await self._call("Export", pb.ExportRequest(models=models))
        return {spec.name: read(Spec, spec) for spec in reply.specs}

    async def reports(self, *models: str) -> tuple[ModelStatus, ...]:
        """Statuses from this node's view alone. No peer is asked, so `revisions` is empty."""
        return read(Statuses, await self._call("GetStatus", pb.StatusRequest(models=models))).models

    async def watch_specs(self) -> AsyncGenerator[tuple[Statuses, list[Spec]], None]:
        """Like `watch` of all models, with the spec of each status."""
        async with aclosing(self._connection.stream("WatchModels", pb.StatusRequest())) as replies:
            async for reply in replies:
                yield read(Statuses, reply), [read(Spec, spec) for spec in reply.specs]

    async def _change(
        self, method: str, request: Any, wait: bool = False, timeout: float | None = None
    ) -> str:
        reply = await self._call(method, request)
        if wait:
            await self.wait(request.model, timeout=timeout)
        return str(reply.message)

    async def _statuses(self, models: Iterable[str]) -> Statuses:
        request = pb.StatusRequest(models=models, with_revisions=True)
        return read(Statuses, await self._call("GetStatus", request))

    async def _watch(
        self, models: Iterable[str], timeout: float | None
    ) -> AsyncGenerator[Statuses, None]:
        request = pb.StatusRequest(models=models)
        async with aclosing(self._connection.stream("WatchStatus", request, timeout)) as replies:
            async for reply in replies:
                yield read(Statuses, reply)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
