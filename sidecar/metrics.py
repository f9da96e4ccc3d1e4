"""Prometheus metrics. No label takes a value that a caller chooses."""

import asyncio
import time
from collections.abc import Iterable

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

from mesh.draft import Act

_MODELS_LABELLED = 500
_OTHER_MODELS = "(other)"
_SHORT_S = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5, 2.0)
_REQUEST_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_LOAD_S = (0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 600)

disable_created_metrics()  # type: ignore[no-untyped-call]


def _counter(name: str, about: str, label: str = "", values: Iterable[str] = ()) -> Counter:
    counter = Counter(f"triton_mesh_{name}", about, [label] if label else [])
    for value in values:
        counter.labels(value)  # A series that starts at its first event hides that event.
    return counter


def _histogram(name: str, about: str, buckets: tuple[float, ...]) -> Histogram:
    return Histogram(f"triton_mesh_{name}_seconds", about, buckets=buckets)


REQUESTS = Counter("triton_mesh_requests", "Requests from clients.", ["method", "code"])
MODEL_REQUESTS = Counter(
    "triton_mesh_model_requests", "Inference requests from clients.", ["model", "outcome"]
)
REQUEST_TIME = _histogram("request", "Inference, as clients wait for it.", _REQUEST_S)
FORWARDS = _counter("forwards", "Requests offered to a peer.")
RETRIES = _counter(
    "retries", "Offers that a copy did not take.", "reason", ("refused", "full", "lost")
)
WAITING = Gauge("triton_mesh_waiting_requests", "Requests that wait for a load.")
LOAD_WAIT = _histogram("load_wait", "How long such requests waited.", _LOAD_S)
LOADS = _counter("loads", "Loads on this node.", "outcome", ("ready", "failed"))
LOAD_TIME = _histogram("load", "From the start of a download to a ready copy.", _LOAD_S)
DECISIONS = _counter("decisions", "Decisions that this node wrote as the planner.", "act", Act)
PLANNING_SLICE = _histogram("planning_slice", "The planner's turns on the event loop.", _SHORT_S)
LOOP_LAG = _histogram("event_loop_lag", "How late a timer fires.", _SHORT_S)

for _code in ("OK", "UNAVAILABLE", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "INTERNAL"):
    REQUESTS.labels("ModelInfer", _code)

_labelled: set[str] = set()


def count_inference(model: str, ok: bool, elapsed_s: float) -> None:
    """`model` must be a registered one. Only so many get a series of their own."""
    if len(_labelled) < _MODELS_LABELLED:
        _labelled.add(model)
    label = model if model in _labelled else _OTHER_MODELS
    MODEL_REQUESTS.labels(label, "ok" if ok else "error").inc()
    REQUEST_TIME.observe(elapsed_s)


async def watch_loop_lag(period_s: float = 0.1) -> None:
    while True:
        due = time.monotonic() + period_s
        await asyncio.sleep(period_s)
        LOOP_LAG.observe(max(time.monotonic() - due, 0))
