"""A call as the router sees it, whatever transport carried it, and the ways it can end."""

import json
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from grpc import StatusCode

from mesh.traffic.routing import Holder

SERVICE = "inference.GRPCInferenceService"
Metadata = tuple[tuple[str, str | bytes], ...]

# Between sidecars.
OWN_PREFIX = "triton-mesh-"
HOP = "triton-mesh-hop"  # On a forwarded request: the revision that it is for.
FORGET = "triton-mesh-forget"  # Not to be run: its sequence started elsewhere this long ago.
OUTCOME = "triton-mesh-outcome"  # On an error: the `outcome` of one of the classes below.
HOLDERS = "triton-mesh-holders"  # On a refusal: where else to try.

SMALL_BYTES = 16 * 1024  # A message that is not worth holding against a limit on bytes.

_OWN_PREFIXES = (OWN_PREFIX, "grpc-", ":")
_OF_ONE_CONNECTION = ("user-agent", "content-type", "content-length", "te", "host")
_HINTS = 8
_DETAILS_BYTES = 2000  # Escaped, a status must fit in the 8 KiB of trailers that clients accept.


class Envelope(NamedTuple):
    """What a call's metadata says. These are `Call`'s fields, in its order."""

    metadata: Metadata  # What is passed on to Triton.
    authorization: str
    hop: str
    forget_age_s: float | None


def envelope_of(metadata: Iterable[tuple[str, str | bytes]]) -> Envelope:
    passed_on, authorization, hop, forget_age_s = [], "", "", None
    for key, value in metadata:
        if key == HOP:
            hop = str(value)
        elif key == FORGET:
            forget_age_s = float(value) if re.fullmatch(r"\d+\.\d+", str(value)) else 0.0
        elif key == "authorization":
            authorization = str(value)
        elif not key.startswith(_OWN_PREFIXES) and key not in _OF_ONE_CONNECTION:
            passed_on.append((key, value))
    return Envelope(tuple(passed_on), authorization, hop, forget_age_s)


@dataclass(slots=True)
class Call:
    method: str
    payload: bytes
    metadata: Metadata = ()
    authorization: str = ""
    hop: str = ""
    forget_age_s: float | None = None
    deadline: float | None = None  # On the monotonic clock.
    peer: str = ""  # The caller's address as gRPC writes it: "ipv4:127.0.0.1:4000".
    known_model: str = ""  # Set once the name has been found to be a registered model's.
    # Registers a function to be called once the reply has left, however slowly it is read.
    when_sent: Callable[[Callable[[], None]], None] | None = None

    def timeout_s(self) -> float | None:
        if self.deadline is None:
            return None
        left_s = self.deadline - time.monotonic()
        return left_s if left_s > 0 else 0.0


class CallError(Exception):
    """The answer is an error, and the caller gets it."""

    outcome = "answer"

    def __init__(self, code: StatusCode, details: str) -> None:
        super().__init__(details)
        self.code, self.details = code, details

    def brief(self) -> str:
        escaped = sum(1 if 32 <= byte < 127 else 3 for byte in self.details.encode())
        if escaped <= 3 * _DETAILS_BYTES:
            return self.details
        return self.details.encode()[:_DETAILS_BYTES].decode(errors="ignore") + "..."

    def trailers(self) -> Metadata:
        """What the entry node needs to raise the same error again."""
        return ((OUTCOME, self.outcome),)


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


class Lost(CallError):
    """The connection broke with the request under way. It may have run."""

    outcome = "lost"

    def __init__(self, details: str) -> None:
        super().__init__(StatusCode.UNAVAILABLE, details)


def from_peer(code: StatusCode, details: str, outcome: str, holders: str) -> CallError:
    match outcome:
        case Refused.outcome | NotOpen.outcome:
            hints = [Holder(*hint) for hint in json.loads(holders or "[]")]
            return (NotOpen if outcome == NotOpen.outcome else Refused)(details, hints)
        case Full.outcome:
            return Full(details, code)
        case Lost.outcome:
            return Lost(details)
    return CallError(code, details)
