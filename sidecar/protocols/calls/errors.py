"""The ways in which a call can fail, and how each crosses a hop."""

import asyncio
import json
import time
from collections.abc import Sequence

from grpc import StatusCode

from mesh import humanize
from mesh.traffic.causes import Cause
from mesh.traffic.routing import Holder
from sidecar.protocols.calls.envelope import HOLDERS, OUTCOME, Metadata

EXPIRED_IN_QUEUE = "Request timeout expired"  # Triton's words.
_HINTS = 8
_ROUNDING_S = 0.02  # A deadline is rounded up at each hop.
_STATUS_BYTES = 6000  # Escaped, a status must fit in the 8 KiB of trailers that clients accept.


class CallError(Exception):
    """An error that is the call's answer, and goes to the caller."""

    outcome = "answer"
    cause: Cause | None = None  # It is set where the code alone would give the wrong one.

    def __init__(self, code: StatusCode, details: str, cause: Cause | None = None) -> None:
        super().__init__()
        self.code, self.details, self.cause = code, details, cause or self.cause

    def __str__(self) -> str:
        return self.details

    def brief(self) -> str:
        """Returns the details, with their middle cut out if a gRPC status could not carry them."""
        text = humanize.shortened(self.details, _STATUS_BYTES)
        while sum(1 if 32 <= b < 127 and b != 37 else 3 for b in text.encode()) > _STATUS_BYTES:
            text = humanize.shortened(self.details, len(text) * 2 // 3)
        return text

    def trailers(self) -> Metadata:
        """Returns the trailers from which the entry node can raise the same error."""
        return ((OUTCOME, self.outcome),)


class TooLarge(CallError):
    """The message is past `--max-message-size`."""

    cause = Cause.CALLER

    def __init__(self, details: str) -> None:
        super().__init__(StatusCode.RESOURCE_EXHAUSTED, f"{details} (--max-message-size)")


def reply_too_large(limit_bytes: int) -> CallError:
    details = f"the reply is larger than {humanize.size(limit_bytes)} (--max-message-size)"
    return CallError(StatusCode.RESOURCE_EXHAUSTED, details)


class Refused(CallError):
    """The request did not run there, so another copy may take it."""

    outcome = "refused"

    def __init__(self, details: str, holders: Sequence[Holder] = ()) -> None:
        super().__init__(StatusCode.UNAVAILABLE, details)
        self.holders = holders

    def trailers(self) -> Metadata:
        hints = [(h.node, h.address, h.revision) for h in self.holders[:_HINTS]]
        return (*super().trailers(), (HOLDERS, json.dumps(hints)))


class NotOpen(Refused):
    """The node was reached, and has no such copy or no such sequence."""

    outcome = "not-open"


class Full(Refused):
    """The copy's queue, or its node, is full. If every copy's is, the caller is told so."""

    outcome = "full"

    def __init__(self, details: str, code: StatusCode = StatusCode.UNAVAILABLE) -> None:
        super().__init__(details)
        self.code = code


def no_room(details: str) -> Full:
    """The refusal of a node that has reached one of the limits in `mesh.traffic.limits`."""
    return Full(details, StatusCode.RESOURCE_EXHAUSTED)


class Lost(CallError):
    """The connection broke with the request under way. It may have run."""

    outcome = "lost"

    def __init__(self, details: str) -> None:
        super().__init__(StatusCode.UNAVAILABLE, details)


class Broken(CallError):
    """The copy failed under the request, which may have run. Only its caller may send it again."""

    outcome, cause = "broken", Cause.COPY

    def __init__(self, details: str) -> None:
        super().__init__(StatusCode.UNAVAILABLE, details)


class StreamEnded(CallError):
    """Triton ended the stream with this status, as the header `triton_grpc_error` asks."""

    cause = Cause.COPY


class SidecarFailed(CallError):
    """A fault in the sidecar's own code."""

    outcome = "failed"

    def __init__(self, details: str) -> None:
        super().__init__(StatusCode.INTERNAL, details)


def code_of(error: BaseException | None, deadline: float | None) -> str:
    """Returns the status code of a call that has ended. A client that reaches its deadline simply
    cancels, so a cancellation at that time counts as DEADLINE_EXCEEDED."""
    if error is None:
        return "OK"
    if isinstance(error, CallError):
        return error.code.name
    if isinstance(error, asyncio.CancelledError):
        late = deadline is not None and time.monotonic() >= deadline - _ROUNDING_S
        return "DEADLINE_EXCEEDED" if late else "CANCELLED"
    return "UNKNOWN"


def first_line(error: BaseException) -> str:
    return humanize.shortened(str(error).partition("\n")[0], 300)


def from_peer(code: StatusCode, details: str, outcome: str, holders: str) -> CallError:
    match outcome:
        case Refused.outcome | NotOpen.outcome:
            hints = [Holder(*hint) for hint in json.loads(holders or "[]")]
            return (NotOpen if outcome == NotOpen.outcome else Refused)(details, hints)
        case Full.outcome:
            return Full(details, code)
        case Lost.outcome:
            return Lost(details)
        case Broken.outcome:
            return Broken(details)
        case SidecarFailed.outcome:
            return SidecarFailed(details)
    return CallError(code, details, Cause.COPY)
