"""The metrics that name a model or a node in trouble. See `mesh.troubles`."""

import time
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from mesh.node.departure import Departure
from mesh.notices import NodeChanged, SpecChanged, StatusChanged
from mesh.troubles import MissingNodes, StuckModels
from sidecar.base.metrics import OTHERS
from sidecar.records.view import View

_NAMED = 20
_LATE_SHARE = 0.75  # Of a drain's timeout. The rest is for a scrape to see it before the exit.


class Troubles(Collector):
    def __init__(
        self, view: View, departure: Departure, drain_timeout_s: float, lease_ttl_s: float
    ) -> None:
        self._models, self._nodes = StuckModels(view.fleet), MissingNodes(view.fleet, lease_ttl_s)
        self._departure, self._late_s = departure, drain_timeout_s * _LATE_SHARE
        view.subscribe(StatusChanged, lambda notice: self._models.note(notice.model))
        view.subscribe(SpecChanged, lambda notice: self._models.note(notice.model))
        view.subscribe(NodeChanged, lambda notice: self._nodes.note(notice.node, time.time()))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        stuck = _family("model_stuck", "1 for a model that waits for a person.", "model", "state")
        for trouble, models in self._models.by_trouble.items():
            _name(stuck, models, [trouble])
        missing = _family("node_missing", "1 for a node that left with no drain.", "node_id")
        _name(missing, self._nodes.names(time.time()))
        late = _family("drain_late", "1 for a model that this drain may strand.", "model")
        drain = self._departure.drain
        _name(late, drain.waiting_for if time.monotonic() > drain.started_at + self._late_s else ())
        yield from (stuck, missing, late)


def _family(name: str, about: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"triton_mesh_{name}", about, labels=labels)


def _name(family: GaugeMetricFamily, names: Collection[str], more: Sequence[str] = ()) -> None:
    """Adds a series for each of the first names, and one that counts the rest."""
    for name in islice(names, _NAMED):
        family.add_metric([name, *more], 1)
    family.add_metric([OTHERS, *more], max(len(names) - _NAMED, 0))
