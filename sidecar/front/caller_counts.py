"""The metrics of queues and refusals, by caller. A scrape hides the label of a private owner."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from mesh.owners import Caller
from sidecar.base.metrics import OTHERS
from sidecar.front.counting import Histogram

_CALLERS_LABELLED = 20
_WAIT_S = (0.01, 0.1, 1.0, 10.0)


@dataclass(slots=True)
class Counts:
    queued: int = 0
    refused: int = 0
    waits: Histogram = field(default_factory=lambda: Histogram(_WAIT_S))


class CallerCounts(Collector):
    def __init__(self) -> None:
        self._others = Counts()
        self._counts: dict[Caller, Counts] = {}

    def of(self, caller: Caller) -> Counts:
        if caller not in self._counts and len(self._counts) < _CALLERS_LABELLED:
            self._counts[caller] = Counts()
        return self._counts.get(caller, self._others)

    def collect(self) -> Iterator[Metric]:
        queued = GaugeMetricFamily(
            "triton_mesh_queued_requests",
            "Requests that wait at saturated copies.",
            labels=["caller"],
        )
        waits = HistogramMetricFamily(
            "triton_mesh_queue_wait_seconds", "How long such requests waited.", labels=["caller"]
        )
        refused = CounterMetricFamily(
            "triton_mesh_refused_requests", "Inference refused for overload.", labels=["caller"]
        )
        shown = {caller.name: counts for caller, counts in self._counts.items()}
        if len(self._counts) >= _CALLERS_LABELLED:
            shown[OTHERS] = self._others
        for name, counts in shown.items():
            queued.add_metric([name], counts.queued)
            waits.add_metric([name], counts.waits.buckets(), counts.waits.total_s)
            refused.add_metric([name], counts.refused)
        yield from (queued, waits, refused)
