"""The controller's copy of the mesh's models, kept current by a watch on one sidecar."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import NamedTuple

from mesh.freshness import STALE_AFTER_S
from mesh.spec import Spec
from sidecar.base.log import ThrottledLog
from triton_mesh import AsyncMesh, ErrorCode, Freshness, MeshError, ModelStatus, Statuses

Changed = Callable[[Iterable[str] | None], None]  # Takes the names that changed, or None for all.

CALL_TIMEOUT_S = 30.0
_RETRY_S = 0.5
_ABOUT_THE_TOKEN = (ErrorCode.PERMISSION_DENIED, ErrorCode.UNAUTHENTICATED)


class WrongToken(Exception):
    """The controller's token may not write its owner's models."""


class Model(NamedTuple):
    spec: Spec
    report: ModelStatus


class MeshView:
    def __init__(self, server: str) -> None:
        self.api = AsyncMesh(server, on_freshness=self._note_freshness)
        self.models: dict[str, Model] = {}
        self.current = False
        self._trouble = ThrottledLog("the mesh")
        self._staleness = ThrottledLog("the sidecar's view of the mesh")

    async def follow(self, changed: Changed) -> None:
        """Each try uses a new connection, which the Service may route to another pod. The old
        connection closes when its last call ends."""
        while True:
            try:
                await self._watch(changed)
            except MeshError as error:
                self._trouble.report(error)
            self.current = False
            await asyncio.sleep(_RETRY_S)
            with suppress(MeshError):  # A certificate is being renewed, so keep the old one.
                self.api = AsyncMesh(self.api.server, on_freshness=self._note_freshness)

    async def require_rights(self, owner: str) -> None:
        """Waits for a sidecar's answer. Otherwise every object would be blamed for the token."""
        while True:
            try:
                return await asyncio.wait_for(self.api.require_manager(owner), CALL_TIMEOUT_S)
            except (MeshError, TimeoutError) as error:
                if isinstance(error, MeshError) and error.code in _ABOUT_THE_TOKEN:
                    raise WrongToken(
                        f"the controller cannot write the models of {owner}: {error.message}\n"
                        "Set --owner to its token's owner, or give it another token. A sidecar of "
                        "release 0.1.0 takes only the admin token from a controller."
                    ) from None
            await asyncio.sleep(_RETRY_S)  # `follow` reports a mesh that is away.

    async def _watch(self, changed: Changed) -> None:
        """Returns when the sidecar's view is stale, as another pod may still reach etcd."""
        async with aclosing(self.api.watch_specs()) as updates:
            async for update, specs in updates:
                if self.api.freshness and self.api.freshness.stale:
                    self.current = False
                    await asyncio.sleep(STALE_AFTER_S)  # Each new watch sends every model.
                    return
                self._take(update, specs, changed)

    def _note_freshness(self, freshness: Freshness) -> None:
        if freshness.sound:
            self._staleness.clear()
        else:
            self._staleness.report(freshness.cause or freshness.warning)

    def _take(self, update: Statuses, specs: Sequence[Spec], changed: Changed) -> None:
        """The first update of a watch has every model."""
        first, self.current = not self.current, True
        if first:
            self.models = {}
            self._trouble.clear()
        for spec, report in zip(specs, update.models, strict=True):
            self.models[report.name] = Model(spec, report)
        for name in update.deleted:
            self.models.pop(name, None)
        changed(None if first else [*(report.name for report in update.models), *update.deleted])
