"""A call as the front sees it, whatever carried it."""

import time
from dataclasses import dataclass

from sidecar.calls.envelope import Metadata

SERVICE = "inference.GRPCInferenceService"
SMALL_BYTES = 16 * 1024  # A message that is not worth holding against a limit on bytes.
OPEN_CALL_BYTES = 16 * 1024  # The most that a call to health or reflection may send.


@dataclass(slots=True)
class Call:
    method: str
    payload: bytes
    metadata: Metadata = ()
    authorization: str = ""
    hop: str = ""
    forget_age_s: float | None = None
    affinity: str | None = None  # Empty asks for none, not even by its prompt.
    wants_load: bool = False
    deadline: float | None = None  # On the monotonic clock.
    peer: str = ""  # The caller's address as gRPC writes it: "ipv4:127.0.0.1:4000".
    known_model: str = ""  # Set once the name has been found to be a registered model's.
    held_bytes: int = 0  # That its caller keeps for it besides the payload.
    load: int | None = None  # The other requests of the copy that answered, if known.

    def again(self) -> "Call":
        """The next request of a stream."""
        return Call(
            self.method,
            b"",
            self.metadata,
            self.authorization,
            self.hop,
            self.forget_age_s,
            self.affinity,
            self.wants_load,
            self.deadline,
            self.peer,
        )

    def timeout_s(self) -> float | None:
        if self.deadline is None:
            return None
        left_s = self.deadline - time.monotonic()
        return left_s if left_s > 0 else 0.0
