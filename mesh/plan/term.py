"""Who stands for planner, and what the planner keeps track of between its plans."""

from collections.abc import Callable

from mesh import recovery
from mesh.fleet import Fleet
from mesh.plan.batch import Batch
from mesh.plan.draft import Plan, Policy
from mesh.plan.fleet_size import FleetSizer
from mesh.plan.work_queue import WorkQueue
from mesh.state import Node, Phase


def stands(fleet: Fleet, node: Node) -> bool:
    """Whether a node stands for planner. A draining node does so only if it can repair etcd, or
    if no node is serving."""
    if not recovery.may_lead(fleet, node):
        return False
    if node.remembers > 0 or node.phase is Phase.SERVING:
        return True
    others = (other.phase for other in fleet.nodes.values())
    return node.phase is not Phase.GONE and Phase.SERVING not in others


class Term:
    """One node's time as the planner. The caller pops models from `queue`, passes their plans to
    `take`, writes the batch, and reports the result to `finish`."""

    def __init__(self, fleet: Fleet, policy: Policy, readable: Callable[[str], bool]) -> None:
        self.queue, self.sizer = WorkQueue(fleet), FleetSizer(fleet, policy)
        self._readable = readable  # A model whose records are corrupt is never written.

    def take(self, batch: Batch, plan: Plan, now: float) -> None:
        if not plan.writes:
            self.queue.planned(plan)
            self._in_effect(plan, now)
        elif self.queue.gives_way(plan):
            self.queue.put_back(plan.model)
        elif all(map(self._readable, plan.writes)):
            if batch.add(plan, alone=self.queue.has_failed(plan.model)):
                self.queue.planned(plan)  # Before the write, so that room freed meanwhile wakes it.
            else:
                self.queue.put_back(plan.model)

    def finish(self, batch: Batch, written: bool, now: float) -> None:
        """A batch is not written if a record that it relies on has changed."""
        for plan in batch.plans:
            if written:
                self._in_effect(plan, now)
            else:
                self.queue.put_back(plan.model)

    def _in_effect(self, plan: Plan, now: float) -> None:
        self.queue.succeeded(plan.model)
        self.sizer.planned(plan, now)
