"""Adds to a dry run of `apply` what the change would mean for callers and for the fleet."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from tritonclient.grpc import service_pb2
from tritonclient.grpc.model_config_pb2 import ModelConfig

from mesh import interface
from mesh.dry_run.forecast import Fate
from mesh.fleet import Fleet
from mesh.owners import ADMIN, Caller, Owner
from mesh.spec import Spec
from mesh.state import Fault, Finding, ModelState, Problem, Revision, Status
from mesh.traffic import routing
from sidecar.base.concurrency import in_slices
from sidecar.modelfile.writer import changed_values
from sidecar.node.retrials import Offer
from sidecar.ports.admin.dry_runs import DryRuns, EarlierPlanner
from sidecar.ports.admin.limit_checks import Edited
from sidecar.ports.admin.sources import warn
from sidecar.protocols.calls import interfaces, wire
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.protocols.pb import delegated_pb2
from sidecar.records import codec
from sidecar.storage import Inspected, SourceError, Storage
from sidecar.storage.threads import in_parallel

_ANSWER_S = 5.0
_COMPARING_S = 30.0
_HOLDERS_ASKED = 2

Change = pb.ApplyResponse.Change


class Previews:
    def __init__(self, fleet: Fleet, storage: Storage, offer: Offer, dry_runs: DryRuns) -> None:
        self._fleet, self._storage, self._offer, self._dry_runs = fleet, storage, offer, dry_runs

    async def add(
        self,
        edited: Sequence[Edited],
        made: Sequence[Change],
        inspected: Mapping[str, Inspected],
        warm: bool,
        reader: Caller,
        owners: Iterable[Owner] = (),
    ) -> None:
        """`inspected` has what the sources that this node could read hold."""
        changes, proposal = {each.model: each for each in made}, delegated_pb2.Proposal(warm=warm)
        proposal.reader.owner, proposal.reader.is_admin = reader
        replaced: dict[str, Revision] = {}

        def propose(entry: Edited) -> None:
            name, before, after = entry
            if after is None:
                proposal.pruned.append(name)
            elif after != before or warm:
                codec.fill(proposal.specs.add(), after)
                codec.fill(proposal.findings.add(), _finding(after, inspected.get(name)))
            if before and after and after != before:
                for field, old, new in changed_values(before, after):
                    changes[name].values.add(field=field, old=old, new=new)
                status, found = self._fleet.status(name), inspected.get(name)
                if status and found and found.config and (serving := _promised(status)):
                    if serving.recipe != after.recipe:
                        replaced[name] = serving

        await in_slices(owners, lambda owner: codec.fill(proposal.owners.add(), owner))
        await in_slices(edited, propose)
        await self._compare_all(replaced, inspected, changes)
        if proposal.specs:
            await self._place(proposal, changes)

    async def _place(self, proposal: delegated_pb2.Proposal, changes: dict[str, Change]) -> None:
        try:
            reply = await self._dry_runs.ask_planner("DryRunApply", proposal)
        except EarlierPlanner as error:
            warning = f"whether it has room was not checked, as {error}"
            await in_slices(proposal.specs, lambda spec: warn(changes[spec.name], warning))
            return

        def note(forecast: pb.ModelForecast) -> None:
            change = changes[forecast.model]
            if not change.error:
                change.forecast.CopyFrom(forecast)
                short = (copy.reason for copy in forecast.copies if copy.fate == Fate.NO_ROOM)
                change.error = next(short, "")
                for warning in forecast.warnings:
                    warn(change, warning)

        await in_slices(reply.models, note)

    async def _compare_all(
        self,
        replaced: dict[str, Revision],
        inspected: Mapping[str, Inspected],
        changes: dict[str, Change],
    ) -> None:
        """Warns of each model whose callers would have to change their requests."""
        unknown = dict(replaced)

        async def compare(model: str) -> None:
            serving, new = replaced[model], inspected[model].config
            if new and (old := await self._config(model, serving)):
                del unknown[model]
                tensors = interfaces.listing_of(old), interfaces.listing_of(new)
                for kind, how in interface.differences(*tensors):
                    whose = f"those of revision {serving.id}, which serves"
                    warn(changes[model], f"its {kind} differ from {whose}: {how}")

        with suppress(TimeoutError):
            async with asyncio.timeout(_COMPARING_S):
                await in_parallel(replaced, compare)
        for model, serving in unknown.items():
            doubt = f"its inputs could not be compared with those of revision {serving.id}"
            warn(changes[model], doubt)

    async def _config(self, model: str, revision: Revision) -> ModelConfig | None:
        """Asks a copy. Without one, it reads the source, if that still has the revision's files."""
        route = routing.route(self._fleet, model)
        for holder in route.to_revision(revision.id).holders[:_HOLDERS_ASKED] if route else ():
            deadline = time.monotonic() + _ANSWER_S
            call = Call(
                "ModelConfig", model, wire.name_field(model), deadline=deadline, caller=ADMIN
            )
            with suppress(CallError, TimeoutError):
                async with asyncio.timeout(_ANSWER_S):
                    reply = await self._offer(call, holder)
                return service_pb2.ModelConfigResponse.FromString(reply).config
        with suppress(SourceError):
            commit = revision.parts[0].commit
            if await self._storage.has(revision, pinned=True):
                found = await self._storage.inspect(model, revision.recipe, commit=commit)
                return found.config
        return None


def _promised(status: Status) -> Revision | None:
    """Returns the revision that answers, or would if the idle model were called."""
    return status.current or (status.target if status.state is ModelState.IDLE else None)


def _finding(spec: Spec, found: Inspected | None) -> Finding:
    if found is None:
        return Finding(spec.name, "", 0, spec.recipe, problem=Problem(Fault.ERROR, "not read"))
    return Finding(spec.name, "", 0, spec.recipe, found.digest, found.parts)
