"""HTTP requests that travel unparsed to a copy whose server answers them itself.

Such a server treats JSON differently from gRPC, so a translation would change its answers. The
messages are in proto/peer.proto.
"""

from dataclasses import dataclass
from typing import Final

from grpc import StatusCode

from mesh.traffic.causes import Cause
from sidecar.protocols.calls import wire
from sidecar.protocols.calls.call import Call
from sidecar.protocols.calls.errors import CallError
from sidecar.protocols.pb.peer_pb2 import HttpResponse

INFER, METADATA = METHODS = "HttpInfer", "HttpMetadata"

_ERROR_TAG = wire.field(HttpResponse.ERROR_FIELD_NUMBER, b"")[:1]
_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    404: StatusCode.NOT_FOUND,
    422: StatusCode.INVALID_ARGUMENT,
    500: StatusCode.INTERNAL,
    501: StatusCode.UNIMPLEMENTED,
}


@dataclass(slots=True)
class HttpCall(Call):
    """A client's HTTP request, at the node that it entered by."""

    translated: Final[Call | None] = None  # The same request, for a copy that takes only gRPC.
    is_untranslatable: Final[bool] = False  # That has been tried, and has failed.


class NeedsTranslation(CallError):
    """The copy that was chosen takes only gRPC, and the request has not been translated."""

    def __init__(self) -> None:
        super().__init__(StatusCode.INTERNAL, "the request has not been translated")


class HttpFailure(CallError):
    """The server has answered with an error. Between nodes it travels as a reply, because a gRPC
    status has no room for a body."""

    cause = Cause.COPY

    def __init__(self, response: HttpResponse) -> None:
        super().__init__(_CODES.get(response.status, StatusCode.UNKNOWN), response.error)
        self.response = response


def failure_in(method: str, reply: bytes, *rest: bytes | memoryview) -> HttpFailure | None:
    """Returns the error that the reply to a call of any method carries, if it does."""
    if method in METHODS and reply.startswith(_ERROR_TAG):
        return HttpFailure(HttpResponse.FromString(b"".join((reply, *rest))))
    return None
