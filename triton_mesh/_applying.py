"""The steps of one `apply`: read the files, store the owners and then the specs, and prune only
after the wait."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

from mesh.humanize import listed
from mesh.owners import Owner
from mesh.spec import Spec
from mesh.spec_diff import Effect
from mesh.state import ModelState
from sidecar import modelfile
from sidecar.protocols.calls import claims
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.protocols.pb import records_pb2
from sidecar.records.codec import fill, read
from triton_mesh import _owners
from triton_mesh._connection import Connection
from triton_mesh._errors import ErrorCode, MeshError
from triton_mesh._results import Change, Verdict

Model: TypeAlias = Mapping[str, Any] | Owner | str | os.PathLike[str]  # A document, or a file.
_EARLIER = "the sidecar runs a release without"


class Applying:
    def __init__(
        self,
        connection: Connection,
        given: Model | Iterable[Model],
        request: pb.ApplyRequest,
        on_stored: Callable[[Change], object] | None,
    ) -> None:
        """`request` has the options, and gets the specs of the `given` models."""
        models = [given] if isinstance(given, Mapping | Owner | str | os.PathLike) else list(given)
        self._paths = [os.fspath(m) for m in models if not isinstance(m, Mapping | Owner)]
        with _refusing_mistakes("Nothing was applied."):
            found = modelfile.read(self._paths, request.prune) if self._paths else []
            found += modelfile.from_fields(m for m in models if isinstance(m, Mapping | Owner))
        specs = [each for each in found if isinstance(each, Spec)]
        self._owners = [each for each in found if isinstance(each, Owner)]
        if request.prune and self._owners and not (specs or self._paths):
            message = "only owners are given, so every model would be pruned. For that, apply []."
            raise MeshError(ErrorCode.INVALID, message)
        request.specs.extend(fill(records_pb2.Spec(), spec) for spec in specs)
        request.owners.extend(fill(records_pb2.Owner(), owner) for owner in self._owners)
        self.names = [spec.name for spec in specs]
        self.made: list[Change] = []
        self._connection, self._request, self._on_stored = connection, request, on_stored
        self._reload, self._verify = request.reload, request.verify
        self._planned: list[Change] = []  # What would become of the owners.
        self._doomed: list[str] = []  # The models that pruning will delete.

    def add_verdicts(self, verdicts: Iterable[Verdict]) -> None:
        by_model = {verdict.model: verdict for verdict in verdicts}
        self.made = [replace(each, verdict=by_model.get(each.model)) for each in self.made]

    async def plan_owners(self, dry_run: bool) -> None:
        """Refuses owners that may not be stored, and models that their limits would not admit."""
        if not self._owners:
            return
        self._planned = await self._change_owners(dry_run=True)
        differ = any(change.outcome != Effect.UNCHANGED for change in self._planned)
        if differ and self.names and not dry_run:
            await self._send(prune=False, dry_run=True)

    async def plan_pruning(self) -> None:
        """Refuses to prune if a model file in a given folder has been passed over."""
        planned = await self._send(prune=True, dry_run=True)
        self._doomed = doomed = [each.model for each in planned if each.outcome == Effect.DELETED]
        if doomed:
            outcome = f"Nothing was applied, as pruning would have deleted {listed(doomed)}."
            with _refusing_mistakes(outcome):
                modelfile.check_for_pruning(self._paths, self.names, doomed)

    async def store(self) -> None:
        if self._owners:
            self._note(await self._change_owners(dry_run=False))
        self._note(await self._send(prune=False, dry_run=False, check_files=True))

    async def rehearse(self, prune: bool, waits: bool) -> None:
        """Makes the dry run. An `apply` that `waits` prunes only once its models serve."""

        def judged(change: Change) -> Change:
            if waits and change.forecast and change.forecast.needs_pruning:
                error = (
                    "it needs the room of models that are pruned only after the wait. If a gap is "
                    f"acceptable, first run: triton-mesh delete {' '.join(self._doomed)}"
                )
                return replace(change, error=error)
            return change

        of_models = await self._send(prune, dry_run=True, check_files=True)
        self._note([*self._planned, *map(judged, of_models)])

    @contextmanager
    def before_pruning(self) -> Iterator[None]:
        """Adds to an error that the models to be pruned are still there."""
        try:
            yield
        except MeshError as error:
            if not self._doomed:
                raise
            message = f"{error.message}\nNothing was pruned. Still there: {listed(self._doomed)}."
            if any(status.state == ModelState.BLOCKED for status in error.models):
                message += (
                    " If they hold the room that is needed, and a gap is acceptable, first run: "
                    f"triton-mesh delete {' '.join(self._doomed)}"
                )
            raise MeshError(error.code, message, error.models) from None

    async def prune(self) -> None:
        """The request that prunes applies the specs again, so it first checks that nobody else has
        changed them during the wait."""
        if not self._doomed:
            return
        doomed = set(self._doomed)
        with self.before_pruning():
            if overtaken := [
                change.model
                for change in await self._send(prune=True, dry_run=True)
                if change.outcome != Effect.UNCHANGED and change.model not in doomed
            ]:
                message = f"{listed(overtaken)} changed meanwhile. To overrule that, apply again."
                raise MeshError(ErrorCode.CONFLICT, message)
        made = await self._send(prune=True, dry_run=False)
        self._note([change for change in made if change.outcome == Effect.DELETED])

    async def _change_owners(self, dry_run: bool) -> list[Change]:
        force = self._request.force
        return await _owners.change(
            self._connection,
            self._owners,
            dry_run=dry_run,
            force=force,
            precedes_change=self._request.precedes_change,
        )

    async def _send(self, prune: bool, dry_run: bool, check_files: bool = False) -> list[Change]:
        request = self._request
        request.prune, request.dry_run, request.check_files = prune, dry_run, check_files
        # Only the request that looks at the files reloads them, and not those of pruning.
        request.reload, request.verify = self._reload and check_files, self._verify and check_files
        return await send(self._connection, request)

    def _note(self, changes: list[Change]) -> None:
        self.made += changes
        if self._on_stored:
            for change in changes:
                self._on_stored(change)


async def send(connection: Connection, request: pb.ApplyRequest) -> list[Change]:
    """A sidecar of an earlier release would drop `engine`, `response_template`, `max_memory` and
    `format` in silence. The last only gets a warning, as every KServe object has one."""
    probe = pb.ApplyRequest(dry_run=True, precedes_change=not claims.is_dry_run(request))
    for field in ("engine", "response_template"):
        if names := [spec.name for spec in request.specs if getattr(spec.recipe, field)]:
            if not (await connection.call("Apply", probe)).knows_formats:
                message = f"{listed(names)}: {_EARLIER} {field}. Upgrade it first."
                raise MeshError(ErrorCode.CONFLICT, message)
    if names := [spec.name for spec in request.specs if spec.max_memory_bytes]:
        if not (await connection.call("Apply", probe)).knows_max_memory:
            message = f"{listed(names)}: {_EARLIER} max_memory. Upgrade it first."
            raise MeshError(ErrorCode.CONFLICT, message)
    if request.reload or request.verify:
        if not (await connection.call("Apply", probe)).knows_formats:
            option = "verify" if request.verify else "reload"
            raise MeshError(ErrorCode.UNSUPPORTED, f"{_EARLIER} --{option}. Upgrade it first.")
    reply = await connection.call("Apply", request)
    dropped = {
        spec.name for spec in request.specs if spec.recipe.format and not reply.knows_formats
    }
    unlogged = {s.name for s in request.specs if s.payload_percent and not reply.knows_log_payloads}
    for change in reply.changes:
        if change.model in unlogged:
            warning = f"{_EARLIER} log_payloads, and drops it. Apply again after its upgrade."
            change.warning = f"{change.warning}\n{warning}".strip()
        if change.model in dropped:
            warning = f"{_EARLIER} format, and goes by the files. Apply again after its upgrade."
            change.warning = " ".join(filter(None, (change.warning, warning)))
        is_unchecked = request.dry_run and request.check_files and not reply.forecasts
        if is_unchecked and change.outcome in (Effect.CREATED, Effect.CHANGED):
            warning = f"{_EARLIER} forecasts, so its room, syntax and inputs were not checked"
            change.warning = f"{change.warning}\n{warning}".strip()
    return [read(Change, change) for change in reply.changes]


@contextmanager
def _refusing_mistakes(outcome: str) -> Iterator[None]:
    try:
        yield
    except modelfile.ModelFileError as error:
        raise MeshError(ErrorCode.INVALID, f"{error}\n{outcome}") from None
