"""What a request meets at a copy. Triton's errors go through the shipped diagnosis, with evidence
that is always true and words that may not be."""

from enum import StrEnum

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


def make(world, peer, call, revision):
    slot = call.model, revision
    if not peer.running:
        return Met.UNREACHABLE
    if not peer.triton.ready(slot):
        return Met.NOT_OPEN
    text, truth, runs = _in_triton(world, call)
    if runs:
        call.runs += 1
        peer.front.serve(*slot)
    if not peer.triton.up or world.chance("broken connection", 0.03):
        return Met.BROKEN_CONNECTION
    if not (suspicion := diagnosis.suspicion_of(text, may_be_refusal=True)):
        return Met.ANSWER
    verdict = world.core.verdict(suspicion, truth)
    if problem := diagnosis.WITHDRAWALS.get(verdict):
        world.watch.withdrawal(peer, slot, text, lost=truth.process_died or not truth.loaded)
        peer.triton.withdraw(slot, problem)
    return _REFUSALS.get(verdict, Met.ANSWER)


def _in_triton(world, call):
    """The error, if any, what Triton would say if asked, and whether the model runs the request."""
    if world.chance("full queue", 0.03):
        return QUEUE_FULL, Evidence(queue_limit=4, requests_ahead=world.rng.randint(4, 6)), False
    if world.chance("stopping Triton", 0.005):
        return world.rng.choice([STOPPING, UNKNOWN_MODEL]), Evidence(live=False), False
    if world.chance("copy unloaded unseen", 0.002):
        return UNKNOWN_MODEL, Evidence(loaded=False), False
    if world.chance("model's process died", 0.002):
        return PROCESS_DIED, Evidence(process_died=True), True
    healthy = Evidence(queue_limit=world.rng.choice([0, 4]), requests_ahead=world.rng.randint(0, 3))
    return call.text, healthy, True
