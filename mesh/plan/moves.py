"""Copies that should change nodes though no node is leaving: to relieve one, or to fill one."""

from dataclasses import replace

from mesh.fleet import Fleet, Slot
from mesh.plan import placement
from mesh.plan.draft import Act, Draft, Plan, Policy
from mesh.state import Assignment, Intent, ModelState, Node

_UNDERUSED = 0.75  # Of the fleet's mean.
_COPIES_CONSIDERED = 32


def mark(draft: Draft) -> None:
    """Mark this model's copies that must leave an overfull node, and unmark those that need not."""
    for assignment in draft.live():
        node = draft.fleet.nodes.get(assignment.node)
        if node is None or assignment.intent is Intent.RELEASED:
            continue
        if not draft.report(assignment) and draft.fleet.ledger(node.id).clashes_with(assignment):
            # Placement avoids this, but a copy that is adopted was not placed.
            draft.unload(assignment, "a copy there has other files for one of its helpers")
        elif draft.fleet.overfull(node.id):
            displaced = (draft.name, assignment.revision) in _displaced(draft.fleet, node)
            if displaced and assignment.intent is Intent.KEEP:
                draft.put(replace(assignment, intent=Intent.MOVE))
                draft.say(Act.MOVE, f"move {assignment.revision}: {node.id} is over capacity")
        elif assignment.intent is Intent.MOVE:
            if len(draft.staying(assignment.revision)) < draft.status.wanted:
                draft.put(replace(assignment, intent=Intent.KEEP))  # No replacement is coming.


def rebalance(fleet: Fleet, now: float, policy: Policy) -> Plan | None:
    """One move from the fullest node to the emptiest, if that is underused and the fleet calm."""
    nodes = [node for node in fleet.nodes.values() if node.takes_copies]
    if len(nodes) < max(len(fleet.nodes), 2) or any(fleet.ledger(n.id).loading for n in nodes):
        return None
    share = {node.id: fleet.ledger(node.id).kept.share_of(node.capacity) for node in nodes}
    nodes.sort(key=lambda node: share[node.id])
    underused = _UNDERUSED * sum(share.values()) / len(nodes)
    for target in [node for node in nodes if share[node.id] < underused][:2]:
        for source in nodes[:-3:-1]:
            orders = list(fleet.ledger(source.id).orders.items())[:_COPIES_CONSIDERED]
            for (model, _), order in orders:
                if model in fleet.specs:
                    draft = Draft(fleet, fleet.specs[model], now, policy, jitter=0.0)
                    if _move(draft, order, source, target):
                        return draft.plan()
    return None


def _move(draft: Draft, order: Assignment, source: Node, target: Node) -> bool:
    status = draft.status
    calm = status.state is ModelState.READY and status.generation == draft.spec.generation
    if not calm or not status.target or status.failure or not status.proven:
        return False
    if not all(a.intent is Intent.KEEP and draft.ready(a) for a in status.assignments):
        return False
    if not placement.accepts(draft, status.target, target):
        return False
    emptied = draft.fleet.ledger(source.id).kept - order.footprint
    filled = draft.fleet.ledger(target.id).kept + draft.footprint(status.target, target)
    if filled.share_of(target.capacity) > emptied.share_of(source.capacity):
        return False  # It would only move the imbalance, and then move back.
    draft.put(replace(order, intent=Intent.MOVE))
    draft.assign(target, status.target)
    draft.say(Act.MOVE, f"move {order.revision} from {source.id} to {target.id}: to even them out")
    return True


def _displaced(fleet: Fleet, node: Node) -> set[Slot]:
    ledger = fleet.ledger(node.id)

    def sooner(item: tuple[Slot, Assignment]) -> tuple[bool, bool, bool, bool, float, Slot]:
        slot, order = item
        copy = ledger.copies.get(slot)
        return (
            copy is not None,  # A load that has not begun never will, here.
            order.intent is Intent.KEEP,
            copy is not None and copy.served,
            order.footprint.fits(node.capacity),
            -order.assigned_at,
            slot,
        )

    displaced, left = set(), node.capacity - ledger.kept
    for slot, order in sorted(ledger.orders.items(), key=sooner):
        if order.intent is not Intent.UNLOAD and order.footprint.eases(left):
            displaced.add(slot)
            left += order.footprint
    return displaced
