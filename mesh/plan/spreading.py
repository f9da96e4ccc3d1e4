"""Moves a copy from a model's most crowded zone to an emptier one, as after a zone has returned.

The new copy is ready before the old one goes. Such a move is never urgent. It waits for a node that
is loading nothing else, and it evicts only what a copy for extra load may: copies that are long
idle. A fleet of on-demand models is always full, so with no eviction it would never be spread.
"""

import zlib
from dataclasses import replace
from functools import cache

from mesh import blame, killers
from mesh.plan import eviction, filters, placement, quota, retry, wording, zones
from mesh.plan.draft import Act, Draft
from mesh.plan.eviction import Entitlement
from mesh.plan.filters import Obstacle, Unfit
from mesh.plan.placement import Placement
from mesh.plan.zones import Spread
from mesh.state import Assignment, Intent, Revision

_NODES_TRIED = 48  # In each zone.


def spread(draft: Draft) -> None:
    revision = draft.status.current
    if not (revision and zones.apply_to(draft.fleet, draft.status)):
        return
    order, emptier = _best_move(draft, revision)
    if not (order and emptier) or _why_not_now(draft, revision):
        return
    found = _search(draft, revision, order, emptier)
    if isinstance(found, Unfit) or _is_busy(draft, found):
        draft.is_uneven = True
        draft.needs_node = isinstance(found, Unfit) and found.obstacle <= Obstacle.TOO_SMALL
        if isinstance(found, Unfit) and found.obstacle is Obstacle.SOON:
            draft.wake(draft.now + draft.policy.idle_after_s)
        return
    draft.put(replace(order, intent=Intent.MOVE))
    for victim in found.victims:
        eviction.carry_out(draft, victim)
    draft.assign(found.node, revision)
    draft.say(
        Act.MOVE,
        f"move {revision.id} from {order.node} to {found.node.id}: to spread it over zones",
        node=order.node,
    )


def note(draft: Draft) -> str:
    """Says why the loss of one zone would take every copy of a model that has several."""
    revision = draft.status.current
    copies = draft.all_ready(revision.id) if revision else []
    found = {draft.fleet.zone_of(copy.node) for copy in copies}
    if not revision or min(len(copies), draft.status.wanted) < 2 or len(found) > 1:
        return ""
    if not (zone := found.pop()):
        return ""
    return f"all of its copies are in zone {zone}: {_why_in_one_zone(draft, revision, zone)}"


def _why_in_one_zone(draft: Draft, revision: Revision, zone: str) -> str:
    if not draft.fleet.has_zones:
        return "no node is in another zone"
    if f"zone={zone}" in draft.fleet.labels_of(draft.spec_of(revision.id)):
        return "node_labels ask for that"
    order, emptier = _best_move(draft, revision)
    if not (order and emptier):
        return "its copies are changing"
    if why := _why_not_now(draft, revision):
        return why
    found = _search(draft, revision, order, emptier)
    if isinstance(found, Placement):
        return f"one will move to {found.node.id}, when that node has time"
    if found.obstacle is Obstacle.QUOTA:
        return "its owner's quota leaves no room for the move now"
    if found.node is None:
        return "no node of another zone can take one"
    why = wording.of_node(draft, revision, found.node, True)
    return f"no node of another zone can take one now ({found.node.id}: {why})"


def _best_move(draft: Draft, revision: Revision) -> tuple[Assignment | None, list[str]]:
    """Returns the copy that its model would miss least, and the zones where it would be better."""
    fleet, counted = draft.fleet, Spread.of(draft, revision.id)
    if not counted.counts:
        return None, []
    zone = max(counted.counts, key=counted.crowding)
    counted.counts[zone] -= 1
    labels = fleet.labels_of(draft.spec_of(revision.id))
    if f"zone={zone}" in labels or not (emptier := counted.better_than(counted.crowding(zone))):
        return None, []

    def fullness(order: Assignment) -> float:
        node = fleet.nodes.get(order.node)
        return fleet.ledger(node.id).kept.share_of(node.capacity) if node else 0.0

    there = (a for a in draft.staying(revision.id) if fleet.zone_of(a.node) == zone)
    return max(there, key=fullness), emptier


def _why_not_now(draft: Draft, revision: Revision) -> str:
    status, policy, copies = draft.status, draft.spec.retry, draft.live(revision.id)
    if not status.proven:
        is_loaded = status.target and draft.live(status.target.id) and not status.shadow_percent
        if is_loaded or status.stand_in or not (status.target or status.failure):
            return "none moves until its rollout has ended"
    if quota.is_exceeded(draft):
        return "its owner is over its quota"
    if len(copies) < (2 if draft.quota else status.wanted):  # A quota may allow a move and no more.
        return f"it has only {len(copies)} of its {status.wanted} copies"
    at_rest = all(a.intent is Intent.KEEP and draft.ready(a) for a in copies)
    if not at_rest or len(copies) > status.wanted or draft.leaving() or status.inspection:
        return "its copies are changing"
    # The other half of the tries is left for a copy that the model really needs.
    if failure := blame.failure_of(status, revision.id):
        if 2 * failure.attempts >= policy.attempts or not retry.loads_allowed(failure, policy):
            return f"a load has failed on {failure.node}: {failure.cause}"
    return ""


def _search(
    draft: Draft, revision: Revision, order: Assignment, emptier: list[str]
) -> Placement | Unfit:
    """Looks for the place of the copy's replacement."""
    failure = blame.failure_of(draft.status, revision.id)
    failed_on = (*(failure.nodes if failure else ()), *(e.node for e in draft.status.unreadable))
    places, unfit = [], [Unfit(Obstacle.AWAY, None)]
    trial = draft.trial()
    kind = filters.kind_needed(trial, revision)
    # A move evicts nothing for a quota, so the quota is only a filter here.
    trial.quota = None
    trial.affords = cache(lambda need: quota.allows(draft, revision, need, order))
    trial.put(replace(order, intent=Intent.MOVE))
    for zone in emptier:
        suited = draft.fleet.suited_in(zone, draft.spec_of(revision.id), *kind)
        if not suited:
            continue
        trial.spreads_to = _sample(draft, suited)
        if len(suited) > _NODES_TRIED:
            unfit.append(Unfit(Obstacle.FULL, None))  # The next look is at other nodes.
        found = placement.find(trial, revision, Entitlement.EXTRA, failed_on, zone=zone)
        if isinstance(found, Unfit):
            unfit.append(found)
        elif _is_sound(draft, found):
            places.append(found)
            if not (found.victims or _is_busy(draft, found)):
                break
        else:
            unfit.append(Unfit(Obstacle.FULL, None))
    if places:
        return min(places, key=lambda place: (bool(place.victims), _is_busy(draft, place)))
    return max(reversed(unfit), key=lambda each: each.obstacle)


def _sample(draft: Draft, nodes: tuple[str, ...]) -> list[str]:
    """Picks nodes that differ from one second to the next, if there are too many to try all."""
    start = zlib.crc32(f"{draft.name}/{draft.status.last_ticket}".encode())
    if len(nodes) > _NODES_TRIED:
        start = zlib.crc32(str(int(draft.now)).encode(), start)
    return [nodes[(start + step) % len(nodes)] for step in range(min(len(nodes), _NODES_TRIED))]


def _is_sound(draft: Draft, place: Placement) -> bool:
    node = place.node.id
    if draft.unreadable(node) or len(place.victims) > eviction.AT_ONCE:
        return False
    return not killers.is_shunned(draft.fleet, draft.status, node)


def _is_busy(draft: Draft, place: Placement) -> bool:
    return draft.fleet.ledger(place.node.id).loading > 0
