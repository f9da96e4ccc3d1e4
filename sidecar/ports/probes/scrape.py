"""Builds the text of /metrics a little at a time so that inference goes on."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import chain

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from mesh import privacy
from mesh.consumption.series import LEAST_SERIES, OwnerSeries
from mesh.fleet import Fleet
from mesh.node.machine import NodeMachine
from mesh.owners import Caller
from sidecar.base.concurrency import in_slices
from sidecar.ports.probes import consumption, revisions, triton_metrics
from sidecar.ports.probes.folded import Folded
from sidecar.runtimes import gauges
from sidecar.runtimes.interface import Runtime

_SAMPLES_AT_ONCE = 100
_MOST_SERIES = 9999  # The server's series, and then the owners', get the room that is left.


class Scrape:
    def __init__(
        self,
        registry: CollectorRegistry,
        fleet: Fleet,
        machine: NodeMachine,
        runtime: Runtime,
        of_owners: OwnerSeries,
    ) -> None:
        self._registry, self._fleet, self._runtime = registry, fleet, runtime
        self._copies, self._of_owners = machine.copies, of_owners
        self._folded: dict[Caller, Folded] = {}
        self._folding = asyncio.Lock()

    async def text(self, caller: Caller) -> bytes:
        """Every label named model, owner or caller is kept from those who may not see its value."""
        of_triton = None
        if address := self._runtime.metrics:
            with suppress(gauges.MetricsAway):
                of_triton = await gauges.exposition(address)
        copies = revisions.by_importance(self._fleet, [*self._copies.values()])
        about = "1 if the model server's own metrics could be read."
        read = GaugeMetricFamily("triton_mesh_triton_metrics_up", about, of_triton is not None)
        families = chain(self._registry.collect(), revisions.families(copies), [read])
        own = await self._text_of(families, caller)
        sees = partial(privacy.may_see, self._fleet, caller)
        room = _MOST_SERIES - _series_in(own)
        renamed = await triton_metrics.renamed(of_triton or "", copies, sees, room - LEAST_SERIES)
        room -= _series_in(passed_on := renamed.encode())
        of_owners = await self._text_of(consumption.families(self._of_owners, room), caller)
        return own + of_owners + passed_on

    async def _text_of(self, families: Iterable[Metric], caller: Caller) -> bytes:
        fleet = self._fleet
        is_in_doubt = fleet.known_public is not None
        if not caller.is_admin and (fleet.owners or fleet.owner_deletions or is_in_doubt):
            folded = self._folded.setdefault(caller, Folded(fleet, caller))
            async with self._folding:
                families = [await folded.family(each) for each in families]
        return b"".join(await in_slices(chain.from_iterable(map(_written, families)), bytes))


class _Samples(Collector):
    def __init__(self, family: Metric, start: int) -> None:
        self._family = copy(family)
        self._family.samples = family.samples[start : start + _SAMPLES_AT_ONCE]

    def collect(self) -> Iterable[Metric]:
        return [self._family]


def _series_in(text: bytes) -> int:
    return text.count(b"\n") - text.count(b"\n#") - text.startswith(b"#")


def _written(family: Metric) -> Iterator[bytes]:
    yield generate_latest(_Samples(family, 0))
    for start in range(_SAMPLES_AT_ONCE, len(family.samples), _SAMPLES_AT_ONCE):
        _help, _type, samples = generate_latest(_Samples(family, start)).split(b"\n", 2)
        yield samples
