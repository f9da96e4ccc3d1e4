"""Sends a request that a new revision has failed to the serving one, as `mesh.interface` asks.

The failure counts against the new revision only if the serving one answers. That answer is dropped.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from time import monotonic

from mesh.fleet import Fleet
from mesh.traffic import routing
from mesh.traffic.routing import Holder
from sidecar.protocols.calls import passed_http, requests
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.envelope import SHADOW
from sidecar.protocols.calls.errors import CallError, Refused

Offer = Callable[[Call, Holder], Awaitable[bytes]]

_BACKLOG, _BACKLOG_BYTES = 1024, 32 * 2**20
_AT_ONCE = 4
_ANSWER_S = 30.0
_HOLDERS_ASKED = 3


class Retrials:
    def __init__(self, fleet: Fleet, node_id: str) -> None:
        self._fleet, self._node_id = fleet, node_id
        self._waiting: asyncio.Queue[tuple[Call, Callable[[], None]]] = asyncio.Queue(_BACKLOG)
        self._held_bytes = 0

    def add(self, call: Call, count: Callable[[], None]) -> None:
        """`count` is called if the failure counts. One for which there is no room stays excused."""
        if not self._waiting.full() and self._held_bytes < _BACKLOG_BYTES:
            self._held_bytes += sum(map(len, call.pieces))
            self._waiting.put_nowait((call, count))

    async def run(self, offer: Offer) -> None:
        async def work() -> None:
            while True:
                await self._decide(offer, *await self._waiting.get())

        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))

    async def _decide(self, offer: Offer, call: Call, count: Callable[[], None]) -> None:
        if await self._is_answered(offer, call):
            count()
        self._held_bytes -= sum(map(len, call.pieces))

    async def _is_answered(self, offer: Offer, call: Call) -> bool:
        route = routing.route(self._fleet, call.model)
        if route is None or route.serving == route.latest:  # The rollout is over.
            return False
        for holder in route.to_revision(route.serving).holders[:_HOLDERS_ASKED]:
            try:
                async with asyncio.timeout(_ANSWER_S):
                    reply = await offer(_as_shadow(call, holder.node == self._node_id), holder)
                return not passed_http.failure_in(call.method, reply)
            except Refused:
                continue
            except (CallError, TimeoutError):
                return False
        return False


def _as_shadow(call: Call, is_local: bool) -> Call:
    method, payload, metadata = call.method, b"".join(call.pieces), call.envelope.metadata
    if method == "ModelStreamInfer":
        method, payload = "ModelInfer", requests.as_unary(payload)
    if not is_local:
        metadata += ((SHADOW, "1"),)
    envelope = replace(call.envelope, metadata=metadata, shadow=True)
    return Call(method, call.model, payload, envelope, monotonic() + _ANSWER_S)
