"""When a copy has stopped answering, judged by the node that holds it, which sees all its requests.

A copy is *stalled* when callers keep giving up on it and Triton finishes nothing for it. Requests
then go to any other copy first, until it finishes something. After a while it is *hung*, and the
planner replaces it if its siblings do better (`mesh.plan.observe`).
"""

from dataclasses import dataclass
from enum import Enum, auto

TIMEOUTS = 3  # In a row.
_SHORTEST_WAIT_S = 0.05  # A request that is dropped sooner may not have reached the model.
_STALLED_TIMES_USUAL = 2
HUNG_TIMES_USUAL = 10


class Health(Enum):
    ANSWERING = auto()
    STALLED = auto()
    HUNG = auto()


@dataclass(frozen=True, slots=True)
class Silence:
    """What has happened at a copy since it last finished anything."""

    waits_s: tuple[float, ...] = ()  # Of the requests whose callers gave up.
    pending_s: float = 0.0  # For how long it has had a request inside, without a break.
    stalled_s: float = 0.0


def health_when_unready(unready_s: float, hung_after_s: float) -> Health:
    """From 26.01, Triton says so of a model whose process has died or whose `is_ready` fails."""
    return Health.HUNG if unready_s >= hung_after_s else Health.STALLED


def health(silence: Silence, usual_s: float, hung_after_s: float, longest_s: float) -> Health:
    """`usual_s` is its mean time to answer. A request with no deadline gets `longest_s`."""
    patient_s = max(_STALLED_TIMES_USUAL * usual_s, _SHORTEST_WAIT_S)
    timeouts = sum(wait_s >= patient_s for wait_s in silence.waits_s)
    overdue = silence.pending_s >= max(longest_s, HUNG_TIMES_USUAL * usual_s)
    if timeouts < TIMEOUTS and not overdue and not silence.stalled_s:
        return Health.ANSWERING
    hung = silence.stalled_s >= max(hung_after_s, HUNG_TIMES_USUAL * usual_s)
    return Health.HUNG if hung else Health.STALLED
