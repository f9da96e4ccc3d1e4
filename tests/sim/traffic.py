"""Requests: how one finds a copy or waits for one, and the usage that a node reports."""

from enum import StrEnum

from mesh import usage
from mesh.state import Usage
from mesh.traffic import routing

PATIENCE_S = 20.0


class Outcome(StrEnum):
    ANSWERED = "answered"
    WAITS = "waits"
    REFUSED = "refused"
    UNKNOWN = "no such model"


class Front:
    def __init__(self, world, host):
        self.world, self.host = world, host
        self.waiting = {}  # Each model's last deadline.
        self._used_at = {}
        self._busy_until = {}
        self._unwritten = {}  # Models whose usage may differ from what was written.
        self._written = {}

    @property
    def idle(self):
        return not self._unwritten

    def request(self, model, patience_s=PATIENCE_S):
        outcome = self._try(model)
        if outcome is Outcome.WAITS:
            self.waiting[model] = self.world.now + patience_s
        if outcome in (Outcome.WAITS, Outcome.REFUSED):
            self._use(model)
        self.world.seen[f"request {outcome}"] += 1
        return outcome

    def tick(self):
        now = self.world.now
        for model, deadline in list(self.waiting.items()):
            if now >= deadline or self._try(model) is not Outcome.WAITS:
                del self.waiting[model]
        if not self._unwritten:
            return
        measured = [self._measure(model) for model in self._unwritten]
        for entry in usage.worth_writing(measured, self._written):
            self._written[entry.model] = entry
            self.host.publish(entry)
        self._unwritten = {entry.model: None for entry in measured if entry.busy or entry.waiting}

    def _try(self, model):
        world = self.world
        route = world.core.route(self.host.view.fleet, model)
        if route is None:
            return Outcome.UNKNOWN
        outcome = Outcome.REFUSED if route.refusal else Outcome.WAITS
        to_try, unreachable = self.choices(model, route), False
        for holder in to_try:  # It grows with each refusal.
            peer = world.hosts[holder.node]
            if not peer.running:
                unreachable = True
            elif peer.triton.ready((model, holder.revision)):
                peer.front.serve(model, holder.revision)
                outcome = Outcome.ANSWERED
                break
            elif known := world.core.route(peer.view.fleet, model):
                world.seen["rerouted request"] += 1
                tried = set(map(_copy, to_try))
                to_try += [h for h in peer.front.choices(model, known) if _copy(h) not in tried]
        world.watch.request(self.host, model, route, outcome, unreachable)
        return outcome

    def choices(self, model, route):
        found = routing.choices(route, self.host.id, lambda holder: 0, self.world.rng.random)
        self.world.watch.chosen(self.host, model, found)
        return found

    def serve(self, model, revision):
        until = self.world.now + (2.5 if model in self.world.crowds else 0.4)
        self.host.triton.serve((model, revision), until)
        self._busy_until[model] = until
        self._use(model)

    def _use(self, model):
        self._used_at[model] = self.world.now
        self._unwritten[model] = None

    def _measure(self, model):
        world = self.world
        busy = world.now < self._busy_until.get(model, 0)
        concurrency = 0.0
        if busy and model in world.crowds:
            concurrency = world.crowds[model].callers / max(len(world.really_ready(model)), 1)
        return Usage(
            model, self.host.id, concurrency, busy, model in self.waiting, self._used_at[model]
        )


def _copy(holder):
    return holder.node, holder.revision
