"""Replaces a copy that its node has named as growing. See `mesh.node.growth_watch`.

It may be a cache, so it is replaced only once it is past `max_memory`, or its node cannot hold it:
the node is 5% too full even without the copies that can make way (`mesh.plan.moves`). Its revision
remembers the size that it reached. On a node that cannot hold that much, a later copy is replaced
ahead, while there is still room for both. The first of these ways that is open is taken:

    a move       to a node with room. The old copy goes once the new one is ready.
    a renewal    on its own node, which starts its processes anew beside the old ones. That needs
                 room for both.
    a move       to a node on which another copy is evicted.
    an unload    and then a load, if a sibling serves meanwhile or the node cannot hold it.

Each replacement takes one of `retry.attempts`, and one comes back in every `retry.max_backoff`. It
waits for the back-off, unless the node cannot. With none left the copy serves while its node can
hold it, and then the model has failed. A copy that grows far beyond its node while its
replacement loads is unloaded at once.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum

from mesh import blame, humanize
from mesh.footprint import Sizing
from mesh.plan import failures, moves, quota, retry, supply
from mesh.plan.draft import Act, Draft
from mesh.plan.observe import revise
from mesh.plan.placement import Placement
from mesh.state import (
    Assignment,
    Copy,
    Fault,
    Growth,
    Intent,
    Leak,
    Node,
    Problem,
    Replacements,
    Revision,
)

_NOTICED_S = 2.0  # From a reading to the start of the load that answers it.
_LONGEST_LOAD_S = 30.0  # That a replacement is begun ahead by.
# Shares of a node's capacity, which is 85% of its server's limit.
_TOLERATED_SHARE = 0.05  # So much too full costs no caller a wait, as a cache may yet level off.
_RUNAWAY_SHARE = 0.1  # With other models on the node.
_SLIGHT_SHARE = 0.25  # A copy that has added less does not pay for what its neighbours have taken.
_COPIES_NOTED = 2
_JUST_S = 1e-3  # More than the rounding of a time.


class _Way(StrEnum):
    MOVE = "on another node"
    RENEWAL = "beside it"
    UNLOAD = "once it has unloaded"


def tend(draft: Draft) -> None:
    _refill(draft)
    grown_ones = [
        (order, copy)
        for order in draft.live()
        if (copy := draft.report(order)) and (order.leak or copy.growth) and draft.serves(order)
    ]
    # The fullest node comes first, so that no copy goes counting on a sibling that cannot stay.
    grown_ones.sort(key=lambda each: draft.free(draft.fleet.nodes[each[0].node]).host_bytes)
    for order, copy in grown_ones:
        growth, leak = copy.growth, order.leak
        if not (growth and growth.growing):
            if leak and growth and leak.since == growth.since and not leak.replaced_at_bytes:
                draft.say(
                    Act.GROW, f"its copy on {order.node} has stopped growing", node=order.node
                )
            draft.put(replace(order, leak=None))
            continue
        if leak is None or leak.since != growth.since:
            leak = Leak(growth.since)
            draft.put(order := replace(order, leak=leak))
            draft.say(Act.GROW, grown(copy, growth), node=order.node)
        _answer(draft, order, leak, copy, growth)


def grown(copy: Copy, growth: Growth) -> str:
    sizes = f"from {humanize.size(growth.fresh_bytes)} to {humanize.size(growth.size_bytes)}"
    return f"its copy on {copy.node} has grown {sizes}"


def notes(draft: Draft) -> list[str]:
    """Says which copies grow and what has been done about it, for the model's status."""
    found = list(dict.fromkeys(_of_copies(draft)))[:_COPIES_NOTED]
    for each in (r for r in draft.status.replacements if draft.status.revision(r.revision)):
        times = f"revision {each.revision} has been replaced {humanize.count(each.count, 'time')}"
        spent = "" if _tries_left(draft, each.revision) else ", which is all that retry allows"
        found.append(f"{times} for growing{spent}")
    return found


def _of_copies(draft: Draft) -> Iterator[str]:
    for copy in draft.copies.values():
        if draft.spec.max_memory_bytes and draft.fleet.nodes[copy.node].unmeasured:
            yield f"max_memory is not applied on {copy.node}, which cannot measure its memory"
        if not (growth := copy.growth):
            continue
        if copy.is_growing:
            yield grown(copy, growth)
        revision = draft.status.revision(copy.revision)
        limit_bytes = _limit_bytes(draft, revision, copy) if revision else 0
        if 0 < limit_bytes < growth.fresh_bytes:
            yield (
                f"max_memory allows a copy {humanize.size(limit_bytes)} and is not applied, as a "
                "fresh one takes more. Raise it"
            )


def _answer(draft: Draft, order: Assignment, leak: Leak, copy: Copy, growth: Growth) -> None:
    node, revision = draft.fleet.nodes[order.node], draft.status.revision(order.revision)
    room_bytes, paid = _room_bytes(draft, node, growth, 0), leak.replaced_at_bytes > 0
    is_draining = draft.draining(order) is not None
    is_shared = any(model != draft.name for model, _ in draft.fleet.ledger(node.id).orders)
    overdraft_bytes = node.whole.host_bytes * (_RUNAWAY_SHARE if is_shared else 1)
    added_bytes = growth.size_bytes - leak.replaced_at_bytes
    has_run_away = min(-room_bytes, 2 * added_bytes) > overdraft_bytes
    # A superseded revision gets no fresh copy to wait for.
    is_too_late = revision is None or (has_run_away and (paid or is_draining))
    if paid and not growth.renewing:
        _note_reached(draft, order, growth)
    if is_too_late and _must_go(draft, order, growth, room_bytes):
        draft.unload(order, f"{grown(copy, growth)}, and the node cannot wait for a fresh one")
    elif revision and not is_draining and not (paid and _is_coming(draft, order, growth)):
        if paid:
            _carry_out(draft, order, leak, _way(draft, order, revision, growth, room_bytes))
        else:
            _decide(draft, order, revision, copy, growth, room_bytes)


def _decide(
    draft: Draft, order: Assignment, revision: Revision, copy: Copy, growth: Growth, room_bytes: int
) -> None:
    node, limit_bytes = draft.fleet.nodes[order.node], _limit_bytes(draft, revision, copy)
    load_s = min(max(order.ready_at - order.assigned_at, 0), _LONGEST_LOAD_S)
    left_bytes = room_bytes - growth.bytes_a_second * (_NOTICED_S + load_s)
    # An eighth is more than a slow leak adds between two reports.
    last_chance = left_bytes < draft.footprint(revision, node).host_bytes + growth.size_bytes // 8
    is_over = growth.fresh_bytes <= limit_bytes < growth.size_bytes
    is_due = is_over or (last_chance and _is_known_not_to_fit(draft, node, revision, growth))
    is_due |= _is_overdrawn(node, room_bytes) and not growth.jumped
    # A move costs no gap only if it begins in time. A copy must get further than the last to earn
    # one, so a cache that fits after all is not moved again and again.
    is_further = _is_overdrawn(node, revision.reached_bytes - growth.reserved_bytes)
    coming_bytes = int(room_bytes - left_bytes)
    if not is_due and not (
        is_further and _is_overdrawn(node, _room_bytes(draft, node, growth, coming_bytes))
    ):
        return
    why = f"{grown(copy, growth)}, " + (
        f"past the {humanize.size(limit_bytes)} that max_memory allows"
        if is_over
        else "and the node is out of room"
    )
    if not _tries_left(draft, revision.id):
        if _must_go(draft, order, growth, room_bytes):
            draft.put(replace(order, intent=Intent.UNLOAD))
            problem, tries = Problem(Fault.ERROR, why), draft.spec.retry.attempts
            failures.record_failure(draft, revision.id, node.id, problem, earlier=tries)
        return
    way = _way(draft, order, revision, growth, room_bytes)
    if not (is_due or way is _Way.MOVE):
        return
    cannot_wait = left_bytes < 0 or (last_chance and way is _Way.RENEWAL)
    if way is None or not (cannot_wait or (is_over and _has_backed_off(draft, revision.id))):
        return
    _spend(draft, revision.id)
    _note_reached(draft, order, growth)
    left = humanize.count(_tries_left(draft, revision.id), "try")
    draft.say(Act.REPLACE, f"{why}; load a fresh one {way} ({left} left)", node=order.node)
    _carry_out(draft, order, Leak(growth.since, growth.size_bytes), way)


def _way(
    draft: Draft, order: Assignment, revision: Revision, growth: Growth, room_bytes: int
) -> _Way | None:
    node, failure = draft.fleet.nodes[order.node], blame.failure_of(draft.status, revision.id)
    if retry.loads_allowed(failure, draft.spec.retry):
        found = supply.find_place(draft, revision, replacing=order)
        if isinstance(found, Placement) and not found.victims:
            return _Way.MOVE
        is_safe = node.takes_copies and not failure and revision.id not in draft.status.suspects
        fresh = draft.footprint(revision, node)
        if growth.renewable and is_safe and draft.has_room(node, fresh):
            if quota.allows(draft, revision, fresh, replacing=order):
                return _Way.RENEWAL
        if isinstance(found, Placement):
            return _Way.MOVE
        if any(a.ticket != order.ticket and draft.ready(a) for a in draft.staying(revision.id)):
            return _Way.UNLOAD
        supply.await_place(draft, revision, found, replacing=order)
    draft.wait_for_room()
    return _Way.UNLOAD if _must_go(draft, order, growth, room_bytes) else None


def _must_go(draft: Draft, order: Assignment, growth: Growth, room_bytes: int) -> bool:
    """Whether the copy is to be unloaded even if that leaves its model without one."""
    node, revision = draft.fleet.nodes[order.node], draft.status.revision(order.revision)
    if growth.jumped or not _is_overdrawn(node, room_bytes):
        return False
    if revision is None or not _is_slight(node, growth):
        return True
    left_bytes = draft.free(node).host_bytes + order.footprint.host_bytes
    return draft.footprint(revision, node).host_bytes <= left_bytes


def _is_known_not_to_fit(draft: Draft, node: Node, revision: Revision, growth: Growth) -> bool:
    coming_bytes = revision.reached_bytes - growth.reserved_bytes
    if growth.jumped or coming_bytes < 0:
        return False
    return _is_overdrawn(node, _room_bytes(draft, node, growth, coming_bytes))


def _note_reached(draft: Draft, order: Assignment, growth: Growth) -> None:
    revision = draft.status.revision(order.revision)
    if revision and growth.reserved_bytes > revision.reached_bytes:
        revise(draft, replace(revision, reached_bytes=growth.reserved_bytes))


def _is_slight(node: Node, growth: Growth) -> bool:
    return growth.added_bytes < node.whole.host_bytes * _SLIGHT_SHARE


def _is_overdrawn(node: Node, room_bytes: int) -> bool:
    return -room_bytes > node.whole.host_bytes * _TOLERATED_SHARE


def _carry_out(draft: Draft, order: Assignment, leak: Leak, way: _Way | None) -> None:
    """`mesh.plan.supply` then loads the copy that is missing, and lets one that moves go."""
    intent = Intent.MOVE if way is _Way.MOVE else Intent.KEEP
    draft.put(order := replace(order, intent=intent, leak=replace(leak, renew=way is _Way.RENEWAL)))
    if way is _Way.UNLOAD:
        draft.unload(order, "it has outgrown its memory")
    elif way is _Way.RENEWAL and draft.quota:
        draft.reserve()


def _is_coming(draft: Draft, order: Assignment, growth: Growth) -> bool:
    """Whether a fresh copy is loading, or has become ready in this very plan."""
    others = draft.staying(order.revision) if order.intent is Intent.MOVE else ()
    return growth.renewing or any(a.ready_at in (0, draft.now) for a in others)


def _room_bytes(draft: Draft, node: Node, growth: Growth, coming_bytes: int) -> int:
    """Returns the node's free host memory once the copy has added `coming_bytes`, and others have
    made way. Copies that have grown more count as fresh, so that it pays nothing for those."""
    room_bytes, is_slight = draft.free(node).host_bytes, _is_slight(node, growth)
    for copy in draft.fleet.ledger(node.id).copies.values():
        if (other := copy.growth) and other.added_bytes > growth.added_bytes:
            if is_slight or (copy.is_growing and not other.jumped):
                room_bytes += other.added_bytes
    can_wait = -room_bytes <= node.whole.host_bytes * _RUNAWAY_SHARE
    room_bytes -= coming_bytes
    if room_bytes < 0 and can_wait:
        room_bytes += sum(moves.making_way(draft, node, -room_bytes).values())
    return room_bytes


def _limit_bytes(draft: Draft, revision: Revision, copy: Copy) -> int:
    return Sizing.of_copy(
        draft.spec_of(revision.id), revision, draft.fleet.nodes[copy.node], copy
    ).limit_bytes()


# The budget.


def _tries_left(draft: Draft, revision: str) -> int:
    before, policy = draft.status.replacements_of(revision), draft.spec.retry
    owed = (
        math.ceil((before.repaid_at - draft.now - _JUST_S) / policy.max_backoff_s) if before else 0
    )
    return max(policy.attempts - owed, 0)


def _has_backed_off(draft: Draft, revision: str) -> bool:
    if (before := draft.status.replacements_of(revision)) is None:
        return True
    policy = draft.spec.retry
    due_at = before.at + retry.backoff_s(policy.attempts - _tries_left(draft, revision), policy)
    if draft.now < due_at:
        draft.wake(due_at)
    return draft.now >= due_at


def _spend(draft: Draft, revision: str) -> None:
    before = draft.status.replacements_of(revision) or Replacements(revision, 0, 0.0, draft.now)
    repaid_at = before.repaid_at + draft.spec.retry.max_backoff_s
    others = (each for each in draft.status.replacements if each.revision != revision)
    after = Replacements(revision, before.count + 1, draft.now, repaid_at)
    draft.status = replace(draft.status, replacements=(*others, after))
    _refill(draft)


def _refill(draft: Draft) -> None:
    """Forgets the revisions whose budget is whole again, and wakes when a try comes back."""
    status, every_s = draft.status, draft.spec.retry.max_backoff_s
    may_return = status.watch.previous if status.watch else ""
    owing = tuple(
        each
        for each in status.replacements
        if each.repaid_at > draft.now
        and (status.revision(each.revision) or each.revision == may_return)
        and not draft.in_the_future(each.at)
    )
    if owing != status.replacements:
        draft.status = replace(status, replacements=owing)
    for each in owing:
        draft.wake(draft.now + ((each.repaid_at - draft.now) % every_s or every_s) + _JUST_S)
