"""One sidecar's Prometheus metrics. No label takes a value that a caller chooses."""

import asyncio
import time
from collections.abc import Iterable

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    GCCollector,
    Histogram,
    PlatformCollector,
    ProcessCollector,
    disable_created_metrics,
)

from mesh.plan.draft import Act

OTHERS = "(other)"  # The label of whatever has no series of its own.

_SHORT_S = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5, 2.0)
_LOAD_S = (0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 600)

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        for collector in (ProcessCollector, PlatformCollector, GCCollector):
            collector(registry=registry)
        counter, histogram = self._counter, self._histogram
        self.retries = counter(
            "retries", "Offers that a copy did not take.", "reason", ("refused", "full", "lost")
        )
        self.moves = counter(
            "generation_moves",
            "Generations whose copy failed under them.",
            "outcome",
            ("ok", "failed", "refused"),
        )
        self.shadows = counter(
            "shadow_requests", "Copies for shadow revisions.", "outcome", ("ok", "error", "shed")
        )
        self.waiting = Gauge(
            "triton_mesh_waiting_requests", "Requests that wait for a load.", registry=registry
        )
        self.load_wait = histogram("load_wait", "How long such requests waited.", _LOAD_S)
        self.loads = counter("loads", "Loads on this node.", "outcome", ("ready", "failed"))
        self.load_time = histogram("load", "From the start of a download to a ready copy.", _LOAD_S)
        self.decisions = counter(
            "decisions", "Decisions that this node wrote as the planner.", "act", Act
        )
        self.plan_failures = Counter(
            "triton_mesh_plan_failures",
            "Plans that could not be made or written.",
            registry=registry,
        )
        self.planning_slice = histogram(
            "planning_slice", "The planner's turns on the event loop.", _SHORT_S
        )
        self._loop_lag = histogram("event_loop_lag", "How late a timer fires.", _SHORT_S)

    async def watch_loop_lag(self, period_s: float = 0.25) -> None:
        while True:
            due = time.monotonic() + period_s
            await asyncio.sleep(period_s)
            self._loop_lag.observe(max(time.monotonic() - due, 0))

    def _counter(self, name: str, about: str, label: str, values: Iterable[str]) -> Counter:
        counter = Counter(f"triton_mesh_{name}", about, [label], registry=self.registry)
        for value in values:
            counter.labels(value)  # A series that starts at its first event hides that event.
        return counter

    def _histogram(self, name: str, about: str, buckets: tuple[float, ...]) -> Histogram:
        name = f"triton_mesh_{name}_seconds"
        return Histogram(name, about, buckets=buckets, registry=self.registry)
