"""Carries out what `mesh.traffic.request` decides: offers a request to copies, and waits."""

import random
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from time import monotonic

from grpc import StatusCode

from mesh.traffic.request import Effect, EntryNode, Fail, Request, Wait, unknown_model
from mesh.traffic.routing import Holder, Route
from sidecar.base.metrics import Metrics
from sidecar.calls import requests
from sidecar.calls.call import Call
from sidecar.calls.errors import CallError, Full, Lost, NotOpen, Refused
from sidecar.front.counting import RequestCounter
from sidecar.front.host import Host
from sidecar.front.limits import Claim, RequestLimits
from sidecar.front.links import Peers
from sidecar.front.routes import Routes
from sidecar.node.serving import Serving
from sidecar.records.view import View, WritesRefused

Send = Callable[[Call, str, Holder], Awaitable[bytes]]


class Router:
    def __init__(
        self,
        node_id: str,
        view: View,
        routes: Routes,
        host: Host,
        peers: Peers,
        serving: Serving,
        limits: RequestLimits,
        max_wait_s: float,
        metrics: Metrics,
        counter: RequestCounter,
    ) -> None:
        self.node_id, self.routes, self.host, self.peers = node_id, routes, host, peers
        self.limits = limits
        self._serving, self._metrics, self._counter = serving, metrics, counter
        self._specs = view.fleet.specs
        self._node = EntryNode(node_id, view.fleet, routes.get, random.random, max_wait_s)
        view.subscribe(WritesRefused, self._on_writes_refused)

    def call(self, call: Call) -> Awaitable[bytes]:
        model = self.model_of(call)
        if call.hop:
            return self._serve_peer(call, model)
        request = Request(self._node, model, call.payload, requests.READERS[call.method])
        claim = Claim(self.limits.in_flight, model, len(call.payload) + call.held_bytes)
        return self.deliver(call, model, request, self.send, claim)

    def model_of(self, call: Call) -> str:
        model = requests.model_of(call)
        call.known_model = model if model in self._specs else ""
        return model

    def route(self, model: str) -> Route:
        if route := self.routes.get(model):
            return route
        raise _error(unknown_model(model))

    def request(
        self, call: Call, model: str, prefers: Callable[[Holder], bool] | None = None
    ) -> Request:
        return Request(self._node, model, call.payload, requests.READERS[call.method], prefers)

    def send(self, call: Call, model: str, holder: Holder) -> Awaitable[bytes]:
        if holder.node == self.node_id:
            return self.host.call(call, model, holder.revision)
        metadata = (*call.metadata, *self.peers.metadata(holder.revision))
        link = self.peers.link(holder.address)
        return link.unary(call.method, call.payload, metadata, call.timeout_s())

    async def deliver(
        self, call: Call, model: str, request: Request, send: Send, claim: Claim | None
    ) -> bytes:
        """Returns a copy's answer, and releases the claim. A request without one only asks about
        the model: it neither waits for a load nor causes one."""
        waiting = None
        try:
            effect = request.start(monotonic())
            while True:
                if isinstance(effect, Holder):
                    if effect.node != self.node_id:
                        self._counter.forwards += 1
                    try:
                        return await send(call, model, effect)
                    except (Refused, Lost) as error:
                        effect = self._not_taken(request, error)
                elif isinstance(effect, Wait) and claim:
                    waiting = waiting or self._begin_waiting(model, claim)
                    await self.routes.changed(model, effect.seen, effect.timeout_s)
                    effect = request.resume(monotonic())
                elif isinstance(effect, Wait):
                    raise CallError(StatusCode.UNAVAILABLE, f"{model} has no ready copy")
                else:
                    if effect.demand and claim:
                        self._serving.note_demand(model)
                    raise _error(effect)
        finally:
            request.end()
            if claim:
                claim.release()
            if waiting:
                waiting.close()

    def check_version(self, call: Call, model: str) -> None:
        """Refuse a peer's request for a version that its copy lacks and another has. The peer's
        view may be behind, or of a release that knows no versions."""
        route = self.routes.get(model)
        if route and route.mixed:
            version, step = requests.READERS[call.method](call.payload)
            having = route.to_version(version).holders
            lacking = {(h.node, h.revision) for h in route.holders if h not in having}
            if (self.node_id, call.hop) in lacking and (step is None or step.start):
                raise NotOpen(f"revision {call.hop} of {model} has no version {version}", having)

    def with_holders(self, refusal: Refused, model: str) -> Refused:
        """Name the copies that this node knows, so that a stale view still finds the model."""
        if not refusal.holders and (route := self.routes.get(model)):
            refusal.holders = route.holders
        return refusal

    async def _serve_peer(self, call: Call, model: str) -> bytes:
        """A forwarded request is served here or refused, never forwarded again."""
        claim = None
        try:
            if call.forget_age_s is not None:
                self._serving.forget_sequence(call, model, call.hop, call.forget_age_s)
                raise NotOpen("forgotten")
            # Statistics skip the limits, as the above does: both are short, and refusing them
            # would leave a sum wrong or a sequence stale.
            if call.method != "ModelStatistics":
                claim = Claim(self.limits.in_flight, model, len(call.payload))
            self.check_version(call, model)
            return await self.host.call(call, model, call.hop)
        except Refused as refusal:
            raise self.with_holders(refusal, model) from None
        finally:
            if claim:
                claim.release()

    def _on_writes_refused(self, notice: WritesRefused) -> None:
        self._node.cannot_load = notice.cause
        self.routes.interrupt()

    def _not_taken(self, request: Request, error: Refused | Lost) -> Effect:
        now, retries = monotonic(), self._metrics.retries
        if isinstance(error, Lost):
            retries.labels("lost").inc()
            return request.lost(error.details, now)
        if isinstance(error, Full):
            retries.labels("full").inc()
            exhausted = error.code is StatusCode.RESOURCE_EXHAUSTED
            return request.full(
                "RESOURCE_EXHAUSTED" if exhausted else "UNAVAILABLE", error.details, now
            )
        retries.labels("refused").inc()
        return request.refused(error.details, isinstance(error, NotOpen), error.holders, now)

    def _begin_waiting(self, model: str, claim: Claim) -> ExitStack:
        """The request keeps its place among the waiting until it ends. If it had to find room in
        flight again, a load that many had waited for would end with their being refused."""
        self._serving.note_demand(model)
        claim.move_to(self.limits.waiting)
        waiting = ExitStack()
        waiting.enter_context(self._serving.waiting_for(model))
        waiting.enter_context(self._metrics.waiting.track_inprogress())
        waiting.enter_context(self._metrics.load_wait.time())
        return waiting


def _error(failure: Fail) -> CallError:
    return CallError(StatusCode[failure.code], failure.details)
