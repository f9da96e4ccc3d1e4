"""What owners consume on this node, as metrics."""

import time
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from mesh.consumption.series import Measure, OwnerSeries

_FAMILIES = {
    Measure.REQUESTS: ("requests", "Inference, by the calling owner.", "outcome", "ok", "error"),
    Measure.TOKENS: ("tokens", "Tokens, by the calling owner.", "direction", "input", "output"),
    Measure.ESTIMATES: (
        *("estimated_tokens", "Further tokens, estimated from the length of their text."),
        *("direction", "input", "output"),
    ),
    Measure.MEMORY: (
        *("reserved_byte_seconds", "What copies have reserved, by the model's owner."),
        *("device", "host", "gpu"),
    ),
}


def families(series: OwnerSeries, room: int) -> Iterator[Metric]:
    """The values are taken when the first family is asked for."""
    found = {
        measure: CounterMetricFamily(
            f"triton_mesh_owner_{name}", about, labels=("owner", "model", label)
        )
        for measure, (name, about, label, *_) in _FAMILIES.items()
    }
    for (measure, owner, model), values in series.scraped(room, time.monotonic()).items():
        for kind, value in zip(_FAMILIES[measure][-2:], values, strict=True):
            found[measure].add_metric((owner, model, kind), value)
    yield from found.values()
