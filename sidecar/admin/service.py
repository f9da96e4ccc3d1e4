"""The gRPC face of the admin API. Its calls hold no tokens, so they never hold up a drain."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from grpc import StatusCode

from mesh.fleet import Touched
from mesh.plan.explain import explain
from mesh.spec import Spec
from mesh.state import Phase
from sidecar.admin import reports
from sidecar.admin.doctor import Doctor
from sidecar.admin.specs import Specs, unknown_model
from sidecar.base.concurrency import in_slices
from sidecar.calls import caller
from sidecar.calls.call import CallError
from sidecar.grpc_port.server import Context
from sidecar.node.drainer import Drainer
from sidecar.pb import admin_pb2 as pb
from sidecar.pb import records_pb2
from sidecar.records import codec
from sidecar.records.events import Events
from sidecar.records.view import View
from sidecar.settings import Settings
from sidecar.storage import SourceError, Storage


class Admin:
    def __init__(
        self,
        settings: Settings,
        view: View,
        storage: Storage,
        drainer: Drainer,
        events: Events,
        doctor: Doctor,
    ) -> None:
        self._events, self._doctor = events, doctor
        self._settings, self._view, self._fleet = settings, view, view.fleet
        self._storage, self._drainer = storage, drainer
        self._specs = Specs(view, storage)
        self._closed = False

    def close(self) -> None:
        """End the watches, which would hold up the server's exit."""
        self._closed = True

    async def Apply(self, request: pb.ApplyRequest, context: Context) -> pb.ApplyResponse:
        async with self._answering(context, changes=True):
            specs = await in_slices(request.specs, lambda message: codec.read(Spec, message))
            changes = await self._specs.apply(specs, request.owner, request.prune, request.dry_run)
            return pb.ApplyResponse(changes=changes)

    async def Delete(self, request: pb.ModelRequest, context: Context) -> pb.ChangeResponse:
        async with self._answering(context, changes=True):
            return pb.ChangeResponse(message=await self._specs.delete(request.model))

    async def Retry(self, request: pb.ModelRequest, context: Context) -> pb.ChangeResponse:
        async with self._answering(context, changes=True):
            return pb.ChangeResponse(message=await self._specs.retry(request.model))

    async def Reload(self, request: pb.ModelRequest, context: Context) -> pb.ChangeResponse:
        async with self._answering(context, changes=True):
            return pb.ChangeResponse(message=await self._specs.reload(request.model))

    async def Rollback(self, request: pb.ModelRequest, context: Context) -> pb.ChangeResponse:
        async with self._answering(context, changes=True):
            return pb.ChangeResponse(message=await self._specs.rollback(request.model))

    async def Drain(
        self, request: pb.DrainRequest, context: Context
    ) -> AsyncIterator[pb.DrainProgress]:
        drainer = self._drainer
        async with self._answering(context, changes=True, needs_view=False):
            if not request.cancel:
                drainer.begin()
            elif not drainer.cancel():
                details = "this node has been told to exit, so its drain cannot be cancelled"
                raise CallError(StatusCode.FAILED_PRECONDITION, details)
        while True:
            drain = drainer.drain
            yield pb.DrainProgress(
                node=self._settings.node_id,
                phase=drain.phase,
                waiting_for=drain.waiting_for,
                stranded=drain.stranded,
            )
            if not request.wait or drain.phase in (Phase.SERVING, Phase.DRAINED):
                return
            while drainer.drain == drain:
                await drainer.changed.wait()

    async def ListRepository(
        self, request: pb.ListRepositoryRequest, context: Context
    ) -> pb.ListRepositoryResponse:
        async with self._answering(context, changes=True):
            models = await self._storage.list_models(request.repository, request.storage_key)
            return pb.ListRepositoryResponse(sources=dict(models))

    async def Export(self, _: pb.ExportRequest, context: Context) -> pb.ExportResponse:
        async with self._answering(context):
            specs = [spec for _, spec in sorted(self._fleet.specs.items())]
            messages = await in_slices(specs, lambda spec: codec.fill(records_pb2.Spec(), spec))
            return pb.ExportResponse(specs=messages)

    async def GetStatus(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        async with self._answering(context):
            self._require(request.models)
            return await self._status(request.models or self._fleet.specs)

    async def WatchStatus(
        self, request: pb.StatusRequest, context: Context
    ) -> AsyncIterator[pb.StatusResponse]:
        async with self._answering(context):
            self._require(request.models)
        only = set(request.models)
        stale, first = set(only or self._fleet.specs), True

        def notice(touched: Touched) -> None:
            stale.update(touched.models & only if only else touched.models)

        self._view.listeners.append(notice)
        try:
            while not self._closed:
                names = list(stale)
                stale.clear()
                if names or first:
                    first = False
                    yield await self._status(names)
                await asyncio.sleep(0.05)
        finally:
            self._view.listeners.remove(notice)

    async def ListNodes(self, _: pb.NodesRequest, context: Context) -> pb.NodesResponse:
        async with self._answering(context):
            planner = self._view.election.node if self._view.election else ""
            return pb.NodesResponse(nodes=reports.node_reports(self._fleet, planner))

    async def ListEvents(self, request: pb.EventsRequest, context: Context) -> pb.EventsResponse:
        async with self._answering(context):
            events = [e for e in reversed(self._events.recent()) if request.model in ("", e.model)]
            if request.model and not events:
                self._require([request.model])
            messages = await in_slices(events, lambda e: codec.fill(records_pb2.Event(), e))
            return pb.EventsResponse(events=messages)

    async def Diagnose(self, _: pb.DiagnoseRequest, context: Context) -> pb.DiagnoseResponse:
        async with self._answering(context, changes=True, needs_view=False):
            return pb.DiagnoseResponse(checks=await self._doctor.examine())

    async def Explain(self, request: pb.ModelRequest, context: Context) -> pb.ExplainResponse:
        async with self._answering(context):
            self._require([request.model])
            found = explain(self._fleet, request.model, time.time(), self._settings.policy)
            lines = [pb.ExplainResponse.Line(node=node, text=text) for node, text in found.nodes]
            return pb.ExplainResponse(headline=found.headline, nodes=lines)

    def _require(self, models: Iterable[str]) -> None:
        for model in models:
            if model not in self._fleet.specs:
                raise unknown_model(model)

    async def _status(self, names: Iterable[str]) -> pb.StatusResponse:
        response = pb.StatusResponse()

        def add(name: str) -> None:
            if name in self._fleet.specs:
                response.models.append(reports.model_report(self._fleet, name))
            else:
                response.deleted.append(name)

        await in_slices(sorted(names), add)
        return response

    @asynccontextmanager
    async def _answering(
        self, context: Context, changes: bool = False, needs_view: bool = True
    ) -> AsyncIterator[None]:
        presented = str(dict(tuple(context.invocation_metadata() or ())).get("authorization", ""))
        try:
            if changes:
                self._settings.rights.require_admin(caller.of(context), presented)
            else:
                self._settings.rights.require_inference(presented)
            if needs_view and not self._view.synced:
                cause = self._view.trouble.cause or "it is reading the mesh"
                raise CallError(StatusCode.UNAVAILABLE, f"this node is waiting for etcd: {cause}")
            yield
        except CallError as error:
            await context.abort(error.code, error.brief())
        except (codec.CorruptRecord, SourceError) as error:
            await context.abort(StatusCode.INVALID_ARGUMENT, str(error))
