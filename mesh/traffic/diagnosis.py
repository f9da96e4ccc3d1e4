"""What an error from Triton means for the request, and for the copy that it came from.

A model can return any code and any words, and Triton quotes a request's id and input names in its
own errors. The words therefore only choose a question to put to Triton, and its answer decides.

    The words say          Triton is asked              If it agrees
    unknown model,         whether it is live, and      the request did not run; a copy
      or stopping            has the copy loaded          that Triton lacks is withdrawn
    the queue is full      for the queue's limit        the request did not run
    a process has died     for its own count of them    the copy is withdrawn
    a worker has died      whether it has them all      the request may have run, and is
                                                          lost like one on a broken connection
    anything, from vLLM    to check the engine          the copy is withdrawn

vLLM's backend checks its engine as each request arrives. If that is dead, it refuses the request
and has Triton unload the model. A request that was already inside gets an error like any other.
"""

import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from mesh.state import Fault, Part, Problem


class Suspicion(Enum):
    NOT_SERVING = auto()
    QUEUE_FULL = auto()
    PROCESS_DIED = auto()
    WORKER_DIED = auto()  # A process that all of the server's models share.
    ENGINE_DIED = auto()
    ENGINE_WAS_DEAD = auto()  # The request never reached it.


class Evidence(NamedTuple):
    """What Triton said when it was asked. The defaults confirm nothing."""

    live: bool = True
    loaded: bool = True
    queue_limit: int = 0  # 0 if its queues have none.
    requests_ahead: int = 0  # That this node had sent to the copy, and not seen answered.
    process_died: bool = False
    engine_died: bool = False


class Verdict(Enum):
    UNCONFIRMED = auto()  # The error is the answer, and nothing else happens.
    STOPPING = auto()
    UNLOADED = auto()
    FULL = auto()
    LOST = auto()
    BROKEN = auto()  # The request may have run, so the error is its answer too.


_WITHDRAWALS = {
    Verdict.UNLOADED: Problem(Fault.LOST, "its server no longer has it loaded"),
    Verdict.BROKEN: Problem(Fault.LOST, "the model's process has died", its_own=True),
}
_ENGINE_DIED = Problem(Fault.LOST, "vLLM's engine has died", its_own=True)

_NOT_SERVING = re.compile(
    r"' (is not found|has no available versions|version \d+ is not at ready state)"
    r"|Server is stopping|Server exiting|server is shutting down"
)
_QUEUE_FULL = re.compile(
    r"(in ensemble '[^']*', )*(\[request id: .*\] )?Exceeds maximum queue size", re.DOTALL
)
_PROCESS_DIED = re.compile(r"Stub process '[^']*' is not healthy")
_ENGINE_WAS_DEAD = "Model is unavailable due to unhealthy vLLM engine"


def checks_its_engine(part: Part) -> bool:
    return part.backend == "vllm"


def suspicion_of(text: str, may_be_refusal: bool, parts: Iterable[Part] = ()) -> Suspicion | None:
    """`may_be_refusal` is false if the error's code or form shows that the request was taken."""
    if may_be_refusal and _QUEUE_FULL.fullmatch(text):
        return Suspicion.QUEUE_FULL
    if may_be_refusal and _NOT_SERVING.search(text):
        return Suspicion.NOT_SERVING
    if _PROCESS_DIED.search(text):
        return Suspicion.PROCESS_DIED
    if not any(map(checks_its_engine, parts)):
        return None
    return Suspicion.ENGINE_WAS_DEAD if text == _ENGINE_WAS_DEAD else Suspicion.ENGINE_DIED


def verdict(suspicion: Suspicion, evidence: Evidence) -> Verdict:
    match suspicion:
        case Suspicion.NOT_SERVING if not evidence.live:
            return Verdict.STOPPING
        case Suspicion.NOT_SERVING if not evidence.loaded:
            return Verdict.UNLOADED
        case Suspicion.WORKER_DIED if not evidence.live:
            return Verdict.LOST
        case Suspicion.QUEUE_FULL if 0 < evidence.queue_limit <= evidence.requests_ahead:
            return Verdict.FULL
        case Suspicion.PROCESS_DIED if evidence.process_died:
            return Verdict.BROKEN
        case Suspicion.ENGINE_DIED if evidence.engine_died:
            return Verdict.BROKEN
        case Suspicion.ENGINE_WAS_DEAD if evidence.engine_died:
            return Verdict.UNLOADED
    return Verdict.UNCONFIRMED


def withdrawal(found: Verdict, parts: Iterable[Part]) -> Problem | None:
    """Returns why the copy must go, if it must. vLLM unloads itself when its engine has died."""
    problem = _WITHDRAWALS.get(found)
    return _ENGINE_DIED if problem and any(map(checks_its_engine, parts)) else problem
