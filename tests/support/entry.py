"""The real entry pipeline, in front of any function that answers calls."""

from mesh.state import Status
from mesh.traffic.limits import RequestLimits
from sidecar.front.counting import RequestCounter
from sidecar.front.entry import Entry
from sidecar.front.shutdown import GracefulShutdown
from sidecar.protocols.calls.errors import no_room
from sidecar.protocols.calls.outcomes import InTask
from sidecar.protocols.calls.rights import Rights
from sidecar.records.view import View


def entry_to(serve, message_bytes, limit_bytes):
    view = View()
    view.synced = True
    view.fleet.statuses["m"] = Status("m")  # A peer's request for an unknown model is refused.
    return Entry(
        lambda call, receiver: InTask(serve(call), receiver.answered, receiver.failed),
        view,
        Rights(),
        RequestCounter(view),
        GracefulShutdown(0, draining=lambda: False),
        RequestLimits.of(4096, limit_bytes, 1024, limit_bytes, no_room).in_flight,
        message_bytes=message_bytes,
        streams=1024,
        model_in=lambda _: "m",  # The messages need not be protobuf.
    )
