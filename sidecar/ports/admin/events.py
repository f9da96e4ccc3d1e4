"""Answers a question about the event log from this node's view."""

import time
from functools import partial

from grpc import StatusCode

from mesh import privacy
from mesh.events import changes
from mesh.owners import Caller
from sidecar.base.concurrency import in_slices
from sidecar.ports.admin.specs import unknown_model
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.records import codec
from sidecar.records.view import View


async def listed(view: View, request: pb.EventsRequest, caller: Caller) -> pb.EventsResponse:
    model, node, fleet, log = request.model, request.node, view.fleet, view.events
    since = time.time() - request.within_s if request.within_s else 0.0
    shown = partial(privacy.shown, fleet, caller)
    select = partial(log.select, also=changes.last_of(fleet, model), shown=shown)
    events = select(model, node, since, request.limit)
    if not events:
        if model and not (privacy.exists_for(fleet, caller, model) or select(model)):
            raise unknown_model(model)
        if node and not (fleet.last_known(node) or select(node=node)):
            details = f"there is no node named {node[:200]!r}. See: triton-mesh nodes"
            raise CallError(StatusCode.NOT_FOUND, details)
    response = pb.EventsResponse()
    await in_slices(events, lambda e: codec.fill(response.events.add(), e))
    return response
