"""Replaces a copy that its node has named as growing. See `mesh.node.growth_watch`.

It is replaced once it is past `max_memory`, or is about to overfill its node. The first of these
ways that is open is taken:

    a move       to a node with room. The old copy goes once the new one is ready.
    a renewal    on its own node, which starts its processes anew beside the old ones. That needs
                 room for both, so it begins before the node is full.
    a move       to a node on which another copy is evicted.
    an unload    and then a load, if a sibling serves meanwhile or the node is 5% too full.

Each replacement takes one of `retry.attempts`, and one comes back in every `retry.max_backoff`. It
waits for the back-off, unless the node cannot. With none left the copy serves until its node is
5% too full, and then the model has failed. A copy that grows far beyond its node while its
replacement loads is unloaded at once.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum

from mesh import blame, humanize
from mesh.footprint import Sizing
from mesh.plan import failures, placement, retry
from mesh.plan.draft import Act, Draft
from mesh.plan.eviction import Entitlement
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
_COPIES_NOTED = 2
_JUST_S = 1e-3  # More than the rounding of a time.


class _Way(StrEnum):
    MOVE = "on another node"
    RENEWAL = "beside it"
    UNLOAD = "once it has unloaded"


def tend(draft: Draft) -> None:
    _refill(draft)
    for order in draft.live():
        copy = draft.report(order)
        if copy is None or not (order.leak or copy.growth) or not draft.serves(order):
            continue
        growth, leak = copy.growth, order.leak
        if not (growth and growth.growing):
            if leak and not leak.replaced_at_bytes:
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
    for each in draft.status.replacements:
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
    room_bytes, paid = _room_bytes(draft, node, growth), leak.replaced_at_bytes > 0
    is_draining = draft.draining(order) is not None
    is_shared = any(model != draft.name for model, _ in draft.fleet.ledger(node.id).orders)
    overdraft_bytes = node.whole.host_bytes * (_RUNAWAY_SHARE if is_shared else 1)
    has_run_away = min(-room_bytes, growth.size_bytes - leak.replaced_at_bytes) > overdraft_bytes
    has_no_successor = revision is None and _is_overdrawn(node, room_bytes)  # It is superseded.
    if has_no_successor or (has_run_away and (paid or is_draining)):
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
    if not (is_over or last_chance):
        return
    why = f"{grown(copy, growth)}, " + (
        f"past the {humanize.size(limit_bytes)} that max_memory allows"
        if is_over
        else "and the node is out of room"
    )
    if not _tries_left(draft, revision.id):
        if _is_overdrawn(node, room_bytes):
            draft.put(replace(order, intent=Intent.UNLOAD))
            problem, tries = Problem(Fault.ERROR, why), draft.spec.retry.attempts
            failures.record_failure(draft, revision.id, node.id, problem, earlier=tries)
        return
    way = _way(draft, order, revision, growth, room_bytes)
    cannot_wait = left_bytes < 0 or (last_chance and way is _Way.RENEWAL)
    if way is None or not (cannot_wait or (is_over and _has_backed_off(draft, revision.id))):
        return
    _spend(draft, revision.id)
    left = humanize.count(_tries_left(draft, revision.id), "try")
    draft.say(Act.REPLACE, f"{why}; load a fresh one {way} ({left} left)", node=order.node)
    _carry_out(draft, order, Leak(growth.since, growth.size_bytes), way)


def _way(
    draft: Draft, order: Assignment, revision: Revision, growth: Growth, room_bytes: int
) -> _Way | None:
    node, failure = draft.fleet.nodes[order.node], blame.failure_of(draft.status, revision.id)
    if retry.loads_allowed(failure, draft.spec.retry):
        siblings = [a for a in draft.staying(revision.id) if a.ticket != order.ticket]
        required = len(siblings) < max(draft.spec.min_copies, 1)
        found = placement.find(
            draft, revision, Entitlement.REQUIRED if required else Entitlement.EXTRA
        )
        if isinstance(found, Placement) and not found.victims:
            return _Way.MOVE
        is_safe = node.takes_copies and not failure and revision.id not in draft.status.suspects
        if growth.renewable and is_safe and draft.has_room(node, draft.footprint(revision, node)):
            return _Way.RENEWAL
        if isinstance(found, Placement):
            return _Way.MOVE
        if any(map(draft.ready, siblings)):
            return _Way.UNLOAD
    draft.wait_for_room()
    return _Way.UNLOAD if _is_overdrawn(node, room_bytes) else None


def _is_overdrawn(node: Node, room_bytes: int) -> bool:
    return -room_bytes > node.whole.host_bytes * _TOLERATED_SHARE


def _carry_out(draft: Draft, order: Assignment, leak: Leak, way: _Way | None) -> None:
    """`mesh.plan.supply` then loads the copy that is missing, and lets one that moves go."""
    intent = Intent.MOVE if way is _Way.MOVE else Intent.KEEP
    draft.put(order := replace(order, intent=intent, leak=replace(leak, renew=way is _Way.RENEWAL)))
    if way is _Way.UNLOAD:
        draft.unload(order, "it has outgrown its memory")


def _is_coming(draft: Draft, order: Assignment, growth: Growth) -> bool:
    """Whether a fresh copy is loading, or has become ready in this very plan."""
    others = draft.staying(order.revision) if order.intent is Intent.MOVE else ()
    return growth.renewing or any(a.ready_at in (0, draft.now) for a in others)


def _room_bytes(draft: Draft, node: Node, growth: Growth) -> int:
    """Returns the node's free host memory, as if the copies that have grown more were fresh again.
    A slight leak so pays nothing for a worse one beside it."""
    copies = draft.fleet.ledger(node.id).copies.values()
    added = (copy.growth.added_bytes for copy in copies if copy.growth and copy.is_growing)
    return draft.free(node).host_bytes + sum(n for n in added if n > growth.added_bytes)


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
    owing = tuple(
        each
        for each in status.replacements
        if each.repaid_at > draft.now
        and status.revision(each.revision)
        and not draft.in_the_future(each.at)
    )
    if owing != status.replacements:
        draft.status = replace(status, replacements=owing)
    for each in owing:
        draft.wake(draft.now + ((each.repaid_at - draft.now) % every_s or every_s) + _JUST_S)
