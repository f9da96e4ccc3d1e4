"""The requests and the memory of each copy on this node, as metrics."""

from collections.abc import Iterator, Sequence
from itertools import islice

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from mesh.fleet import Fleet
from mesh.node.local_copy import LocalCopy

_COPIES_LABELLED = 150
_MORE_WITH_FAULTS, _NAMED_AS_GROWING = 20, 10
_BOUNDS_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 25, 100, 250, 1000)


def by_importance(fleet: Fleet, copies: Sequence[LocalCopy]) -> list[LocalCopy]:
    """Sorts the copies: those that grow first, then those in a rollout, and then the busiest."""

    def order(local: LocalCopy) -> tuple[bool, bool, float]:
        status = fleet.statuses.get(local.copy.model)
        busy_s = local.requests.history.total.total_s
        return not local.copy.is_growing, not (status and status.serving), -busy_s

    return sorted((local for local in copies if local.copy.served), key=order)


def families(copies: Sequence[LocalCopy]) -> Iterator[Metric]:
    labels = ["model", "revision"]
    requests = CounterMetricFamily(
        "triton_mesh_revision_requests", "Run by copies on this node.", labels=[*labels, "outcome"]
    )
    latency = HistogramMetricFamily(
        "triton_mesh_revision_request_seconds", "Their time in Triton.", labels=labels
    )
    memory = GaugeMetricFamily(
        "triton_mesh_copy_memory_bytes", "A copy's host memory as measured.", labels=labels
    )
    growing = GaugeMetricFamily(
        "triton_mesh_copy_growing", "1 for a copy that is named as a leak.", labels=labels
    )
    bounds = [*(str(float(bound_s)) for bound_s in _BOUNDS_S), "+Inf"]
    for local in copies[:_COPIES_LABELLED]:
        names, tally = [local.copy.model, local.copy.revision], local.requests.history.total
        requests.add_metric([*names, "ok"], tally.requests - tally.errors)
        requests.add_metric([*names, "error"], tally.errors)
        counts = [*tally.within(_BOUNDS_S), tally.requests]
        latency.add_metric(names, list(zip(bounds, counts, strict=True)), tally.total_s)
        if local.size_bytes:
            memory.add_metric(names, local.size_bytes)
    for local in copies[:_NAMED_AS_GROWING]:
        growing.add_metric([local.copy.model, local.copy.revision], local.copy.is_growing)
    faults = CounterMetricFamily(
        "triton_mesh_revision_faults", "Their errors, less callers' mistakes.", labels=labels
    )
    others = (local for local in copies[_COPIES_LABELLED:] if local.requests.history.total.errors)
    faulty = (local for local in others if local.requests.history.faults)
    for local in (*copies[:_COPIES_LABELLED], *islice(faulty, _MORE_WITH_FAULTS)):
        faults.add_metric([local.copy.model, local.copy.revision], local.requests.history.faults)
    yield from (requests, latency, faults, memory, growing)
    about, left_out = "Copies that have no series of their own.", len(copies[_COPIES_LABELLED:])
    yield GaugeMetricFamily("triton_mesh_unlabelled_copies", about, left_out)
