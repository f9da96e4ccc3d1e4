"""The stages of a call, whichever port it came by. None is changed once it has been made.

    Envelope   its headers (in `envelope`)
    Call       it has been admitted, and its message has come
    Attempt    it is being offered to one copy

What an attempt finds out goes back through `outcomes.Receiver`.
"""

import time
from dataclasses import dataclass, replace
from typing import Final, Protocol

from mesh.owners import ANYONE, Caller
from mesh.traffic.routing import Holder
from sidecar.protocols.calls.envelope import Envelope, Metadata
from sidecar.protocols.calls.tensors import Tensors

SERVICE = "inference.GRPCInferenceService"
OPEN_CALL_BYTES = 16 * 1024  # The most that a call to health or reflection may send.
_NO_HEADERS = Envelope()


class Span(Protocol):
    """A span of an OpenTelemetry trace."""

    def child(self, name: str, holder: Holder | None = None) -> "Span": ...

    def carried_by(self, metadata: Metadata) -> Metadata:
        """The metadata, with the headers that make its receiver's spans children of this one."""

    def end(self, model: str, code: str, error: BaseException | None) -> None: ...


@dataclass(slots=True)
class Call:
    method: Final[str]  # The envelope's, unless the mesh asks a question on the caller's behalf.
    model: Final[str]  # Empty for a call that is not about one model.
    payload: Final[bytes]
    envelope: Final[Envelope] = _NO_HEADERS
    deadline: Final[float | None] = None  # On the monotonic clock.
    span: Final[Span | None] = None
    tensors: Final[Tensors | None] = None  # The rest of a large request. It may still be arriving.
    held_bytes: Final[int] = 0  # The memory that is held for it besides the payload.
    caller: Final[Caller] = ANYONE  # The mesh puts its own questions as `ADMIN`.

    @property
    def arriving(self) -> bool:
        """Whether some of its tensors have yet to come, in which case it cannot have run."""
        return self.tensors is not None and self.tensors.missing_bytes > 0

    @property
    def pieces(self) -> tuple[bytes | memoryview, ...]:
        """The message, as far as it has come."""
        return (self.payload, *self.tensors.pieces) if self.tensors else (self.payload,)

    def with_payload(self, payload: bytes) -> "Call":
        return replace(self, payload=payload)


@dataclass(slots=True)
class Attempt:
    call: Final[Call]
    holder: Final[Holder]
    metadata: Final[Metadata]  # The envelope's, with this attempt's span if the call is traced.
    resent: Final[bool] = False  # A connection broke under an earlier attempt.


def seconds_until(deadline: float | None) -> float | None:
    if deadline is None:
        return None
    left_s = deadline - time.monotonic()
    return left_s if left_s > 0 else 0.0
