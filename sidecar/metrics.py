"""Prometheus metrics. No label takes a value that a caller chooses."""

import asyncio
import time

from prometheus_client import Counter, Gauge, Histogram

_SHORT_S = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5, 2.0)

DECISIONS = Counter("triton_mesh_decisions", "Decisions that this node has written.", ["act"])
ILLEGIBLE = Gauge("triton_mesh_illegible_records", "Stored records that this node cannot read.")
IN_FLIGHT = Gauge("triton_mesh_requests_in_flight", "Requests that this node is working on.")
PLANNING_SLICE = Histogram(
    "triton_mesh_planning_slice_seconds",
    "How long the planner holds the event loop at a time.",
    buckets=_SHORT_S,
)
LOOP_LAG = Histogram(
    "triton_mesh_event_loop_lag_seconds", "How late a timer fires.", buckets=_SHORT_S
)


async def watch_loop_lag(period_s: float = 0.1) -> None:
    while True:
        due = time.monotonic() + period_s
        await asyncio.sleep(period_s)
        LOOP_LAG.observe(max(time.monotonic() - due, 0))
