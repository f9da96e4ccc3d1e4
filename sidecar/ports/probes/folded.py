"""Puts the series that a caller may not see together, under the label `privacy.PRIVATE`."""

from copy import copy

from prometheus_client import Metric
from prometheus_client.samples import Sample

from mesh import privacy
from mesh.fleet import Fleet
from mesh.folding import FoldedCounters
from mesh.owners import Caller
from sidecar.base.concurrency import in_slices


class Folded:
    """One caller's metrics. Its scrapes must not overlap, or a counter would seem to fall."""

    def __init__(self, fleet: Fleet, caller: Caller) -> None:
        self._fleet, self._caller, self._counters = fleet, caller, FoldedCounters()

    async def family(self, whole: Metric) -> Metric:
        family, counts = copy(whole), whole.type != "gauge"
        family.samples = []
        sums: dict[tuple[tuple[str, str], ...], dict[str, Sample]] = {}

        def take(sample: Sample) -> None:
            labels, value = self._labels(sample.labels), sample.value
            if counts:
                value = self._counters.growth((sample.name, *sample.labels.values()), value)
            if labels == sample.labels:
                family.samples.append(sample)
                return
            # A histogram's buckets must stay together, and in their order.
            of_series = sums.setdefault(tuple(p for p in labels.items() if p[0] != "le"), {})
            key = sample.name + labels.get("le", "")
            if counts:
                value = self._counters.add((sample.name, *labels.values()), value)
            elif key in of_series:
                value += of_series[key].value
            of_series[key] = Sample(sample.name, labels, value)

        await in_slices(whole.samples, take)
        family.samples += [sample for of_series in sums.values() for sample in of_series.values()]
        return family

    def _labels(self, given: dict[str, str]) -> dict[str, str]:
        fleet, caller = self._fleet, self._caller
        labels = {name: privacy.label_for(fleet, caller, name, it) for name, it in given.items()}
        if "revision" in labels and labels != given:
            labels["revision"] = privacy.PRIVATE
        return labels
