"""Sends a request that a new revision has failed to the serving one, as `mesh.interface` asks.

The failure counts against the new revision only if the serving one answers. That answer is dropped.
With no copy to ask, or no room to wait, the failure stays undecided.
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
Decided = Callable[[bool], None]  # It is told whether the old revision has answered.

_BACKLOG, _BACKLOG_BYTES = 1024, 32 * 2**20
_AT_ONCE = 4
_ANSWER_S = 30.0
_HOLDERS_ASKED = 3


class Retrials:
    def __init__(self, fleet: Fleet, node_id: str) -> None:
        self._fleet, self._node_id = fleet, node_id
        self._waiting: asyncio.Queue[tuple[Call, Decided]] = asyncio.Queue(_BACKLOG)
        self._held_bytes = 0

    def add(self, call: Call, decided: Decided) -> None:
        if not self._waiting.full() and self._held_bytes < _BACKLOG_BYTES:
            self._held_bytes += sum(map(len, call.pieces))
            self._waiting.put_nowait((call, decided))

    async def run(self, offer: Offer) -> None:
        async def work() -> None:
            while True:
                await self._decide(offer, *await self._waiting.get())

        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))

    async def _decide(self, offer: Offer, call: Call, decided: Decided) -> None:
        if (is_answered := await self._is_answered(offer, call)) is not None:
            decided(is_answered)
        self._held_bytes -= sum(map(len, call.pieces))

    async def _is_answered(self, offer: Offer, call: Call) -> bool | None:
        route = routing.route(self._fleet, call.model)
        if route is None or not route.rival:  # The trial is over.
            return False
        for holder in route.to_revision(route.rival).holders[:_HOLDERS_ASKED]:
            try:
                async with asyncio.timeout(_ANSWER_S):
                    reply = await offer(_as_shadow(call, holder.node == self._node_id), holder)
                return not passed_http.failure_in(call.method, reply)
            except Refused:
                continue
            except (CallError, TimeoutError):
                return False
        return None


def _as_shadow(call: Call, is_local: bool) -> Call:
    method, payload, metadata = call.method, b"".join(call.pieces), call.envelope.metadata
    if method == "ModelStreamInfer":
        method, payload = "ModelInfer", requests.as_unary(payload)
    if not is_local:
        metadata += ((SHADOW, "1"),)
    envelope = replace(call.envelope, metadata=metadata, shadow=True)
    return Call(method, call.model, payload, envelope, monotonic() + _ANSWER_S, caller=call.caller)
