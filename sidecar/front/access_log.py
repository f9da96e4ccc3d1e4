"""A log line for each request that was slow or failed, and for a sample of the others."""

import random
import time

from mesh.owners import Caller
from mesh.traffic.routing import Holder
from sidecar.base.log import log
from sidecar.protocols.calls.envelope import Envelope
from sidecar.protocols.calls.errors import first_line
from sidecar.protocols.calls.requests import INFERENCE

_LINES_A_SECOND = 50  # Of each kind. An outage must not be made worse by its log.


class AccessLog:
    def __init__(self, share: float, slow_s: float) -> None:
        self._share, self._slow_s = share, slow_s
        self.from_s = 0.0 if share else slow_s  # A quicker answer need not be noted.
        self._second = self._left_out = 0
        self._lines = [0, 0]

    def note(
        self,
        envelope: Envelope,
        model: str,
        holder: Holder | None,
        code: str,
        elapsed_s: float,
        error: BaseException | None,
        caller: Caller,
    ) -> None:
        notable = error is not None or elapsed_s >= self._slow_s
        if envelope.method not in INFERENCE or not (notable or random.random() < self._share):
            return
        if (second := int(time.monotonic())) != self._second:
            self._second, self._lines = second, [0, 0]
        self._lines[notable] += 1
        if self._lines[notable] > _LINES_A_SECOND:
            self._left_out += notable
            return
        fields = {
            "method": envelope.method,
            "model": model,
            "revision": holder and holder.revision,
            "holder": holder and holder.node,
            "code": code,
            "error": error and first_line(error),
            "caller": envelope.peer,
            "caller_owner": caller.name if any(caller) else "",
            "trace_id": str(dict(envelope.metadata).get("traceparent", ""))[3:35],
            "left_out": self._left_out,
        }
        self._left_out = 0
        given = {name: value for name, value in fields.items() if value}
        (log.warning if notable else log.info)("request", seconds=round(elapsed_s, 4), **given)
