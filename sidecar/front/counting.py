"""Counts each client's request once, at the node that it entered by."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sidecar import metrics
from sidecar.front import requests
from sidecar.front.calls import Call, CallError


@contextmanager
def counted(call: Call) -> Iterator[None]:
    started, code = time.monotonic(), "UNKNOWN"
    try:
        yield
        code = "OK"
    except CallError as error:
        code = error.code.name
        raise
    except asyncio.CancelledError:
        late = call.deadline is not None and time.monotonic() >= call.deadline - 0.01
        code = "DEADLINE_EXCEEDED" if late else "CANCELLED"
        raise
    finally:
        count(call, code, time.monotonic() - started)


def count(call: Call, code: str, elapsed_s: float) -> None:
    if not call.hop:
        metrics.REQUESTS.labels(call.method, code).inc()
        if call.known_model and call.method in requests.INFERENCE:
            metrics.count_inference(call.known_model, code == "OK", elapsed_s)
