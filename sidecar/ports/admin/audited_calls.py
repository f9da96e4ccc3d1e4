"""Puts the admin API's changes under the auditor, and answers questions about the records."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from mesh.events import audit
from mesh.events.acts import NodeAct, UserAct
from mesh.events.audit import DROPPED, MERGED, AuditedCall, AuditRecord, Door
from mesh.owners import Caller
from sidecar.base.concurrency import in_slices
from sidecar.ports.admin.auditor import Auditor
from sidecar.ports.grpc.handlers import Context, Screen
from sidecar.protocols.calls import claims
from sidecar.protocols.calls.envelope import PEER, host_of
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.calls.rights import Rights
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.records import codec
from sidecar.records.view import View

ACTS = {
    "Apply": audit.APPLY,
    "ChangeOwners": UserAct.OWNER,
    "Delete": UserAct.DELETE,
    "Retry": UserAct.RETRY,
    "Reload": UserAct.RELOAD,
    "Rollback": UserAct.ROLLBACK,
    "RollbackTo": UserAct.ROLLBACK,
    "Promote": UserAct.PROMOTE,
    "Warm": "warm",
    "ListRepository": "import",  # It changes nothing itself, but a refusal ends the import.
    "Drain": NodeAct.DRAIN,
    "DrainNode": NodeAct.DRAIN,
}


class AuditedCalls:
    """A servicer that has the methods of another, and records those that are in `ACTS`."""

    def __init__(self, servicer: object, node_id: str, auditor: Auditor, rights: Rights) -> None:
        self._servicer, self._node_id = servicer, node_id
        self._auditor, self._rights = auditor, rights

    def __getattr__(self, method: str) -> Callable[..., Any]:
        serve: Callable[..., Any] = getattr(self._servicer, method)
        if method not in ACTS:
            return serve
        return partial(
            self._drain if ACTS[method] == NodeAct.DRAIN else self._change, method, serve
        )

    def screen(self, screen: Screen, method: str, context: Context) -> None:
        """The message of a call that is refused here is never read, so its headers must do."""
        try:
            screen(method, context)
        except CallError as error:
            if method in ACTS:
                claimed = claims.read(_headers(context))
                models = [claimed.model] if claimed.model else []
                details = "claims to be a dry run: " * claimed.is_dry_run + error.details
                call = self._call(ACTS[method], context, models=models)
                self._auditor.refused(call, CallError(error.code, details))
            raise

    async def _change(self, method: str, serve: Any, request: Any, context: Context) -> Any:
        if claims.is_dry_run(request):
            return await serve(request, context)
        call = self._call(ACTS[method], context, **await _subjects(request))
        with self._auditor.recording(call):
            return await serve(request, context)

    async def _drain(
        self, method: str, serve: Any, request: Any, context: Context
    ) -> AsyncGenerator[pb.DrainProgress]:
        """The node that was called makes the record, as only it knows the caller."""
        node, drain = (request.node, request.drain) if method == "DrainNode" else ("", request)
        act = NodeAct.DRAIN_CANCEL if drain.cancel else NodeAct.DRAIN
        call = self._call(act, context, node=node or self._node_id)
        async with aclosing(serve(request, context)) as replies:
            with self._auditor.recording(call):
                first = await anext(replies)
                self._auditor.made()
            yield first
            async for progress in replies:
                yield progress

    def _call(self, act: str, context: Context, **subjects: Any) -> AuditedCall:
        headers = _headers(context)
        authorization, address = (
            self._rights.presented(headers),
            host_of(str(headers.get(PEER, ""))),
        )
        claimed = claims.read(headers)
        return self._auditor.call(act, authorization, address, Door.COMMAND, claimed, **subjects)


def _headers(context: Context) -> dict[str, object]:
    return dict(tuple(context.invocation_metadata() or ()))


async def _subjects(request: Any) -> dict[str, Any]:
    match request:
        case pb.ApplyRequest():
            objects, owners = {}, {}

            def add(spec: Any) -> None:
                objects[spec.name] = spec.manager.name
                owners[spec.name] = request.owner or spec.owner

            await in_slices(request.specs, add)
            return {"models": list(objects), "objects": objects, "asked_owners": owners}
        case pb.ChangeOwnersRequest():
            return {"owners": [*(owner.name for owner in request.owners), *request.deleted]}
        case pb.ModelRequest():
            return {"models": [request.model], "objects": {request.model: request.manager}}
        case pb.RollbackRequest() | pb.PromoteRequest():
            return {"models": [request.model]}
        case pb.StatusRequest():
            return {"models": list(request.models)}
    return {}


def _names(record: AuditRecord, model: str) -> bool:
    return model in ("", record.model) or model in record.models


async def listed(view: View, request: pb.AuditRequest, caller: Caller) -> pb.AuditResponse:
    """The filters see only what the caller may, and an unknown name is no error."""
    model, owner, response = request.model, request.owner, pb.AuditResponse()
    since = time.time() - request.within_s if request.within_s else 0.0
    found: list[AuditRecord] = []

    def look_at(stored: AuditRecord) -> None:
        if stored.at < since or (request.only_refused and not stored.refused):
            return
        is_a_count = stored.act == DROPPED or (model and stored.act == MERGED)
        if not (is_a_count or _names(stored, model)):
            return
        if (record := audit.as_seen(stored, view.fleet, caller)) is None:
            return
        if owner in ("", record.owner, record.actor.owner, record.former_owner, *record.owners):
            if is_a_count:
                response.dropped += record.count
            elif _names(record, model):
                found.append(replace(record, model=model) if model else record)

    await in_slices((record for page in view.audit.pages() for record in page), look_at)
    found.sort(key=attrgetter("at"))
    await in_slices(found[-request.limit :], lambda each: codec.fill(response.records.add(), each))
    response.unaudited_nodes.extend(n.id for n in view.fleet.nodes.values() if n.is_outdated)
    return response
