"""The calls of the admin client that drain a node, or ask what that would do."""

from collections.abc import Callable
from contextlib import aclosing

from mesh.state import Phase
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.records.codec import read
from triton_mesh._errors import ErrorCode, MeshError
from triton_mesh._queries import Queries
from triton_mesh._results import DrainForecast, DrainProgress


class Draining(Queries):
    async def drain(
        self,
        node: str | None = None,
        *,
        wait: bool = False,
        cancel: bool = False,
        timeout: float | None = None,
        on_change: Callable[[DrainProgress], object] | None = None,
    ) -> DrainProgress:
        """Drain a node, by default the one at `server`. What it left behind is in `stranded` and
        `unfinished`, and `reasons` says why a model gets no new copy."""
        request, progress = pb.DrainRequest(wait=wait, cancel=cancel), None
        if name := _name(node):
            named = pb.DrainNodeRequest(node=name, drain=request)
            stream = self._connection.stream("DrainNode", named, timeout)
        else:
            stream = self._connection.stream("Drain", request, timeout)
        async with aclosing(stream) as replies:
            async for reply in replies:
                before, progress = progress, read(DrainProgress, reply)
                if wait and not cancel and progress.phase == Phase.SERVING:
                    message = f"the drain of {progress.node} was cancelled"
                    raise MeshError(ErrorCode.CONFLICT, message)
                if on_change and progress != before:  # Or else only its freshness is news.
                    on_change(progress)
        assert progress
        return progress

    async def drain_dry_run(self, node: str | None = None) -> DrainForecast:
        """Ask the planner what `drain` would do, and change nothing. Look at the result's `ok`."""
        reply = await self._call("DryRunDrain", pb.NodeRequest(node=_name(node)))
        return read(DrainForecast, reply)


def _name(node: str | None) -> str:
    """An empty name, as from a variable that is not set, must not drain the node that is called."""
    if node == "":
        raise MeshError(ErrorCode.INVALID, "the node's name is empty")
    return node or ""
