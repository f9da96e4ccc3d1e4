"""The metrics that are read off the node's state at each scrape."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TypeVar

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from mesh.node.machine import NodeMachine
from mesh.state import NO_MEMORY, CopyState, Memory, ModelState, Phase
from sidecar.base.concurrency import InFlight
from sidecar.records.membership import Membership
from sidecar.records.view import View

K = TypeVar("K", bound=str)


class Gauges(Collector):
    def __init__(
        self,
        view: View,
        membership: Membership,
        machine: NodeMachine,
        work: InFlight,
    ) -> None:
        self._view, self._membership, self._work = view, membership, work
        self._held, self._departure = machine.context.held, machine.departure

    def collect(self) -> Iterator[GaugeMetricFamily]:
        view, node, held = self._view, self._membership.node, self._held.values()
        leads = view.election is not None and view.election.lease == self._membership.lease
        etcd_up = view.current and not view.loss and not self._membership.etcd_full
        for name, about, value in (
            ("requests_in_flight", "Requests that this node is working on.", self._work.held),
            ("etcd_up", "1 while the view follows etcd, and etcd has room.", etcd_up),
            ("view_age_seconds", "Since etcd last confirmed the view.", view.freshness.age_s),
            ("triton_up", "1 while the local model server answers.", node.triton_up),
            ("triton_needs_restart", "1 while it is stuck or leaks.", bool(node.needs_restart)),
            ("nodes", "Nodes in the whole mesh.", len(view.fleet.nodes)),
            ("planner", "1 on the elected node.", leads),
            ("illegible_records", "Stored records that cannot be read.", len(view.stored.corrupt)),
            ("drain_pending_models", "Not yet replaced.", len(self._departure.drain.waiting_for)),
        ):
            yield GaugeMetricFamily(f"triton_mesh_{name}", about, float(value))
        if size := view.fleet_size:
            about = "How many nodes the planner would like."
            yield GaugeMetricFamily("triton_mesh_nodes_wanted", about, size.wanted)
            if pools := {pool.name: pool.wanted for pool in size.pools}:
                yield _by("pool_nodes_wanted", "The same in each pool.", "pool", pools)

        phases = {phase: phase is node.phase for phase in Phase if phase is not Phase.GONE}
        yield _by("node_phase", "1 for this node's phase.", "phase", phases)
        copies = Counter(copy.state for copy in held)
        yield _by("copies", "Copies on this node.", "state", {s: copies[s] for s in CopyState})
        models = view.fleet.model_states
        yield _by(
            "models", "Models in the whole mesh.", "state", {s: models[s] for s in ModelState}
        )
        nothing = node.capacity - node.capacity  # With an entry for each GPU.
        reserved = sum((copy.reserved for copy in held), NO_MEMORY) + nothing
        yield _by("memory_capacity_bytes", "Memory for models.", "device", _devices(node.capacity))
        yield _by("memory_reserved_bytes", "What copies reserve.", "device", _devices(reserved))
        withheld = _devices(node.withheld + nothing)
        yield _by("memory_withheld_bytes", "Stuck, or used by no copy.", "device", withheld)


def _devices(memory: Memory) -> dict[str, int]:
    return {"host": memory.host_bytes, **{f"gpu{i}": n for i, n in enumerate(memory.gpu_bytes)}}


def _by(name: str, about: str, label: str, values: Mapping[K, int]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"triton_mesh_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family
