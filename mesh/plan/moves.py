"""Moves copies between serving nodes, to relieve an overfull node or to fill an empty one."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from mesh import blame, humanize
from mesh.fleet import Fleet, Slot
from mesh.footprint import learnt
from mesh.plan import allowances, placement, quota, scaling, zones
from mesh.plan.draft import Act, Draft, Plan, Policy
from mesh.plan.eviction import Entitlement
from mesh.plan.placement import Placement
from mesh.state import NO_MEMORY, Assignment, Intent, Memory, ModelState, Node

_UNDERUSED = 0.75  # A node is underused below this fraction of the fleet's mean use.
_COPIES_CONSIDERED = 32
_KEEP = Intent.KEEP


def mark(draft: Draft) -> None:
    """Marks this model's copies that must leave an overfull node, and unmarks the others."""
    overfull = draft.fleet.overfull_nodes
    for assignment in draft.live():
        copy = draft.report(assignment)
        if copy and copy.served and assignment.intent is _KEEP and assignment.node not in overfull:
            continue
        node = draft.fleet.nodes.get(assignment.node)
        if node is None or assignment.intent is Intent.RELEASED or assignment.is_outgrown:
            continue
        ledger = draft.fleet.ledger(node.id)
        if not draft.report(assignment) and (
            ledger.clashes_with(assignment) or ledger.stuck_with_other(assignment.helpers)
        ):
            # Placement avoids this, but cannot foresee a copy that is adopted or gets stuck.
            draft.unload(assignment, "a copy there has other files for one of its helpers")
        elif draft.unbegun(assignment) and _given_up(draft, assignment):
            continue
        elif node.id in overfull:
            displaced = (draft.name, assignment.revision) in _displaced(draft.fleet, node)
            if assignment.intent is _KEEP and (displaced or _makes_way(draft, assignment, node)):
                draft.put(replace(assignment, intent=Intent.MOVE))
                draft.say(
                    Act.MOVE,
                    f"move {assignment.revision}: {node.id} is over capacity",
                    node=node.id,
                )
        elif assignment.intent is Intent.MOVE and not draft.spread_by(assignment):
            if len(draft.staying(assignment.revision)) < draft.status.wanted:
                draft.put(replace(assignment, intent=Intent.KEEP))  # No replacement is coming.


def making_way(draft: Draft, node: Node, short_bytes: int) -> dict[Slot, int]:
    """Picks the copies that free so much of a node for one that grows, each with its size."""

    def sooner(item: tuple[Slot, Assignment]) -> tuple[bool, int, Slot]:
        slot, order = item
        return order.intent is _KEEP, -order.footprint.host_bytes, slot

    fleet = draft.fleet
    found: dict[Slot, int] = {}
    for tried, (slot, order) in enumerate(sorted(fleet.ledger(node.id).orders.items(), key=sooner)):
        if short_bytes <= 0:
            break
        if spec := fleet.specs.get(slot[0]):
            other = Draft(fleet, spec, draft.now, draft.policy, jitter=0.0)
            if _loses_nothing(other, order, may_search=tried - len(found) < _COPIES_CONSIDERED):
                found[slot] = order.footprint.host_bytes
                short_bytes -= found[slot]
    return found


def _loses_nothing(draft: Draft, order: Assignment, may_search: bool = True) -> bool:
    """Whether the copy can leave at no cost: another node has room, or it is idle and on demand."""
    copy, revision = draft.report(order), draft.status.revision(order.revision)
    if revision is None or order.intent is Intent.UNLOAD or (copy and copy.growth):
        return False
    if order.intent is not _KEEP and len(draft.staying(revision.id)) >= draft.status.wanted:
        return True
    if not draft.spec.min_copies:
        if draft.now - scaling.last_used_at(draft) >= draft.policy.idle_after_s:
            return True
    may_search = may_search and not blame.failure_of(draft.status, revision.id)
    return may_search and placement.has_room(draft, revision)


def _makes_way(draft: Draft, order: Assignment, node: Node) -> bool:
    ledger = draft.fleet.ledger(node.id)
    if not any(copy.is_growing for copy in ledger.copies.values()):
        return False
    if any(a.is_outgrown and a.intent is not Intent.UNLOAD for a in ledger.orders.values()):
        return False  # The room is being won back.
    slot, short_bytes = (draft.name, order.revision), -draft.free(node).host_bytes
    return _loses_nothing(draft, order) and slot in making_way(draft, node, short_bytes)


def rebalance(fleet: Fleet, now: float, policy: Policy) -> Plan | None:
    """Plans one move from a full node to an underused one of its pool, if the fleet is at rest."""
    if not fleet.are_at_rest(fleet.nodes.values()):
        return None
    plans = (_rebalance(fleet, nodes, now, policy) for nodes in fleet.pools().values())
    return next(filter(None, plans), None)


def _rebalance(fleet: Fleet, nodes: list[Node], now: float, policy: Policy) -> Plan | None:
    share = {node.id: fleet.ledger(node.id).kept.share_of(node.capacity) for node in nodes}
    nodes.sort(key=lambda node: share[node.id])
    underused = _UNDERUSED * sum(share.values()) / len(nodes)
    for target in _two_of_each_kind(fleet, (node for node in nodes if share[node.id] < underused)):
        for source in _two_of_each_kind(fleet, reversed(nodes)):
            orders = list(fleet.ledger(source.id).orders.items())[:_COPIES_CONSIDERED]
            for (model, _), order in orders:
                if model in fleet.specs:
                    draft = Draft(fleet, fleet.specs[model], now, policy, jitter=0.0)
                    if _move(draft, order, source, target):
                        return draft.plan()
    return None


def _two_of_each_kind(fleet: Fleet, nodes: Iterable[Node]) -> Iterator[Node]:
    """Nodes with other formats, zones or owners may be unable to trade copies, and must not hide
    those that can."""
    seen: Counter[tuple[object, ...]] = Counter()
    for node in nodes:
        seen[kind := (node.formats, fleet.has_zones and node.zone, fleet.kept_for(node))] += 1
        if seen[kind] <= 2:
            yield node


def _given_up(draft: Draft, assignment: Assignment) -> bool:
    """Withdraws a load that has waited long for room or a slot, if it can do better elsewhere."""
    patience_s, node = draft.policy.start_within_s, assignment.node
    waited_s = draft.now - assignment.assigned_at
    revision = draft.status.revision(assignment.revision)
    if revision is None:
        return False
    if blame.loads_alone(draft.status, revision.id) and not assignment.alone:
        draft.unload(assignment, "it is now to load alone")
        return True
    if waited_s < patience_s and not draft.in_the_future(assignment.assigned_at):
        draft.wake(assignment.assigned_at + patience_s)
        return False
    if model := blame.at_risk(draft.fleet, draft.status, revision.id, node):
        draft.unload(assignment, f"it now holds the last ready copy of {model}", names=model)
        return True
    # One that has its files waits only for a load slot, and each of those has a deadline.
    found = None
    if not draft.report(assignment):
        found = placement.find(draft, revision, Entitlement.EXTRA, replacing=assignment)
    if isinstance(found, Placement) and not found.victims:
        ledger = draft.fleet.ledger(found.node.id)
        if not ledger.loading and ledger.unloading == NO_MEMORY:
            draft.unload(assignment, f"it has not begun in {humanize.duration(patience_s)}")
            draft.assign(found.node, revision, assignment.priority)
            draft.say(
                Act.LOAD,
                f"load {revision.id} on {found.node.id}: it can begin there",
                node=found.node.id,
            )
            return True
    draft.wake(draft.now + patience_s / 4)
    return False


def _move(draft: Draft, order: Assignment, source: Node, target: Node) -> bool:
    status = draft.status
    calm = status.state is ModelState.READY and status.generation == draft.spec.generation
    if not calm or not status.target or status.failure or not status.proven:
        return False
    if not all(a.intent is Intent.KEEP and draft.ready(a) for a in status.assignments):
        return False
    parts = status.target.parts
    if any(
        learnt(parts, c.corrected) != parts for c in draft.fleet.copies(draft.name) if c.corrected
    ):
        return False  # Its size has just been measured, and the model's own plan comes first.
    if not zones.may_move(draft.fleet, status, order, target.zone):
        return False
    if not placement.accepts(draft, status.target, target):
        return False
    on_source, on_target = draft.fleet.ledger(source.id).kept, draft.fleet.ledger(target.id).kept
    if on_target.share_of(target.capacity) >= on_source.share_of(source.capacity):
        return False  # A copy on the CPU may change neither share, if GPUs decide them.
    emptied = on_source - order.footprint
    need = draft.footprint(status.target, target)
    filled = on_target + need
    if filled.share_of(target.capacity) > emptied.share_of(source.capacity):
        return False  # It would only move the imbalance, and then move back.
    if not quota.allows(draft, status.target, need, replacing=order):
        return False
    draft.put(replace(order, intent=Intent.MOVE))
    draft.assign(target, status.target)
    allowances.record(draft)
    draft.say(
        Act.MOVE,
        f"move {order.revision} from {source.id} to {target.id}: to even them out",
        node=source.id,
    )
    return True


def _displaced(fleet: Fleet, node: Node) -> set[Slot]:
    ledger = fleet.ledger(node.id)

    def sooner(item: tuple[Slot, Assignment]) -> tuple[object, ...]:
        slot, order = item
        copy, spec = ledger.copies.get(slot), fleet.specs.get(slot[0])
        return (
            copy is not None,  # A load that has not begun never will, here.
            order.intent is Intent.KEEP,
            fleet.priority_of(spec) if spec else 0,
            copy is not None and copy.served,
            order.footprint.fits(node.capacity),
            bool(copy and copy.growth),  # Its revision has yet to learn the room that it needs.
            -order.assigned_at,
            slot,
        )

    displaced, left = set(), node.capacity - ledger.kept
    for slot, order in ledger.orders.items():
        growth = ledger.copies[slot].growth if slot in ledger.copies else None
        if growth and growth.growing and order.intent is not Intent.UNLOAD:
            # Only the copies that lose nothing by it make way for this. See `making_way`.
            left += Memory(max(order.footprint.host_bytes - growth.fresh_bytes, 0))
    for slot, order in sorted(ledger.orders.items(), key=sooner):
        if order.intent is not Intent.UNLOAD and order.footprint.eases(left):
            displaced.add(slot)
            left += order.footprint
    return displaced
