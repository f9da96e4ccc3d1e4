"""Takes a request to a copy that will answer it, wherever that is. Bytes in, bytes out."""

import random
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass

from grpc import StatusCode

from mesh import humanize
from mesh.traffic import routing, sequences
from mesh.traffic.resends import Resends
from mesh.traffic.routing import Holder, Route
from mesh.traffic.sequences import Step
from sidecar.base import metrics
from sidecar.calls import requests
from sidecar.calls.call import SMALL_BYTES, Call, CallError, Full, Lost, NotOpen, Refused
from sidecar.front.counting import TALLY
from sidecar.front.host import Host
from sidecar.front.limits import Bounds
from sidecar.front.links import Peers
from sidecar.front.routes import Routes
from sidecar.front.waiting import WaitingRoom
from sidecar.records.view import View
from sidecar.settings import Limits


@dataclass(slots=True)
class Attempt:
    """One request on its way, and what has happened to it so far."""

    call: Call
    model: str
    send: Callable[[Call, str, Holder], Awaitable[bytes]]
    prefers: Callable[[Holder], bool] | None = None  # Among copies that are as good.
    answered: bool = False  # A part of the answer has gone to the caller.
    resent: bool = False
    last_refusal: str = ""


class Router:
    def __init__(
        self,
        node_id: str,
        limits: Limits,
        view: View,
        routes: Routes,
        host: Host,
        peers: Peers,
        waiting: WaitingRoom,
    ) -> None:
        self.node_id, self.routes, self.host, self.peers = node_id, routes, host, peers
        self._limits, self._view, self._waiting = limits, view, waiting
        self.bounds = Bounds(
            "in flight",
            (limits.requests, "--max-requests"),
            (limits.request_bytes, "--max-requests-size"),
        )
        self._in_flight: dict[tuple[str, str], int] = {}  # By model and node.
        self._resends = Resends()

    async def call(self, call: Call) -> bytes:
        model = self.model_of(call)
        if call.hop and (call.forget_age_s is not None or call.method == "ModelStatistics"):
            return await self._serve_for_peer(call, model)  # Brief, and wrong if it is left out.
        size_bytes = len(call.payload)
        self.bounds.claim(model, size_bytes)
        try:
            if call.hop:
                reply = await self._serve_for_peer(call, model)
            else:
                reply = await self.deliver(Attempt(call, model, self.send))
        finally:
            self.bounds.give_back(model, size_bytes)
        if call.when_sent and len(reply) > SMALL_BYTES:
            call.when_sent(self.bounds.charge(model, len(reply)))
        return reply

    async def _serve_for_peer(self, call: Call, model: str) -> bytes:
        """A forwarded request is served here or refused, never forwarded again."""
        try:
            if call.forget_age_s is not None:
                self.host.forget(call, model, call.hop, call.forget_age_s)
                raise NotOpen("forgotten")
            return await self.host.call(call, model, call.hop)
        except Refused as refusal:
            raise self.with_holders(refusal, model) from None

    def check_size(self, size_bytes: int) -> None:
        if size_bytes > self._limits.message_bytes:
            sizes = humanize.size(size_bytes), humanize.size(self._limits.message_bytes)
            details = "the request is {}, more than the limit of {} (--max-message-size)"
            raise CallError(StatusCode.RESOURCE_EXHAUSTED, details.format(*sizes))

    def model_of(self, call: Call) -> str:
        self.check_size(len(call.payload))
        model = requests.model_of(call)
        call.known_model = model if model in self._view.fleet.specs else ""
        return model

    def route(self, model: str) -> Route:
        if not self._view.synced:
            raise CallError(StatusCode.UNAVAILABLE, "this node has yet to read the mesh from etcd")
        route = self.routes.get(model)
        if route is None:
            details = f"Request for unknown model: '{model[:200]}' is not found"
            raise CallError(StatusCode.NOT_FOUND, details)
        return route

    def with_holders(self, refusal: Refused, model: str) -> Refused:
        """Name the copies that this node knows, so that a stale view still finds the model."""
        route = self.routes.get(model)
        refusal.holders = route.holders if route else ()
        return refusal

    def send(self, call: Call, model: str, holder: Holder) -> Awaitable[bytes]:
        if holder.node == self.node_id:
            return self.host.call(call, model, holder.revision)
        metadata = (*call.metadata, *self.peers.metadata(holder.revision))
        link = self.peers.link(holder.address)
        return link.unary(call.method, call.payload, metadata, call.timeout_s())

    async def deliver(self, attempt: Attempt) -> bytes:
        """Offer the request until a copy takes it, waiting for a load if need be."""
        self._resends.note_request()
        route = self.route(attempt.model)
        reply = await self.offer(attempt, route)
        return await self._persist(attempt, route) if reply is None else reply

    async def _persist(self, attempt: Attempt, tried: Route) -> bytes:
        model, until = attempt.model, 0.0
        with ExitStack() as seated:
            while True:
                if tried == self.route(model):
                    self._waiting.turn_away_if_hopeless(model, tried)
                    seat = self._waiting.seat(model, len(attempt.call.payload))
                    until = until or seated.enter_context(seat)
                    await self._waiting.wait(model, tried, until, self._why_waiting(attempt))
                tried = self.route(model)
                if (reply := await self.offer(attempt, tried)) is not None:
                    return reply

    async def offer(self, attempt: Attempt, route: Route) -> bytes | None:
        """Offer the request to each copy in turn. None if no copy took it."""
        step = requests.step_of(attempt.call) if route.stateful else None
        holders = [*route.holders] if route.no_choice else self._choices(attempt, route, step)
        full, unreached, in_flight = None, None, self._in_flight
        for holder in holders:  # The list grows as refusals name other holders.
            key = attempt.model, holder.node
            in_flight[key] = in_flight.get(key, 0) + 1
            if holder.node != self.node_id:
                TALLY.forwards += 1
            try:
                return await attempt.send(attempt.call, attempt.model, holder)
            except Full as error:
                metrics.RETRIES.labels("full").inc()
                full = error.code, error.details
            except Refused as error:
                metrics.RETRIES.labels("refused").inc()
                attempt.last_refusal = error.details
                unreached = unreached if isinstance(error, NotOpen) else error.details
                known = {(h.node, h.revision) for h in holders}
                holders += [h for h in error.holders if (h.node, h.revision) not in known]
            except Lost as error:
                metrics.RETRIES.labels("lost").inc()
                if step:
                    raise _sequence_lost(attempt.model, step, error.details) from None
                if why_not := self._why_not_resend(attempt):
                    details = f"{error.details}. It was not sent again: {why_not}."
                    raise CallError(error.code, details) from None
                attempt.resent = True
            finally:
                if others := in_flight.pop(key) - 1:
                    in_flight[key] = others
        if full:
            raise CallError(*full)
        if step and not step.start:
            raise _sequence_lost(attempt.model, step, unreached)
        return None

    def _why_not_resend(self, attempt: Attempt) -> str:
        if attempt.answered:
            return "its replies had begun"
        if attempt.resent:
            self._resends.note_second_break(attempt.model, time.monotonic())
            return "this is the second copy to die under it"
        return self._resends.spend(attempt.model, time.monotonic())

    def _choices(self, attempt: Attempt, route: Route, step: Step | None) -> list[Holder]:
        model = attempt.model
        if step:
            return sequences.choices(self._view.fleet, model, route, step)
        busy = self._in_flight.get
        holders = routing.choices(
            route, self.node_id, lambda holder: busy((model, holder.node), 0), random.random
        )
        if attempt.prefers and holders:
            prefers, best = attempt.prefers, (holders[0].revision, holders[0].rank)
            holders.sort(key=lambda h: not ((h.revision, h.rank) == best and prefers(h)))
        return holders

    def _why_waiting(self, attempt: Attempt) -> str:
        status = self._view.fleet.status(attempt.model)
        return attempt.last_refusal or (status.reason if status else "waiting for the planner")


def _sequence_lost(model: str, step: Step, cause: str | None) -> CallError:
    if cause:
        details = f"sequence {step.sequence} of model '{model}' is lost: {cause}"
        return CallError(StatusCode.UNAVAILABLE, f"{details}. Start it again.")
    # It begins with Triton's own words, which clients match.
    return CallError(
        StatusCode.INVALID_ARGUMENT,
        f"inference request for sequence {step.sequence} to model '{model}' must specify the "
        "START flag on the first request of the sequence. No copy has it open: it never started, "
        "has ended, went idle, or was lost with its copy.",
    )
