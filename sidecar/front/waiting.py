"""Where requests wait for a load: bounded in count, bytes and time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from grpc import StatusCode

from mesh import humanize
from mesh.traffic.routing import Route
from sidecar.base import metrics
from sidecar.calls.call import CallError
from sidecar.front.limits import Bounds
from sidecar.front.routes import Routes
from sidecar.node.meter import Meter
from sidecar.settings import Limits

_TRY_AGAIN_S = 0.2  # While the view names copies that do not answer.


class WaitingRoom:
    def __init__(self, limits: Limits, routes: Routes, meter: Meter) -> None:
        self._limits, self._routes, self._meter = limits, routes, meter
        self._bounds = Bounds(
            "waiting for loads",
            (limits.waiting_requests, "--max-waiting"),
            (limits.waiting_bytes, "--max-waiting-size"),
        )

    def turn_away_if_hopeless(self, model: str, route: Route) -> None:
        self._meter.asked_for(model)
        if route.unloaded:
            details = f"Request for unknown model: '{model}' has no available versions"
            raise CallError(StatusCode.NOT_FOUND, details)
        if route.refusal:
            raise CallError(StatusCode.UNAVAILABLE, route.refusal)

    @contextmanager
    def seat(self, model: str, size_bytes: int) -> Iterator[float]:
        """Yields the time at which the request gives up."""
        with (
            self._bounds.holding(model, size_bytes),
            self._meter.waiting(model),
            metrics.WAITING.track_inprogress(),
            metrics.LOAD_WAIT.time(),
        ):
            yield time.monotonic() + self._limits.wait_s

    async def wait(self, model: str, route: Route, until: float, why: str) -> None:
        """Until it is worth offering the request again."""
        left_s = until - time.monotonic()
        if left_s <= 0:
            waited = humanize.duration(self._limits.wait_s)
            details = f"{model} had no ready copy for {waited} (--max-wait): {why}"
            raise CallError(StatusCode.UNAVAILABLE, details)
        await self._routes.changed(
            model, route, min(_TRY_AGAIN_S, left_s) if route.holders else left_s
        )
