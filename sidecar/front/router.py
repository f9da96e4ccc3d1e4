"""Takes a request to a copy that will answer it, wherever that is. Bytes in, bytes out."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from grpc import StatusCode

from mesh import words
from mesh.routing import Holder, Rank, Route, choices
from sidecar.front import calls, wire
from sidecar.front.calls import Call, CallError, Full, Lost, Refused
from sidecar.front.host import Host
from sidecar.front.links import Peers
from sidecar.front.routes import Routes
from sidecar.node.meter import Meter
from sidecar.settings import Limits
from sidecar.store.view import View

_TRY_AGAIN_S = 0.2  # While the view names copies that do not answer.


class Router:
    def __init__(
        self, node_id: str, limits: Limits, view: View, host: Host, peers: Peers, meter: Meter
    ) -> None:
        self.routes = Routes(view)
        self._node_id, self._limits, self._view = node_id, limits, view
        self._host, self._peers, self._meter = host, peers, meter
        self._in_flight: Counter[tuple[str, str]] = Counter()
        self._waiting = self._waiting_bytes = 0

    async def call(self, call: Call) -> bytes:
        model = self.model_of(call)
        if call.hop:
            return await self._serve_for_peer(call, model)
        attempt = Attempt(call, model)
        with ExitStack() as stack:
            while True:
                route = self.route(model)
                if (reply := await self.offer(attempt, route)) is not None:
                    return reply
                await self._wait(attempt, route, stack)

    def model_of(self, call: Call) -> str:
        if len(call.payload) > self._limits.message_bytes:
            sizes = words.size(len(call.payload)), words.size(self._limits.message_bytes)
            details = "the request is {}, more than the limit of {} (--max-message-size)"
            raise CallError(StatusCode.RESOURCE_EXHAUSTED, details.format(*sizes))
        try:
            return wire.text(call.payload, wire.NAME)
        except wire.Malformed as error:
            raise CallError(StatusCode.INVALID_ARGUMENT, f"malformed request: {error}") from None

    def route(self, model: str) -> Route:
        if not self._view.synced:
            raise CallError(StatusCode.UNAVAILABLE, "this node has yet to read the mesh from etcd")
        route = self.routes.get(model)
        if route is None:
            details = f"Request for unknown model: '{model[:200]}' is not found"
            raise CallError(StatusCode.NOT_FOUND, details)
        return route

    async def offer(self, attempt: "Attempt", route: Route) -> bytes | None:
        """Offer the request to each copy in turn. None if no copy took it."""
        model = attempt.model
        holders = choices(
            route, self._node_id, lambda holder: self._in_flight[model, holder.node], random.random
        )
        full = None
        for holder in holders:  # The list grows as refusals name other holders.
            try:
                return await self._send(attempt.call, model, holder)
            except Full as error:
                full = error
            except Refused as error:
                attempt.last_refusal = error.details
                known = {(h.node, h.revision) for h in holders}
                holders += [h for h in error.holders if (h.node, h.revision) not in known]
            except Lost as error:
                if attempt.lost:
                    raise CallError(error.code, error.details) from None
                attempt.lost = True
        if full:
            raise CallError(full.code, full.details)
        return None

    async def _send(self, call: Call, model: str, holder: Holder) -> bytes:
        key = model, holder.node
        self._in_flight[key] += 1
        try:
            if holder.node == self._node_id:
                return await self._host.call(call, model, holder.revision)
            metadata = (*call.metadata, (calls.HOP, holder.revision))
            link = self._peers.link(holder.address)
            return await link.unary(call.method, call.payload, metadata, call.timeout_s())
        finally:
            self._in_flight[key] -= 1
            if not self._in_flight[key]:
                del self._in_flight[key]

    async def _serve_for_peer(self, call: Call, model: str) -> bytes:
        """A forwarded request is served here or refused, never forwarded again."""
        try:
            return await self._host.call(call, model, call.hop)
        except Refused as refusal:
            if route := self.routes.get(model):
                refusal.holders = [h for h in route.holders if h.rank is not Rank.CLOSING]
            raise

    async def _wait(self, attempt: "Attempt", route: Route, stack: ExitStack) -> None:
        """Until it is worth offering the request again."""
        model, now = attempt.model, time.monotonic()
        self._meter.asked_for(model)
        if route.refusal:
            raise CallError(StatusCode.UNAVAILABLE, route.refusal)
        if not attempt.waiting_since:
            attempt.waiting_since = now
            stack.enter_context(self._seat(attempt))
        left_s = attempt.waiting_since + self._limits.wait_s - now
        if left_s <= 0:
            status = self._view.fleet.status(model)
            why = attempt.last_refusal or (status.reason if status else "waiting for the planner")
            waited = words.duration(self._limits.wait_s)
            details = f"{model} had no ready copy for {waited} (--max-wait): {why}"
            raise CallError(StatusCode.UNAVAILABLE, details)
        await self.routes.changed(
            model, route, min(_TRY_AGAIN_S, left_s) if route.holders else left_s
        )

    @contextmanager
    def _seat(self, attempt: "Attempt") -> Iterator[None]:
        size, limits = len(attempt.call.payload), self._limits
        crowded = ""
        if self._waiting >= limits.waiting_requests:
            crowded = f"{self._waiting} requests wait for loads (--max-waiting)"
        elif self._waiting and self._waiting_bytes + size > limits.waiting_bytes:
            crowded = f"{words.size(self._waiting_bytes)} wait for loads (--max-waiting-size)"
        if crowded:
            details = f"{attempt.model} has no ready copy, and already {crowded}"
            raise CallError(StatusCode.RESOURCE_EXHAUSTED, details)
        self._waiting += 1
        self._waiting_bytes += size
        try:
            with self._meter.waiting(attempt.model):
                yield
        finally:
            self._waiting -= 1
            self._waiting_bytes -= size


class Attempt:
    """What has happened to one request so far."""

    __slots__ = ("call", "last_refusal", "lost", "model", "waiting_since")

    def __init__(self, call: Call, model: str) -> None:
        self.call, self.model = call, model
        self.lost = False  # A connection broke under it. That is forgiven once.
        self.last_refusal = ""
        self.waiting_since = 0.0
