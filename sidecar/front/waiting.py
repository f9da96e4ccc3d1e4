"""Where requests wait for a load: bounded in count, bytes and time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from grpc import StatusCode

from mesh import words
from mesh.routing import Route
from sidecar.front.calls import CallError
from sidecar.front.routes import Routes
from sidecar.node.meter import Meter
from sidecar.settings import Limits

_TRY_AGAIN_S = 0.2  # While the view names copies that do not answer.


class WaitingRoom:
    def __init__(self, limits: Limits, routes: Routes, meter: Meter) -> None:
        self._limits, self._routes, self._meter = limits, routes, meter
        self._requests = self._bytes = 0

    def turn_away_if_hopeless(self, model: str, route: Route) -> None:
        self._meter.asked_for(model)
        if route.refusal:
            raise CallError(StatusCode.UNAVAILABLE, route.refusal)

    @contextmanager
    def seat(self, model: str, size_bytes: int) -> Iterator[float]:
        """Yields the time at which the request gives up."""
        limits, crowded = self._limits, ""
        if self._requests >= limits.waiting_requests:
            crowded = f"{self._requests} requests wait for loads (--max-waiting)"
        elif self._requests and self._bytes + size_bytes > limits.waiting_bytes:
            crowded = f"{words.size(self._bytes)} wait for loads (--max-waiting-size)"
        if crowded:
            details = f"{model} has no ready copy, and already {crowded}"
            raise CallError(StatusCode.RESOURCE_EXHAUSTED, details)
        self._requests += 1
        self._bytes += size_bytes
        try:
            with self._meter.waiting(model):
                yield time.monotonic() + limits.wait_s
        finally:
            self._requests -= 1
            self._bytes -= size_bytes

    async def wait(self, model: str, route: Route, until: float, why: str) -> None:
        """Until it is worth offering the request again."""
        left_s = until - time.monotonic()
        if left_s <= 0:
            waited = words.duration(self._limits.wait_s)
            details = f"{model} had no ready copy for {waited} (--max-wait): {why}"
            raise CallError(StatusCode.UNAVAILABLE, details)
        await self._routes.changed(
            model, route, min(_TRY_AGAIN_S, left_s) if route.holders else left_s
        )
