"""Triton's repository calls, which here read and change the mesh's specs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grpc import StatusCode
from tritonclient.grpc import service_pb2 as pb

from mesh import changes, privacy
from mesh.changes import TROUBLE
from mesh.ownership import Author
from mesh.repository_calls import index_entry, load_is_over, load_state
from mesh.spec import Spec
from sidecar.base.concurrency import in_slices
from sidecar.front.service import Method
from sidecar.ports.admin.auditor import Auditor
from sidecar.ports.admin.sources import Sources
from sidecar.ports.admin.specs import Specs, unknown_model
from sidecar.protocols.calls import requests
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.calls.rights import Rights
from sidecar.records.view import View


class RepositoryApi:
    def __init__(
        self, view: View, specs: Specs, sources: Sources, rights: Rights, auditor: Auditor
    ) -> None:
        self._view, self._fleet, self._sources = view, view.fleet, sources
        self._specs, self._rights, self._auditor = specs, rights, auditor

    def methods(self) -> dict[str, Method]:
        return {
            "RepositoryIndex": self.index,
            "RepositoryModelLoad": self.load,
            "RepositoryModelUnload": self.unload,
        }

    async def index(self, call: Call) -> bytes:
        only_ready = requests.parse(pb.RepositoryIndexRequest, call.payload).ready
        response = pb.RepositoryIndexResponse()

        def add(model: str) -> None:
            # It may just have been deleted.
            if privacy.exists_for(self._fleet, call.caller, model):
                state, reason = index_entry(self._fleet, model)
                if state == "READY" or not only_ready:
                    response.models.add(name=model, state=state, reason=reason)

        await in_slices(sorted(self._fleet.specs), add)
        return bytes(response.SerializeToString())

    async def load(self, call: Call) -> bytes:
        """Like Triton's load, this picks up changed files, and returns once the model serves."""
        with self._authorized(pb.RepositoryModelLoadRequest, call) as (request, author):
            model, waited_for = request.model_name, await self._begin_load(call, request, author)
        await self._view.changed.until(
            lambda: all(load_is_over(self._fleet, m) for m in waited_for)
        )
        if model not in self._fleet.specs:
            raise unknown_model(model)
        state, reason = load_state(self._fleet, model)
        if state in TROUBLE:
            raise CallError(StatusCode.INVALID_ARGUMENT, f"failed to load '{model}': {reason}")
        return b""

    async def _begin_load(self, call: Call, request: Any, author: Author) -> list[str]:
        """Returns the models that the load waits for."""
        if request.parameters:
            details = "a config or files cannot be sent with a load: other nodes must be able to "
            details += "fetch them too. Put them at a source, and use triton-mesh apply."
            raise CallError(StatusCode.INVALID_ARGUMENT, details)
        model = request.model_name
        if not privacy.may_see(self._fleet, call.caller, model):
            raise unknown_model(model)
        changed = await self._sources.differ(model)

        def load(spec: Spec) -> Spec:
            return changes.loaded(spec, load_state(self._fleet, model)[0], changed)

        await self._specs.edit(model, load, author)
        return [model, *await self._specs.reload_users(model, author, call.caller)]

    async def unload(self, call: Call) -> bytes:
        with self._authorized(pb.RepositoryModelUnloadRequest, call) as (request, author):
            # Triton too lets an unknown name pass.
            if privacy.exists_for(self._fleet, call.caller, request.model_name):
                await self._specs.edit(request.model_name, changes.unloaded, author)
        return b""

    @contextmanager
    def _authorized(self, message_type: Any, call: Call) -> Iterator[tuple[Any, Author]]:
        """Checks the caller's right to the change that the block makes, and audits both."""
        request = requests.parse(message_type, call.payload)
        with self._auditor.recording(self._auditor.load_call(call.envelope, request.model_name)):
            yield request, Author(owner=self._rights.require_loader(call.envelope))
