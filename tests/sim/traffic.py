"""A node's front. It drives the shipped request machine, and reports the node's usage."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial

from mesh import usage
from mesh.state import Usage
from mesh.traffic.request import EntryNode, Fail, Head, Request, Wait
from mesh.traffic.routing import Holder
from tests.sim import offers
from tests.sim.offers import Met

MAX_WAIT_S = 20.0


class Outcome(StrEnum):
    ANSWERED = "answered"  # By a copy, if only with its own error.
    WAITS = "waits"
    REFUSED = "refused"
    FAILED = "failed"  # On a full queue, or a broken connection.
    UNKNOWN = "no such model"


@dataclass(eq=False)
class Call:
    model: str
    machine: Request
    text: str = ""  # If set, the model runs the request and returns this as its error.
    on_end: Callable[[Outcome], None] = lambda _: None
    runs: int = 0
    met: list[Met] = field(default_factory=list)
    named: list[Holder] = field(default_factory=list)  # By those who refused it.
    wait: Wait | None = None
    resume_at: float = math.inf


class Front:
    def __init__(self, world, host):
        self.world, self.host = world, host
        fleet = host.view.fleet
        route_of = partial(world.core.route, fleet)
        self.node = EntryNode(host.id, fleet, route_of, world.rng.random, MAX_WAIT_S)
        self.streams = []
        self._waiting = []
        self._used_at, self._answered_at, self._timed_out_at = {}, {}, {}
        self._busy_until = {}
        self._unwritten = {}  # Models whose usage may differ from what was written.
        self._written = {}

    @property
    def idle(self):
        return not (self._unwritten or self._waiting or self.streams)

    def waits_for(self, model):
        return any(call.model == model for call in self._waiting)

    def request(self, model, **fields):
        world = self.world
        machine = world.core.request(self.node, model, b"", lambda _: Head())
        text = world.rng.choice(offers.HOSTILE_TEXTS) if world.chance("hostile text", 0.1) else ""
        call = Call(model, machine, text, **fields)
        outcome = self._drive(call, machine.start(world.now))
        world.seen[f"request {outcome}"] += 1
        return outcome

    def tick(self):
        now = self.world.now
        for call in list(self._waiting):
            if now >= call.resume_at or self.node.route_of(call.model) != call.wait.seen:
                self._waiting.remove(call)
                self._drive(call, call.machine.resume(now))
        self.streams = [stream for stream in self.streams if stream.tick()]
        if not self._unwritten:
            return
        measured = [self._measure(model) for model in self._unwritten]
        for entry in usage.worth_writing(measured, self._written):
            self._written[entry.model] = entry
            self.host.publish(entry)
        self._unwritten = {entry.model: None for entry in measured if entry.busy or entry.waiting}

    def serve(self, model, revision):
        until = self.world.now + (2.5 if model in self.world.crowds else 0.4)
        answered = self.host.triton.serve((model, revision), until)
        (self._answered_at if answered else self._timed_out_at)[model] = self.world.now
        self._busy_until[model] = until
        self._use(model)

    def _drive(self, call, effect):
        """Until the request has ended, or waits."""
        world, model = self.world, call.model
        route, before = self.node.route_of(model), len(call.met)
        while isinstance(effect, Holder):
            if effect not in call.named:
                world.watch.chosen(self.host, model, effect)
            if len(call.met) == before:
                world.isolation.chosen_first(self.host, model, effect)
            effect = self._offer(call, effect)
        outcome = _outcome(effect, route)
        world.watch.request(self.host, call, route, outcome, call.met[before:])
        if isinstance(effect, Wait):
            call.wait, call.resume_at = effect, world.now + effect.timeout_s
            self._waiting.append(call)
        else:
            call.machine.end()
            call.on_end(outcome)
        if effect and (isinstance(effect, Wait) or effect.demand):
            self._use(model)
        if self.node.loads.own:
            raise AssertionError(f"{self.host.id} still counts {self.node.loads.own} in flight")
        return outcome

    def _offer(self, call, holder):
        """Returns the machine's next effect, or None once a copy has answered."""
        world, machine, peer = self.world, call.machine, self.world.hosts[holder.node]
        met = offers.make(world, peer, call, holder.revision)
        call.met.append(met)
        match met:
            case Met.UNREACHABLE | Met.STOPPING:
                return machine.refused(met, False, (), world.now)
            case Met.NOT_OPEN | Met.UNLOADED:
                world.seen["rerouted request"] += 1
                known = peer.front.node.route_of(call.model)
                call.named += (others := known.holders if known else ())
                return machine.refused(met, True, others, world.now)
            case Met.FULL:
                return machine.full("UNAVAILABLE", met, world.now)
            case Met.BROKEN_CONNECTION:
                return machine.lost(met, world.now)
        return None

    def _use(self, model):
        self._used_at[model] = self.world.now
        self._unwritten[model] = None

    def _measure(self, model):
        world = self.world
        busy = world.now < self._busy_until.get(model, 0)
        concurrency = 0.0
        if busy and model in world.crowds:
            concurrency = world.crowds[model].callers / max(len(world.really_ready(model)), 1)
        times = (
            at.get(model, 0.0) for at in (self._used_at, self._answered_at, self._timed_out_at)
        )
        return Usage(model, self.host.id, concurrency, busy, self.waits_for(model), *times)


def _outcome(effect, route):
    match effect:
        case None:
            return Outcome.ANSWERED
        case Fail() if route is None:
            return Outcome.UNKNOWN
        case Fail(demand=False):
            return Outcome.FAILED
        case Fail() if route.refusal:
            return Outcome.REFUSED
    return Outcome.WAITS  # Or it has waited for as long as it may.
