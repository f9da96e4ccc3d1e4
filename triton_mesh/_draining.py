"""The call of the admin client that drains a node."""

from collections.abc import Callable
from contextlib import aclosing

from mesh.state import Phase
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.records.codec import read
from triton_mesh._errors import ErrorCode, MeshError
from triton_mesh._queries import Queries
from triton_mesh._results import DrainProgress


class Draining(Queries):
    async def drain(
        self,
        *,
        wait: bool = False,
        cancel: bool = False,
        timeout: float | None = None,
        on_change: Callable[[DrainProgress], object] | None = None,
    ) -> DrainProgress:
        """Drain the node at `server`. What it left behind is in `stranded` and `unfinished`."""
        request, progress = pb.DrainRequest(wait=wait, cancel=cancel), None
        async with aclosing(self._connection.stream("Drain", request, timeout)) as replies:
            async for reply in replies:
                progress = read(DrainProgress, reply)
                if wait and not cancel and progress.phase == Phase.SERVING:
                    message = f"the drain of {progress.node} was cancelled"
                    raise MeshError(ErrorCode.CONFLICT, message)
                if on_change:
                    on_change(progress)
        assert progress
        return progress
