"""Keeps a pool of copies at its size: adds missing ones, and removes extra and leaving ones.

Drains, moves, scaling and rollouts all come down to this. A copy that serves goes only when
those that stay are ready.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mesh.plan import eviction, placement, retry, scaling, wording, zones
from mesh.plan.draft import Act, Draft
from mesh.plan.eviction import Entitlement
from mesh.plan.filters import Obstacle, Unfit
from mesh.plan.placement import Placement
from mesh.state import Assignment, Failure, Intent, Phase, Revision

CALLER_WAITS = 2e6
HAND_OFF = 1e6
_WORTH_WAITING_S = 30.0  # A drain waits out a backoff this long for a model that is safe anyway.
_ADDED_AT_ONCE = 16


@dataclass(frozen=True, slots=True)
class Shortage:
    """Why a pool is not growing to its size."""

    revision: Revision
    failure: Failure | None = None
    unfit: Unfit | None = None
    copies: int = 1  # The number of copies that have no place.


def grow(
    draft: Draft,
    revision: Revision,
    missing: int,
    failure: Failure | None,
    give_up: Sequence[Assignment] = (),
) -> Shortage | None:
    """Assigns up to `missing` more copies. One of them may displace some of `give_up`."""
    priority = _priority(draft)
    for pending in draft.live(revision.id) if priority else ():
        if not draft.report(pending) and priority >= HAND_OFF + pending.priority:
            draft.put(replace(pending, priority=priority))

    for placed in range(min(missing, _ADDED_AT_ONCE)):
        loading = sum(not a.ready_at and not draft.serves(a) for a in draft.live(revision.id))
        if loading >= retry.loads_allowed(failure, draft.spec.retry):
            return None if loading else Shortage(revision, failure=failure)
        failed_on = failure.nodes if failure else ()
        failed_on += tuple(entry.node for entry in draft.status.unreadable)
        found = find_place(draft, revision, failed_on, () if loading else give_up)
        if isinstance(found, Unfit):
            await_place(draft, revision, found)
            return Shortage(revision, unfit=found, copies=missing - placed)
        why = _why(draft, revision, failure)
        # The model's own old copies go last, together with the order that takes their room.
        victims = sorted(found.victims, key=lambda victim: victim.model == draft.name)
        for victim in victims[: eviction.AT_ONCE]:
            eviction.carry_out(draft, victim)
        if len(victims) > eviction.AT_ONCE:
            draft.wake(draft.now)
            return Shortage(revision, unfit=Unfit(Obstacle.SOON, found.node))
        draft.assign(found.node, revision, priority)
        draft.say(Act.LOAD, f"load {revision.id} on {found.node.id}: {why}", node=found.node.id)
        if found.victims:
            break  # One eviction a plan keeps its transaction small.
        if revision.id in draft.status.suspects:
            break  # The next plan must see that this node is at risk, or two would wait for ever.
    return None


def find_place(
    draft: Draft,
    revision: Revision,
    failed_on: Sequence[str] = (),
    own: Sequence[Assignment] = (),
    replacing: Assignment | None = None,
) -> Placement | Unfit:
    """Looks for a place for one more copy, with the right to evict that the model's need gives."""
    entitlement = _entitlement(draft, revision, replacing)
    return placement.find(draft, revision, entitlement, failed_on, own, replacing=replacing)


def await_place(
    draft: Draft, revision: Revision, unfit: Unfit, replacing: Assignment | None = None
) -> None:
    """Has the model planned again when `find_place` may do better."""
    draft.wait_for_room()
    if unfit.obstacle in (Obstacle.SOON, Obstacle.QUOTA_SOON):
        draft.wake(draft.now + placement.RECHECK_S[_entitlement(draft, revision, replacing)])


def _entitlement(draft: Draft, revision: Revision, replacing: Assignment | None) -> Entitlement:
    others = sum(not replacing or a.ticket != replacing.ticket for a in draft.staying(revision.id))
    return Entitlement.REQUIRED if others < max(draft.spec.min_copies, 1) else Entitlement.EXTRA


def trim(draft: Draft, staying: list[Assignment], size: int) -> None:
    def keenness(assignment: Assignment) -> tuple[bool, bool, float]:
        node = draft.fleet.nodes.get(assignment.node)
        crowding = draft.fleet.ledger(node.id).kept.share_of(node.capacity) if node else 0.0
        return not draft.serves(assignment), not draft.ready(assignment), crowding

    if len(staying) <= size:
        return
    ranked = sorted(staying, key=keenness)
    turns = zones.in_turns(draft, ranked)
    # Between zones that the pool fills alike, the model's other revisions decide.
    others = (a for a in draft.staying() if a.ticket not in turns)
    beside = zones.Spread(draft.fleet, draft.status, others).counts
    ranked.sort(key=lambda a: beside[draft.fleet.zone_of(a.node)])
    ranked.sort(key=lambda a: (not draft.serves(a), not draft.ready(a), turns[a.ticket]))
    kept_is_ready = any(draft.ready(a) for a in ranked[:size])
    for assignment in ranked[size:]:
        if kept_is_ready or not size or not draft.serves(assignment):
            draft.unload(assignment, f"the model needs only {size}")


def let_go(draft: Draft, pool: list[Assignment], size: int, shortage: Shortage | None) -> None:
    """Releases the pool's leaving copies, if those that stay can do without them."""
    if not draft.leaving() and {a.intent for a in pool} <= {Intent.KEEP}:
        return
    staying = [a for a in pool if not draft.why_leaving(a)]
    replaced = sum(map(draft.ready, staying)) >= size
    settled = all(map(draft.ready, staying))
    stuck = settled and shortage is not None and not _soon_over(draft, shortage)
    safe = any(draft.ready(a) for a in draft.staying() if a in pool or not draft.is_shadow(a))
    for assignment in pool:
        why = draft.why_leaving(assignment)
        phase = draft.draining(assignment)
        if not why:
            if assignment.intent is not Intent.KEEP:  # Its drain was cancelled.
                draft.put(replace(assignment, intent=Intent.KEEP))
        elif not draft.serves(assignment):
            draft.unload(assignment, why)
        elif phase is None:
            if replaced or ((new := draft.spread_by(assignment)) and draft.ready(new)):
                draft.unload(assignment, why)
            elif assignment.intent is Intent.RELEASED:
                draft.put(replace(assignment, intent=Intent.KEEP))  # Cancelled too, but misplaced.
        elif not (replaced or (stuck and safe)):
            draft.put(replace(assignment, intent=Intent.KEEP))
            if settled and shortage and shortage.unfit:
                draft.held_up = wording.no_place(draft, shortage.revision, shortage.unfit)
                draft.held_up_on = assignment.node
        elif phase not in (Phase.HANDING_OFF, Phase.LINGERING):
            draft.unload(assignment, why)
        elif assignment.intent is not Intent.RELEASED:
            draft.put(replace(assignment, intent=Intent.RELEASED))
            cover = "the copies that stay are ready" if size else "it is not needed"
            if not replaced and shortage and shortage.unfit:
                cause = wording.summary(draft, shortage.revision, shortage.unfit).cause
                cover += f", and it is not replaced: {cause}"
            draft.say(
                Act.RELEASE,
                f"release {assignment.revision} on {assignment.node}: {cover}",
                node=assignment.node,
            )


def note_held_up(draft: Draft) -> None:
    """Stores why a drain cannot place a copy, and records an event when that begins."""
    if draft.held_up == draft.status.held_up:
        return
    if not draft.status.held_up:
        node = draft.held_up_on
        draft.say(Act.STRAND, f"cannot move off {node}: {draft.held_up}", node=node)
    draft.status = replace(draft.status, held_up=draft.held_up)


def _soon_over(draft: Draft, shortage: Shortage) -> bool:
    failure = shortage.failure
    if failure is None or retry.spent(failure, draft.spec.retry):
        return False
    return failure.next_try_at < failure.at + _WORTH_WAITING_S


def _priority(draft: Draft) -> float:
    if scaling.callers_wait(draft):
        return CALLER_WAITS
    if any(a.intent is Intent.KEEP for a in draft.leaving()):
        return HAND_OFF + draft.fleet.demand(draft.name).concurrency
    return 0.0


def _why(draft: Draft, revision: Revision, failure: Failure | None) -> str:
    if failure:
        return f"trying again after the failure on {failure.node}"
    if scaling.callers_wait(draft):
        return "callers are waiting"
    if leaving := next(filter(None, map(draft.why_leaving, draft.live(revision.id))), ""):
        return leaving
    return f"copy {len(draft.staying(revision.id)) + 1} of {draft.status.wanted}"
