"""Says whose fault a failed request was, so that an alert reaches those who can fix it.

A model can return any code and any words, so an error that came from a copy is never judged here.
The copy's node tells its faults from its callers' mistakes, by `mesh.interface`.
"""

from enum import StrEnum

from mesh.fleet import Fleet
from mesh.state import ModelState, Status


class Cause(StrEnum):
    CALLER = "caller"  # The mesh refused the request as wrong, or its caller left.
    COPY = "copy"  # A copy took the request and failed it.
    DEADLINE = "deadline"  # Its deadline passed while a copy had it, or during a usual load.
    MODEL = "model"  # The model does not load, or its template or its output is unusable.
    OVERLOAD = "overload"  # A node is at one of its limits, or every copy's queue is full.
    PLATFORM = "platform"  # No copy could be reached in time, or a sidecar has failed.


def cause_of(
    code: str, known: Cause | None, is_waiting: bool, status: Status | None, is_usual_load: bool
) -> Cause:
    """`known` is what the error's origin shows. `is_waiting` is true if no copy had the request."""
    if code == "DEADLINE_EXCEEDED" and not is_waiting and known is not Cause.CALLER:
        return Cause.DEADLINE
    if known:
        return known
    if code == "DEADLINE_EXCEEDED" and is_usual_load:
        return Cause.DEADLINE
    if code in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
        return Cause.MODEL if is_waiting and _does_not_load(status) else Cause.PLATFORM
    return _BY_CODE.get(code, Cause.CALLER)


def awaits_a_usual_load(fleet: Fleet, model: str) -> bool:
    """Whether a model has no copy because it is new or loads on demand, and has not lost one."""
    spec, status = fleet.specs.get(model), fleet.status(model)
    if not (spec and status and status.state in _UNTROUBLED):
        return False
    has_served = any(copy.served for copy in (*fleet.copies(model), *fleet.lapsed_copies(model)))
    return not (has_served or (spec.min_copies and status.current))


_UNTROUBLED = (ModelState.IDLE, ModelState.LOADING, ModelState.UPDATING)
_BY_CODE = {
    "RESOURCE_EXHAUSTED": Cause.OVERLOAD,
    "INTERNAL": Cause.PLATFORM,
    "UNKNOWN": Cause.PLATFORM,
}


def _does_not_load(status: Status | None) -> bool:
    """A new revision's failure does not explain why the one that serves cannot be reached."""
    if status is None or (status.serving and not status.serving_failure):
        return False
    return status.state in (ModelState.RETRYING, ModelState.FAILED)
