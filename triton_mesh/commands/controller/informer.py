"""Keeps the objects of one kind, by listing and then watching them."""

import asyncio
from contextlib import suppress

from lightkube import ApiError

from sidecar.base.log import ThrottledLog
from triton_mesh.commands.controller import objects
from triton_mesh.commands.controller.kube import KUBE_ERRORS, Kube, cause_of
from triton_mesh.commands.controller.mesh_view import Changed
from triton_mesh.commands.controller.objects import ModelObject, ObjectKind, Terms

_RELIST_S = 300.0  # A watch that has been restarted can miss a deletion, or die in silence.
_RETRY_S, _UNDEFINED_RETRY_S = 1.0, 10.0


class Informer:
    def __init__(self, kube: Kube, kind: ObjectKind, terms: Terms, changed: Changed) -> None:
        self.kind = kind
        self.objects: dict[str, ModelObject] = {}
        self.listed = False  # True while `objects` is complete and being watched.
        self._kube, self._terms, self._changed = kube, terms, changed
        self._trouble = ThrottledLog(f"the list of {kind}s")

    async def run(self) -> None:
        while True:
            try:
                version = await self._list()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RELIST_S):
                        await self._watch(version)
            except KUBE_ERRORS as error:
                self.listed = False
                undefined = isinstance(error, ApiError) and error.status.code == 404
                self._trouble.report("no such kind is defined" if undefined else cause_of(error))
                await asyncio.sleep(_UNDEFINED_RETRY_S if undefined else _RETRY_S)

    async def _list(self) -> str:
        """Replaces `objects` once every page has arrived, and returns the list's version."""
        found, listing = {}, self._kube.list(self.kind)
        async for resource in listing:
            if each := objects.read(self.kind, resource, self._terms):
                found[each.name] = each
        self.objects, self.listed = found, True
        self._trouble.clear()
        self._changed(None)
        return str(listing.resourceVersion)

    async def _watch(self, version: str) -> None:
        async for event, resource in self._kube.watch(self.kind, version):
            name = resource["metadata"]["name"]
            if event != "DELETED" and (each := objects.read(self.kind, resource, self._terms)):
                self.objects[name] = each
            else:
                self.objects.pop(name, None)
            self._changed([name])
