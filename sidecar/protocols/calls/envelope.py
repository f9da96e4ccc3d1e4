"""The first stage of a call: what its headers say. `call` has the later stages."""

import time
from dataclasses import dataclass
from typing import Final

from mesh.traffic.resends import RESENT

Metadata = tuple[tuple[str, str | bytes], ...]

# Headers between sidecars.
OWN_PREFIX = "triton-mesh-"
HOP = "triton-mesh-hop"  # On a forwarded request: the revision that it is for.
KEY = "triton-mesh-transfer-key"  # The key in the receiver's record, which only a peer can know.
CALLER = "triton-mesh-caller"  # On a forwarded request: whose it is. It counts only with `KEY`.
FORGET = "triton-mesh-forget"  # Only for `sidecar.front.previous_release`.
OUTCOME = "triton-mesh-outcome"  # On an error: the `outcome` of its class in `errors`.
HOLDERS = "triton-mesh-holders"  # On a refusal: where else to try.
EXHAUSTED = "triton-mesh-exhausted"  # In a stream's refusal, which has no code to say so.
LAST = "triton-mesh-last"  # In a stream's reply: it is its request's last, whatever Triton says.
LOAD = "triton-mesh-load"  # On a reply: the number of other requests in the copy.
SHADOW = "triton-mesh-shadow"  # No caller waits for the request, so it is the first to be refused.

PEER = "triton-mesh-peer"  # From the relay to grpcio: the caller's address.

# Headers from clients.
AFFINITY = "triton-mesh-affinity"
REVISION = "triton-mesh-revision"  # Also on a reply: the revision that gave it.
ENDS_ON_ERROR = "triton_grpc_error"  # Triton's own: a request's error ends the whole stream.

# These describe an HTTP/1 message or its connection, and go no further.
OF_HTTP = (
    "accept-encoding",
    "connection",
    "content-encoding",
    "expect",
    "http2-settings",
    "inference-header-content-length",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "trailer",
    "transfer-encoding",
    "upgrade",
)

_OWN_PREFIXES = (OWN_PREFIX, "grpc-", ":")
_OWN = ("authorization", "content-length", "content-type", "host", "te", "user-agent", RESENT[0])


@dataclass(slots=True, eq=False)
class Envelope:
    """Calls that come with the same headers on one connection share one envelope."""

    metadata: Final[Metadata] = ()  # The headers that are passed on to Triton.
    timeout_s: Final[float | None] = None
    peer: Final[str] = ""  # The caller's address as gRPC writes it: "ipv4:127.0.0.1:4000".
    method: Final[str] = ""
    authorization: Final[str] = ""
    affinity: Final[str | None] = None  # An empty key turns affinity off, also that by prompt.
    revision: Final[str] = ""  # The only revision that the caller accepts.
    encoded: Final[bool] = False  # Its messages may be compressed.
    proxied: Final[bool] = (
        False  # An HTTP header shows a proxy. It may not have fitted into `metadata`.
    )
    # Only a peer sets these. See the headers above.
    hop: Final[str] = ""
    key: Final[str] = ""
    on_behalf_of: Final[str] = ""
    shadow: Final[bool] = False
    resent: Final[bool] = False
    forget: Final[str] = ""
    of_previous_release: Final[bool] = False  # That sends `LOAD` with the value 1.

    def deadline(self) -> float | None:
        """The deadline of a call that starts now, on the monotonic clock."""
        return None if self.timeout_s is None else time.monotonic() + self.timeout_s


def is_passed_on(name: str) -> bool:
    """Whether a header goes on to Triton. The others are for this sidecar or this connection."""
    return not name.startswith(_OWN_PREFIXES) and name not in _OWN


def peer_address(host: str, port: int) -> str:
    return f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}"


def host_of(peer: str) -> str:
    """Returns the IP address in what `peer_address` has written."""
    return peer.partition(":")[2].rpartition(":")[0].strip("[]").removeprefix("::ffff:")
