"""The controller's copy of the mesh's models."""

import asyncio

from mesh.freshness import Freshness
from triton_mesh import Statuses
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
