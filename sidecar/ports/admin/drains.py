"""Starts, cancels and follows the drain of this node, or of another one by its name."""

import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from grpc import StatusCode

from mesh.node.drain import hindrance
from mesh.state import Phase
from sidecar.front.peers import Peers
from sidecar.node.runner import NodeRunner
from sidecar.ports.admin import dating, delegation
from sidecar.protocols.calls.errors import CallError, Lost, Refused
from sidecar.protocols.pb import admin_pb2 as pb
from sidecar.records.view import View

_POLL_S = 1.0
_ANSWER_S = 15.0


class Drains:
    def __init__(self, node_id: str, view: View, node: NodeRunner, peers: Peers) -> None:
        self._node_id, self._view, self._node, self._peers = node_id, view, node, peers

    async def follow(
        self, name: str, request: pb.DrainRequest, is_closed: Callable[[], bool]
    ) -> AsyncGenerator[pb.DrainProgress]:
        """Yields the drain's progress, and with `wait` each change of it until its end."""
        progress = await self._ask(name, "Drain", request)
        while True:
            seen = pb.DrainProgress()
            seen.CopyFrom(progress)  # Whoever takes the reply adds to it.
            yield (sent := progress)
            if not request.wait or seen.phase in (Phase.SERVING, Phase.DRAINED):
                return
            while (progress := await self._ask(name, "AwaitDrain", seen)) == seen:
                if is_closed():
                    details = f"{self._node_id} is exiting. To follow the drain, ask another node."
                    raise CallError(StatusCode.UNAVAILABLE, details)
                if dating.is_outdated(sent, self._view):
                    break

    async def Drain(self, request: pb.DrainRequest) -> pb.DrainProgress:
        if not request.cancel:
            self._node.begin_drain()
        elif not self._node.cancel_drain():
            details = f"{self._node_id} has been told to exit, so its drain cannot be cancelled"
            raise CallError(StatusCode.FAILED_PRECONDITION, details)
        return self._progress()

    async def AwaitDrain(self, seen: pb.DrainProgress) -> pb.DrainProgress:
        await self._node.changed.until(lambda: self._progress() != seen, _POLL_S)
        return self._progress()

    def _progress(self) -> pb.DrainProgress:
        drain, fleet = self._node.departure.drain, self._view.fleet
        return pb.DrainProgress(
            node=self._node_id,
            phase=drain.phase,
            waiting_for=drain.waiting_for,
            stranded=drain.stranded,
            unfinished=drain.unfinished,
            reasons={m: why for m in drain.waiting_for if (why := hindrance(fleet, m))},
        )

    async def _ask(self, name: str, method: str, request: Any) -> Any:
        if name == self._node_id:
            return await getattr(self, method)(request)
        if not self._view.synced:
            details = f"{self._node_id} is waiting for etcd, so it knows no other node yet"
            raise CallError(StatusCode.UNAVAILABLE, details)
        node = delegation.registered(self._view.fleet, name, time.time())
        try:
            return await delegation.ask(self._peers, node, method, request, _ANSWER_S)
        except CallError as error:
            if error.code is StatusCode.UNIMPLEMENTED:
                details = (
                    f"{name} runs an earlier release, which takes no drain from another node. "
                    f"Nothing was changed. Leave its name out, and give --server {node.address}"
                )
                raise CallError(StatusCode.FAILED_PRECONDITION, details) from None
            if isinstance(error, Lost | Refused) or error.code is StatusCode.DEADLINE_EXCEEDED:
                details = (
                    f"{self._node_id} has no answer from {name}: {error}. It is safe to repeat."
                )
                raise CallError(StatusCode.UNAVAILABLE, details) from None
            raise
