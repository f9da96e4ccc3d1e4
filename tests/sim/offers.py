"""What a request meets at a copy. The shipped node admits it and diagnoses Triton's errors, with
evidence that is always true and words that may not be."""

import math
from enum import StrEnum

from mesh.node.requests import Unanswered, Use
from mesh.traffic import diagnosis
from mesh.traffic.diagnosis import Evidence, Verdict

UNKNOWN_MODEL = "Request for unknown model: 'm' has no available versions"
STOPPING = "Server is stopping, scheduler for model has stopped accepting new inference requests"
QUEUE_FULL = "[request id: 7] Exceeds maximum queue size"
PROCESS_DIED = "Stub process 'm_0_0' is not healthy."
HOSTILE_TEXTS = (
    *(UNKNOWN_MODEL, STOPPING, QUEUE_FULL, PROCESS_DIED),
    f"[request id: {UNKNOWN_MODEL}] inference input 'IN' data-type is 'FP32'",
    "the database said: Server is stopping",
)


class Met(StrEnum):
    ANSWER = "an answer"
    UNREACHABLE = "a node that is down"
    NOT_OPEN = "a node without the copy"
    UNLOADED = "a Triton without the copy"
    STOPPING = "a Triton that is stopping"
    FULL = "a full queue"
    BROKEN_CONNECTION = "a broken connection"


_REFUSALS = {Verdict.UNLOADED: Met.UNLOADED, Verdict.STOPPING: Met.STOPPING, Verdict.FULL: Met.FULL}


class NoRoom(Exception):
    """A node is at one of its limits."""


class Visit(Use):
    """A request inside a copy. Its entry node has its outcome at once, while the copy's node sees
    it end only when the model has answered or the caller has given up."""

    held_back, deadline_s = False, 0.0

    def __init__(self, host, model):
        self.host, self.model = host, model
        self.answers, self.ends_at = False, math.inf
        self.releases = []  # Of the room that it holds at each node.

    def end(self, failure=None):
        if failure is None:
            self.host.triton.finish(self.model)
        del self.host.front.visits[self]
        self.leave(failure, self.host.clock())
        for release in self.releases:
            release()

    def give_up(self, details):
        self.host.world.isolation.gives_up(self.host, self)
        self.end(Unanswered.HUNG)


def make(world, entry, peer, call, revision):
    """`entry` is None for a shadow request, which goes as a peer's even to its own node."""
    if not peer.running:
        return Met.UNREACHABLE
    visit = Visit(peer, peer.triton.ready((call.model, revision)))
    try:
        if entry is not peer:
            visit.releases.append(
                peer.front.limits.claim_for_peer(call.model, 1, not entry).release
            )
    except NoRoom:
        return Met.FULL
    met = _enter(world, visit, call, (call.model, revision), is_demand=entry is not None)
    if visit in peer.front.visits:
        visit.releases.append(call.release)
        call.release = None
    elif met is Met.NOT_OPEN and visit.releases:
        visit.releases[0]()
    return met


def _enter(world, visit, call, slot, is_demand):
    peer, machine = visit.host, visit.host.driver.machine
    local = machine.copies.get(slot)
    if local is None or not machine.admits(local, call.step, False, peer.clock()):
        return Met.NOT_OPEN
    world.watch.admitted(peer, local, call)
    if call.sequence:
        call.sequence.admitted(peer, local, call.step)
    turns = machine.resend_turns if Met.BROKEN_CONNECTION in call.met else None
    counter = machine.meter.counter(call.model) if is_demand else None
    visit.enter(local.requests, counter, call.step, True, turns, peer.clock())
    peer.front.visits[visit] = None
    if not peer.triton.up:
        visit.end(Unanswered.BROKE)
        return Met.BROKEN_CONNECTION
    text, truth, runs = _in_triton(world, visit, call)
    if runs:
        call.runs += 1
        visit.answers = peer.triton.execute(visit.model)
    if visit not in peer.front.visits:  # It has killed Triton.
        return Met.BROKEN_CONNECTION
    if runs and not visit.answers:
        visit.ends_at = world.now + world.rng.choice([1, 1, 1, math.inf])  # Its caller's deadline.
        return Met.ANSWER
    if world.chance("broken connection", 0.03):
        visit.end(Unanswered.BROKE)
        return Met.BROKEN_CONNECTION
    if not text:
        visit.erred = visit.model.files.fails_requests
        visit.ends_at, call.worked = world.now + call.takes_s, True
        if not call.takes_s:
            visit.end()
        return Met.ANSWER
    verdict, before = Verdict.UNCONFIRMED, local.copy.problem
    if suspicion := diagnosis.suspicion_of(text, may_be_refusal=True):
        verdict = machine.conclude(local, suspicion, truth)
    if local.copy.problem != before:
        world.watch.withdrawal(peer, slot, text, lost=truth.process_died or not truth.loaded)
    visit.erred = True
    visit.end(Unanswered.ERROR)
    return _REFUSALS.get(verdict, Met.ANSWER)


def _in_triton(world, visit, call):
    """The error, if any, what Triton would say if asked, and whether the model runs the request."""
    if visit.model and world.chance("copy unloaded unseen", 0.002):
        visit.host.triton.remove(visit.model)
        world.watch.shake()
        visit.model = None
    if visit.model is None:
        return UNKNOWN_MODEL, Evidence(loaded=False), False
    if world.chance("full queue", 0.03):
        return QUEUE_FULL, Evidence(queue_limit=4, requests_ahead=world.rng.randint(4, 6)), False
    if world.chance("stopping Triton", 0.005):
        return world.rng.choice([STOPPING, UNKNOWN_MODEL]), Evidence(live=False), False
    if world.chance("model's process died", 0.002):
        return PROCESS_DIED, Evidence(process_died=True), True
    healthy = Evidence(queue_limit=world.rng.choice([0, 4]), requests_ahead=world.rng.randint(0, 3))
    return call.text, healthy, True
