"""The controller's copy of the mesh's models."""

import asyncio

import pytest

from mesh.freshness import Freshness
from sidecar.protocols.pb import admin_pb2
from triton_mesh import ErrorCode, MeshError, Statuses
from triton_mesh.commands.controller import mesh_view


async def test_it_leaves_a_sidecar_whose_view_is_stale_for_another(monkeypatch):
    pods = iter([[Freshness(), Freshness(9, stale=True)], [Freshness()]])

    class Pod:
        def __init__(self, server, on_freshness):
            self.server, self._answers = server, next(pods)

        async def watch_specs(self):
            for freshness in self._answers:
                self.freshness = freshness
                yield Statuses((), (), ()), []
            await asyncio.Event().wait()

    monkeypatch.setattr(mesh_view, "AsyncMesh", Pod)
    monkeypatch.setattr(mesh_view, "STALE_AFTER_S", 0)
    changes = asyncio.Queue()
    following = asyncio.create_task(mesh_view.MeshView("service").follow(changes.put_nowait))
    assert [await changes.get(), await changes.get()] == [None, None]  # Each is a whole new list.
    following.cancel()


@pytest.mark.parametrize("is_upgraded", [True, False])
async def test_a_token_that_cannot_write_the_owners_models_ends_the_controller(is_upgraded):
    async def call(_, request):
        assert request.dry_run
        if not calls:
            calls.append(request)
            raise MeshError(ErrorCode.UNAVAILABLE, "the sidecar is starting")
        if request.owner == "ads-prod" or any(spec.manager.name for spec in request.specs):
            raise MeshError(ErrorCode.PERMISSION_DENIED, "this token is ads's")
        return admin_pb2.ApplyResponse(forecasts=is_upgraded)

    calls, view = [], mesh_view.MeshView("127.0.0.1:1")
    view.api._connection.call = call
    if is_upgraded:
        await view.require_rights("ads")
    with pytest.raises(mesh_view.WrongToken, match="this token is ads's\nSet --owner"):
        await view.require_rights("ads-prod" if is_upgraded else "ads")
    await view.api.close()
